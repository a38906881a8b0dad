//! GPU memory in an operation, and keeping the operation in order with other work on it.

use std::sync::{Arc, MutexGuard};

use super::memory::Hazards;
use super::{Device, DeviceMemory, DeviceStream, Outcomes, StreamEvent};
use crate::os::lock;
use crate::types::{Error, Result};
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
    Owned(&'a DeviceMemory),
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
    pub(crate) fn owned(memory: &'a DeviceMemory) -> Self {
        Self {
            device: memory.device,
            pointer: memory.pointer,
            bytes: memory.bytes,
            tracking: HazardTracking::Owned(memory),
        }
    }

    /// Takes the buffer's hazard guard for one operation on `stream`. Meanwhile no other work can
    /// be issued on an owned buffer.
    #[inline]
    pub(crate) fn guard<'s>(&'s self, stream: &'s DeviceStream) -> HazardGuard<'s> {
        let (hazards, home) = match &self.tracking {
            HazardTracking::Nobody => (None, None),
            HazardTracking::Owned(memory) => (Some(lock(&memory.hazards)), None),
            HazardTracking::Stream(slice) => (None, Some(&slice.home)),
        };
        HazardGuard {
            hazards,
            home: home.filter(|home: &&DeviceStream| home.raw() != stream.raw()),
            stream,
        }
    }
}

pub(crate) struct HazardGuard<'a> {
    hazards: Option<MutexGuard<'a, Hazards>>,
    /// The buffer's own stream, unless the operation is on the same stream.
    pub home: Option<&'a DeviceStream>,
    stream: &'a DeviceStream,
}

impl HazardGuard<'_> {
    /// Returns the failure, if one is known to have poisoned the contents.
    #[inline]
    pub fn check_poison(&self) -> Result<()> {
        self.hazards.as_ref().map_or(Ok(()), |hazards| hazards.causes.so_far())
    }

    #[inline]
    pub fn check_usable(&self) -> Result<()> {
        self.hazards.as_ref().map_or(Ok(()), |hazards| hazards.check_usable())
    }

    /// The event after an owned buffer's work so far.
    #[inline]
    pub fn last_work(&self) -> Option<&StreamEvent> {
        self.hazards.as_ref()?.last.as_ref()
    }

    /// Puts an owned buffer's later work, and its freeing, behind the operation.
    #[inline]
    pub fn end(&mut self, done: &StreamEvent) {
        if let Some(hazards) = &mut self.hazards {
            hazards.last = Some(done.clone()); // edge: before a buffer's later work
        }
    }

    pub fn can_be_leaked(&self) -> bool {
        self.hazards.is_some()
    }

    /// Leaks an owned buffer, for a kernel that may still start at any time. `late_write` is the
    /// kernel's failure, if it writes this buffer.
    pub fn leak(&mut self, late_write: Option<&Error>) {
        if let Some(hazards) = &mut self.hazards {
            hazards.is_leaked = true; // edge: no free under a late kernel
            hazards.late_write = late_write.cloned(); // edge: no use under a late kernel
        }
    }

    /// Records that the stream depends on an operation that only reads this buffer, and on the
    /// operations that the contents come from.
    pub fn only_read(&self, outcomes: &Arc<dyn Outcomes>, operation: u64) {
        let mut on_stream = lock(&self.stream.causes);
        on_stream.add(outcomes, operation);
        self.hazards.iter().for_each(|hazards| on_stream.merge(&hazards.causes));
    }

    /// Records that the contents now come from this operation, and from `source` or the old
    /// contents if the operation has read them. The stream depends on all of those too.
    #[inline]
    pub fn written(
        &mut self,
        outcomes: &Arc<dyn Outcomes>,
        operation: u64,
        source: Option<&Self>,
        was_read: bool,
    ) {
        let inherited =
            source.and_then(|source| source.hazards.as_ref()).map(|hazards| &hazards.causes);
        let mut on_stream = lock(&self.stream.causes);
        on_stream.add(outcomes, operation);
        inherited.inspect(|causes| on_stream.merge(causes));
        if let Some(Hazards { causes, .. }) = self.hazards.as_deref_mut() {
            if was_read {
                on_stream.merge(causes)
            } else {
                causes.clear()
            }
            causes.add(outcomes, operation);
            inherited.inspect(|inherited| causes.merge(inherited));
        }
    }
}
