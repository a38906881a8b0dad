//! The sharded model and its training step.

use anyhow::{Result, ensure};
use candle_core::{Device, Module, Tensor};
use candle_nn::{ParamsAdamW, VarBuilder};
use leancomm::CommContext;
use leancomm_candle::{Layer, ShardedAdamW, ShardedOptions, Sharding, weighted_mean};

use crate::gpt2::Config;
use crate::model::{Block, Ends};

pub const MAX_NORM: f64 = 1.0;
/// A rank accumulates gradients over micro-batches of up to this many samples.
const MICRO_BATCH: usize = 4;

/// A text's tokens, as samples of `length` tokens and the one that follows them.
pub struct Samples {
    pub tokens: Vec<u32>,
    pub length: usize,
    /// For all ranks together, so that a step is the same with any number of them.
    pub batch: usize,
}

impl Samples {
    pub fn count(&self) -> usize {
        self.tokens.len().saturating_sub(1) / self.length
    }

    /// This rank's part of a step's batch.
    pub fn of_step(&self, comm: &CommContext, step: u64) -> Result<Vec<usize>> {
        let steps_per_epoch = self.count().div_ceil(self.batch) as u64;
        let start = (step % steps_per_epoch) as usize * self.batch;
        // The ranks take the epoch's samples in turn.
        let own =
            |end: usize| end.min(self.count()).saturating_sub(comm.rank()).div_ceil(comm.size());
        let epoch = Sharding::new(comm, self.count(), 42)?.indices(step / steps_per_epoch)?;
        Ok(epoch[own(start)..own(start + self.batch)].to_vec())
    }

    pub fn tensor(&self, samples: &[usize], device: &Device) -> Result<Tensor> {
        let rows = samples.iter().flat_map(|at| &self.tokens[at * self.length..][..=self.length]);
        Ok(Tensor::from_iter(rows.copied(), device)?.reshape((samples.len(), ()))?)
    }
}

pub struct Trainer {
    pub comm: CommContext,
    pub optimizer: ShardedAdamW,
    ends: Layer<Ends>,
    blocks: Vec<Layer<Block>>,
    device: Device,
    recomputes: bool,
}

impl Trainer {
    pub fn new(
        comm: &CommContext,
        config: &Config,
        source: VarBuilder<'_>,
        adamw: ParamsAdamW,
        recomputes: bool,
    ) -> Result<Self> {
        let mut optimizer =
            ShardedAdamW::new(comm, ShardedOptions::from(adamw).clip_norm(MAX_NORM))?;
        let (own, mut blocks) = (config.clone(), Vec::new());
        let ends = optimizer.add_layer(source.clone(), move |builder| Ends::new(builder, &own))?;
        for at in 0..config.n_layer {
            let (source, own) = (source.pp("h").pp(at), config.clone());
            blocks.push(optimizer.add_layer(source, move |builder| Block::new(builder, &own))?);
        }
        let (comm, device) = (comm.clone(), source.device().clone());
        Ok(Self { comm, optimizer, ends, blocks, device, recomputes })
    }

    fn loss(&self, samples: &Tensor) -> candle_core::Result<Tensor> {
        let block = |hidden, block: &Layer<Block>| match self.recomputes {
            true => block.recomputed(&hidden, Block::forward),
            false => block.forward(&hidden),
        };
        self.ends.gather()?.loss(samples, |hidden| self.blocks.iter().try_fold(hidden, block))
    }

    /// Returns the batch's loss.
    pub fn step(&mut self, samples: &Samples) -> Result<f64> {
        let own = samples.of_step(&self.comm, self.optimizer.steps())?;
        let (mut micro_batches, mut sum) = (own.chunks(MICRO_BATCH), 0.0);
        for _ in 0..samples.batch.div_ceil(self.comm.size() * MICRO_BATCH) {
            // A rank that has no samples left must still take part in each layer.
            let (micro, weight) =
                micro_batches.next().map_or((&[0][..], 0.0), |it| (it, it.len() as f64));
            let loss = self.loss(&samples.tensor(micro, &self.device)?)?;
            self.optimizer.backward_weighted(Some(&loss), weight)?;
            sum += weight * f64::from(loss.to_scalar::<f32>()?);
        }
        ensure!(
            self.optimizer.step()?.is_finite(),
            "the gradient is not finite; lower the learning rate"
        );
        Ok(weighted_mean(&self.comm, sum / own.len() as f64, own.len() as f64)?)
    }
}
