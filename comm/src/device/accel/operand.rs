//! GPU memory in an operation.

use super::view::{DeviceView, DeviceViewMut};
use super::{Device, DeviceStream};
use crate::vendor::SliceInUse;

/// One of an operation's buffers.
pub struct DeviceOperand<'a> {
    pub(crate) device: &'static Device,
    pub(crate) pointer: u64,
    pub(crate) bytes: usize,
    pub(crate) tracking: HazardTracking<'a>,
}

/// Who does the hazard tracking for a buffer, and so knows about the other work on it.
pub(crate) enum HazardTracking<'a> {
    /// The application alone.
    Nobody,
    Owned(DeviceView<'a>),
    /// The buffer's own stream.
    Stream(BorrowedSlice<'a>),
}

/// A slice's own stream, and cudarc's guard for the slice's use on that stream.
pub(crate) struct BorrowedSlice<'a> {
    pub home: DeviceStream,
    /// Records cudarc's event when it is dropped, which is after `home` has been ordered behind the
    /// operation.
    pub in_use: Option<SliceInUse<'a>>,
}

impl Drop for BorrowedSlice<'_> {
    fn drop(&mut self) {
        // cudarc leaves its context current.
        let _entered = self.home.device.enter();
        self.in_use = None;
    }
}

impl<'a> DeviceOperand<'a> {
    #[inline]
    pub(crate) fn source(view: DeviceView<'a>) -> Self {
        let (device, pointer, bytes) = (view.memory.device, view.pointer(), view.span.len());
        Self { device, pointer, bytes, tracking: HazardTracking::Owned(view) }
    }

    #[inline]
    pub(crate) fn target(view: DeviceViewMut<'a>) -> Self {
        Self::source(view.into_view())
    }
}
