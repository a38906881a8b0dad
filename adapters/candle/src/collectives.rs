//! The collectives that make a new tensor.

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};
use leancomm::{CommContext, ReduceOp};

use crate::call::Call;

/// The reduction of all ranks' tensors. `Sum` and `Avg` have gradients.
pub fn allreduce(comm: &CommContext, tensor: &Tensor, op: ReduceOp) -> Result<Tensor> {
    Call::Allreduce(op).run(comm, tensor, 0)
}

/// All ranks' tensors, joined along `dim`. It has a gradient.
pub fn allgather(comm: &CommContext, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
    Call::Allgather.run(comm, tensor, dim)
}

/// As [`allgather`], where that dimension has the length `lens[r]` on rank `r`. It has no gradient.
pub fn allgatherv(
    comm: &CommContext,
    tensor: &Tensor,
    dim: impl Dim,
    lens: &[usize],
) -> Result<Tensor> {
    Call::Allgatherv(lens.to_vec()).run(comm, tensor, dim)
}

/// This rank's share, along `dim`, of the reduction of all ranks' tensors. `Sum` and `Avg` have gradients.
pub fn reduce_scatter(
    comm: &CommContext,
    tensor: &Tensor,
    dim: impl Dim,
    op: ReduceOp,
) -> Result<Tensor> {
    Call::ReduceScatter(op).run(comm, tensor, dim)
}

/// Sends share `r` along `dim` to rank `r`, and joins those from all ranks. It has a gradient.
pub fn alltoall(comm: &CommContext, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
    Call::Alltoall.run(comm, tensor, dim)
}

/// As [`alltoall`], where the share for rank `r` has the length `sent[r]`, and that from it
/// `received[r]`. It has a gradient.
pub fn alltoallv(
    comm: &CommContext,
    tensor: &Tensor,
    dim: impl Dim,
    sent: &[usize],
    received: &[usize],
) -> Result<Tensor> {
    Call::Alltoallv([sent.to_vec(), received.to_vec()]).run(comm, tensor, dim)
}

/// On `root`, all ranks' tensors joined along `dim`. Elsewhere `None`. It has no gradient.
pub fn gather(
    comm: &CommContext,
    tensor: &Tensor,
    dim: impl Dim,
    root: usize,
) -> Result<Option<Tensor>> {
    Call::Gather(root).run(comm, tensor, dim).map(|all| (comm.rank() == root).then_some(all))
}

/// This rank's share, along `dim`, of the tensor on `root`. Elsewhere `tensor` only gives the shape
/// and the type of one share. It has no gradient.
pub fn scatter(comm: &CommContext, tensor: &Tensor, dim: impl Dim, root: usize) -> Result<Tensor> {
    Call::Scatter(root).run(comm, tensor, dim)
}
