//! Points in an accelerator's stream: events that are reused, so that a warm call creates none.

use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::fence;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::{Device, DeviceStream};
use crate::os::{Backoff, lock};
use crate::types::Result;
use crate::vendor::{EventKind, RawEvent};

/// After this, the time that the driver takes to wake a thread is a small part of the wait.
const SPIN: Duration = Duration::from_millis(10);

/// By kind.
pub(super) type SpareEvents = [Mutex<Vec<Arc<PooledEvent>>>; 2];

/// It is never destroyed, so that dropping a mark never calls the driver, which may block.
pub(super) struct PooledEvent {
    raw: RawEvent,
    device: &'static Device,
    kind: EventKind,
}

impl PooledEvent {
    #[cold]
    fn create(device: &'static Device, kind: EventKind) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { raw: device.driver.create_event(kind)?, device, kind }))
    }

    #[inline]
    fn keep_as_spare(self: Arc<Self>) {
        lock(&self.device.spare_events[self.kind as usize]).push(self);
    }
}

/// Reached only if the last two marks go at the same moment, or recording has failed.
impl Drop for PooledEvent {
    fn drop(&mut self) {
        Arc::new(Self { ..*self }).keep_as_spare();
    }
}

/// All the work that a stream had at one time.
#[derive(Clone)]
pub(crate) struct Mark {
    event: ManuallyDrop<Arc<PooledEvent>>,
    /// The id of that stream.
    pub(super) stream: Option<u64>,
    /// How many marks the stream had before and after this one was recorded. Other threads may have
    /// recorded theirs in between.
    earlier: u64,
    number: u64,
}

impl Mark {
    #[inline]
    pub(super) fn record(stream: &DeviceStream, kind: EventKind) -> Result<Self> {
        let spare = lock(&stream.device.spare_events[kind as usize]).pop();
        let event = spare.map_or_else(|| PooledEvent::create(stream.device, kind), Ok)?;
        let earlier = stream.marks.load(Acquire);
        // SAFETY: both handles are alive.
        unsafe { stream.device.driver.record(event.raw, stream.raw())? };
        let number = stream.marks.fetch_add(1, AcqRel) + 1;
        Ok(Self { event: ManuallyDrop::new(event), stream: stream.id, earlier, number })
    }

    #[inline]
    pub(super) fn raw(&self) -> RawEvent {
        self.event.raw
    }

    pub fn device(&self) -> &'static Device {
        self.event.device
    }

    /// Whether following this mark is known to follow `other` too.
    #[inline]
    pub fn covers(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.event, &other.event)
            || self.stream.is_some() && self.stream == other.stream && self.earlier >= other.number
    }

    /// The thread must be [beside captures](Device::beside_captures).
    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        unsafe { self.device().driver.is_done(self.raw()) }
    }

    /// As `is_done`, on a thread that is not prepared. A failed GPU has nothing left to do.
    pub fn has_ended(&self) -> bool {
        let query = || {
            let _guards = (self.device().enter()?, self.device().beside_captures()?);
            self.is_done()
        };
        query().unwrap_or(true)
    }

    /// A long wait leaves the core free.
    pub fn wait(&self) -> Result<()> {
        let _beside = self.device().beside_captures()?;
        let is_done = || self.is_done().unwrap_or(true);
        match self.event.kind {
            EventKind::Polled => _ = Backoff::until(Duration::MAX, is_done),
            EventKind::BlockingSync => {
                let start = Instant::now();
                while !is_done() && start.elapsed() < SPIN {
                    std::thread::yield_now();
                }
            }
        }
        // SAFETY: the event is alive.
        unsafe { self.device().driver.synchronize_event(self.raw()) }
    }
}

impl Drop for Mark {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let event = unsafe { ManuallyDrop::take(&mut self.event) };
        // Cheaper than `Arc::get_mut`, and as good, since there are no weak references.
        if Arc::strong_count(&event) == 1 {
            fence(Acquire);
            event.keep_as_spare();
        }
    }
}
