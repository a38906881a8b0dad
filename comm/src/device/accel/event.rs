//! Events on an accelerator's stream. The driver's events are pooled, so a warm call creates none.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::position::TrackedEvent;
use super::{Device, SharedEvent};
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
    pub pooled: SharedEvent,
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

    /// Returns the failure of a stuck kernel that the event is behind.
    pub fn check_stuck(&self) -> Result<()> {
        self.device().stuck.check(self.pooled.position())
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
        self.pooled.is_done()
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

    /// Whether `wait` would return at once. It takes the guards itself.
    pub fn is_over(&self) -> bool {
        let is_stuck = || self.device().enter().is_ok_and(|_entered| self.check_stuck().is_err());
        self.query() || self.device().stuck.has_abandoned_kernels() && is_stuck()
    }

    /// Blocks until the event is done, or fails if it is stuck. A long wait leaves the core free.
    pub fn wait(&self) -> Result<()> {
        self.pooled.is_followed.store(true, Relaxed); // edge: a message's deadline under a sync
        let _beside = self.device().beside_captures()?;
        let is_done = || self.is_done().unwrap_or(true);
        match self.pooled.kind {
            _ if self.device().is_tracking_events() => self.poll_unless_stuck()?,
            EventKind::Polled => _ = Backoff::until(Duration::MAX, is_done),
            EventKind::BlockingSync => {
                let start = Instant::now();
                while !is_done() && start.elapsed() < SPIN {
                    std::thread::yield_now();
                }
            }
        }
        self.pooled.synchronize()
    }

    fn poll_unless_stuck(&self) -> Result<()> {
        let (mut backoff, start) = (Backoff::default(), Instant::now());
        self.device().waiters.wake(&self.pooled, Duration::ZERO);
        while !self.is_done()? {
            self.check_stuck()?; // edge: no wait for a stuck kernel
            self.device().stuck.check_long_wait(start.elapsed())?; // edge: a shared hardware queue
            backoff.pause();
        }
        Ok(())
    }
}

impl Recorded for StreamEvent {
    #[inline]
    fn covers(&self, other: &Self) -> bool {
        std::ptr::eq(&*self.pooled, &*other.pooled)
            || self.stream.is_some() && self.stream == other.stream && self.earlier >= other.number
    }

    /// With a sync, since later work will no longer wait for the event.
    fn has_ended(&self) -> bool {
        self.query() && self.device().enter().and_then(|_entered| self.wait()).is_ok()
    }
}
