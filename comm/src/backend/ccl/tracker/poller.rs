//! Asking the GPU how far a context's operations have come, and waking the thread that does so.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use crate::control::Link;
use crate::device::accel::{Device, Mark};
use crate::os::{Bell, lock};
use crate::types::Result;

/// The events around one operation.
#[derive(Clone)]
pub(crate) struct Marks {
    /// After another context's work, if only the GPU's one order puts the operation behind it.
    pub other_context: Option<Mark>,
    /// Done when the stream has reached the operation.
    pub reached: Mark,
    /// `None` while NCCL is launching it.
    pub done: Option<Mark>,
}

/// How far the operations had come at least, when the GPU was asked.
#[derive(Clone, Copy)]
pub(super) struct GpuProgress {
    pub asked: Instant,
    /// The last that has ended, and the last that its stream has reached.
    pub ended: u64,
    pub started: u64,
    /// The next waits for another context's work.
    pub is_behind_other_context: bool,
}

impl GpuProgress {
    pub fn at(ended: u64) -> Self {
        Self { asked: Instant::now(), ended, started: ended, is_behind_other_context: false }
    }

    /// Asks about the operations up to `last`. `marks` has none for those known to have ended.
    pub fn query(
        self,
        device: &Device,
        last: u64,
        marks: impl Fn(u64) -> Option<Marks>,
    ) -> Result<Self> {
        let mut now = Self::at(self.ended);
        let _guards = (device.enter()?, device.beside_captures()?);
        // The next one first, as mostly it has not ended. Then halving, for a long queue.
        let (mut probe, mut at_most) = (now.ended + 1, last);
        while now.ended < at_most {
            let done = marks(probe).map(|marks| marks.done);
            if done.map_or(Ok(true), |done| done.as_ref().map_or(Ok(false), Mark::is_done))? {
                now.ended = probe;
            } else {
                at_most = probe - 1;
            }
            probe = (now.ended + at_most).div_ceil(2);
        }
        now.started = now.ended.max(self.started);
        if let Some(next) =
            (now.started == now.ended && now.ended < last).then(|| marks(now.ended + 1)).flatten()
        {
            if next.reached.is_done()? {
                now.started += 1;
            } else if let Some(other) = next.other_context {
                now.is_behind_other_context = !other.is_done()?;
            }
        }
        Ok(now)
    }
}

/// What ranks on other hosts need this one to notice promptly.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Awaited {
    Nothing,
    Kernel,
    /// From the peers, about a kernel that has ended here.
    News,
}

/// What a manager's contexts share with its poller's thread.
pub(crate) struct Poller {
    link: Weak<Link>,
    bell: Bell,
    is_wanted: AtomicBool,
    /// When it called the driver, while it is in there.
    in_driver_since: Mutex<Option<Instant>>,
}

impl Poller {
    pub fn new(link: &Arc<Link>) -> Self {
        Self {
            link: Arc::downgrade(link),
            bell: Bell::default(),
            is_wanted: AtomicBool::new(false),
            in_driver_since: Mutex::default(),
        }
    }

    pub fn wake(&self) {
        self.is_wanted.store(true, SeqCst);
        self.bell.ring();
    }

    pub fn begin_round(&self) {
        self.is_wanted.store(false, SeqCst);
    }

    /// Until it is woken, also since the round began.
    pub fn sleep(&self, limit: Duration) {
        self.bell.sleep_unless(|| self.is_wanted.load(SeqCst), limit);
    }

    /// Sleeps until a peer or the network has news for this rank, unless `has_news`.
    pub fn await_news(&self, has_news: impl FnOnce() -> bool, limit: Duration) {
        if let Some(link) = self.link.upgrade() {
            link.await_news(has_news, limit);
        }
    }

    pub(super) fn set_in_driver(&self, is_in: bool) {
        *lock(&self.in_driver_since) = is_in.then(Instant::now);
    }

    pub(super) fn time_in_driver(&self) -> Duration {
        lock(&self.in_driver_since).map_or(Duration::ZERO, |since| since.elapsed())
    }
}
