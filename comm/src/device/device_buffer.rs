//! Owned memory on an accelerator.

use std::fmt;
use std::marker::PhantomData;

use super::Stream;
use super::accel::{Device, DeviceMemory, DeviceOperand};
use super::buffer::{Buf, BufMut, Readable, Source, Target, Writable};
use crate::os::ProcessLocal;
use crate::types::{Element, Error, Place, Result};

/// GPU memory on which calls only queue their work: the GPU counterpart of
/// [`HostBuffer`](crate::HostBuffer).
///
/// The work on one buffer runs in the order it was issued, across streams and contexts, and the
/// memory is freed only after that work. Access waits for the work and, if it failed, returns the
/// failure until the whole buffer has been overwritten.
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

pub(crate) fn device_for_buffer(place: Place) -> Result<&'static Device> {
    if place == Place::Cpu {
        return Err(Error::invalid("a device buffer cannot be on cpu; use a HostBuffer"));
    }
    Device::at(place)
}

impl<T: Element> DeviceBuffer<T> {
    /// Allocates `len` zeros, 1 TiB at most, on a GPU.
    pub fn zeros(place: Place, len: usize) -> Result<Self> {
        DeviceMemory::zeroed(device_for_buffer(place)?, len.saturating_mul(size_of::<T>()))
            .map(Self::around)
    }

    /// Allocates a copy of `elements` on a GPU.
    pub fn from_slice(place: Place, elements: &[T]) -> Result<Self> {
        let mut buffer = Self::zeros(place, elements.len())?;
        buffer.copy_from_slice(elements).map(|()| buffer)
    }

    pub(crate) fn around(memory: DeviceMemory) -> Self {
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

    /// Calls `queue` at once with the buffer's device pointer, and with the buffer's GPU current.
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

impl<T: Element> Buf for DeviceBuffer<T> {
    type Element = T;
}

impl<T: Element> BufMut for DeviceBuffer<T> {}

impl<T: Element> Readable for DeviceBuffer<T> {
    fn as_source(&self) -> Result<Source<'_>> {
        Ok(Source::Device(DeviceOperand::owned(self.memory.get()?)))
    }
}

impl<T: Element> Writable for DeviceBuffer<T> {
    fn as_target(&mut self) -> Result<Target<'_>> {
        Ok(Target::Device(DeviceOperand::owned(self.memory.get()?)))
    }
}
