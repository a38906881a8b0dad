//! Owned host memory, for overlapping communication with compute.

use std::fmt;
use std::marker::PhantomData;

use super::buffer::{Buf, BufMut, Readable, Source, Target, Writable};
use super::host::Storage;
use crate::os::ProcessLocal;
use crate::types::{Element, Result};

/// Host memory on which calls only queue their work, so that the caller can go on.
///
/// The work on one buffer runs in the order it was issued, across streams and contexts, and keeps
/// the memory alive. Access waits for that work.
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
        self.storage.get()?.read().map(bytemuck::cast_slice)
    }

    /// Waits for the queued work and borrows the elements for writing.
    ///
    /// A failure of that work is returned once. The next call succeeds, so that the buffer can be
    /// refilled.
    pub fn write(&mut self) -> Result<&mut [T]> {
        self.storage()?.write().map(bytemuck::cast_slice_mut)
    }

    /// Waits for the queued work and gives back the `Vec`, or returns that work's failure.
    pub fn into_vec(self) -> Result<Vec<T>> {
        self.storage.into_inner()?.into_vec()
    }

    pub(super) fn storage(&mut self) -> Result<&mut Storage> {
        self.storage.get_mut()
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
        self.storage.get().map(Source::Owned)
    }
}

impl<T: Element> Writable for HostBuffer<T> {
    fn as_target(&mut self) -> Result<Target<'_>> {
        self.storage().map(Target::Owned)
    }
}
