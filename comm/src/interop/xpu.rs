//! The application's own XPU streams and memory, by their raw handles.

use std::ffi::c_void;
use std::marker::PhantomData;

use super::raw::{RawMemory, raw_buffer};
use crate::device::Stream;
use crate::types::{Element, Place, Result};

const STREAM: (&str, Place) = ("an XPUStream", Place::Xpu(0));

impl Stream {
    /// The application's own `XPUStream` on the XPU at `place`. Null is the default stream.
    ///
    /// # Safety
    ///
    /// `raw` is a stream of that XPU, and is not destroyed while the result or a clone of it is in
    /// use. Nor is it destroyed after a context has failed with an operation on it: BKCL may still
    /// launch that operation.
    pub unsafe fn from_raw_xpu(place: Place, raw: *mut c_void) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::from_raw(STREAM, place, raw) }
    }

    /// The `XPUStream` of a stream on an XPU, for launching kernels. It is valid while this stream
    /// lives.
    pub fn as_raw_xpu(&self) -> Result<*mut c_void> {
        self.as_raw(STREAM)
    }
}

/// XPU memory that something else owns. An operation on it is ordered only on the operation's own
/// stream, with no hazard tracking.
///
/// ```no_run
/// # use leancomm::{CommContext, RawXpuBuffer, ReduceOp, Stream};
/// /// # Safety
/// ///
/// /// As `Stream::from_raw_xpu` and `RawXpuBuffer::new`.
/// unsafe fn sum(comm: &CommContext, stream: *mut std::ffi::c_void, pointer: u64, len: usize) -> leancomm::Result<()> {
///     let stream = unsafe { Stream::from_raw_xpu(comm.place(), stream)? };
///     let mut buffer = unsafe { RawXpuBuffer::<f32>::new(comm.place(), pointer, len)? };
///     comm.on(&stream).allreduce(&mut buffer, ReduceOp::Sum)
/// }
/// ```
pub struct RawXpuBuffer<T: Element> {
    memory: RawMemory,
    element: PhantomData<T>,
}

impl<T: Element> RawXpuBuffer<T> {
    /// The `len` elements at the device address `pointer`.
    ///
    /// # Safety
    ///
    /// The elements are memory of `place`, and stay allocated until every operation on them has
    /// ended on its stream. If an operation fails, they stay allocated and unused for good, as its
    /// kernel may still be running or may start at any time. The caller orders all other work on
    /// them against those operations. Two buffers in one operation are the same or do not overlap.
    pub unsafe fn new(place: Place, pointer: u64, len: usize) -> Result<Self> {
        let memory = RawMemory::new::<T>(("a RawXpuBuffer", Place::Xpu(0)), place, pointer, len)?;
        Ok(Self { memory, element: PhantomData })
    }
}

raw_buffer!(RawXpuBuffer);
