//! Trains a small classifier on all ranks, and checks it against one process with the whole batch.
//!
//! ```sh
//! leancomm run -n 2 -- target/release/examples/candle_train
//! ```
//!
//! The lines that one process would not have are marked with "parallel".

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Activation, Optimizer, SGD, Sequential, VarBuilder, VarMap, linear, loss};
use leancomm::{CommContext, CommContextManager, Place, ReduceOp};
use leancomm_candle::{DataParallel, Sharding};

const BATCH_PER_RANK: usize = 32;
const BATCHES: usize = 20;
const EPOCHS: u64 = 10;
/// The ranks sum in another order than one process does.
const TOLERANCE: f32 = 1e-4;

/// Points in a square, and which of three rings each is in.
fn data_set(samples: usize, device: &Device) -> Result<(Tensor, Tensor)> {
    let mut rng = fastrand::Rng::with_seed(1);
    let points: Vec<_> = (0..samples).map(|_| [(); 2].map(|()| 4.0 * rng.f32() - 2.0)).collect();
    let rings = points.iter().map(|&[x, y]| ((x.hypot(y) / 0.9) as u32).min(2));
    Ok((
        Tensor::from_slice(points.as_flattened(), (samples, 2), device)?,
        Tensor::from_iter(rings, device)?,
    ))
}

/// With random weights, which differ among the ranks.
fn model(device: &Device) -> Result<(Sequential, VarMap)> {
    let vars = VarMap::new();
    let builder = VarBuilder::from_varmap(&vars, DType::F32, device);
    let hidden = candle_nn::seq().add(linear(2, 64, builder.pp("hidden"))?).add(Activation::Silu);
    Ok((hidden.add(linear(64, 3, builder.pp("output"))?), vars))
}

fn train(
    comm: &CommContext,
    model: &Sequential,
    vars: &VarMap,
    (points, rings): &(Tensor, Tensor),
    shows_progress: bool,
) -> Result<()> {
    let parallel = DataParallel::new(comm, vars)?; // parallel
    let sharding = Sharding::new(comm, rings.elem_count(), 42)?; // parallel
    let mut optimizer = SGD::new(vars.all_vars(), 0.05)?;
    for epoch in 0..EPOCHS {
        let mut mean_loss = Tensor::new(0f32, points.device())?;
        let samples = sharding.indices(epoch)?; // parallel
        for batch in samples.chunks(samples.len() / BATCHES) {
            let batch =
                Tensor::from_iter(batch.iter().map(|&sample| sample as u32), points.device())?;
            let loss = loss::cross_entropy(
                &model.forward(&points.index_select(&batch, 0)?)?,
                &rings.index_select(&batch, 0)?,
            )?;
            optimizer.step(&parallel.backward(&loss)?)?; // parallel
            mean_loss = (mean_loss + loss.detach() / BATCHES as f64)?;
        }
        let mean_loss = leancomm_candle::allreduce(comm, &mean_loss, ReduceOp::Avg)?; // parallel
        if shows_progress {
            println!("epoch {epoch}: loss {:.4}", mean_loss.to_scalar::<f32>()?);
        }
    }
    Ok(())
}

/// All weights, in the order of their names.
fn weights(vars: &VarMap) -> Result<Tensor> {
    let mut named: Vec<_> = vars.data().lock().unwrap().clone().into_iter().collect();
    named.sort_by(|one, other| one.0.cmp(&other.0));
    let flat: candle_core::Result<Vec<_>> =
        named.iter().map(|(_, var)| var.flatten_all()).collect();
    Ok(Tensor::cat(&flat?, 0)?.detach())
}

fn main() -> Result<()> {
    let manager = CommContextManager::from_env()?; // parallel
    let place = if cfg!(feature = "cuda") { manager.local_cuda_place()? } else { Place::Cpu };
    let comm = manager.create("data-parallel", place)?; // parallel
    let device = leancomm_candle::device(&comm)?;
    let data = data_set(BATCHES * BATCH_PER_RANK * comm.size(), &device)?;

    let ((trained, vars), (reference, mut reference_vars)) = (model(&device)?, model(&device)?);
    reference_vars
        .set(vars.data().lock().unwrap().iter().map(|(name, var)| (name, var.as_tensor())))?;
    train(&comm, &trained, &vars, &data, comm.rank() == 0)?;

    let own = weights(&vars)?;
    let all = leancomm_candle::allgather(&comm, &own.unsqueeze(0)?, 0)?.to_vec2::<f32>()?;
    ensure!(all.iter().all(|theirs| *theirs == all[0]), "the ranks' weights differ");
    if comm.rank() == 0 {
        let alone = CommContextManager::local(1)?[0].create("alone", place)?;
        train(&alone, &reference, &reference_vars, &data, false)?;
        let difference = (own - weights(&reference_vars)?)?.abs()?.max_all()?.to_scalar::<f32>()?;
        ensure!(difference <= TOLERANCE, "the weights are {difference:e} from one process's");
        println!(
            "{} ranks have identical weights, {difference:.1e} from one process's (at most {TOLERANCE:e})",
            comm.size()
        );
    }
    Ok(())
}
