//! What rank 0's metrics get to see.

use std::sync::{Arc, Mutex};

use burn::module::{Module, Param};
use burn::optim::{GradientsParams, SgdConfig};
use burn::tensor::{Device, ExecutionError, Int, Tensor, TensorReadError};
use burn::train::metric::{Adaptor, Metric, MetricMetadata, MetricName, SerializedEntry};
use burn::train::{
    InferenceStep, ItemLazy, Learner, SequenceOutput, SupervisedTraining, TrainOutput, TrainStep,
};
use leancomm::ErrorKind::{Aborted, InvalidArgument};
use leancomm::{CommContext, Result};
use leancomm_burn::{DataParallel, GatherOutput, OutputReader, OutputWriter};
use leancomm_tests::{fails, mentions, processes, world};

use crate::support::loader;

/// Its sequences have `len` tokens, each of which is the sample's number.
#[derive(Module, Debug)]
struct Echo {
    unused: Param<Tensor<1>>,
    len: usize,
    is_misread: bool,
    has_a_loss_per_sample: bool,
}

struct Output(SequenceOutput, Tensor<1, Int>);

impl GatherOutput for Output {
    fn write(self, to: &mut OutputWriter) {
        to.push(self.1);
        self.0.write(to);
    }

    fn read(from: &mut OutputReader) -> Result<Self> {
        let is_misread: Tensor<1, Int> = from.concat()?;
        if is_misread.clone().sum().into_scalar::<i64>() > 0 {
            from.concat::<2, Int>()?;
        }
        Ok(Self(SequenceOutput::read(from)?, is_misread))
    }
}

impl ItemLazy for Output {
    fn sync(self) -> Result<Self, ExecutionError> {
        Ok(self)
    }
}

impl TrainStep for Echo {
    type Input = Tensor<2>;
    type Output = ();

    fn step(&self, _: Tensor<2>) -> TrainOutput<()> {
        TrainOutput { grads: GradientsParams::new(), item: () }
    }
}

impl InferenceStep for Echo {
    type Input = Tensor<2>;
    type Output = Output;

    fn step(&self, x: Tensor<2>) -> Output {
        let (device, numbers) = (x.device(), x * 16.0);
        let tokens = numbers.clone().repeat_dim(1, self.len);
        let (logits, tokens) = (tokens.clone().unsqueeze_dim(2), tokens.int());
        let loss = if self.has_a_loss_per_sample { numbers.squeeze_dim(1) } else { numbers.mean() };
        let output = SequenceOutput::new(loss, logits, Some(tokens.clone()), tokens);
        Output(output, Tensor::full([1], i32::from(self.is_misread), &device))
    }
}

/// The sum of a batch's losses, and its predictions.
type Seen = (f32, Vec<i64>);

impl Adaptor<Seen> for Output {
    fn adapt(&self) -> Seen {
        let predictions = self.0.predictions.as_ref().unwrap().to_data();
        (self.0.loss.clone().sum().into_scalar(), predictions.iter().collect())
    }
}

#[derive(Clone, Default)]
struct Recorder(Arc<Mutex<Vec<Seen>>>);

impl Metric for Recorder {
    type Input = Seen;

    fn update(
        &mut self,
        seen: &Seen,
        _: &MetricMetadata,
    ) -> Result<SerializedEntry, TensorReadError> {
        self.0.lock().unwrap().push(seen.clone());
        self.compute()
    }

    fn compute(&mut self) -> Result<SerializedEntry, TensorReadError> {
        Ok(SerializedEntry::new(String::new(), String::new()))
    }

    fn clear(&mut self) {}

    fn name(&self) -> MetricName {
        Arc::new("Recorder".to_owned())
    }
}

fn echo(len: usize) -> Echo {
    let unused = Param::from_data([0.0], &Device::flex().autodiff());
    Echo { unused, len, is_misread: false, has_a_loss_per_sample: false }
}

/// Validates in batches of two for each rank.
fn validate(comm: &CommContext, model: Echo, samples: usize) -> Result<Vec<Seen>> {
    let (parallel, model) = DataParallel::new(comm, model)?;
    let (folder, recorder) = (tempfile::tempdir().unwrap(), Recorder::default());
    let training = SupervisedTraining::new(folder.path(), loader(3, 2), loader(samples, 2));
    let learner = Learner::new(model, SgdConfig::new().init(), 0.1);
    parallel.launch(training.metric_valid(recorder.clone()), learner)?;
    Ok(recorder.0.lock().unwrap().clone())
}

#[test]
fn outputs_are_joined_unless_their_lengths_differ() {
    processes(2, |manager| {
        let comm = world(&manager);
        let joined = vec![(1.0, vec![0, 0, 1, 1, 2, 2])];
        let apart = vec![(0.5, vec![0, 1]), (2.0, vec![2, 2])];
        for (len, expected) in [(2, joined), (1 + comm.rank(), apart)] {
            let seen = validate(&comm, echo(len), 3).unwrap();
            assert_eq!(seen, if comm.rank() == 0 { expected } else { Vec::new() });
        }
    });
}

#[test]
fn reading_what_was_not_written_is_an_error() {
    processes(2, |manager| {
        let (comm, rank) = (world(&manager), manager.rank());
        let outcome = validate(&comm, Echo { is_misread: true, ..echo(1) }, 3);
        if rank == 0 {
            mentions(
                fails(outcome, InvalidArgument, &[]),
                "Tensor<2, Int>, but has written [1] x f32",
            );
        } else {
            fails(outcome, Aborted, &[0]);
        }
    });
}

#[test]
fn losses_per_sample_are_joined_even_where_each_rank_has_one() {
    processes(2, |manager| {
        let model = Echo { has_a_loss_per_sample: true, ..echo(1) };
        let seen = validate(&world(&manager), model, 6).unwrap();
        let expected = vec![(8.0, vec![0, 1, 3, 4]), (7.0, vec![2, 5])];
        assert_eq!(seen, if manager.rank() == 0 { expected } else { Vec::new() });
    });
}
