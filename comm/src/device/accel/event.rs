//! Events on an accelerator's stream. The driver's events are pooled, so a warm call creates none.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use super::Device;
use super::device::PooledEvent;
use crate::device::hazards::Recorded;
use crate::os::Backoff;
use crate::types::Result;
use crate::vendor::{EventKind, RawEvent};

/// How long a wait spins. After this, the time that the driver takes to wake a thread is a small
/// part of the wait.
const SPIN: Duration = Duration::from_millis(10);

/// A recorded event: it stands for all the work that was queued on a stream at that time.
#[derive(Clone)]
pub(crate) struct StreamEvent {
    pub(super) pooled: ManuallyDrop<Arc<PooledEvent>>,
    /// The id of that stream.
    pub(super) stream: Option<u64>,
    /// The stream's count of events before and after this event was recorded. Other threads may
    /// have recorded theirs in between.
    pub(super) earlier: u64,
    pub(super) number: u64,
}

impl StreamEvent {
    #[inline]
    pub(super) fn raw(&self) -> RawEvent {
        self.pooled.raw
    }

    pub fn device(&self) -> &'static Device {
        self.pooled.device
    }

    /// Whether a thread, a stream or a future waits for it. Only then does a message's deadline run.
    pub fn is_awaited(&self) -> bool {
        self.pooled.is_followed.load(Relaxed) || self.pooled.futures.load(Relaxed) > 0
    }

    /// Whether the user has asked for it since the last time that this was called.
    pub fn take_poll(&self) -> bool {
        self.pooled.was_polled.swap(false, Relaxed)
    }

    /// The thread must hold the guard from [`beside_captures`](Device::beside_captures).
    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        unsafe { self.device().driver.is_done(self.raw()) }
    }

    /// As `is_done`, but takes the guards itself. A failed GPU runs nothing more, so it counts as
    /// done.
    pub fn query(&self) -> bool {
        let query = || {
            let _guards = (self.device().enter()?, self.device().beside_captures()?);
            self.is_done()
        };
        query().unwrap_or(true)
    }

    /// Blocks until the event is done. A long wait leaves the core free.
    pub fn wait(&self) -> Result<()> {
        self.pooled.is_followed.store(true, Relaxed); // edge: a message's deadline under a sync
        let _beside = self.device().beside_captures()?;
        let is_done = || self.is_done().unwrap_or(true);
        match self.pooled.kind {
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

impl Recorded for StreamEvent {
    #[inline]
    fn covers(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.pooled, &other.pooled)
            || self.stream.is_some() && self.stream == other.stream && self.earlier >= other.number
    }

    /// With a sync, since later work will no longer wait for the event.
    fn has_ended(&self) -> bool {
        self.query() && self.device().enter().and_then(|_entered| self.wait()).is_ok()
    }
}

impl Drop for StreamEvent {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let pooled = unsafe { ManuallyDrop::take(&mut self.pooled) };
        // Cheaper than `Arc::get_mut`, and as good, since there are no weak references.
        if Arc::strong_count(&pooled) == 1 {
            fence(Acquire);
            pooled.keep_as_spare();
        }
    }
}
