//! A regression on numbered samples, and a training of it in a folder of its own.

use std::path::Path;
use std::sync::Arc;

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataloader::{DataLoader, DataLoaderBuilder};
use burn::data::dataset::InMemDataset;
use burn::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::module::{Module, Param};
use burn::nn::{BatchNorm, BatchNormConfig};
use burn::optim::SgdConfig;
use burn::optim::momentum::MomentumConfig;
use burn::tensor::{Device, Tensor, TensorData};
use burn::train::metric::LossMetric;
use burn::train::{
    InferenceStep, Learner, LearnerSummary, RegressionOutput, SupervisedTraining, TrainOutput,
    TrainStep,
};
use leancomm::CommContext;
use leancomm_burn::DataParallel;

#[derive(Module, Debug)]
pub struct Model {
    line: Param<Tensor<2>>,
    /// It sees the inputs, and has no part in the loss.
    pub norm: BatchNorm,
    pub frozen: Param<Tensor<1>>,
}

impl Model {
    pub fn weights(&self) -> Vec<f32> {
        self.line.to_data().iter().collect()
    }
}

impl InferenceStep for Model {
    type Input = Tensor<2>;
    type Output = RegressionOutput;

    fn step(&self, x: Tensor<2>) -> RegressionOutput {
        self.norm.forward(x.clone().unsqueeze_dim::<3>(2));
        let output = Tensor::cat(vec![x.clone(), x.ones_like()], 1).matmul(self.line.val());
        let targets = (x * 3.0).sin();
        RegressionOutput::new((output.clone() - targets.clone()).square().mean(), output, targets)
    }
}

impl TrainStep for Model {
    type Input = Tensor<2>;
    type Output = RegressionOutput;

    fn step(&self, x: Tensor<2>) -> TrainOutput<RegressionOutput> {
        let output = InferenceStep::step(self, x);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

/// It shows each batch to a function first.
pub struct Inputs<F>(pub F);

impl<F: Fn(&[usize]) + Send + Sync> Batcher<usize, Tensor<2>> for Inputs<F> {
    fn batch(&self, samples: Vec<usize>, device: &Device) -> Tensor<2> {
        self.0(&samples);
        let inputs = samples.iter().map(|&sample| sample as f32 / 16.0).collect();
        Tensor::from_data(TensorData::new(inputs, [samples.len(), 1]), device)
    }
}

pub type Loader = Arc<dyn DataLoader<Tensor<2>>>;

pub fn batches(
    len: usize,
    watch: impl Fn(&[usize]) + Send + Sync + 'static,
) -> DataLoaderBuilder<usize, Tensor<2>> {
    DataLoaderBuilder::new(Inputs(watch)).batch_size(len).set_device(Device::flex())
}

pub fn numbered(samples: usize) -> InMemDataset<usize> {
    InMemDataset::new((0..samples).collect())
}

pub fn loader(samples: usize, batch: usize) -> Loader {
    batches(batch, |_| {}).build(numbered(samples))
}

pub fn training(folder: &Path, train: Loader, valid: Loader) -> SupervisedTraining<Model> {
    SupervisedTraining::new(folder, train, valid)
        .metrics((LossMetric::new(),))
        .with_default_checkpointers()
        .num_epochs(3)
}

/// Its optimizer and its scheduler both have a state.
pub fn learner_of(model: Model) -> Learner<Model> {
    let optimizer = SgdConfig::new().with_momentum(Some(MomentumConfig::new())).init();
    Learner::new(model, optimizer, ExponentialLrSchedulerConfig::new(0.05, 0.9).init().unwrap())
}

pub fn model(rank: usize, device: &Device) -> Model {
    Model {
        line: Param::from_tensor(Tensor::full([2, 1], rank as f32 + 0.5, device)),
        norm: BatchNormConfig::new(1).init(device),
        frozen: Param::from_data([0.1, 0.7, 1.3], device).set_require_grad(false),
    }
}

pub fn learner(comm: &CommContext) -> (DataParallel, Learner<Model>) {
    let own = model(comm.rank(), &Device::flex().autodiff());
    let (parallel, model) = DataParallel::new(comm, own).unwrap();
    (parallel, learner_of(model))
}

/// Each epoch's loss as the logs have it: those of training, and then those of validation.
pub fn losses(folder: &Path) -> Vec<f32> {
    let metrics = LearnerSummary::new(folder, &["Loss"]).unwrap().metrics;
    let entries = metrics.train.iter().chain(&metrics.valid).flat_map(|metric| &metric.entries);
    entries.map(|entry| entry.value as f32).collect()
}

#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32]) {
    let is_close = |(actual, expected): (&f32, &f32)| (actual - expected).abs() < 1e-5;
    let are_close = actual.len() == expected.len() && actual.iter().zip(expected).all(is_close);
    assert!(are_close && !actual.is_empty(), "{actual:?} is not {expected:?}");
}

#[track_caller]
pub fn assert_alike(comm: &CommContext, own: &[f32]) {
    let all = comm.allgather_vec(own).unwrap();
    assert!(all.iter().all(|theirs| theirs == own), "{all:?}");
}
