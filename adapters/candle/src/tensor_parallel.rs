//! Entering and leaving the part of a model whose weights are split among the ranks.
//!
//! Outside that part all ranks hold the same activations, and compute the same loss. With these
//! functions at its edges, every weight gets the gradient of that one loss.
//!
//! | Layer | Its input | Its output |
//! |---|---|---|
//! | Split by its outputs | [`replicate`] | A shard, or [`join_shards`] |
//! | Split by its inputs | A shard, or [`take_shard`] | [`sum_partials`], and then the bias |

use candle_core::backend::BackendStorage;
use candle_core::shape::Dim;
use candle_core::{CpuStorage, CudaStorage, CustomOp1, Layout, Result, Shape, Tensor};
use leancomm::{CommContext, ReduceOp};

use crate::collectives::{Call, share};

/// The identity, for a tensor that is all of its storage.
struct Replicate(CommContext);

impl CustomOp1 for Replicate {
    fn name(&self) -> &'static str {
        "leancomm"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        Ok((storage.try_clone(layout)?, layout.shape().clone()))
    }

    fn cuda_fwd(&self, storage: &CudaStorage, layout: &Layout) -> Result<(CudaStorage, Shape)> {
        Ok((storage.try_clone(layout)?, layout.shape().clone()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        crate::allreduce(&self.0, gradient, ReduceOp::Sum).map(Some)
    }
}

/// The tensor itself. Its gradient is the sum of all ranks' gradients.
pub fn replicate(comm: &CommContext, tensor: &Tensor) -> Result<Tensor> {
    if tensor.track_op() {
        tensor.force_contiguous()?.apply_op1(Replicate(comm.clone()))
    } else {
        Ok(tensor.clone())
    }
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
