//! Which gradients are averaged together, and in which order.

use std::sync::Arc;

use leancomm::{CommContext, Error, ErrorKind, Result};

use crate::agreement::{agree, greatest};
use crate::weighting::total_weight;

/// A bucket takes gradients until it has this many bytes, or this many of them.
const BUCKET_BYTES: usize = 25 << 20;
const BUCKET_LEN: usize = 256;

/// What all ranks must agree on about one of a model's tensors.
#[derive(Clone, Debug)]
pub struct Parameter {
    description: String,
    bytes: usize,
}

impl Parameter {
    /// `element` names the element type, of which one has `element_bytes`.
    pub fn new(name: &str, shape: &[usize], element: &str, element_bytes: usize) -> Self {
        let bytes = shape.iter().fold(element_bytes, |bytes, &len| bytes.saturating_mul(len));
        Self { description: format!("{name:?}, {shape:?} x {element}"), bytes }
    }
}

/// A list of parameters that all ranks of a context are known to have.
///
/// ```
/// # use leancomm::{CommContextManager, Place};
/// use leancomm_training::{Parameter, Plan};
///
/// # let comm = CommContextManager::from_env()?.create("dp", Place::Cpu)?;
/// let layer = [Parameter::new("weight", &[16, 4], "f32", 4), Parameter::new("bias", &[16], "f32", 4)];
/// assert_eq!(Plan::new(&comm, &layer)?.buckets([true, false])?, [[0]]);
/// # Ok::<(), leancomm::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Plan {
    comm: CommContext,
    bytes: Arc<[usize]>,
}

impl Plan {
    /// It is a collective. Unless all ranks list the same parameters in the same order, all get a
    /// `Mismatch` that shows the first difference. The context stays usable.
    pub fn new(comm: &CommContext, parameters: &[Parameter]) -> Result<Self> {
        let lines: Vec<_> = parameters.iter().map(|parameter| &parameter.description[..]).collect();
        agree(comm, "the model's parameters", &lines.join("\n"))?;
        Ok(Self {
            comm: comm.clone(),
            bytes: parameters.iter().map(|parameter| parameter.bytes).collect(),
        })
    }

    /// The context.
    pub fn comm(&self) -> &CommContext {
        &self.comm
    }

    /// The same plan, whose collectives go by this [label](CommContext::labelled).
    #[must_use]
    pub fn labelled(&self, label: &str) -> Self {
        Self { comm: self.comm.labelled(label), bytes: self.bytes.clone() }
    }

    /// As [`buckets`](Self::buckets), for a mean in which this rank's gradients have `weight`. The
    /// rank multiplies them by the returned factor before they are averaged.
    ///
    /// A rank whose weight is 0 has the factor 0, and counts as having no gradients. A weight that is
    /// negative or not finite is `InvalidArgument` on all ranks.
    pub fn weighted_buckets(
        &self,
        has_gradient: impl IntoIterator<Item = bool>,
        weight: f64,
    ) -> Result<(Vec<Vec<usize>>, f64)> {
        let weights = self.comm.allgather_vec(&[weight])?.concat();
        let total = total_weight(&self.comm, weights)?;
        let factor = if weight > 0.0 { weight * self.comm.size() as f64 / total } else { 0.0 };
        Ok((self.buckets(has_gradient.into_iter().map(|has| has && factor > 0.0))?, factor))
    }

    /// The indices of the parameters that have a gradient on any rank, in ascending order and cut into
    /// buckets. It is a collective, and gives the same on all ranks. A rank that lacks one of those
    /// gradients takes part with zeros.
    pub fn buckets(&self, has_gradient: impl IntoIterator<Item = bool>) -> Result<Vec<Vec<usize>>> {
        let mut is_needed: Vec<_> =
            has_gradient.into_iter().take(self.bytes.len() + 1).map(u8::from).collect();
        greatest(&self.comm, &mut is_needed)?;
        if is_needed.len() != self.bytes.len() {
            let message = format!(
                "the model no longer has the {} parameters that it began with",
                self.bytes.len()
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let (mut buckets, mut bytes) = (Vec::<Vec<usize>>::new(), 0usize);
        for index in (0..is_needed.len()).filter(|&index| is_needed[index] == 1) {
            bytes = bytes.saturating_add(self.bytes[index]);
            match buckets.last_mut() {
                Some(bucket) if bytes <= BUCKET_BYTES && bucket.len() < BUCKET_LEN => {
                    bucket.push(index)
                }
                _ => {
                    buckets.push(vec![index]);
                    bytes = self.bytes[index];
                }
            }
        }
        Ok(buckets)
    }
}
