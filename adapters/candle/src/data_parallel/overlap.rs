//! Averaging a bucket of gradients while the backward pass computes the next.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::{Arc, Mutex};

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor, TensorId, Var};
use candle_nn::VarBuilder;
use leancomm::CommContext;

use super::DataParallel;
use crate::error::{invalid, or_abort, wrap};
use crate::hook::{self, Value};
use crate::staging::{Call, Staging};
use crate::{buckets, lock};

/// One step of a [`DataParallel`] whose averaging overlaps the backward pass.
///
/// candle reports a variable's gradient only at the end of the pass. So build the step's model from
/// [`var_builder`](Self::var_builder), whose copies of the variables report theirs at once.
///
/// ```
/// # use candle_core::{DType, Device, Module, Tensor};
/// # use candle_nn::{Optimizer, SGD, VarBuilder, VarMap};
/// # use leancomm::{CommContextManager, Place};
/// # use leancomm_candle::DataParallel;
/// # let comm = CommContextManager::from_env()?.create("dp", Place::Cpu)?;
/// # let input = Tensor::ones((8, 4), DType::F32, &Device::Cpu)?;
/// let (vars, build) = (VarMap::new(), |builder| candle_nn::linear(4, 1, builder));
/// build(VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu))?;
/// let (parallel, mut optimizer) = (DataParallel::new(&comm, &vars)?, SGD::new(vars.all_vars(), 0.1)?);
/// for _ in 0..3 {
///     let step = parallel.overlapped()?;
///     let loss = build(step.var_builder(DType::F32))?.forward(&input)?.sqr()?.mean_all()?;
///     optimizer.step(&step.backward(&loss)?)?;
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Overlapped {
    parallel: DataParallel,
    /// For each name. Variables that are one have one copy.
    copies: Vec<Tensor>,
    /// The first name of each variable and of each copy.
    places: HashMap<TensorId, usize>,
    /// Only during the backward pass.
    pass: Arc<Mutex<Option<Pass>>>,
}

struct Pass {
    comm: CommContext,
    vars: Vec<Var>,
    factor: f64,
    /// The buckets are queued in one order on all ranks, whatever their graphs.
    waiting: VecDeque<Vec<usize>>,
    queued: Vec<(Vec<usize>, Staging)>,
    /// For each variable, how many parts of its gradient are yet to come.
    missing: Vec<usize>,
    gradients: Vec<Option<Tensor>>,
}

impl Pass {
    fn receive(&mut self, place: usize, part: Option<&Tensor>) -> Result<()> {
        self.missing[place] = self.missing[place].saturating_sub(1);
        if let Some(part) = part.filter(|_| self.factor > 0.0) {
            let earlier = self.gradients[place].take();
            self.gradients[place] = Some(earlier.map_or(Ok(part.detach()), |sum| sum + part)?);
        }
        self.queue_complete_buckets()
    }

    fn queue_complete_buckets(&mut self) -> Result<()> {
        let is_complete = |bucket: &mut Vec<usize>| bucket.iter().all(|&at| self.missing[at] == 0);
        while let Some(bucket) = self.waiting.pop_front_if(is_complete) {
            let len = bucket.iter().map(|&place| self.vars[place].elem_count()).sum();
            let first = &self.vars[bucket[0]];
            let (mut flat, mut offset) = (Staging::zeros(len, first.dtype(), first.device())?, 0);
            for &place in &bucket {
                match self.gradients[place].take() {
                    Some(gradient) if self.factor == 1.0 => flat.write(offset, &gradient)?,
                    Some(gradient) => flat.write(offset, &(gradient * self.factor)?)?,
                    None => {}
                }
                offset += self.vars[place].elem_count();
            }
            flat.queue(&self.comm, Call::Average)?;
            self.queued.push((bucket, flat));
        }
        Ok(())
    }

    fn finish(self, gradients: &mut GradStore) -> Result<()> {
        for (bucket, mut flat) in self.queued {
            let mut offset = 0;
            for var in bucket.iter().map(|&place| &self.vars[place]) {
                gradients.insert(var, flat.tensor(offset, var.shape())?);
                offset += var.elem_count();
            }
        }
        self.comm.sync_comm_stream().map_err(wrap)
    }
}

impl Overlapped {
    pub(super) fn new(parallel: &DataParallel) -> Result<Self> {
        let (root, pass) = (hook::root(parallel.vars[0].device())?, Arc::default());
        let (mut copies, mut places) = (Vec::<Tensor>::new(), HashMap::new());
        for (place, var) in parallel.vars.iter().enumerate() {
            let pass: Arc<Mutex<Option<Pass>>> = Arc::clone(&pass);
            let receive = move |gradient: &Tensor| match &mut *lock(&pass) {
                Some(pass) => pass.receive(place, Some(gradient)),
                None => Err(invalid(
                    "a model from Overlapped::var_builder serves only that step's backward; \
                     build it again in each step",
                )),
            };
            let copy = match *places.entry(var.id()).or_insert(place) {
                first if first < place => copies[first].clone(),
                _ if var.dtype().is_int()
                    || buckets::is_running_statistic(&parallel.names[place]) =>
                {
                    var.as_tensor().clone()
                }
                _ => hook::hooked(&root, Value::copy_of(var)?, receive)?,
            };
            places.entry(copy.id()).or_insert(place);
            copies.push(copy);
        }
        Ok(Self { parallel: parallel.clone(), copies, places, pass })
    }

    /// Hands out the copies under the variables' names, converted to `dtype`. A variable that the model
    /// uses directly is averaged too, but only after the pass.
    ///
    /// Changes to a copy are lost, so names that end in `running_mean` or `running_var` get the
    /// variables themselves.
    pub fn var_builder(&self, dtype: DType) -> VarBuilder<'static> {
        let tensors = self.parallel.names.iter().cloned().zip(self.copies.iter().cloned());
        VarBuilder::from_tensors(tensors.collect(), dtype, self.copies[0].device())
    }

    /// As [`DataParallel::backward`]. A failure aborts the context.
    pub fn backward(self, loss: &Tensor) -> Result<GradStore> {
        self.backward_weighted(Some(loss), 1.0)
    }

    /// As [`DataParallel::backward_weighted`].
    pub fn backward_weighted(self, loss: Option<&Tensor>, weight: f64) -> Result<GradStore> {
        let nodes = loss.map(Tensor::sorted_nodes).unwrap_or_default();
        let known =
            |node: &&Tensor| self.places.contains_key(&node.id()) && node.dtype().is_float();
        let (direct, hooked): (Vec<_>, Vec<_>) =
            nodes.into_iter().filter(known).partition(|node| node.is_variable());
        let arrivals: Vec<_> =
            hooked.iter().chain(&direct).map(|it| self.places[&it.id()]).collect();
        let mut pass = self.plan(&arrivals, if loss.is_some() { weight } else { 0.0 })?;

        or_abort(&pass.comm.clone(), || {
            pass.queue_complete_buckets()?;
            *lock(&self.pass) = Some(pass);
            let gradients = loss.map(Tensor::backward).transpose();
            let mut pass = lock(&self.pass).take().expect("it was put there");
            let mut gradients = gradients?.unwrap_or_default();
            for var in direct {
                pass.receive(self.places[&var.id()], gradients.remove(var).as_ref())?;
            }
            pass.finish(&mut gradients).map(|()| gradients)
        })
    }

    /// Agrees on buckets of the gradients that any rank has, in the order in which rank 0 gets them.
    fn plan(&self, arrivals: &[usize], weight: f64) -> Result<Pass> {
        let DataParallel { plan, vars, .. } = &self.parallel;
        let (plan, mut missing) = (plan.labelled("Overlapped::backward"), vec![0; vars.len()]);
        arrivals.iter().for_each(|&place| missing[place] += 1);
        let has_gradient = missing.iter().map(|&parts| parts > 0);
        let (needed, factor) = plan.weighted_buckets(has_gradient, weight).map_err(wrap)?;

        let mut order = arrivals.to_vec();
        plan.comm().broadcast_vec(&mut order, 0).map_err(wrap)?;
        let turns: HashMap<_, _> = order.into_iter().zip(0usize..).collect();
        let mut needed = needed.concat();
        needed.sort_by_key(|place| turns.get(place).copied().unwrap_or(usize::MAX));
        let items = needed.into_iter().map(|place| (place, vars[place].clone())).collect();
        let buckets = buckets::cut(items, |(_, var): &(usize, Var)| var.as_tensor());
        let places = |bucket: Vec<_>| bucket.into_iter().map(|(place, _)| place).collect();
        Ok(Pass {
            comm: plan.comm().clone(),
            vars: vars.clone(),
            factor,
            waiting: buckets.into_iter().map(places).collect(),
            queued: Vec::new(),
            missing,
            gradients: vec![None; vars.len()],
        })
    }
}

impl fmt::Debug for Overlapped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Overlapped").field("vars", &self.copies.len()).finish_non_exhaustive()
    }
}
