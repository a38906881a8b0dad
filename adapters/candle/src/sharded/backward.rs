//! A backward pass that reduces each unit's gradients as soon as it has them.

use std::collections::{HashSet, VecDeque};
use std::sync::Mutex;

use candle_core::{Result, Tensor};
use leancomm::CommContext;

use super::model::Model;
use crate::error::{invalid, wrap};
use crate::lock;
use crate::staging::Staging;

/// One bucket is reduced while the next is filled. More would only hold memory.
const MOST_QUEUED: usize = 2;

pub struct Pass {
    comm: CommContext,
    weight: f64,
    /// The units are reduced in one order on all ranks, whatever their graphs.
    waiting: VecDeque<usize>,
    is_complete: Vec<bool>,
    /// By unit and bucket.
    queued: VecDeque<([usize; 2], Staging)>,
}

impl Model {
    /// Fails unless a hook from `version` may report a gradient now.
    pub fn check_pass(&self, unit: usize, version: u64) -> Result<()> {
        let name = &self.units[unit].name;
        match self.pass {
            None => Err(invalid(format!(
                "the layer {name:?} is sharded, so its gradients need ShardedAdamW::backward"
            ))),
            Some(_) if version != self.version => Err(invalid(format!(
                "the layer {name:?} was gathered before the last step; gather it again in each"
            ))),
            Some(_) => Ok(()),
        }
    }

    /// The unit has all its gradients.
    pub fn complete(&mut self, unit: usize) -> Result<()> {
        self.pass.iter_mut().for_each(|pass| pass.is_complete[unit] = true);
        self.queue_complete_units()
    }

    fn queue_complete_units(&mut self) -> Result<()> {
        let Some(pass) = &mut self.pass else { return Ok(()) };
        while let Some(unit) = pass.waiting.pop_front_if(|unit| pass.is_complete[*unit]) {
            for at in 0..self.units[unit].buckets.len() {
                let bucket = &mut self.units[unit].buckets[at];
                if bucket.is_trained {
                    let flat = bucket.queue_reduction(&pass.comm, pass.weight)?;
                    pass.queued.push_back(([unit, at], flat));
                }
                let excess = pass.queued.len().saturating_sub(MOST_QUEUED);
                for ([unit, at], flat) in pass.queued.drain(..excess) {
                    self.units[unit].buckets[at].add_reduced(flat)?;
                }
            }
        }
        Ok(())
    }

    fn begin_pass(&mut self, loss: Option<&Tensor>, weight: f64) -> Result<()> {
        let nodes = loss.map(Tensor::sorted_nodes).unwrap_or_default();
        let nodes: HashSet<_> = nodes.into_iter().map(Tensor::id).collect();
        let is_unused = |parent: &Tensor| !nodes.contains(&parent.id());
        let (layers, vars): (Vec<_>, Vec<_>) =
            (0..self.units.len()).rev().partition(|&unit| self.units[unit].parent.is_some());
        self.pass = Some(Pass {
            comm: self.comm.labelled("ShardedAdamW::backward"),
            weight,
            waiting: layers.into_iter().chain(vars).collect(),
            is_complete: self.units.iter().map(|it| it.parent.iter().any(is_unused)).collect(),
            queued: VecDeque::new(),
        });
        self.queue_complete_units()
    }
}

pub fn run(model: &Mutex<Model>, loss: Option<&Tensor>, weight: f64) -> Result<()> {
    if !(0.0..1e300).contains(&weight) {
        return Err(invalid(format!("the weight is {weight:?}, but a weight is from 0 to 1e300")));
    }
    lock(model).begin_pass(loss, weight)?;
    // The hooks take the lock.
    let mut gradients = loss.map(Tensor::backward).transpose()?.unwrap_or_default();

    let mut model = lock(model);
    for unit in (0..model.units.len()).rev() {
        for bucket in model.units[unit].buckets.iter_mut().filter(|bucket| bucket.is_trained) {
            for parameter in &mut bucket.parameters {
                let gradient = parameter.var.as_ref().and_then(|var| gradients.remove(var));
                gradient.map_or(Ok(()), |gradient| parameter.receive(&gradient))?;
            }
        }
        model.complete(unit)?;
    }
    let pass = model.pass.take().expect("it has begun");
    for ([unit, at], flat) in pass.queued {
        model.units[unit].buckets[at].add_reduced(flat)?;
    }
    model.weight += weight;
    pass.comm.sync_comm_stream().map_err(wrap)
}
