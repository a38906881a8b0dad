//! Entering and leaving the part of a model whose weights are split among the ranks.
//!
//! Outside that part all ranks hold the same activations, and compute the same loss. With these
//! functions at its edges, every weight gets the gradient of that one loss.
//!
//! | Layer | Its input | Its output |
//! |---|---|---|
//! | Split by its outputs | [`replicate`] | A shard, or [`join_shards`] |
//! | Split by its inputs | A shard, or [`take_shard`] | [`sum_partials`], and then the bias |

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};
use leancomm::{CommContext, ReduceOp};

use crate::backward_order::{Position, Series};
use crate::call::{Call, share};
use crate::hook::{self, Value};

/// The tensor itself. Its gradient is the sum of all ranks' gradients.
///
/// It is a collective, although only its backward pass communicates: all ranks call it in one order.
pub fn replicate(comm: &CommContext, tensor: &Tensor) -> Result<Tensor> {
    if !tensor.track_op() {
        return Ok(tensor.clone());
    }
    let (comm, position) = (comm.clone(), Position::next(comm, Series::Collectives));
    hook::derived(tensor, Value::copy_of(tensor)?, move |[.., gradient]| {
        Call::Allreduce(ReduceOp::Sum).run_backward(&position.handle(&comm, "replicate"), gradient)
    })
}

/// The sum of all ranks' tensors. The gradient passes through unchanged.
pub fn sum_partials(comm: &CommContext, tensor: &Tensor) -> Result<Tensor> {
    Call::SumOfPartials.run(comm, tensor, 0)
}

/// All ranks' tensors, joined along `dim`. Each rank's gradient is its share of the result's.
pub fn join_shards(comm: &CommContext, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
    Call::JoinOfShards.run(comm, tensor, dim)
}

/// This rank's share along `dim`. The gradient is all ranks' shares of it, joined.
pub fn take_shard(comm: &CommContext, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let dim = dim.to_index(tensor.shape(), "take_shard")?;
    let len = share(comm, tensor.dim(dim)?)?;
    replicate(comm, tensor)?.narrow(dim, comm.rank() * len, len)
}
