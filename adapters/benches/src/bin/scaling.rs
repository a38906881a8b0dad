//! Samples per second of one rank and of all, on a model where compute dominates, in alternating
//! batches in the same processes. `benches/adapters` runs it.

use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Activation, Optimizer, SGD, VarBuilder, VarMap, linear};
use leancomm::{CommContextManager, Place, ReduceOp};
use leancomm_candle::DataParallel;

const WIDTH: usize = 512;
const LAYERS: usize = 4;
const BATCH_PER_RANK: usize = 1024;
const STEPS: usize = 1;

fn main() -> Result<()> {
    let pairs = std::env::args().nth(1).map_or(Ok(31), |pairs| pairs.parse())?;
    let comm = CommContextManager::from_env()?.create("bench", Place::Cpu)?;
    let (vars, mut model) = (VarMap::new(), candle_nn::seq());
    for layer in 0..LAYERS {
        model = model
            .add(linear(
                WIDTH,
                WIDTH,
                VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu).pp(layer),
            )?)
            .add(Activation::Relu);
    }
    let (parallel, mut optimizer) =
        (DataParallel::new(&comm, &vars)?, SGD::new(vars.all_vars(), 1e-4)?);
    let input = Tensor::randn(0f32, 1.0, (BATCH_PER_RANK, WIDTH), &Device::Cpu)?;

    // The ranks that do not work sleep. Side by side without averaging, they show what the machine allows.
    let mut speed = |ranks: usize, is_parallel: bool| -> Result<f64> {
        parallel.broadcast(0)?;
        let start = Instant::now();
        for _ in (0..STEPS).filter(|_| comm.rank() < ranks) {
            let loss = model.forward(&input)?.sqr()?.mean_all()?;
            optimizer.step(&if is_parallel {
                parallel.backward(&loss)?
            } else {
                loss.backward()?
            })?;
        }
        let mut slowest = [start.elapsed().as_secs_f64()];
        comm.allreduce(&mut slowest, ReduceOp::Max)?;
        Ok((STEPS * BATCH_PER_RANK * ranks) as f64 / slowest[0])
    };
    let sample = |_| {
        let [alone, apart, together] =
            [speed(1, false)?, speed(comm.size(), false)?, speed(comm.size(), true)?];
        Ok([alone, together, together / alone, apart / alone])
    };
    let [alone, together, ratio, most] =
        leancomm_benches::medians((0..pairs).map(sample).collect::<Result<_>>()?);

    let output = model.forward(&Tensor::ones((1, WIDTH), DType::F32, &Device::Cpu)?)?.detach();
    let all = leancomm_candle::allgather(&comm, &output, 0)?.to_vec2::<f32>()?;
    ensure!(all.iter().all(|theirs| *theirs == all[0]), "the ranks' models differ");
    if comm.rank() == 0 {
        println!(
            "samples a second: {alone:.0} on 1 rank, {together:.0} on {}, {ratio:.2} times as many ({most:.2} without averaging)",
            comm.size()
        );
    }
    Ok(())
}
