//! The operations that make a new tensor.

use std::cell::Cell;

use candle_core::shape::Dim;
use candle_core::{CpuStorage, CustomOp1, Layout, Result, Shape, Tensor};
use leancomm::{Buf, BufMut, CommContext, ReduceOp};

use crate::error::{invalid, skip, wrap};
use crate::storage::{self, Transfer};

/// Blocks lie along the first dimension. Counts are in rows.
#[derive(Clone)]
pub(crate) enum Call {
    Allreduce(ReduceOp),
    /// A sum of which all ranks compute the same loss, so that its gradient needs no other's.
    SumOfPartials,
    Allgather,
    /// Likewise.
    JoinOfShards,
    Allgatherv(Vec<usize>),
    ReduceScatter(ReduceOp),
    Alltoall,
    Alltoallv([Vec<usize>; 2]),
    Gather(usize),
    Scatter(usize),
    Send(usize),
    Exchange(usize, usize),
}

struct Op {
    comm: CommContext,
    call: Call,
    /// Of the result.
    shape: Shape,
}

/// The op, and whether it has got as far as leancomm.
struct Attempt<'a>(&'a Op, Cell<bool>);

impl Transfer for Attempt<'_> {
    fn run<S: Buf + ?Sized, D: BufMut<Element = S::Element> + ?Sized>(
        &self,
        src: &S,
        dst: &mut D,
    ) -> Result<()> {
        let Op { comm, call, shape } = self.0;
        let row: usize = shape.dims().iter().skip(1).product();
        let elements =
            |rows: &[usize]| rows.iter().map(|rows| rows.saturating_mul(row)).collect::<Vec<_>>();
        self.1.set(true);
        let outcome = match call {
            Call::Allreduce(op) => comm.allreduce_into(src, dst, *op),
            Call::SumOfPartials => comm.allreduce_into(src, dst, ReduceOp::Sum),
            Call::Allgather | Call::JoinOfShards => comm.allgather(src, dst),
            Call::Allgatherv(rows) => comm.allgatherv(src, dst, &elements(rows)),
            Call::ReduceScatter(op) => comm.reduce_scatter(src, dst, *op),
            Call::Alltoall => comm.alltoall(src, dst),
            Call::Alltoallv([sent, received]) => {
                comm.alltoallv(src, &elements(sent), dst, &elements(received))
            }
            Call::Gather(root) => comm.gather(src, dst, *root),
            Call::Scatter(root) => comm.scatter(src, dst, *root),
            Call::Send(peer) => comm.send(src, *peer),
            Call::Exchange(to, from) => comm.group().send(src, *to).recv(dst, *from).launch(),
        };
        outcome.map_err(wrap)
    }
}

/// Each rank's share of a dimension.
pub(crate) fn share(comm: &CommContext, len: usize) -> Result<usize> {
    match (comm.size(), len % comm.size()) {
        (size, 0) => Ok(len / size),
        (size, _) => Err(invalid(format!(
            "context {:?}: {size} ranks cannot share a dimension of {len} evenly",
            comm.key()
        ))),
    }
}

impl Call {
    /// For a call that has not reached leancomm.
    fn give_up(&self, comm: &CommContext) {
        if !matches!(self, Self::Send(_) | Self::Exchange(..)) {
            skip(comm);
        }
    }

    fn has_blocks(&self) -> bool {
        !matches!(
            self,
            Self::Allreduce(_) | Self::SumOfPartials | Self::Send(_) | Self::Exchange(..)
        )
    }

    fn result_shape(&self, comm: &CommContext, input: &Tensor) -> Result<Shape> {
        let (mut dims, size) = (input.dims().to_vec(), comm.size());
        let sum =
            |rows: &[usize]| rows.iter().fold(0, |sum: usize, &rows| sum.saturating_add(rows));
        match self {
            Self::Allreduce(_) | Self::SumOfPartials | Self::Exchange(..) => {}
            Self::Send(_) => dims = vec![0],
            Self::Gather(root) if *root != comm.rank() => dims[0] = 0,
            Self::Allgather | Self::JoinOfShards | Self::Gather(_) => dims[0] *= size,
            Self::ReduceScatter(_) => dims[0] = share(comm, dims[0])?,
            Self::Scatter(root) if *root == comm.rank() => dims[0] = share(comm, dims[0])?,
            Self::Scatter(_) => {}
            Self::Alltoall => _ = share(comm, dims[0])?,
            Self::Allgatherv(rows) | Self::Alltoallv([_, rows]) => dims[0] = sum(rows),
        }
        let fits = dims
            .iter()
            .try_fold(1usize, |len, &dim| len.checked_mul(dim))
            .is_some_and(|len| len <= 1 << 40);
        if fits {
            Ok(dims.into())
        } else {
            Err(invalid(format!("a result of the shape {dims:?} has more than 2^40 elements")))
        }
    }

    /// Runs it with its blocks along `dim`.
    pub fn run(self, comm: &CommContext, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
        let prepare = || {
            storage::check(comm, tensor)?;
            let dim = if self.has_blocks() { dim.to_index(tensor.shape(), "leancomm")? } else { 0 };
            let input = if dim == 0 {
                tensor.contiguous()?
            } else {
                tensor.transpose(0, dim)?.contiguous()?
            };
            Ok((dim, self.result_shape(comm, &input)?, input))
        };
        let (dim, shape, input) =
            prepare().inspect_err(|_: &candle_core::Error| self.give_up(comm))?;
        let result = input.apply_op1(Op { comm: comm.clone(), call: self, shape })?;
        if dim == 0 { Ok(result) } else { result.transpose(0, dim)?.contiguous() }
    }
}

impl Op {
    fn attempt<S>(
        &self,
        transfer: impl FnOnce(&Attempt<'_>, usize) -> Result<S>,
    ) -> Result<(S, Shape)> {
        let attempt = Attempt(self, Cell::new(false));
        let result = transfer(&attempt, self.shape.elem_count());
        if !attempt.1.get() {
            self.call.give_up(&self.comm);
        }
        Ok((result?, self.shape.clone()))
    }
}

impl CustomOp1 for Op {
    fn name(&self) -> &'static str {
        "leancomm"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        self.attempt(|attempt, len| storage::transfer_on_cpu(attempt, storage, layout, len))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        storage: &candle_core::CudaStorage,
        layout: &Layout,
    ) -> Result<(candle_core::CudaStorage, Shape)> {
        self.attempt(|attempt, len| storage::transfer_on_gpu(attempt, storage, layout, len))
    }

    fn bwd(&self, input: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        use ReduceOp::{Avg, Sum};
        let run = |call: Call| call.run(&self.comm, gradient, 0);
        let gradient = match &self.call {
            Call::Allreduce(op @ (Sum | Avg)) => run(Call::Allreduce(*op)),
            Call::SumOfPartials => Ok(gradient.clone()),
            Call::Allgather => run(Call::ReduceScatter(Sum)),
            Call::JoinOfShards => {
                gradient.narrow(0, self.comm.rank() * input.dim(0)?, input.dim(0)?)
            }
            Call::ReduceScatter(Sum) => run(Call::Allgather),
            Call::ReduceScatter(Avg) => run(Call::Allgather)? / self.comm.size() as f64,
            Call::Alltoall => run(Call::Alltoall),
            Call::Alltoallv([sent, received]) => {
                run(Call::Alltoallv([received.clone(), sent.clone()]))
            }
            Call::Exchange(to, from) => run(Call::Exchange(*from, *to)),
            _ => Err(invalid(
                "this operation of leancomm has no gradient; detach its input".to_owned(),
            )),
        };
        gradient.map(Some)
    }
}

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

/// Sends the tensor to the next [`recv_in_place`](crate::recv_in_place) from this rank on `peer`, and may wait for that.
pub fn send(comm: &CommContext, tensor: &Tensor, peer: usize) -> Result<()> {
    Call::Send(peer).run(comm, tensor, 0).map(drop)
}

/// Sends the tensor `to` one rank while it receives one like it `from` another, so that a ring of
/// ranks cannot deadlock. It has a gradient.
pub fn sendrecv(comm: &CommContext, tensor: &Tensor, to: usize, from: usize) -> Result<Tensor> {
    Call::Exchange(to, from).run(comm, tensor, 0)
}
