//! Bringing the outputs of a step to rank 0, whose metrics then see the whole batch.

use std::any::type_name;
use std::collections::{BTreeSet, VecDeque};

use burn::tensor::kind::{Basic, Kind};
use burn::tensor::{Device, Tensor, TensorData};
use burn::train::{
    ClassificationOutput, MultiLabelClassificationOutput, RegressionOutput, SequenceOutput,
};
use leancomm::{CommContext, Error, ErrorKind, Result};

use crate::error::burn_failed;
use crate::transfer::host::upload;

/// The output of a training or validation step, which can be joined with those of other ranks.
/// burn's own output types have it.
///
/// Each step sends what is written to rank 0, so write only what the metrics need.
///
/// ```
/// use burn::tensor::{Int, Tensor};
/// use leancomm_burn::{GatherOutput, OutputReader, OutputWriter};
///
/// struct Guesses {
///     loss: Tensor<1>,
///     classes: Tensor<1, Int>,
/// }
///
/// impl GatherOutput for Guesses {
///     fn write(self, to: &mut OutputWriter) {
///         to.push(self.loss).push(self.classes);
///     }
///
///     fn read(from: &mut OutputReader) -> leancomm::Result<Self> {
///         Ok(Self { loss: from.mean()?, classes: from.concat()? })
///     }
/// }
/// ```
pub trait GatherOutput: Sized {
    /// Writes the tensors, on each rank that has a batch.
    fn write(self, to: &mut OutputWriter);

    /// Reads them in the same order, on rank 0.
    ///
    /// If the ranks' tensors differ beyond their first dimension, as sequences of different lengths
    /// do, it is called for each rank alone, and the metrics get each output as a batch of its own.
    fn read(from: &mut OutputReader) -> Result<Self>;
}

/// Takes one rank's output. See [`GatherOutput`].
#[derive(Debug)]
pub struct OutputWriter {
    tensors: Vec<Result<TensorData, String>>,
}

impl OutputWriter {
    /// Adds a tensor.
    pub fn push<const D: usize, K: Basic>(&mut self, tensor: Tensor<D, K>) -> &mut Self {
        self.tensors.push(tensor.try_into_data().map_err(|cause| cause.to_string()));
        self
    }
}

/// Holds the outputs of the ranks. See [`GatherOutput`].
#[derive(Debug)]
pub struct OutputReader {
    batches: Vec<Batch>,
    device: Device,
    /// The tensors that have had an element for each sample, by how many were left to read.
    per_sample: BTreeSet<usize>,
}

#[derive(Debug)]
struct Batch {
    samples: usize,
    tensors: VecDeque<TensorData>,
}

impl Batch {
    fn can_join(&self, other: &Self) -> bool {
        let rows_match = |(own, other): (&TensorData, &TensorData)| {
            (own.dtype(), own.shape().get(1..)) == (other.dtype(), other.shape().get(1..))
        };
        self.tensors.len() == other.tensors.len()
            && self.tensors.iter().zip(&other.tensors).all(rows_match)
    }
}

impl OutputReader {
    /// The ranks' next tensors, joined along their first dimension.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if there are none, or they have another kind or number of dimensions.
    pub fn concat<const D: usize, K: Basic + 'static>(&mut self) -> Result<Tensor<D, K>> {
        let all = self.next::<D, K>()?;
        Ok(Tensor::cat(all.into_iter().map(|data| upload(data, &self.device)).collect(), 0))
    }

    /// The mean of the ranks' next tensors, weighted by their numbers of samples. Each has one
    /// element, such as a mean loss. Tensors with an element for each sample are joined instead.
    ///
    /// # Errors
    ///
    /// As [`concat`](Self::concat).
    pub fn mean(&mut self) -> Result<Tensor<1>> {
        let is_mean = |batch: &Batch| batch.tensors.front().is_some_and(|t| t.num_elements() == 1);
        let left = self.batches[0].tensors.len();
        // With one sample on each rank, only the earlier steps tell the two kinds apart.
        if !self.batches.iter().all(is_mean) || self.per_sample.contains(&left) {
            self.per_sample.insert(left);
            return self.concat();
        }
        let all = self.next::<1, burn::tensor::Float>()?;
        let weights = || self.batches.iter().map(|batch| batch.samples as f64);
        let means = all.iter().flat_map(TensorData::iter::<f64>);
        let sum: f64 = means.zip(weights()).map(|(mean, weight)| mean * weight).sum();
        Ok(Tensor::full([1], sum / weights().sum::<f64>(), (&self.device, all[0].dtype())))
    }

    /// Whether all tensors have been read, as when an optional one was not written.
    pub fn is_empty(&self) -> bool {
        self.batches[0].tensors.is_empty()
    }

    fn next<const D: usize, K: Basic>(&mut self) -> Result<Vec<TensorData>> {
        let pop = |batch: &mut Batch| {
            let data =
                batch.tensors.pop_front().ok_or("has written no further tensor".to_owned())?;
            let (dtype, shape) = (data.dtype(), data.shape());
            let has_kind = match K::KIND {
                Kind::Float => dtype.is_float(),
                Kind::Int => dtype.is_int() || dtype.is_uint(),
                Kind::Bool => dtype.is_bool(),
            };
            if has_kind && shape.len() == D {
                return Ok(data);
            }
            Err(format!("has written {:?} x {}", &shape[..], dtype.name()))
        };
        self.batches.iter_mut().map(pop).collect::<Result<_, String>>().map_err(|written| {
            let message = format!("it reads a Tensor<{D}, {:?}>, but {written}", K::KIND);
            Error::new(ErrorKind::InvalidArgument, message)
        })
    }
}

/// On rank 0, the outputs for the metrics, and elsewhere none. Rank `r` has an output if it has
/// `samples[r] > 0`. `per_sample` is kept from step to step.
pub fn gather<O: GatherOutput>(
    comm: &CommContext,
    own: Option<O>,
    samples: &[usize],
    device: &Device,
    per_sample: &mut BTreeSet<usize>,
) -> Result<Vec<O>> {
    if comm.size() == 1 {
        return Ok(own.into_iter().collect());
    }
    let mut writer = OutputWriter { tensors: Vec::new() };
    if let Some(own) = own {
        own.write(&mut writer);
    }
    let bytes = (writer.tensors.into_iter().collect::<Result<Vec<_>, _>>())
        .and_then(|tensors| rmp_serde::to_vec(&tensors).map_err(|cause| cause.to_string()))
        .map_err(|cause| burn_failed(comm, "copy a step's output to the host", cause))?;
    let mut counts = vec![0; comm.size()];
    counts[0] = bytes.len();
    let (bytes, _) = comm.alltoall_vec(&bytes, &counts)?;
    if comm.rank() != 0 {
        return Ok(Vec::new());
    }

    let (mut rest, mut batches) = (&bytes[..], Vec::new());
    for &samples in samples {
        let tensors = rmp_serde::from_read(&mut rest)
            .map_err(|cause| burn_failed(comm, "decode a step's output", cause))?;
        batches.extend((samples > 0).then_some(Batch { samples, tensors }));
    }
    let groups = if batches.iter().all(|batch| batch.can_join(&batches[0])) {
        vec![batches]
    } else {
        batches.into_iter().map(|batch| vec![batch]).collect()
    };
    let device = device.clone().without_autodiff();
    let read = |batches| {
        let (device, earlier) = (device.clone(), std::mem::take(per_sample));
        let mut reader = OutputReader { batches, device, per_sample: earlier };
        O::read(&mut reader).inspect(|_| *per_sample = reader.per_sample)
    };
    groups.into_iter().map(read).collect::<Result<_>>().map_err(|error| {
        comm.abort();
        Error::new(error.kind(), format!("{} could not be gathered: {error}", type_name::<O>()))
    })
}

impl GatherOutput for () {
    fn write(self, _: &mut OutputWriter) {}

    fn read(_: &mut OutputReader) -> Result<Self> {
        Ok(())
    }
}

macro_rules! with_loss_output_and_targets {
    ($($output:ty),*) => {$(
        impl GatherOutput for $output {
            fn write(self, to: &mut OutputWriter) {
                to.push(self.loss).push(self.output).push(self.targets);
            }

            fn read(from: &mut OutputReader) -> Result<Self> {
                Ok(Self { loss: from.mean()?, output: from.concat()?, targets: from.concat()? })
            }
        }
    )*};
}

with_loss_output_and_targets!(
    ClassificationOutput,
    MultiLabelClassificationOutput,
    RegressionOutput
);

impl GatherOutput for SequenceOutput {
    fn write(self, to: &mut OutputWriter) {
        to.push(self.loss).push(self.logits).push(self.targets);
        if let Some(predictions) = self.predictions {
            to.push(predictions);
        }
    }

    fn read(from: &mut OutputReader) -> Result<Self> {
        let (loss, logits, targets) = (from.mean()?, from.concat()?, from.concat()?);
        let predictions = (!from.is_empty()).then(|| from.concat()).transpose()?;
        Ok(Self { loss, logits, predictions, targets })
    }
}
