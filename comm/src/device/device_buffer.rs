//! Owned memory on an accelerator.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use super::Stream;
use super::accel::{Device, DeviceMemory, DeviceOperand, DeviceView, DeviceViewMut};
use super::buffer::{Buf, BufMut, Readable, Source, Target, Writable};
use super::device_slice::{DeviceSlice, DeviceSliceMut};
use crate::os::ProcessLocal;
use crate::types::{Element, Error, Place, Result};

/// Memory of a GPU or an XPU, on which calls only queue their work: the device's counterpart of
/// [`HostBuffer`](crate::HostBuffer).
///
/// The work on one buffer runs in the order it was issued, across streams and contexts, and the
/// memory is freed only after that work. Access waits for the work and, if it failed, returns the
/// failure until the whole buffer has been overwritten. For work on parts of it at once, take a
/// [`slice`](Self::slice).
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

fn device_for_buffer(place: Place) -> Result<&'static Device> {
    if place == Place::Cpu {
        return Err(Error::invalid("a device buffer cannot be on cpu; use a HostBuffer"));
    }
    Device::at(place)
}

impl<T: Element> DeviceBuffer<T> {
    /// Allocates `len` zeros, 1 TiB at most, on a device.
    pub fn zeros(place: Place, len: usize) -> Result<Self> {
        DeviceMemory::zeroed(device_for_buffer(place)?, len.saturating_mul(size_of::<T>()))
            .map(Self::around)
    }

    /// Allocates a copy of `elements` on a device.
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

    /// The device that has the memory.
    pub fn place(&self) -> Place {
        self.place
    }

    /// Waits for the queued work, whatever its outcome, and overwrites all the elements.
    pub fn copy_from_slice(&mut self, elements: &[T]) -> Result<()> {
        self.view_mut()?.write(elements)
    }

    /// Waits for the queued work and copies all the elements out, or returns that work's failure.
    pub fn copy_to_slice(&self, elements: &mut [T]) -> Result<()> {
        self.view()?.read(elements)
    }

    /// As [`copy_to_slice`](Self::copy_to_slice), into a new `Vec`.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.view()?.to_vec()
    }

    /// Calls `queue` at once with the buffer's device pointer, and with the buffer's device current.
    ///
    /// What `queue` puts on `stream`, such as a kernel, runs in order with all other work on the
    /// buffer. The pointer must not be used in any other way. A stream that is capturing a graph is
    /// refused.
    pub fn lend<R>(&mut self, stream: &Stream, queue: impl FnOnce(u64) -> R) -> Result<R> {
        self.view_mut()?.lend(stream.device()?, queue)
    }

    /// The elements in `range`, for calls that read them. It waits for nothing.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the range does not lie within the buffer.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<DeviceSlice<'_, T>> {
        DeviceSlice::of(self.view()?, range)
    }

    /// As [`slice`](Self::slice), for calls that write the elements too.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<DeviceSliceMut<'_, T>> {
        DeviceSliceMut::of(self.view_mut()?, range)
    }

    /// The slices `..mid` and `mid..`, for use at the same time.
    pub fn split_at_mut(
        &mut self,
        mid: usize,
    ) -> Result<(DeviceSliceMut<'_, T>, DeviceSliceMut<'_, T>)> {
        DeviceSliceMut::halves(self.view_mut()?, mid)
    }

    #[inline]
    fn view(&self) -> Result<DeviceView<'_>> {
        self.memory.get().map(DeviceMemory::view)
    }

    #[inline]
    fn view_mut(&mut self) -> Result<DeviceViewMut<'_>> {
        self.memory.get_mut().map(DeviceMemory::view_mut)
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
        Ok(Source::Device(DeviceOperand::source(self.view()?)))
    }
}

impl<T: Element> Writable for DeviceBuffer<T> {
    fn as_target(&mut self) -> Result<Target<'_>> {
        Ok(Target::Device(DeviceOperand::target(self.view_mut()?)))
    }
}
