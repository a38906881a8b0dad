//! Querying the GPU for the progress of a context's operations, and waking the poller thread.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use crate::control::Endpoint;
use crate::device::accel::{Device, StreamEvent};
use crate::os::{Doorbell, lock};
use crate::types::Result;

/// The events around one operation.
#[derive(Clone)]
pub(crate) struct OperationEvents {
    /// The end of another context's work, if only the GPU's launch order makes this wait for it.
    pub other_context: Option<StreamEvent>,
    /// Done when the stream has reached the operation.
    pub reached: StreamEvent,
    /// `None` while NCCL is launching the operation.
    pub done: Option<StreamEvent>,
}

/// A lower bound on the operations' progress at the time of a query.
#[derive(Clone, Copy)]
pub(super) struct GpuProgress {
    pub asked: Instant,
    /// The last operation that has ended, and the last that its stream has reached.
    pub ended: u64,
    pub started: u64,
    /// The next operation waits for another context's work.
    pub is_behind_other_context: bool,
}

impl GpuProgress {
    pub fn at(ended: u64) -> Self {
        Self { asked: Instant::now(), ended, started: ended, is_behind_other_context: false }
    }

    /// Queries the operations up to `last`. `events` gives no events for those known to have ended.
    pub fn query(
        self,
        device: &Device,
        last: u64,
        events: impl Fn(u64) -> Option<OperationEvents>,
    ) -> Result<Self> {
        let mut now = Self::at(self.ended);
        now.asked -= device.query_lag();
        let _guards = (device.enter()?, device.beside_captures()?);
        // The next operation first, as mostly it has not ended. Then bisection, for a long queue.
        let (mut probe, mut at_most) = (now.ended + 1, last);
        while now.ended < at_most {
            let done = events(probe).map(|events| events.done);
            if done
                .map_or(Ok(true), |done| done.as_ref().map_or(Ok(false), StreamEvent::is_done))?
            {
                now.ended = probe;
            } else {
                at_most = probe - 1;
            }
            probe = (now.ended + at_most).div_ceil(2);
        }
        now.started = now.ended.max(self.started);
        if let Some(next) =
            (now.started == now.ended && now.ended < last).then(|| events(now.ended + 1)).flatten()
        {
            if next.reached.is_done()? {
                now.started += 1;
                return Ok(now);
            }
            next.reached.check_stuck()?; // edge: an operation behind a stuck kernel
            if let Some(other) = next.other_context {
                now.is_behind_other_context = !other.is_done()?;
            }
        }
        Ok(now)
    }
}

/// What ranks on other hosts need this rank to notice promptly.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Awaited {
    Nothing,
    Kernel,
    /// The peers' confirmation of an operation whose kernel has ended here.
    News,
}

/// What a manager's contexts share with its poller's thread.
pub(crate) struct Poller {
    endpoint: Weak<Endpoint>,
    doorbell: Doorbell,
    is_wanted: AtomicBool,
    /// When the poller entered the driver, while it is in there.
    in_driver_since: Mutex<Option<Instant>>,
}

impl Poller {
    pub fn new(endpoint: &Arc<Endpoint>) -> Self {
        Self {
            endpoint: Arc::downgrade(endpoint),
            doorbell: Doorbell::default(),
            is_wanted: AtomicBool::new(false),
            in_driver_since: Mutex::default(),
        }
    }

    pub fn wake(&self) {
        self.is_wanted.store(true, SeqCst);
        self.doorbell.ring();
    }

    pub fn begin_round(&self) {
        self.is_wanted.store(false, SeqCst);
    }

    /// Sleeps until woken. Returns at once if `wake` was called since the round began.
    pub fn sleep(&self, limit: Duration) {
        self.doorbell.sleep_unless(|| self.is_wanted.load(SeqCst), limit);
    }

    /// Sleeps until a local peer rings this rank's doorbell or data arrives, unless `has_news`.
    pub fn await_news(&self, has_news: impl FnOnce() -> bool, limit: Duration) {
        if let Some(endpoint) = self.endpoint.upgrade() {
            endpoint.await_news(has_news, limit);
        }
    }

    pub(super) fn set_in_driver(&self, is_in: bool) {
        *lock(&self.in_driver_since) = is_in.then(Instant::now);
    }

    pub(super) fn time_in_driver(&self) -> Duration {
        lock(&self.in_driver_since).map_or(Duration::ZERO, |since| since.elapsed())
    }
}
