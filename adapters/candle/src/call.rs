//! An operation that makes a new tensor, as a node of candle's graph.

use std::cell::Cell;

use candle_core::shape::Dim;
use candle_core::{CpuStorage, CustomOp1, DType, Layout, Result, Shape, Tensor};
use leancomm::{Buf, BufMut, CommContext, ReduceOp};

use crate::backward_order::{self, Position, Series, describe};
use crate::error::{invalid, skip, wrap};
use crate::storage::{self, Transfer};
use crate::{bytes, shapes};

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
    dtype: DType,
    /// In each of the call's series. A backward call has none.
    positions: Vec<Position>,
}

/// The op, and whether it has got as far as leancomm.
struct Attempt<'a>(&'a Op, Cell<bool>);

impl Transfer for Attempt<'_> {
    fn run<S: Buf + ?Sized, D: BufMut<Element = S::Element> + ?Sized>(
        &self,
        src: &S,
        dst: &mut D,
    ) -> Result<()> {
        let Op { comm, call, shape, dtype, .. } = self.0;
        let row: usize = shape.dims().iter().skip(1).product();
        let counts = |rows: &[usize]| {
            let count = |rows: &usize| bytes::count(*dtype, rows.saturating_mul(row));
            rows.iter().map(count).collect::<Result<Vec<_>>>()
        };
        let [sent, received] = match call {
            Call::Allgatherv(rows) => [Vec::new(), counts(rows)?],
            Call::Alltoallv([sent, received]) => [counts(sent)?, counts(received)?],
            _ => Default::default(),
        };
        self.1.set(true);
        let outcome = match call {
            Call::Allreduce(op) => comm.allreduce_into(src, dst, *op),
            Call::SumOfPartials => comm.allreduce_into(src, dst, ReduceOp::Sum),
            Call::Allgather | Call::JoinOfShards => comm.allgather(src, dst),
            Call::Allgatherv(_) => comm.allgatherv(src, dst, &received),
            Call::ReduceScatter(op) => comm.reduce_scatter(src, dst, *op),
            Call::Alltoall => comm.alltoall(src, dst),
            Call::Alltoallv(_) => comm.alltoallv(src, &sent, dst, &received),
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
    /// The function that the user has called.
    fn name(&self) -> &'static str {
        match self {
            Self::Allreduce(_) => "allreduce",
            Self::SumOfPartials => "sum_partials",
            Self::Allgather => "allgather",
            Self::JoinOfShards => "join_shards",
            Self::Allgatherv(_) => "allgatherv",
            Self::ReduceScatter(_) => "reduce_scatter",
            Self::Alltoall => "alltoall",
            Self::Alltoallv(_) => "alltoallv",
            Self::Gather(_) => "gather",
            Self::Scatter(_) => "scatter",
            Self::Send(_) => "send",
            Self::Exchange(..) => "sendrecv",
        }
    }

    fn is_message(&self) -> bool {
        matches!(self, Self::Send(_) | Self::Exchange(..))
    }

    /// For a call that has not reached leancomm.
    fn give_up(&self, comm: &CommContext) {
        if !self.is_message() {
            skip(comm);
        }
    }

    /// The series whose order its backward pass checks.
    fn series(&self) -> [Option<Series>; 2] {
        match self {
            Self::Allreduce(_)
            | Self::Allgather
            | Self::ReduceScatter(_)
            | Self::Alltoall
            | Self::Alltoallv(_) => [Some(Series::Collectives), None],
            Self::Exchange(to, from) => [Some(Series::To(*to)), Some(Series::From(*from))],
            Self::SumOfPartials
            | Self::JoinOfShards
            | Self::Allgatherv(_)
            | Self::Gather(_)
            | Self::Scatter(_)
            | Self::Send(_) => [None; 2],
        }
    }

    /// What all ranks must agree on. Where the length along `dim` may differ, it is left out.
    fn describe(&self, tensor: &Tensor, dim: usize) -> String {
        let mut dims: Vec<_> = tensor.dims().iter().map(usize::to_string).collect();
        if matches!(self, Self::Allgatherv(_) | Self::Alltoallv(_) | Self::Scatter(_)) {
            dims[dim] = "_".to_owned();
        }
        let along = if self.has_blocks() { format!(" along {dim}") } else { String::new() };
        format!("{} of [{}] x {}{along}", self.name(), dims.join(", "), tensor.dtype().as_str())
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
        if shapes::fits(&dims) {
            Ok(dims.into())
        } else {
            Err(invalid(format!("a result of the shape {dims:?} has more than 2^40 elements")))
        }
    }

    /// The dimension's number, and the input with that dimension first.
    fn input(&self, comm: &CommContext, tensor: &Tensor, dim: impl Dim) -> Result<(usize, Tensor)> {
        storage::check(comm, tensor)?;
        if matches!(self, Self::Allreduce(_) | Self::SumOfPartials | Self::ReduceScatter(_)) {
            storage::check_reducible(tensor)?;
        }
        let dim = if self.has_blocks() { dim.to_index(tensor.shape(), self.name())? } else { 0 };
        if dim == 0 {
            return Ok((dim, storage::contiguous(tensor)?));
        }
        if bytes::is_packed(tensor.dtype()) {
            let dtype = tensor.dtype().as_str();
            return Err(invalid(format!("a tensor of {dtype} can be cut only along dimension 0")));
        }
        Ok((dim, tensor.transpose(0, dim)?.contiguous()?))
    }

    /// Runs it with its blocks along `dim`.
    pub fn run(self, comm: &CommContext, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
        let mut positions = Vec::new();
        for series in self.series().into_iter().flatten() {
            match tensor.track_op() {
                true => positions.push(Position::next(comm, series)),
                false => backward_order::count(comm, series),
            }
        }
        let (dim, input) = self.input(comm, tensor, dim).inspect_err(|_| self.give_up(comm))?;
        let comm = shapes::handle(comm, || self.describe(tensor, dim));
        let result = self.apply(&comm, &input, positions)?;
        if dim == 0 { Ok(result) } else { result.transpose(0, dim)?.contiguous() }
    }

    /// Runs it as a part of a backward pass.
    pub fn run_backward(self, comm: &CommContext, gradient: &Tensor) -> Result<Tensor> {
        let (_, input) = self.input(comm, gradient, 0).inspect_err(|_| self.give_up(comm))?;
        self.apply(comm, &input, Vec::new())
    }

    fn apply(self, comm: &CommContext, input: &Tensor, positions: Vec<Position>) -> Result<Tensor> {
        let shape = self.result_shape(comm, input).inspect_err(|_| self.give_up(comm))?;
        backward_order::end_run(comm);
        let (comm, dtype) = (comm.clone(), input.dtype());
        input.apply_op1(Op { comm, call: self, shape, dtype, positions })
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

    /// A message has no label, so the backward pass of `sendrecv` first says which call it belongs to.
    fn check_order(&self, [to, from]: [usize; 2], gradient: &Tensor) -> Result<()> {
        let [sent, received] = &self.positions[..] else { return Ok(()) };
        let own = Tensor::new(received.age() as i64, gradient.device())?;
        let theirs = Call::Exchange(from, to).run_backward(&self.comm, &own)?;
        self.comm.sync_comm_stream().map_err(wrap)?;
        let ages = [theirs.to_scalar::<i64>()? as usize, sent.age()];
        if ages[0] == ages[1] {
            return Ok(());
        }
        let [theirs, own] = ages.map(|age| describe("sendrecv", age));
        Err(shapes::unexpected(&self.comm, to, &theirs, &own))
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
        let run = |call: Call| match self.positions.first() {
            Some(own) => call.run_backward(&own.handle(&self.comm, self.call.name()), gradient),
            None => call.run_backward(&self.comm, gradient),
        };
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
            Call::Exchange(to, from) => {
                self.check_order([*to, *from], gradient)?;
                Call::Exchange(*from, *to).run_backward(&self.comm, gradient)
            }
            _ => {
                Err(invalid(format!("this {} has no gradient; detach its input", self.call.name())))
            }
        };
        gradient.map(Some)
    }
}
