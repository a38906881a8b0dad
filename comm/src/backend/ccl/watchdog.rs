//! The two threads that watch a manager's GPU contexts while their callers are elsewhere.
//!
//! Any driver call can block while the application is in a free, a module load or a copy, which in
//! turn may wait for a kernel that only an abort will end. So the *watchdog* acts on deaths and
//! deadlines and never calls the driver, and the *poller* queries events with no lock held.

use std::num::NonZero;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::abort::Handles;
use super::tracker::{Awaited, Poller, Tracker};
use crate::control::Endpoint;
use crate::os::lock;
use crate::types::{Error, Result};

const TICK: Duration = Duration::from_millis(10);

/// The tick while a failure waits for the poller's answer.
const QUICK_TICK: Duration = Duration::from_millis(1);

/// Bounds on the poller's pause while other hosts depend on it. The pause is a thousandth of the
/// time since the last progress.
const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

/// Its threads run for as long as any context is watched, which may be longer than the manager.
pub(crate) struct Watchdog {
    watched: Mutex<Vec<Weak<Tracker>>>,
    pub(super) poller: Arc<Poller>,
    /// The contexts that have not been dropped yet.
    contexts: AtomicUsize,
    /// The communicators of dropped contexts, which NCCL is freeing.
    ending: Mutex<Vec<Arc<Handles>>>,
}

impl Watchdog {
    pub fn new(endpoint: &Arc<Endpoint>) -> Arc<Self> {
        let poller = Arc::new(Poller::new(endpoint));
        Arc::new(Self {
            watched: Mutex::default(),
            poller,
            contexts: AtomicUsize::new(0),
            ending: Mutex::default(),
        })
    }

    /// The context must be released in the end, even if this fails.
    pub(super) fn watch(self: &Arc<Self>, tracker: &Arc<Tracker>) -> Result<()> {
        self.contexts.fetch_add(1, AcqRel);
        let mut watched = lock(&self.watched);
        if watched.is_empty() {
            let is_over = Arc::new(AtomicBool::new(false));
            let spawn = |name: &str, run: fn(&Self, &AtomicBool)| {
                let (this, is_over) = (self.clone(), is_over.clone());
                std::thread::Builder::new()
                    .name(name.to_owned())
                    .spawn(move || run(&this, &is_over))
            };
            spawn("leancomm-poll", Self::poll)
                .and_then(|_| spawn("leancomm-watch", Self::run_watchdog))
                .inspect_err(|_| is_over.store(true, Release))
                .map_err(|cause| Error::io("start the watchdog's threads", cause))?;
        }
        watched.push(Arc::downgrade(tracker));
        Ok(())
    }

    /// NCCL takes half a second to free a communicator. So only the last context to be dropped, or
    /// else the manager, waits, and it waits for all communicators at once.
    pub(super) fn release(&self, handles: Option<&Arc<Handles>>) {
        let mut ending = lock(&self.ending);
        ending.retain(|handles| !handles.is_freed());
        ending.extend(handles.cloned());
        drop(ending);
        if self.contexts.fetch_sub(1, AcqRel) == 1 {
            self.linger();
        }
    }

    pub fn linger(&self) {
        let ending = std::mem::take(&mut *lock(&self.ending));
        Handles::linger(&ending);
    }

    fn copy_watched(&self, trackers: &mut Vec<Weak<Tracker>>) {
        trackers.clone_from(&lock(&self.watched));
    }

    fn run_watchdog(&self, is_over: &AtomicBool) {
        let (mut trackers, mut tick) = (Vec::new(), TICK);
        loop {
            std::thread::sleep(std::mem::replace(&mut tick, TICK));
            self.copy_watched(&mut trackers);
            // Keeps only the trackers that have failed or ended, to stop watching them.
            trackers.retain(|tracker| match tracker.upgrade().map(|tracker| tracker.inspect()) {
                Some(Ok(has_pending_failure)) => {
                    tick = if has_pending_failure { QUICK_TICK } else { tick };
                    false
                }
                _ => true,
            });
            let mut watched = lock(&self.watched);
            watched.retain(|tracker| !trackers.iter().any(|gone| gone.ptr_eq(tracker)));
            if watched.is_empty() {
                is_over.store(true, Release);
                return self.poller.wake();
            }
        }
    }

    fn poll(&self, is_over: &AtomicBool) {
        // Linux's default timer slack would double the shortest pause.
        let _ = rustix::thread::set_current_timer_slack(NonZero::new(1000));
        let (mut trackers, mut last_moves, mut moved_at) = (Vec::new(), 0, Instant::now());
        loop {
            self.poller.begin_round();
            if is_over.load(Acquire) {
                return;
            }
            self.copy_watched(&mut trackers);
            let round = || {
                let polled = trackers.iter().filter_map(|tracker| tracker.upgrade()?.poll().ok());
                polled.fold((Awaited::Nothing, 0), |(most, sum), (awaited, moves)| {
                    (most.max(awaited), moves.wrapping_add(sum))
                })
            };
            let (awaited, moves) = round();
            if moves != std::mem::replace(&mut last_moves, moves) {
                moved_at = Instant::now();
            }
            let pause = (moved_at.elapsed() / 1000).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            match awaited {
                Awaited::Nothing => self.poller.sleep(Duration::from_secs(1)),
                Awaited::Kernel => self.poller.sleep(pause),
                Awaited::News => self.poller.await_news(|| round().1 != moves, pause),
            }
        }
    }
}
