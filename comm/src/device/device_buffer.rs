//! Buffers on a GPU that need no other crate's types.

#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;

use super::Stream;
use super::accel::{Device, DeviceMemory, DeviceOperand, Keeper};
use super::buffer::{Buf, BufMut, Readable, Source, Target, Writable};
use crate::os::ProcessLocal;
use crate::vocabulary::{Element, Error, MAX_MEMORY_BYTES, Place, Result};

/// GPU memory on which calls only queue their work: the twin of [`HostBuffer`](crate::HostBuffer).
///
/// The work on one buffer runs in the order it was issued, across streams and contexts, and the
/// memory is freed only after it. Access waits for that work and returns its failure, until the
/// whole buffer has been overwritten.
///
/// ```no_run
/// use leancomm::{CommContextManager, DeviceBuffer, ReduceOp};
///
/// let manager = CommContextManager::from_env()?;
/// let comm = manager.create("world", manager.local_cuda_place()?)?;
/// let mut gradients = DeviceBuffer::from_slice(comm.place(), &[1.0f32; 1024])?;
/// comm.allreduce(&mut gradients, ReduceOp::Sum)?;
/// assert_eq!(gradients.to_vec()?[0], comm.size() as f32);
/// # Ok::<(), leancomm::Error>(())
/// ```
pub struct DeviceBuffer<T: Element> {
    memory: ProcessLocal<DeviceMemory>,
    place: Place,
    len: usize,
    element: PhantomData<T>,
}

fn device_at(place: Place) -> Result<&'static Device> {
    match place {
        Place::Cuda(ordinal) => Device::get(ordinal),
        other => {
            Err(Error::invalid(format!("a device buffer cannot be on {other}; use a HostBuffer")))
        }
    }
}

impl<T: Element> DeviceBuffer<T> {
    /// Allocates `len` zeros, 1 TiB at most, on a GPU.
    pub fn zeros(place: Place, len: usize) -> Result<Self> {
        DeviceMemory::zeroed(device_at(place)?, len.saturating_mul(size_of::<T>()))
            .map(Self::around)
    }

    /// Allocates a copy of `elements` on a GPU.
    pub fn from_slice(place: Place, elements: &[T]) -> Result<Self> {
        let mut buffer = Self::zeros(place, elements.len())?;
        buffer.copy_from_slice(elements).map(|()| buffer)
    }

    pub(super) fn around(memory: DeviceMemory) -> Self {
        let (place, len) = (memory.device.place(), memory.bytes / size_of::<T>());
        Self { memory: ProcessLocal::new(memory), place, len, element: PhantomData }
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
        self.place
    }

    /// Waits for the queued work, whatever its outcome, and overwrites all the elements.
    pub fn copy_from_slice(&mut self, elements: &[T]) -> Result<()> {
        self.check_len(elements)?;
        self.memory.get_mut()?.write(bytemuck::cast_slice(elements))
    }

    /// Waits for the queued work and copies all the elements out, or returns that work's failure.
    pub fn copy_to_slice(&self, elements: &mut [T]) -> Result<()> {
        self.check_len(elements)?;
        self.memory.get()?.read(bytemuck::cast_slice_mut(elements))
    }

    /// As [`copy_to_slice`](Self::copy_to_slice), into a new `Vec`.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut elements = bytemuck::allocation::try_zeroed_vec(self.len).map_err(|()| {
            Error::io("allocate a copy of a device buffer", rustix::io::Errno::NOMEM)
        })?;
        self.copy_to_slice(&mut elements).map(|()| elements)
    }

    /// Calls `queue` at once with the buffer's device pointer, and with its GPU current.
    ///
    /// What `queue` puts on `stream`, such as a kernel, runs in order with all other work on the
    /// buffer. The pointer must not be used in any other way. A stream that is capturing a graph is
    /// refused.
    pub fn lend<R>(&mut self, stream: &Stream, queue: impl FnOnce(u64) -> R) -> Result<R> {
        self.memory.get_mut()?.lend(stream.device()?, queue)
    }

    fn check_len(&self, elements: &[T]) -> Result<()> {
        if elements.len() == self.len {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the device buffer has {} elements, but the slice has {}",
            self.len,
            elements.len()
        )))
    }
}

impl<T: Element> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceBuffer({} x {} on {})", self.len, T::LEANCOMM_TYPE, self.place)
    }
}

/// GPU memory that something else owns. An operation on it is ordered on its stream and no further.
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
    /// They are memory of `place`, and stay so until every operation on them has ended on its
    /// stream. The caller orders all other work on them against those operations. Two buffers in
    /// one operation are the same or do not overlap.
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
        Ok(Self { device: device_at(place)?, pointer, len, element: PhantomData })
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

    fn operand(&self) -> Result<DeviceOperand<'_>> {
        let (device, pointer, bytes) = (self.device, self.pointer, self.len * size_of::<T>());
        Ok(DeviceOperand { device, pointer, bytes, keeper: Keeper::Nobody })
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

impl<T: Element> DeviceBuffer<T> {
    fn operand(&self) -> Result<DeviceOperand<'_>> {
        self.memory.get().map(DeviceOperand::owned)
    }
}

macro_rules! device_buffers {
    ($($ty:ident),*) => {$(
        impl<T: Element> Buf for $ty<T> {
            type Element = T;
        }

        impl<T: Element> BufMut for $ty<T> {}

        impl<T: Element> Readable for $ty<T> {
            fn as_source(&self) -> Result<Source<'_>> {
                self.operand().map(Source::Device)
            }
        }

        impl<T: Element> Writable for $ty<T> {
            fn as_target(&mut self) -> Result<Target<'_>> {
                self.operand().map(Target::Device)
            }
        }
    )*};
}
device_buffers!(DeviceBuffer, RawCudaBuffer);
