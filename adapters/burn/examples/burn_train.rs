//! Trains a small classifier on all ranks, and checks it against one process with the whole batch.
//!
//! ```sh
//! leancomm run -n 2 -- target/release/examples/burn_train
//! ```
//!
//! The lines that one process would not have are marked with "parallel".

use anyhow::{Result, ensure};
use burn::module::Module;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig};
use burn::optim::{GradientsParams, SgdConfig};
use burn::tensor::activation::silu;
use burn::tensor::{Device, Int, Tensor, TensorData};
use leancomm::{CommContext, CommContextManager, Place, ReduceOp};
use leancomm_burn::{DataParallel, Sharding};

const BATCH_PER_RANK: usize = 32;
const BATCHES: usize = 20;
const EPOCHS: u64 = 10;
/// The ranks sum in another order than one process does.
const TOLERANCE: f32 = 1e-4;

#[derive(Module, Debug)]
struct Model {
    hidden: Linear,
    output: Linear,
}

impl Model {
    /// With random weights, which differ among the ranks.
    fn new(device: &Device) -> Self {
        Self {
            hidden: LinearConfig::new(2, 64).init(device),
            output: LinearConfig::new(64, 3).init(device),
        }
    }

    /// The task is to tell which of three rings each point is in.
    fn loss(&self, points: &[[f32; 2]], device: &Device) -> Tensor<1> {
        let rings = points.iter().map(|&[x, y]| ((x.hypot(y) / 0.9) as i32).min(2)).collect();
        let rings = Tensor::<1, Int>::from_data(TensorData::new(rings, [points.len()]), device);
        let points =
            Tensor::<2>::from_data(TensorData::new(points.concat(), [points.len(), 2]), device);
        CrossEntropyLossConfig::new()
            .init(device)
            .forward(self.output.forward(silu(self.hidden.forward(points))), rings)
    }

    fn weights(&self) -> Vec<f32> {
        let of = |layer: &Linear| {
            layer
                .bias
                .iter()
                .map(|bias| bias.to_data())
                .chain([layer.weight.to_data()])
                .collect::<Vec<_>>()
        };
        [of(&self.hidden), of(&self.output)].iter().flatten().flat_map(TensorData::iter).collect()
    }
}

fn train(
    comm: &CommContext,
    model: Model,
    points: &[[f32; 2]],
    device: &Device,
    shows_progress: bool,
) -> Result<Model> {
    let (parallel, mut model) = DataParallel::new(comm, model)?; // parallel
    let sharding = Sharding::new(comm, points.len(), 42)?; // parallel
    let mut optimizer = SgdConfig::new().init();
    for epoch in 0..EPOCHS {
        let mut mean_loss = [0.0];
        let samples = sharding.indices(epoch)?; // parallel
        for batch in samples.chunks(samples.len() / BATCHES) {
            let loss =
                model.loss(&batch.iter().map(|&sample| points[sample]).collect::<Vec<_>>(), device);
            let mut gradients = GradientsParams::from_grads(loss.backward(), &model);
            parallel.average(&model, &mut gradients)?; // parallel
            model = optimizer.step(0.2, model, gradients);
            mean_loss[0] += loss.into_scalar::<f32>() / BATCHES as f32;
        }
        comm.allreduce(&mut mean_loss, ReduceOp::Avg)?; // parallel
        if shows_progress {
            println!("epoch {epoch}: loss {:.4}", mean_loss[0]);
        }
    }
    Ok(model)
}

fn main() -> Result<()> {
    let manager = CommContextManager::from_env()?; // parallel
    let comm = manager.create("data-parallel", Place::Cpu)?; // parallel
    let (device, mut rng) = (Device::flex().autodiff(), fastrand::Rng::with_seed(1));
    let points: Vec<_> = (0..BATCHES * BATCH_PER_RANK * comm.size())
        .map(|_| [(); 2].map(|()| 4.0 * rng.f32() - 2.0))
        .collect();

    // burn draws weights on their first use, and the reference must start from the same.
    let untrained = Model::new(&device);
    let len = untrained.weights().len();
    let own = train(&comm, untrained.clone(), &points, &device, comm.rank() == 0)?.weights();

    let mut all = vec![0.0; len * comm.size()];
    comm.allgather(&own, &mut all)?;
    ensure!(all.chunks(len).all(|theirs| theirs == own), "the ranks' weights differ");
    if comm.rank() == 0 {
        let alone = CommContextManager::local(1)?[0].create("alone", Place::Cpu)?;
        let reference = train(&alone, untrained, &points, &device, false)?.weights();
        let difference = own
            .iter()
            .zip(reference)
            .map(|(own, reference)| (own - reference).abs())
            .max_by(f32::total_cmp)
            .unwrap_or(0.0);
        ensure!(difference <= TOLERANCE, "the weights are {difference:e} from one process's");
        println!(
            "{} ranks have identical weights, {difference:.1e} from one process's (at most {TOLERANCE:e})",
            comm.size()
        );
    }
    Ok(())
}
