//! The operations on single tensors.

use std::any::Any;

use burn::tensor::kind::Autodiff;
use burn::tensor::{AsIndex, Shape, Tensor};
use leancomm::{CommContext, Place, ReduceOp, Result};

use crate::error::invalid;
use crate::transfer::{self, Call, Operand};

/// Beyond any memory, and far from where a count of bytes would overflow.
const MAX_ELEMENTS: usize = 1 << 40;

/// One of the user's calls. leancomm's blocks lie along the first dimension, so `dim` is swapped
/// with it on the way in and out.
struct Request<const D: usize, K: Autodiff> {
    call: Call,
    operands: Vec<Operand<K>>,
    /// Of the result, while swapped.
    shape: Shape,
    dim: usize,
}

/// What a call is given, with the dimension of its blocks first.
struct Input<'a, const D: usize, K: Autodiff> {
    comm: &'a CommContext,
    tensor: Tensor<D, K>,
    dim: usize,
}

impl<'a, const D: usize, K: Autodiff + 'static> Input<'a, D, K> {
    fn new(comm: &'a CommContext, tensor: Tensor<D, K>, dim: impl AsIndex) -> Result<Self> {
        let Ok(dim) = dim.try_dim_index(D) else {
            return Err(invalid(
                comm,
                format!("a tensor of {D} dimensions has no dimension {dim:?}"),
            ));
        };
        // It also refuses a quantized tensor, before burn is asked to swap that.
        Operand::<K>::zeros(comm, 0, tensor.dtype(), tensor.device())?;
        Ok(Self { comm, tensor: tensor.swap_dims(0, dim), dim })
    }

    fn rows(&self) -> usize {
        self.tensor.dims()[0]
    }

    /// Each rank's share of the rows.
    fn share(&self) -> Result<usize> {
        let (rows, size) = (self.rows(), self.comm.size());
        if !rows.is_multiple_of(size) {
            let reason = format!("{size} ranks cannot share a dimension of {rows} evenly");
            return Err(invalid(self.comm, reason));
        }
        Ok(rows / size)
    }

    fn elements(&self, rows: usize) -> usize {
        self.tensor.dims()[1..].iter().fold(rows, |len, &dim| len.saturating_mul(dim))
    }

    fn counts(&self, rows: &[usize]) -> Vec<usize> {
        rows.iter().map(|&rows| self.elements(rows)).collect()
    }

    fn check_op(self, op: ReduceOp) -> Result<Self> {
        // Some back ends store truth values as integers, which leancomm would add up.
        if self.tensor.dtype().is_bool() && !matches!(op, ReduceOp::Min | ReduceOp::Max) {
            return Err(invalid(self.comm, "truth values reduce only by Min and Max"));
        }
        Ok(self)
    }

    fn check_untracked(&self) -> Result<()> {
        let float = (&self.tensor as &dyn Any).downcast_ref::<Tensor<D>>();
        if float.is_some_and(Tensor::is_tracked) {
            let reason = "the call has no gradient, but autodiff tracks the tensor; \
                          pass `tensor.without_autodiff()`";
            return Err(invalid(self.comm, reason));
        }
        Ok(())
    }

    fn target(&self, rows: usize) -> Result<(Operand<K>, Shape)> {
        let (mut shape, len) = (self.tensor.shape(), self.elements(rows));
        shape[0] = rows;
        if len > MAX_ELEMENTS {
            return Err(invalid(self.comm, "the result would have more than 2^40 elements"));
        }
        // burn would end the process.
        let bytes =
            if self.comm.place() == Place::Cpu { len * self.tensor.dtype().size() } else { 0 };
        if std::hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(bytes).is_err() {
            return Err(invalid(
                self.comm,
                format!("there is no memory for a result of {bytes} bytes"),
            ));
        }
        Ok((Operand::zeros(self.comm, len, self.tensor.dtype(), self.tensor.device())?, shape))
    }

    /// The call works on the tensor's values.
    fn in_place(self, call: Call) -> Result<Request<D, K>> {
        self.check_untracked()?;
        let (shape, dim) = (self.tensor.shape(), self.dim);
        Ok(Request { call, operands: vec![Operand::of(self.comm, self.tensor)?], shape, dim })
    }

    /// The call reads the tensor, and fills another with this many `rows`.
    fn into_rows(self, rows: usize, call: Call) -> Result<Request<D, K>> {
        let (target, shape) = self.target(rows)?;
        let mut request = self.in_place(call)?;
        request.operands.push(target);
        Ok(Request { shape, ..request })
    }

    /// The call fills a tensor like this one, whose values it does not read.
    fn like(self, call: Call) -> Result<Request<D, K>> {
        let (target, shape) = self.target(self.rows())?;
        let mut operands = vec![target];
        if let Call::Scatter(_) = call {
            operands.insert(0, self.target(0)?.0);
        }
        Ok(Request { call, operands, shape, dim: self.dim })
    }
}

impl<const D: usize, K: Autodiff + 'static> Request<D, K> {
    fn run(self, comm: &CommContext) -> Result<Tensor<D, K>> {
        let flat = transfer::run(comm, &self.call, self.operands)?.remove(0);
        Ok(transfer::unflatten::<D, K>(flat, self.shape).swap_dims(0, self.dim))
    }
}

fn collective<const D: usize, K: Autodiff + 'static>(
    name: &str,
    comm: &CommContext,
    (tensor, dim): (Tensor<D, K>, impl AsIndex),
    request: impl FnOnce(Input<'_, D, K>) -> Result<Request<D, K>>,
) -> Result<Tensor<D, K>> {
    let comm = comm.labelled(name);
    let request = Input::new(&comm, tensor, dim).and_then(request).map_err(|error| {
        // This uses up the call's number, or the peers could take the next call for this one.
        let no_such_root = usize::MAX;
        let _ = comm.broadcast(&mut [0u8; 0], no_such_root);
        leancomm::Error::new(error.kind(), format!("{name}, {error}"))
    })?;
    request.run(&comm)
}

fn sum(rows: &[usize]) -> usize {
    rows.iter().fold(0, |sum, &rows| sum.saturating_add(rows))
}

/// The reduction of all ranks' tensors.
pub fn allreduce<const D: usize, K: Autodiff + 'static>(
    comm: &CommContext,
    tensor: Tensor<D, K>,
    op: ReduceOp,
) -> Result<Tensor<D, K>> {
    collective("leancomm_burn::allreduce", comm, (tensor, 0), |input| {
        input.check_op(op)?.in_place(Call::Allreduce(op))
    })
}

/// On `root`, the reduction of all ranks' tensors. Elsewhere `None`.
pub fn reduce<const D: usize, K: Autodiff + 'static>(
    comm: &CommContext,
    tensor: Tensor<D, K>,
    op: ReduceOp,
    root: usize,
) -> Result<Option<Tensor<D, K>>> {
    let reduced = collective("leancomm_burn::reduce", comm, (tensor, 0), |input| {
        input.check_op(op)?.in_place(Call::Reduce(op, root))
    })?;
    Ok((comm.rank() == root).then_some(reduced))
}

/// The tensor of `root`. Elsewhere `tensor` only gives the shape, the type and the device.
pub fn broadcast<const D: usize, K: Autodiff + 'static>(
    comm: &CommContext,
    tensor: Tensor<D, K>,
    root: usize,
) -> Result<Tensor<D, K>> {
    collective("leancomm_burn::broadcast", comm, (tensor, 0), |input| {
        let call = Call::Broadcast(root);
        if comm.rank() == root { input.in_place(call) } else { input.like(call) }
    })
}

/// All ranks' tensors, joined along `dim`.
pub fn allgather<const D: usize, K: Autodiff + 'static>(
    comm: &CommContext,
    tensor: Tensor<D, K>,
    dim: impl AsIndex,
) -> Result<Tensor<D, K>> {
    collective("leancomm_burn::allgather", comm, (tensor, dim), |input| {
        let rows = input.rows().saturating_mul(comm.size());
        input.into_rows(rows, Call::Allgather)
    })
}

/// As [`allgather`], where that dimension has the length `lens[r]` on rank `r`.
pub fn allgatherv<const D: usize, K: Autodiff + 'static>(
    comm: &CommContext,
    tensor: Tensor<D, K>,
    dim: impl AsIndex,
    lens: &[usize],
) -> Result<Tensor<D, K>> {
    collective("leancomm_burn::allgatherv", comm, (tensor, dim), |input| {
        let call = Call::Allgatherv(input.counts(lens));
        input.into_rows(sum(lens), call)
    })
}

/// This rank's share, along `dim`, of the reduction of all ranks' tensors.
pub fn reduce_scatter<const D: usize, K: Autodiff + 'static>(
    comm: &CommContext,
    tensor: Tensor<D, K>,
    dim: impl AsIndex,
    op: ReduceOp,
) -> Result<Tensor<D, K>> {
    collective("leancomm_burn::reduce_scatter", comm, (tensor, dim), |input| {
        let rows = input.share()?;
        input.check_op(op)?.into_rows(rows, Call::ReduceScatter(op))
    })
}

/// Sends share `r` along `dim` to rank `r`, and joins those from all ranks.
pub fn alltoall<const D: usize, K: Autodiff + 'static>(
    comm: &CommContext,
    tensor: Tensor<D, K>,
    dim: impl AsIndex,
) -> Result<Tensor<D, K>> {
    collective("leancomm_burn::alltoall", comm, (tensor, dim), |input| {
        let rows = input.share()? * comm.size();
        input.into_rows(rows, Call::Alltoall)
    })
}

/// As [`alltoall`], where the share for rank `r` has the length `sent[r]`, and that from it
/// `received[r]`.
pub fn alltoallv<const D: usize, K: Autodiff + 'static>(
    comm: &CommContext,
    tensor: Tensor<D, K>,
    dim: impl AsIndex,
    sent: &[usize],
    received: &[usize],
) -> Result<Tensor<D, K>> {
    collective("leancomm_burn::alltoallv", comm, (tensor, dim), |input| {
        let call = Call::Alltoallv { sent: input.counts(sent), received: input.counts(received) };
        input.into_rows(sum(received), call)
    })
}

/// On `root`, all ranks' tensors joined along `dim`. Elsewhere `None`.
pub fn gather<const D: usize, K: Autodiff + 'static>(
    comm: &CommContext,
    tensor: Tensor<D, K>,
    dim: impl AsIndex,
    root: usize,
) -> Result<Option<Tensor<D, K>>> {
    let is_root = comm.rank() == root;
    let all = collective("leancomm_burn::gather", comm, (tensor, dim), |input| {
        let rows = if is_root { input.rows().saturating_mul(comm.size()) } else { 0 };
        input.into_rows(rows, Call::Gather(root))
    })?;
    Ok(is_root.then_some(all))
}

/// This rank's share, along `dim`, of the tensor on `root`. Elsewhere `tensor` only gives the
/// shape, the type and the device of one share.
pub fn scatter<const D: usize, K: Autodiff + 'static>(
    comm: &CommContext,
    tensor: Tensor<D, K>,
    dim: impl AsIndex,
    root: usize,
) -> Result<Tensor<D, K>> {
    collective("leancomm_burn::scatter", comm, (tensor, dim), |input| {
        if comm.rank() != root {
            return input.like(Call::Scatter(root));
        }
        let rows = input.share()?;
        input.into_rows(rows, Call::Scatter(root))
    })
}

/// Sends the tensor to the next [`recv`] from this rank on `peer`, and may wait for that.
pub fn send<const D: usize, K: Autodiff + 'static>(
    comm: &CommContext,
    tensor: Tensor<D, K>,
    peer: usize,
) -> Result<()> {
    let request = Input::new(comm, tensor, 0)?.in_place(Call::Send(peer))?;
    transfer::run(comm, &request.call, request.operands).map(drop)
}

/// The tensor of the next [`send`] from `peer`. `like` gives the shape, the type and the device.
pub fn recv<const D: usize, K: Autodiff + 'static>(
    comm: &CommContext,
    like: Tensor<D, K>,
    peer: usize,
) -> Result<Tensor<D, K>> {
    Input::new(comm, like, 0)?.like(Call::Recv(peer))?.run(comm)
}

/// Sends the tensor `to` one rank while it receives one like it `from` another, so that a ring of
/// ranks cannot deadlock.
pub fn sendrecv<const D: usize, K: Autodiff + 'static>(
    comm: &CommContext,
    tensor: Tensor<D, K>,
    to: usize,
    from: usize,
) -> Result<Tensor<D, K>> {
    let input = Input::new(comm, tensor, 0)?;
    let rows = input.rows();
    input.into_rows(rows, Call::Sendrecv { to, from })?.run(comm)
}
