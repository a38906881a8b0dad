//! The operations of one call, on memory that PyTorch owns.

use std::ops::{Deref, DerefMut};
use std::ptr::{NonNull, with_exposed_provenance_mut};
use std::sync::Arc;

use leancomm::{
    Buf, BufMut, CommContext, DataType, Group, HostBuffer, Place, RawCudaBuffer, ReduceOp, Result,
    Typed,
};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::error::invalid;

/// An address, a number of bytes, and PyTorch's name of the type that they travel as.
///
/// The Python side vouches that the bytes are a tensor's, which lives until the call has ended or as
/// long as the call's owner does, and that no span that a call may write overlaps another of its spans.
#[derive(FromPyObject)]
pub struct Span(usize, usize, PyBackedStr);

/// Its kind, source and target, its op, its root or peer, and the bytes for and from each rank.
#[derive(FromPyObject)]
pub struct Step(PyBackedStr, Span, Span, PyBackedStr, usize, Option<[Vec<usize>; 2]>);

impl Span {
    fn data_type(&self) -> Result<DataType> {
        Ok(match &*self.2 {
            "bool" => DataType::Bool,
            "int8" => DataType::I8,
            "int16" => DataType::I16,
            "int32" => DataType::I32,
            "int64" => DataType::I64,
            "uint8" => DataType::U8,
            "uint16" => DataType::U16,
            "uint32" => DataType::U32,
            "uint64" => DataType::U64,
            "float8_e4m3fn" => DataType::F8E4M3,
            "float8_e5m2" => DataType::F8E5M2,
            "bfloat16" => DataType::Bf16,
            "float16" => DataType::F16,
            "float32" => DataType::F32,
            "float64" => DataType::F64,
            other => return Err(invalid(format!("there is no type {other}"))),
        })
    }

    /// An empty tensor's address is null.
    fn pointer(&self) -> *mut u8 {
        if self.1 == 0 { NonNull::dangling().as_ptr() } else { with_exposed_provenance_mut(self.0) }
    }

    pub fn source<M: Memory>(&self, memory: &M) -> Result<Typed<M::Source>> {
        Typed::new(memory.source(self)?, self.data_type()?)
    }

    pub fn target<M: Memory>(&self, memory: &M) -> Result<Typed<M::Target>> {
        Typed::new(memory.target(self)?, self.data_type()?)
    }
}

/// A kind of buffer, which decides whether a call blocks.
pub trait Memory {
    type Source: Deref<Target: Buf<Element = u8>>;
    type Target: DerefMut<Target: BufMut<Element = u8>>;

    fn source(&self, span: &Span) -> Result<Self::Source>;
    fn target(&self, span: &Span) -> Result<Self::Target>;
}

/// A call on it runs on the caller's thread.
pub struct Borrowed;

impl Memory for Borrowed {
    type Source = &'static [u8];
    type Target = &'static mut [u8];

    fn source(&self, span: &Span) -> Result<Self::Source> {
        // SAFETY: see `Span`. The slice is dropped when the call has ended.
        Ok(unsafe { std::slice::from_raw_parts(span.pointer(), span.1) })
    }

    fn target(&self, span: &Span) -> Result<Self::Target> {
        // SAFETY: as above.
        Ok(unsafe { std::slice::from_raw_parts_mut(span.pointer(), span.1) })
    }
}

/// A call on it is queued, and keeps the owner of its tensors alive.
pub struct Owned(pub Arc<Py<PyAny>>);

impl Memory for Owned {
    type Source = Box<HostBuffer<u8>>;
    type Target = Self::Source;

    fn source(&self, span: &Span) -> Result<Self::Source> {
        // SAFETY: see `Span`. PyTorch's users leave a tensor alone until they have waited for it.
        unsafe { HostBuffer::from_raw_parts(span.pointer(), span.1, self.0.clone()) }.map(Box::new)
    }

    fn target(&self, span: &Span) -> Result<Self::Target> {
        self.source(span)
    }
}

pub struct OnGpu(pub Place);

impl Memory for OnGpu {
    type Source = Box<RawCudaBuffer<u8>>;
    type Target = Self::Source;

    fn source(&self, span: &Span) -> Result<Self::Source> {
        // SAFETY: see `Span`. PyTorch's allocator reuses the memory only after the call's stream.
        unsafe { RawCudaBuffer::new(self.0, span.0 as u64, span.1) }.map(Box::new)
    }

    fn target(&self, span: &Span) -> Result<Self::Target> {
        self.source(span)
    }
}

/// A step with its buffers.
struct Ready<'a, M: Memory> {
    step: &'a Step,
    source: Typed<M::Source>,
    target: Typed<M::Target>,
    /// In elements.
    counts: [Vec<usize>; 2],
}

impl<'a, M: Memory> Ready<'a, M> {
    fn new(step: &'a Step, memory: &M) -> Result<Self> {
        let Step(_, source, target, _, _, counts) = step;
        let unit = target.data_type()?.bytes();
        let elements = |bytes: &Vec<usize>| bytes.iter().map(|bytes| bytes / unit).collect();
        let counts = counts.as_ref().map(|both| both.each_ref().map(elements)).unwrap_or_default();
        Ok(Self { step, source: source.source(memory)?, target: target.target(memory)?, counts })
    }

    fn add_to<'g>(&'g mut self, group: Group<'g>) -> Result<Group<'g>> {
        let Self { step: Step(kind, _, _, op, peer, _), source, target, counts } = self;
        let op = match &**op {
            "SUM" => ReduceOp::Sum,
            "AVG" => ReduceOp::Avg,
            "PRODUCT" => ReduceOp::Prod,
            "MIN" => ReduceOp::Min,
            "MAX" => ReduceOp::Max,
            "BAND" => ReduceOp::BitAnd,
            "BOR" => ReduceOp::BitOr,
            "BXOR" => ReduceOp::BitXor,
            other => return Err(invalid(format!("there is no op {other}"))),
        };
        Ok(match &**kind {
            "allreduce" => group.allreduce(target, op),
            "broadcast" => group.broadcast(target, *peer),
            "reduce" => group.reduce(target, op, *peer),
            "allgather" => group.allgather(source, target),
            "allgather_in_place" => group.allgather_in_place(target),
            "reduce_scatter" => group.reduce_scatter(source, target, op),
            "alltoall" => group.alltoall(source, target),
            "alltoallv" => group.alltoallv(source, &counts[0], target, &counts[1]),
            "gather" => group.gather(source, target, *peer),
            "send" => group.send(source, *peer),
            "recv" => group.recv(target, *peer),
            other => return Err(invalid(format!("there is no operation {other}"))),
        })
    }
}

/// Uses up the number of a collective that has been refused before it reached the context.
pub fn skip(comm: &CommContext) {
    let no_such_root = usize::MAX;
    let _ = comm.broadcast(&mut [0u8; 0], no_such_root);
}

/// Launches the steps as one group.
pub fn launch<M: Memory>(comm: &CommContext, steps: &[Step], memory: &M) -> Result<()> {
    let has_collective = || steps.iter().any(|step| !["send", "recv"].contains(&&*step.0));
    let refused = |_: &_| _ = has_collective().then(|| skip(comm));
    let ready: Result<Vec<_>> = steps.iter().map(|step| Ready::new(step, memory)).collect();
    let mut ready = ready.inspect_err(refused)?;
    let group = ready.iter_mut().try_fold(comm.group(), |group, step| step.add_to(group));
    group.inspect_err(refused)?.launch()
}
