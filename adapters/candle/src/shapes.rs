//! Telling the peers a tensor's shape.

use std::borrow::Cow;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use candle_core::{DType, Device, Result, Shape, Tensor};
use leancomm::{CommContext, ErrorKind};

use crate::bytes::TYPES;
use crate::error::{invalid, wrap};

static ARE_COMPARED: AtomicBool = AtomicBool::new(false);

/// Makes this process's calls on tensors compare shapes too, and not only types and counts. All ranks
/// must choose alike.
///
/// It adds no communication to a collective, and one small message to each send.
pub fn compare_shapes(yes: bool) {
    ARE_COMPARED.store(yes, Relaxed);
}

pub(crate) fn are_compared() -> bool {
    ARE_COMPARED.load(Relaxed)
}

/// The handle for a collective that `describe` tells from one on other shapes.
pub(crate) fn handle(
    comm: &CommContext,
    describe: impl FnOnce() -> String,
) -> Cow<'_, CommContext> {
    if are_compared() { Cow::Owned(comm.labelled(&describe())) } else { Cow::Borrowed(comm) }
}

/// What comes before a message whose receiver does not know its type and shape, or checks them.
#[derive(PartialEq)]
pub(crate) struct Header {
    pub dtype: DType,
    pub shape: Shape,
}

impl Header {
    pub const LEN: usize = 16;
    pub const DTYPE: DType = DType::I64;

    pub fn of(tensor: &Tensor) -> Self {
        Self { dtype: tensor.dtype(), shape: tensor.shape().clone() }
    }

    pub fn encode(&self, device: &Device) -> Result<Tensor> {
        let (rank, most) = (self.shape.rank(), Self::LEN - 2);
        if rank > most {
            return Err(invalid(format!("a tensor has {rank} dimensions, of at most {most}")));
        }
        let dtype = TYPES.iter().position(|&dtype| dtype == self.dtype).unwrap_or(TYPES.len());
        let words = [dtype, rank].into_iter().chain(self.shape.dims().iter().copied());
        Tensor::from_iter(words.chain([0; Self::LEN]).take(Self::LEN).map(|it| it as i64), device)
    }

    pub fn decode(encoded: &Tensor) -> Result<Self> {
        let words: Vec<_> = encoded.to_vec1::<i64>()?.iter().map(|&word| word as usize).collect();
        let dims = words[2..].get(..words[1]).filter(|dims| fits(dims));
        match (TYPES.get(words[0]), dims) {
            (Some(&dtype), Some(dims)) => Ok(Self { dtype, shape: dims.into() }),
            _ => Err(invalid("the peer has sent something else than a tensor's shape")),
        }
    }

    /// Fails the context unless `peer` has sent this.
    pub fn expect(&self, comm: &CommContext, peer: usize, encoded: &Tensor) -> Result<()> {
        comm.sync_comm_stream().map_err(wrap)?;
        let sent = Self::decode(encoded).inspect_err(|_| comm.abort())?;
        if sent == *self {
            return Ok(());
        }
        Err(unexpected(comm, peer, &sent.to_string(), &self.to_string()))
    }
}

impl std::fmt::Display for Header {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} x {}", self.shape.dims(), self.dtype.as_str())
    }
}

/// Whether a tensor has at most 2^40 elements.
pub(crate) fn fits(dims: &[usize]) -> bool {
    dims.iter().try_fold(1usize, |len, &dim| len.checked_mul(dim)).is_some_and(|len| len <= 1 << 40)
}

/// The `Mismatch` for a message that must not be received. Its sender may wait, so this aborts.
pub(crate) fn unexpected(
    comm: &CommContext,
    peer: usize,
    sent: &str,
    expected: &str,
) -> candle_core::Error {
    comm.abort();
    let [peer, own] = [peer, comm.rank()].map(|rank| comm.world_ranks()[rank]);
    let message = format!(
        "context {:?}: ranks disagree\n  rank {peer} sends {sent}\n  rank {own} expects {expected}",
        comm.key()
    );
    wrap(leancomm::Error::new(ErrorKind::Mismatch, message).with_ranks([peer]))
}
