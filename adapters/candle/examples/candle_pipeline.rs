//! Trains a model whose layers are on different ranks, and checks it against one process.
//!
//! ```sh
//! leancomm run -n 4 -- target/release/examples/candle_pipeline
//! ```

use std::ops::Range;

use anyhow::{Result, ensure};
use candle_core::{Device, Module, Tensor, Var};
use candle_nn::{Linear, Optimizer, SGD, loss};
use leancomm::{CommContextManager, ContextOptions, Place};
use leancomm_candle::pipeline;

const LAYERS: usize = 8;
const WIDTH: usize = 32;
const MICRO_BATCHES: usize = 8;
const SAMPLES_PER_MICRO_BATCH: usize = 16;
const STEPS: u64 = 100;
const RATE: f64 = 0.5;
/// The micro-batches are summed in another order than one batch is.
const TOLERANCE: f32 = 1e-4;

/// The same on all ranks.
fn random(seed: u64, rows: usize, scale: f32, device: &Device) -> Result<Tensor> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let values = (0..rows * WIDTH).map(|_| scale * (2.0 * rng.f32() - 1.0));
    Ok(Tensor::from_vec(values.collect(), (rows, WIDTH), device)?)
}

/// A step's inputs, and what the model should make of them.
fn batch(step: u64, device: &Device) -> Result<[Tensor; 2]> {
    let inputs = random(1000 + step, MICRO_BATCHES * SAMPLES_PER_MICRO_BATCH, 1.0, device)?;
    Ok([inputs.clone(), inputs.roll(1, 1)?.sin()?])
}

fn weights(layers: Range<usize>, device: &Device) -> Result<Vec<Var>> {
    layers.map(|at| Ok(Var::from_tensor(&random(at as u64, WIDTH, 0.05, device)?)?)).collect()
}

fn forward(weights: &[Var], input: &Tensor) -> candle_core::Result<Tensor> {
    weights.iter().try_fold(input.clone(), |hidden, matrix| {
        &hidden + Linear::new(matrix.as_tensor().clone(), None).forward(&hidden)?.tanh()?
    })
}

fn main() -> Result<()> {
    let manager = CommContextManager::from_env()?;
    let place = if cfg!(feature = "cuda") { manager.local_cuda_place()? } else { Place::Cpu };
    let comm = manager.create_with("stages", ContextOptions::new(place).concurrent(true))?;
    let (device, is_last) = (leancomm_candle::device(&comm)?, comm.rank() + 1 == comm.size());

    let layers = LAYERS * comm.rank() / comm.size()..LAYERS * (comm.rank() + 1) / comm.size();
    let own = weights(layers.clone(), &device)?;
    let mut optimizer = SGD::new(own.clone(), RATE)?;
    for step in 0..STEPS {
        let [inputs, targets] = batch(step, &device)?;
        let (inputs, targets) = (inputs.chunk(MICRO_BATCHES, 0)?, targets.chunk(MICRO_BATCHES, 0)?);
        let (loss, gradients) = pipeline::train(&comm, &device, MICRO_BATCHES, |micro, input| {
            let output = forward(&own, input.unwrap_or(&inputs[micro]))?;
            if is_last { loss::mse(&output, &targets[micro]) } else { Ok(output) }
        })?;
        optimizer.step(&gradients)?;
        if comm.rank() == 0 && step % 10 == 0 {
            println!("step {step}: loss {loss:.4}");
        }
    }

    // Each rank trains the whole model alone, and compares its own layers.
    let whole = weights(0..LAYERS, &device)?;
    let mut optimizer = SGD::new(whole.clone(), RATE)?;
    for step in 0..STEPS {
        let [inputs, targets] = batch(step, &device)?;
        optimizer.backward_step(&loss::mse(&forward(&whole, &inputs)?, &targets)?)?;
    }
    let mut differences = Vec::new();
    for (own, expected) in own.iter().zip(&whole[layers]) {
        let difference = (own.as_tensor() - expected.as_tensor())?.abs()?;
        differences.extend(difference.flatten_all()?.to_vec1::<f32>()?);
    }
    let largest = comm.allgather_vec(&differences)?.concat().into_iter().max_by(f32::total_cmp);
    let largest = largest.expect("there are layers");
    ensure!(largest <= TOLERANCE, "the weights are {largest:e} from one process's");
    if comm.rank() == 0 {
        println!(
            "the weights of {} stages are {largest:.1e} from one process's (at most {TOLERANCE:e})",
            comm.size()
        );
    }
    Ok(())
}
