//! Owned host memory, for overlapping communication with compute.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use super::buffer::{Buf, BufMut, Readable, Source, Target, Writable};
use super::host::{Storage, View, ViewMut};
use super::host_slice::{HostSlice, HostSliceMut};
use crate::os::ProcessLocal;
use crate::types::{Element, Error, MAX_MEMORY_BYTES, Result};

/// Host memory on which calls only queue their work, so that the caller can go on.
///
/// The work on one buffer runs in the order it was issued, across streams and contexts, and keeps
/// the memory alive. Access waits for that work. For work on parts of it at once, take a
/// [`slice`](Self::slice).
///
/// If the work fails, the buffer is poisoned: its contents are unspecified. Later work that would
/// read them is skipped and fails in the same way, until [`write`](Self::write) has returned the
/// failure or an operation has overwritten the whole buffer.
///
/// ```
/// use leancomm::{HostBuffer, Place, Stream};
///
/// let stream = Stream::new(Place::Cpu)?;
/// let mut buffer = HostBuffer::from(vec![1.0f32; 4]);
/// stream.launch_with(&mut buffer, |data| data.fill(2.0))?;
/// assert_eq!(buffer.read()?, [2.0; 4]);
/// # Ok::<(), leancomm::Error>(())
/// ```
pub struct HostBuffer<T: Element> {
    storage: ProcessLocal<Storage>,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> HostBuffer<T> {
    /// The `len` elements at `pointer`, 1 TiB at most, which `owner` keeps alive. Nothing is copied.
    ///
    /// `owner` is dropped once the buffer is dropped and its queued work has ended, on whichever
    /// thread sees that, which may be inside another call. So its `drop` must neither use a context
    /// nor wait for a thread that does. [`into_vec`](Self::into_vec) makes a copy.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, HostBuffer, Place, ReduceOp};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// let mut tensor = std::collections::VecDeque::from(vec![1.0f32; 64]); // another crate's, say
    /// let (pointer, len) = (tensor.make_contiguous().as_mut_ptr(), tensor.len());
    /// // SAFETY: the tensor owns the elements, and is given away.
    /// let mut buffer = unsafe { HostBuffer::from_raw_parts(pointer, len, tensor)? };
    /// comm.allreduce(&mut buffer, ReduceOp::Avg)?;
    /// assert_eq!(buffer.read()?[63], 1.0);
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if there are elements and `pointer` is null or misaligned.
    ///
    /// # Safety
    ///
    /// The elements are initialized, and stay valid until `owner` is dropped, wherever it is moved.
    /// While work on an element is queued, or `read` or `write` has lent it, nothing else writes
    /// it, and if that work or `write` may change it, nothing else reads it. Memory that is
    /// read-only is never borrowed mutably through the buffer.
    #[allow(unsafe_code)]
    pub unsafe fn from_raw_parts(
        pointer: *mut T,
        len: usize,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        if len > MAX_MEMORY_BYTES / size_of::<T>() {
            return Err(Error::invalid("foreign memory cannot be larger than 1 TiB"));
        }
        let pointer = if len == 0 { std::ptr::dangling_mut() } else { pointer };
        if pointer.is_null() || !pointer.is_aligned() {
            let message = format!("{pointer:p} is not an address for {}", T::LEANCOMM_TYPE);
            return Err(Error::invalid(message));
        }
        // SAFETY: the caller's promise.
        let storage = unsafe { Storage::foreign(pointer.cast(), len * size_of::<T>(), owner) };
        Ok(Self { storage: ProcessLocal::new(storage), len, element: PhantomData })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Waits for the queued work and borrows the elements, or returns that work's failure.
    pub fn read(&self) -> Result<&[T]> {
        self.view()?.read().map(bytemuck::cast_slice)
    }

    /// Waits for the queued work and borrows the elements for writing.
    ///
    /// A failure of that work is returned once. The next call succeeds, so that the buffer can be
    /// refilled.
    pub fn write(&mut self) -> Result<&mut [T]> {
        self.view_mut()?.write().map(bytemuck::cast_slice_mut)
    }

    /// Waits for the queued work and gives back the `Vec`, or returns that work's failure.
    pub fn into_vec(self) -> Result<Vec<T>> {
        self.storage.into_inner()?.into_vec()
    }

    /// The elements in `range`, for calls that read them. It waits for nothing.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the range does not lie within the buffer.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<HostSlice<'_, T>> {
        HostSlice::of(self.view()?, range)
    }

    /// As [`slice`](Self::slice), for calls that write the elements too.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<HostSliceMut<'_, T>> {
        HostSliceMut::of(self.view_mut()?, range)
    }

    /// The slices `..mid` and `mid..`, for use at the same time.
    pub fn split_at_mut(
        &mut self,
        mid: usize,
    ) -> Result<(HostSliceMut<'_, T>, HostSliceMut<'_, T>)> {
        HostSliceMut::halves(self.view_mut()?, mid)
    }

    #[inline]
    pub(super) fn view(&self) -> Result<View<'_>> {
        self.storage.get().map(Storage::view)
    }

    #[inline]
    pub(super) fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        self.storage.get_mut().map(Storage::view_mut)
    }
}

/// Takes over the `Vec` without copying it.
impl<T: Element> From<Vec<T>> for HostBuffer<T> {
    fn from(elements: Vec<T>) -> Self {
        let len = elements.len();
        Self { storage: ProcessLocal::new(Storage::new(elements)), len, element: PhantomData }
    }
}

impl<T: Element> fmt::Debug for HostBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostBuffer({} x {})", self.len, T::LEANCOMM_TYPE)
    }
}

impl<T: Element> Buf for HostBuffer<T> {
    type Element = T;
}

impl<T: Element> BufMut for HostBuffer<T> {}

impl<T: Element> Readable for HostBuffer<T> {
    fn as_source(&self) -> Result<Source<'_>> {
        self.view().map(Source::Owned)
    }
}

impl<T: Element> Writable for HostBuffer<T> {
    fn as_target(&mut self) -> Result<Target<'_>> {
        self.view_mut().map(Target::Owned)
    }
}
