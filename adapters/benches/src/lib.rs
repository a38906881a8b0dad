//! The model and the ways to train it that the benchmarks of sharding and overlap compare.

use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{AdamW, Linear, Optimizer, ParamsAdamW, VarBuilder, VarMap};
use leancomm::{CommContext, ReduceOp};
use leancomm_candle::{DataParallel, Layer, ShardedAdamW};

const WIDTH: usize = 512;
const LAYERS: usize = 16;
const BATCH_PER_RANK: usize = 512;
/// The size of the model's weights.
pub const MODEL_BYTES: usize = LAYERS * (WIDTH + 1) * WIDTH * size_of::<f32>();
const ADAMW: ParamsAdamW =
    ParamsAdamW { lr: 1e-5, beta1: 0.9, beta2: 0.999, eps: 1e-6, weight_decay: 0.01 };

/// A way to train the model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// Each rank by itself, without communication.
    Alone,
    /// `DataParallel::backward`, and candle's AdamW.
    Plain,
    /// `DataParallel::overlapped`, and candle's AdamW.
    Overlapped,
    /// `ShardedAdamW::add_vars`.
    ShardedVars,
    /// `ShardedAdamW::add_layer`.
    ShardedLayers,
    /// Likewise, with `Layer::recomputed`.
    Recomputed,
}

#[expect(clippy::large_enum_variant, reason = "there is one for each mode")]
enum Optimizing {
    Whole(DataParallel, AdamW),
    Sharded(ShardedAdamW, Vec<Layer<Linear>>),
}

/// One rank's state in one mode. All modes start from the same weights.
pub struct Training {
    mode: Mode,
    vars: VarMap,
    optimizing: Optimizing,
    gradients: GradStore,
}

fn linear(builder: VarBuilder<'_>) -> candle_core::Result<Linear> {
    candle_nn::linear(WIDTH, WIDTH, builder)
}

fn random(seed: usize, rows: usize, scale: f32) -> Result<Tensor> {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    let values = (0..rows * WIDTH).map(|_| scale * (2.0 * rng.f32() - 1.0));
    Ok(Tensor::from_vec(values.collect(), (rows, WIDTH), &Device::Cpu)?)
}

/// This rank's samples.
pub fn batch(comm: &CommContext) -> Result<Tensor> {
    random(1000 + comm.rank(), BATCH_PER_RANK, 1.0)
}

/// Adds layer `at` to `vars`.
fn initialized(vars: &mut VarMap, at: usize) -> Result<VarBuilder<'static>> {
    let builder = VarBuilder::from_varmap(vars, DType::F32, &Device::Cpu).pp(at);
    linear(builder.clone())?;
    vars.set_one(format!("{at}.weight"), random(at, WIDTH, (6.0 / WIDTH as f32).sqrt())?)?;
    vars.set_one(format!("{at}.bias"), random(at, 1, 0.01)?.squeeze(0)?)?;
    Ok(builder)
}

impl Training {
    /// It is a collective.
    pub fn new(comm: &CommContext, mode: Mode) -> Result<Self> {
        let (mut vars, mut layers) = (VarMap::new(), Vec::new());
        let mut sharded = ShardedAdamW::new(comm, ADAMW)?;
        for at in 0..LAYERS {
            if matches!(mode, Mode::ShardedLayers | Mode::Recomputed) {
                layers.push(sharded.add_layer(initialized(&mut VarMap::new(), at)?, linear)?);
            } else {
                initialized(&mut vars, at)?;
            }
        }
        let optimizing = match mode {
            Mode::Alone | Mode::Plain | Mode::Overlapped => Optimizing::Whole(
                DataParallel::new(comm, &vars)?,
                AdamW::new(vars.all_vars(), ADAMW)?,
            ),
            Mode::ShardedVars => {
                sharded.add_vars(&vars).map(|()| Optimizing::Sharded(sharded, layers))?
            }
            Mode::ShardedLayers | Mode::Recomputed => Optimizing::Sharded(sharded, layers),
        };
        Ok(Self { mode, vars, optimizing, gradients: GradStore::default() })
    }

    fn loss(&self, builder: &VarBuilder<'_>, input: &Tensor) -> candle_core::Result<Tensor> {
        let layer = |hidden: Tensor, at: usize| match (&self.optimizing, self.mode) {
            (Optimizing::Sharded(_, layers), Mode::Recomputed) => {
                layers[at].recomputed(&hidden, |layer, input| layer.forward(input)?.relu())
            }
            (Optimizing::Sharded(_, layers), Mode::ShardedLayers) => {
                layers[at].forward(&hidden)?.relu()
            }
            _ => linear(builder.pp(at))?.forward(&hidden)?.relu(),
        };
        (0..LAYERS).try_fold(input.clone(), layer)?.sqr()?.mean_all()
    }

    /// The forward and backward pass, after which only the gradients are kept. Returns the loss.
    pub fn backward(&mut self, input: &Tensor) -> Result<f32> {
        let overlapped = match &self.optimizing {
            Optimizing::Whole(parallel, _) if self.mode == Mode::Overlapped => {
                Some(parallel.overlapped()?)
            }
            _ => None,
        };
        let whole = VarBuilder::from_varmap(&self.vars, DType::F32, &Device::Cpu);
        let builder = overlapped.as_ref().map_or(whole, |step| step.var_builder(DType::F32));
        let loss = self.loss(&builder, input)?;
        let mut all = match (&mut self.optimizing, overlapped) {
            (Optimizing::Sharded(optimizer, _), _) => {
                optimizer.backward(&loss).map(|()| GradStore::default())
            }
            (_, Some(step)) => step.backward(&loss),
            (Optimizing::Whole(parallel, _), _) if self.mode == Mode::Plain => {
                parallel.backward(&loss)
            }
            _ => loss.backward(),
        }?;
        // As candle returns them, they hold the graph.
        for var in self.vars.all_vars() {
            all.remove(&var).map(|gradient| self.gradients.insert(&var, gradient.detach()));
        }
        Ok(loss.to_scalar()?)
    }

    /// Updates the weights, and drops the gradients.
    pub fn update(&mut self) -> Result<()> {
        match &mut self.optimizing {
            Optimizing::Whole(_, optimizer) => {
                optimizer.step(&std::mem::take(&mut self.gradients))?
            }
            Optimizing::Sharded(optimizer, _) => _ = optimizer.step()?,
        }
        Ok(())
    }

    /// Returns the loss.
    pub fn step(&mut self, input: &Tensor) -> Result<f32> {
        let loss = self.backward(input)?;
        self.update().map(|()| loss)
    }
}

/// What `work` returns, and its seconds on the slowest rank.
pub fn timed<T>(comm: &CommContext, work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    comm.barrier()?;
    let (start, result) = (Instant::now(), work()?);
    let mut slowest = [start.elapsed().as_secs_f64()];
    comm.allreduce(&mut slowest, ReduceOp::Max)?;
    Ok((result, slowest[0]))
}

/// Fails unless two modes have the same loss after equally many steps.
pub fn check_losses(got: f32, expected: f32) -> Result<()> {
    ensure!((got - expected).abs() <= 1e-3 * expected, "the loss is {got}, and not {expected}");
    Ok(())
}
