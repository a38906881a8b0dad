//! Borrows of some bytes of owned GPU memory, and access to them from the host.

use std::ops::RangeBounds;

use super::registry::Helper;
use super::{Causes, DeviceMemory, DeviceStream};
use crate::device::hazards::Usage;
use crate::device::span::Span;
use crate::os::lock;
use crate::types::{Error, Result};
use crate::vendor::Copying;

/// A shared borrow.
#[derive(Clone, Copy)]
pub(crate) struct DeviceView<'a> {
    pub memory: &'a DeviceMemory,
    pub(in crate::device) span: Span,
}

/// An exclusive borrow.
pub(crate) struct DeviceViewMut<'a>(DeviceView<'a>);

impl DeviceMemory {
    #[inline]
    pub(crate) fn view(&self) -> DeviceView<'_> {
        DeviceView { memory: self, span: Span::whole(self.bytes) }
    }

    #[inline]
    pub(crate) fn view_mut(&mut self) -> DeviceViewMut<'_> {
        DeviceViewMut(self.view())
    }
}

impl DeviceView<'_> {
    #[inline]
    pub fn span(&self) -> Span {
        self.span
    }

    #[inline]
    pub fn pointer(&self) -> u64 {
        self.memory.pointer + self.span.start as u64
    }

    pub fn slice<T>(self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self { span: self.span.slice::<T>(range)?, ..self })
    }

    fn check_len<T>(&self, elements: &[T]) -> Result<()> {
        let (len, given) = (self.span.len() / size_of::<T>(), elements.len());
        if len == given {
            return Ok(());
        }
        let what = if self.span.is_whole { "device buffer" } else { "device slice" };
        Err(Error::invalid(format!("the {what} has {len} elements, but the slice has {given}")))
    }

    /// Waits for the queued work, and returns the operations that its outcome depends on.
    fn await_work(&self, writes: bool) -> Result<Causes> {
        let (state, mut causes) = (lock(&self.memory.state), Causes::default());
        state.check_usable()?;
        state.add_causes(self.span, &mut causes);
        let earlier = state.earlier(Usage::of(self.span, writes));
        let remote_writes = if writes { state.remote_writes.clone() } else { Causes::default() };
        drop(state);
        earlier.wait()?; // edge: access from the host
        remote_writes.settle()?; // edge: no overwriting of a window that may yet fail
        Ok(causes)
    }

    /// Waits for the queued work and copies the elements out, or returns that work's failure.
    pub fn read<T: bytemuck::Pod>(self, target: &mut [T]) -> Result<()> {
        self.check_len(target)?;
        let _entered = self.memory.device.enter()?;
        self.await_work(false)?.settle()?;
        let to = bytemuck::cast_slice_mut(target);
        // SAFETY: the lengths are equal, and no work that writes can be issued during the borrow.
        unsafe { self.copy(Copying::Download { from: self.pointer(), to }) }
    }

    pub fn to_vec<T: bytemuck::Pod>(self) -> Result<Vec<T>> {
        let len = self.span.len() / size_of::<T>();
        let mut elements = bytemuck::allocation::try_zeroed_vec(len).map_err(|()| {
            Error::io("allocate a copy of a device buffer", rustix::io::Errno::NOMEM)
        })?;
        self.read(&mut elements).map(|()| elements)
    }

    /// Runs a copy to completion, so that the host memory is no longer needed.
    ///
    /// # Safety
    ///
    /// The copy is of this view's bytes, and no work that conflicts with it is queued meanwhile.
    unsafe fn copy(&self, copying: Copying<'_>) -> Result<()> {
        if self.span.len() > 0 {
            let stream = self.memory.device.helper(Helper::Copies)?;
            // SAFETY: the caller's promise.
            unsafe { self.memory.device.driver.copy(copying, stream.raw())? };
            stream.event_or_drain()?.wait()?; // edge: a copy to or from the host
        }
        Ok(())
    }
}

impl<'a> DeviceViewMut<'a> {
    #[inline]
    pub fn as_view(&self) -> DeviceView<'_> {
        self.0
    }

    #[inline]
    pub(super) fn into_view(self) -> DeviceView<'a> {
        self.0
    }

    #[inline]
    pub fn reborrow(&mut self) -> DeviceViewMut<'_> {
        DeviceViewMut(self.0)
    }

    pub fn slice<T>(self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.0.slice::<T>(range).map(Self)
    }

    pub fn split_at<T>(self, mid: usize) -> Result<(Self, Self)> {
        let (front, back) = self.0.span.split_at::<T>(mid)?;
        Ok((Self(DeviceView { span: front, ..self.0 }), Self(DeviceView { span: back, ..self.0 })))
    }

    /// Waits for the queued work and overwrites the elements, which clears any failure of that work.
    pub fn write<T: bytemuck::Pod>(self, source: &[T]) -> Result<()> {
        let view @ DeviceView { memory, span } = self.0;
        view.check_len(source)?;
        let _entered = memory.device.enter()?;
        view.await_work(true)?;
        lock(&memory.state).causes.set(span.to_write(), Causes::default());
        // SAFETY: the lengths are equal, and no work can be issued during the borrow.
        unsafe {
            view.copy(Copying::Upload { from: bytemuck::cast_slice(source), to: view.pointer() })
        }
    }

    /// Lets `queue` put work that uses the bytes on `stream`, in order with their other work.
    pub fn lend<R>(self, stream: &DeviceStream, queue: impl FnOnce(u64) -> R) -> Result<R> {
        let (usage, mut causes) = (Usage::of(self.0.span, true), Causes::default());
        let DeviceMemory { device, state, .. } = self.0.memory;
        if !std::ptr::eq(stream.device, *device) {
            let (memory, stream) = (device.place(), stream.device.place());
            return Err(Error::invalid(format!(
                "memory on {memory} cannot be lent to a stream on {stream}"
            )));
        }
        let _entered = device.enter()?;
        if stream.is_capturing()? {
            return Err(DeviceMemory::not_in_graphs());
        }
        stream.check_stuck()?;
        // Not locked meanwhile, as `queue` may lend another slice of the same buffer.
        let before = lock(state);
        before.add_causes(usage.span, &mut causes);
        before.check_usable().and(causes.so_far())?;
        let earlier = before.earlier(usage);
        drop(before);
        earlier.precede(stream)?; // edge: before lent work
        lock(&stream.causes).merge(&causes);

        // Work that was queued before a panic still needs the memory.
        let outcome =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| queue(self.0.pointer())));
        let _entered_again = device.enter()?;
        let done = stream.event_or_drain()?;
        lock(state).hazards.record(usage, &done); // edge: after lent work
        Ok(outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    }
}
