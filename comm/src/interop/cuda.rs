//! The application's own CUDA streams and memory, by their raw handles.

use std::marker::PhantomData;

use super::raw::{RawMemory, raw_buffer};
use crate::device::Stream;
use crate::types::{Element, Place, Result};

const STREAM: (&str, Place) = ("a CUDA stream", Place::Cuda(0));

impl Stream {
    /// The application's own `CUstream` or `cudaStream_t`, in the primary context of the GPU at
    /// `place`. It may be the legacy or the per-thread default stream.
    ///
    /// # Safety
    ///
    /// `raw` is a stream, and is not destroyed while the result or a clone of it is in use.
    pub unsafe fn from_raw_cuda(place: Place, raw: *mut std::ffi::c_void) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::from_raw(STREAM, place, raw) }
    }

    /// The `CUstream` of a CUDA stream, for launching kernels. It is valid while this stream lives.
    pub fn as_raw_cuda(&self) -> Result<*mut std::ffi::c_void> {
        self.as_raw(STREAM)
    }
}

/// GPU memory that something else owns. An operation on it is ordered only on the operation's own
/// stream, with no hazard tracking.
///
/// ```no_run
/// # use leancomm::{CommContext, RawCudaBuffer, ReduceOp, Stream};
/// /// # Safety
/// ///
/// /// As `Stream::from_raw_cuda` and `RawCudaBuffer::new`.
/// unsafe fn sum(comm: &CommContext, stream: *mut std::ffi::c_void, pointer: u64, len: usize) -> leancomm::Result<()> {
///     let stream = unsafe { Stream::from_raw_cuda(comm.place(), stream)? };
///     let mut buffer = unsafe { RawCudaBuffer::<f32>::new(comm.place(), pointer, len)? };
///     comm.on(&stream).allreduce(&mut buffer, ReduceOp::Sum)
/// }
/// ```
pub struct RawCudaBuffer<T: Element> {
    memory: RawMemory,
    element: PhantomData<T>,
}

impl<T: Element> RawCudaBuffer<T> {
    /// The `len` elements at the device address `pointer`.
    ///
    /// # Safety
    ///
    /// The elements are memory of `place`, and stay allocated until every operation on them has
    /// ended on its stream. The caller orders all other work on them against those operations. Two
    /// buffers in one operation are the same or do not overlap.
    pub unsafe fn new(place: Place, pointer: u64, len: usize) -> Result<Self> {
        let memory = RawMemory::new::<T>(("a RawCudaBuffer", Place::Cuda(0)), place, pointer, len)?;
        Ok(Self { memory, element: PhantomData })
    }
}

raw_buffer!(RawCudaBuffer);
