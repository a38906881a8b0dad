//! The application's own CUDA streams and memory, by their raw handles.

use std::fmt;
use std::marker::PhantomData;

use crate::device::accel::{Device, DeviceOperand, DeviceStream, HazardTracking};
use crate::device::{Buf, BufMut, Readable, Source, Stream, Target, Writable, device_for_buffer};
use crate::types::{Element, Error, MAX_MEMORY_BYTES, Place, Result};
use crate::vendor::RawStream;

impl Stream {
    /// The application's own `CUstream` or `cudaStream_t`, in the primary context of the GPU at
    /// `place`. It may be the legacy or the per-thread default stream.
    ///
    /// # Safety
    ///
    /// `raw` is a stream, and is not destroyed while the result or a clone of it is in use.
    pub unsafe fn from_raw_cuda(place: Place, raw: *mut std::ffi::c_void) -> Result<Self> {
        let Place::Cuda(_) = place else {
            return Err(Error::invalid(format!("a CUDA stream cannot be on {place}")));
        };
        // SAFETY: the caller's promise.
        let stream = unsafe {
            DeviceStream::wrap(Device::at(place)?, RawStream(raw.expose_provenance()), None)?
        };
        Ok(Self::on_device(place, Ok(stream)))
    }

    /// The `CUstream` of a CUDA stream, for launching kernels. It is valid while this stream lives.
    pub fn as_raw_cuda(&self) -> Result<*mut std::ffi::c_void> {
        Ok(std::ptr::with_exposed_provenance_mut(self.device()?.raw().0))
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
    device: &'static Device,
    pointer: u64,
    len: usize,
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
        if len > MAX_MEMORY_BYTES / size_of::<T>() {
            return Err(Error::invalid("a device buffer cannot be larger than 1 TiB"));
        }
        if len > 0 && (pointer == 0 || !pointer.is_multiple_of(size_of::<T>() as u64)) {
            return Err(Error::invalid(format!(
                "{pointer:#x} is not an address for {}",
                T::LEANCOMM_TYPE
            )));
        }
        Ok(Self { device: device_for_buffer(place)?, pointer, len, element: PhantomData })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The GPU that has the memory.
    pub fn place(&self) -> Place {
        self.device.place()
    }

    fn operand(&self) -> DeviceOperand<'_> {
        let (device, pointer, bytes) = (self.device, self.pointer, self.len * size_of::<T>());
        DeviceOperand { device, pointer, bytes, tracking: HazardTracking::Nobody }
    }
}

impl<T: Element> fmt::Debug for RawCudaBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "RawCudaBuffer({} x {} at {:#x} on {})",
            self.len,
            T::LEANCOMM_TYPE,
            self.pointer,
            self.device.place()
        )
    }
}

impl<T: Element> Buf for RawCudaBuffer<T> {
    type Element = T;
}

impl<T: Element> BufMut for RawCudaBuffer<T> {}

impl<T: Element> Readable for RawCudaBuffer<T> {
    fn as_source(&self) -> Result<Source<'_>> {
        Ok(Source::Device(self.operand()))
    }
}

impl<T: Element> Writable for RawCudaBuffer<T> {
    fn as_target(&mut self) -> Result<Target<'_>> {
        Ok(Target::Device(self.operand()))
    }
}
