//! Trains a small classifier with burn's `Learner` on all ranks, and checks its weights, metrics and
//! last checkpoint against burn's own training in one process.
//!
//! ```sh
//! mpirun -n 3 target/release/examples/burn_learner
//! ```
//!
//! Built with the feature `cuda`, it takes the argument `--cuda`, and then needs a GPU for each rank.
//! The lines that one process would not have are marked with "parallel".

mod model;
mod progress;

use std::path::Path;

use anyhow::{Result, bail, ensure};
use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataset::InMemDataset;
use burn::module::Module;
use burn::optim::SgdConfig;
use burn::optim::momentum::MomentumConfig;
use burn::store::ModuleRecord;
use burn::tensor::Device;
use burn::train::metric::{AccuracyMetric, LossMetric};
use burn::train::{Learner, SupervisedTraining};
use leancomm::{CommContextManager, Place};
use leancomm_burn::DataParallel;

use crate::model::{Model, Point, Rings};
use crate::progress::Progress;

const BATCH_PER_RANK: usize = 16;
const EPOCHS: usize = 8;
/// For training and validation. On 2, 3 and 4 ranks, only rank 0 has a last batch of either.
const SAMPLES: [usize; 2] = [769, 193];
/// The ranks sum in another order than one process does.
const TOLERANCE: f32 = 1e-4;

fn training(folder: &Path, data: [Vec<Point>; 2], batch: usize) -> SupervisedTraining<Model> {
    let [train, valid] = data.map(|points| {
        let loader = DataLoaderBuilder::new(Rings).batch_size(batch).set_device(Device::flex());
        loader.build(InMemDataset::new(points))
    });
    SupervisedTraining::new(folder, train, valid)
        .metrics((LossMetric::new(), AccuracyMetric::new()))
        .with_default_checkpointers()
        .num_epochs(EPOCHS)
}

fn learner(model: Model) -> Learner<Model> {
    Learner::new(model, SgdConfig::new().with_momentum(Some(MomentumConfig::new())).init(), 0.03)
}

/// The order in which the ranks take the points: a batch from each one's slice in turn.
fn as_the_ranks_take(points: &[Point], ranks: usize) -> Vec<Point> {
    let start = |rank: usize| points.len() / ranks * rank + rank.min(points.len() % ranks);
    let batch = |step, rank| points[start(rank)..start(rank + 1)].chunks(BATCH_PER_RANK).nth(step);
    let steps = 0..start(1).div_ceil(BATCH_PER_RANK);
    let batches = steps.flat_map(|step| (0..ranks).filter_map(move |rank| batch(step, rank)));
    batches.flatten().copied().collect()
}

fn distance(own: &[f32], reference: &[f32]) -> Result<f32> {
    ensure!(own.len() == reference.len(), "{} numbers, not {}", own.len(), reference.len());
    let differences = own.iter().zip(reference).map(|(own, reference)| (own - reference).abs());
    differences.max_by(f32::total_cmp).ok_or(anyhow::anyhow!("there is nothing to compare"))
}

fn main() -> Result<()> {
    let manager = CommContextManager::from_env()?; // parallel
    let (place, device) = match std::env::args().nth(1).as_deref() {
        None => (Place::Cpu, Device::flex()),
        #[cfg(feature = "cuda")]
        Some("--cuda") => match manager.local_cuda_place()? {
            place @ Place::Cuda(ordinal) => (place, Device::cuda(ordinal)),
            place => bail!("{place} is no GPU"),
        },
        Some(other) => bail!("this build takes no argument {other:?}"),
    };
    let comm = manager.create("data-parallel", place)?; // parallel
    let (device, folder) = (device.autodiff(), tempfile::tempdir()?);
    let mut rng = fastrand::Rng::with_seed(1);
    let data: [Vec<Point>; 2] =
        SAMPLES.map(|len| (0..len).map(|_| [(); 2].map(|()| 4.0 * rng.f32() - 2.0)).collect());

    device.seed(comm.rank() as u64);
    let (parallel, untrained) = DataParallel::new(&comm, Model::new(&device))?; // parallel
    let (renderer, metrics) = Progress::new(true);
    let together = training(folder.path(), data.clone(), BATCH_PER_RANK).renderer(renderer);
    let own = parallel.launch(together, learner(untrained.clone()))?.model.weights(); // parallel

    ensure!(comm.allgather_vec(&own)?.iter().all(|all| *all == own), "the ranks' weights differ");
    let checkpoint = folder.path().join(format!("checkpoint/model-{EPOCHS}.bpk"));
    if comm.rank() != 0 {
        ensure!(!checkpoint.exists(), "a rank other than 0 has written a checkpoint");
        return Ok(());
    }
    let saved = untrained.clone().try_load_record(ModuleRecord::load(checkpoint)?)?;
    ensure!(saved.weights() == own, "the last checkpoint has other weights");

    let (ranks, (renderer, reference_metrics)) = (comm.size(), Progress::new(false));
    let data = data.map(|points| as_the_ranks_take(&points, ranks));
    let alone = training(&folder.path().join("alone"), data, BATCH_PER_RANK * ranks);
    let reference = alone.renderer(renderer).launch(learner(untrained));
    if let Some(error) = reference.error {
        bail!("training in one process has failed: {error}");
    }
    let weights = distance(&own, &reference.model.weights())?;
    let metrics = distance(&metrics.lock().unwrap(), &reference_metrics.lock().unwrap())?;
    let summary = format!(
        "the weights are {weights:.1e} and the metrics {metrics:.1e} from one process's (at most {TOLERANCE:e})"
    );
    ensure!(weights <= TOLERANCE && metrics <= TOLERANCE, summary);
    println!("{ranks} ranks have identical weights; {summary}");
    Ok(())
}
