//! Parts of a device buffer, on which work is queued independently.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use super::Stream;
use super::accel::{DeviceOperand, DeviceView, DeviceViewMut};
use super::buffer::{Buf, BufMut, Readable, Source, Target, Writable};
use crate::os::Process;
use crate::types::{Element, Result};

/// Some elements of a [`DeviceBuffer`](crate::DeviceBuffer), for reading. Its work is ordered as
/// that of a [`HostSlice`](crate::HostSlice).
#[derive(Clone, Copy)]
pub struct DeviceSlice<'a, T: Element> {
    view: DeviceView<'a>,
    process: Process,
    element: PhantomData<&'a T>,
}

/// As [`DeviceSlice`], for writing too.
pub struct DeviceSliceMut<'a, T: Element> {
    view: DeviceViewMut<'a>,
    process: Process,
    element: PhantomData<&'a mut T>,
}

impl<'a, T: Element> DeviceSlice<'a, T> {
    pub(super) fn of(view: DeviceView<'a>, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self {
            view: view.slice::<T>(range)?,
            process: Process::current(),
            element: PhantomData,
        })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.view.span().len() / size_of::<T>()
    }

    /// The elements in `range`, which counts from this slice's start.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        Self::of(self.view()?, range)
    }

    #[inline]
    fn view(&self) -> Result<DeviceView<'a>> {
        self.process.check().map(|()| self.view)
    }
}

impl<'a, T: Element> DeviceSliceMut<'a, T> {
    fn around(view: DeviceViewMut<'a>) -> Self {
        Self { view, process: Process::current(), element: PhantomData }
    }

    pub(super) fn of(view: DeviceViewMut<'a>, range: impl RangeBounds<usize>) -> Result<Self> {
        view.slice::<T>(range).map(Self::around)
    }

    pub(super) fn halves(view: DeviceViewMut<'a>, mid: usize) -> Result<(Self, Self)> {
        view.split_at::<T>(mid).map(|(front, back)| (Self::around(front), Self::around(back)))
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.view.as_view().span().len() / size_of::<T>()
    }

    /// Waits for all queued work on these elements, whatever its outcome, and overwrites them.
    pub fn copy_from_slice(&mut self, elements: &[T]) -> Result<()> {
        self.view_mut()?.write(elements)
    }

    /// As [`DeviceBuffer::lend`](crate::DeviceBuffer::lend), with the pointer to the slice's first
    /// element. The work must touch only the slice.
    pub fn lend<R>(&mut self, stream: &Stream, queue: impl FnOnce(u64) -> R) -> Result<R> {
        self.view_mut()?.lend(stream.device()?, queue)
    }

    /// The elements in `range`, which counts from this slice's start.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<DeviceSlice<'_, T>> {
        DeviceSlice::of(self.view()?, range)
    }

    /// As [`slice`](Self::slice), for writing too.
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

    /// As [`HostSliceMut::into_split_at`](crate::HostSliceMut::into_split_at).
    pub fn into_split_at(self, mid: usize) -> Result<(Self, Self)> {
        self.process.check()?;
        Self::halves(self.view, mid)
    }

    #[inline]
    fn view(&self) -> Result<DeviceView<'_>> {
        self.process.check().map(|()| self.view.as_view())
    }

    #[inline]
    fn view_mut(&mut self) -> Result<DeviceViewMut<'_>> {
        self.process.check().map(|()| self.view.reborrow())
    }
}

macro_rules! readable {
    ($($slice:ident),*) => {$(
        impl<T: Element> $slice<'_, T> {
            /// Whether there are no elements.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// Waits for the queued work that writes these elements and copies them out, or returns
            /// that work's failure.
            pub fn copy_to_slice(&self, elements: &mut [T]) -> Result<()> {
                self.view()?.read(elements)
            }

            /// As [`copy_to_slice`](Self::copy_to_slice), into a new `Vec`.
            pub fn to_vec(&self) -> Result<Vec<T>> {
                self.view()?.to_vec()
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
                Ok(Source::Device(DeviceOperand::source(self.view()?)))
            }
        }
    )*};
}
readable!(DeviceSlice, DeviceSliceMut);

impl<T: Element> BufMut for DeviceSliceMut<'_, T> {}

impl<T: Element> Writable for DeviceSliceMut<'_, T> {
    fn as_target(&mut self) -> Result<Target<'_>> {
        Ok(Target::Device(DeviceOperand::target(self.view_mut()?)))
    }
}
