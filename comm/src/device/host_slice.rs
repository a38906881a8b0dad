//! Parts of a host buffer, on which work is queued independently.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use super::buffer::{Buf, BufMut, Readable, Source, Target, Writable};
use super::host::{View, ViewMut};
use crate::os::Process;
use crate::types::{Element, Result};

/// Some elements of a [`HostBuffer`](crate::HostBuffer), for reading. Calls on it only queue their
/// work, which outlives the slice and keeps the buffer's memory alive.
///
/// Work on slices is ordered only where their ranges overlap and one of them writes. A failure
/// poisons only the range that the work was writing.
///
/// ```
/// # use leancomm::{CommContextManager, HostBuffer, Place, ReduceOp};
/// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
/// let mut layers = HostBuffer::from(vec![1.0f32; 2048]);
/// comm.allreduce(&mut layers.slice_mut(1024..)?, ReduceOp::Avg)?;
/// assert_eq!(layers.slice(..1024)?.read()?[0], 1.0); // does not wait for the allreduce
/// assert_eq!(layers.slice(1024..)?.read()?[0], 1.0); // does
/// # Ok::<(), leancomm::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct HostSlice<'a, T: Element> {
    view: View<'a>,
    process: Process,
    element: PhantomData<&'a T>,
}

/// As [`HostSlice`], for writing too.
pub struct HostSliceMut<'a, T: Element> {
    view: ViewMut<'a>,
    process: Process,
    element: PhantomData<&'a mut T>,
}

impl<'a, T: Element> HostSlice<'a, T> {
    pub(super) fn of(view: View<'a>, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self {
            view: view.slice::<T>(range)?,
            process: Process::current(),
            element: PhantomData,
        })
    }

    /// Waits for the queued work that writes these elements and borrows them, or returns that
    /// work's failure.
    pub fn read(&self) -> Result<&'a [T]> {
        self.view()?.read().map(bytemuck::cast_slice)
    }

    /// The elements in `range`, which counts from this slice's start.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        Self::of(self.view()?, range)
    }

    #[inline]
    pub(super) fn view(&self) -> Result<View<'a>> {
        self.process.check().map(|()| self.view)
    }
}

impl<'a, T: Element> HostSliceMut<'a, T> {
    fn around(view: ViewMut<'a>) -> Self {
        Self { view, process: Process::current(), element: PhantomData }
    }

    pub(super) fn of(view: ViewMut<'a>, range: impl RangeBounds<usize>) -> Result<Self> {
        view.slice::<T>(range).map(Self::around)
    }

    pub(super) fn halves(view: ViewMut<'a>, mid: usize) -> Result<(Self, Self)> {
        view.split_at::<T>(mid).map(|(front, back)| (Self::around(front), Self::around(back)))
    }

    /// As [`HostSlice::read`].
    pub fn read(&self) -> Result<&[T]> {
        self.view()?.read().map(bytemuck::cast_slice)
    }

    /// Waits for all queued work on these elements, and borrows them for writing.
    ///
    /// A failure of that work is returned once. The next call succeeds.
    pub fn write(&mut self) -> Result<&mut [T]> {
        self.view_mut()?.write().map(bytemuck::cast_slice_mut)
    }

    /// The elements in `range`, which counts from this slice's start.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<HostSlice<'_, T>> {
        HostSlice::of(self.view()?, range)
    }

    /// As [`slice`](Self::slice), for writing too.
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

    /// As [`split_at_mut`](Self::split_at_mut), with halves that last as long as this slice would
    /// have. So a loop can cut a buffer into any number of slices.
    pub fn into_split_at(self, mid: usize) -> Result<(Self, Self)> {
        self.process.check()?;
        Self::halves(self.view, mid)
    }

    #[inline]
    pub(super) fn view(&self) -> Result<View<'_>> {
        self.process.check().map(|()| self.view.as_view())
    }

    #[inline]
    pub(super) fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        self.process.check().map(|()| self.view.reborrow())
    }
}

macro_rules! readable {
    ($($slice:ident),*) => {$(
        impl<T: Element> $slice<'_, T> {
            /// The number of elements.
            pub fn len(&self) -> usize {
                self.view.len() / size_of::<T>()
            }

            /// Whether there are no elements.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }
        }

        impl<T: Element> fmt::Debug for $slice<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({} x {})", stringify!($slice), self.len(), T::LEANCOMM_TYPE)
            }
        }

        impl<T: Element> Buf for $slice<'_, T> {
            type Element = T;
        }

        impl<T: Element> Readable for $slice<'_, T> {
            fn as_source(&self) -> Result<Source<'_>> {
                self.view().map(Source::Owned)
            }
        }
    )*};
}
readable!(HostSlice, HostSliceMut);

impl<T: Element> BufMut for HostSliceMut<'_, T> {}

impl<T: Element> Writable for HostSliceMut<'_, T> {
    fn as_target(&mut self) -> Result<Target<'_>> {
        self.view_mut().map(Target::Owned)
    }
}
