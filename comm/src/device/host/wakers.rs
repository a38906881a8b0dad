//! Whom to wake as a timeline advances: futures, sleeping threads, and messages that wait to start.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use crate::os::{Doorbell, lock};

/// A waker's place: its step, and a number that tells it from the others there.
pub(crate) type WakerKey = (u64, u64);

/// Each waker is woken only at its own *step*, a ticket that is counted from the first.
pub(super) struct Wakers {
    /// The first step that has a waker, or `u64::MAX`.
    first: AtomicU64,
    /// With the count of all that there have been.
    by_step: Mutex<(BTreeMap<WakerKey, Waker>, u64)>,
}

impl Default for Wakers {
    fn default() -> Self {
        Self { first: AtomicU64::new(u64::MAX), by_step: Mutex::default() }
    }
}

impl Wakers {
    pub fn is_empty(&self) -> bool {
        self.first.load(Relaxed) == u64::MAX
    }

    /// The caller must check afterwards whether the step has been reached.
    pub fn add(&self, step: u64, waker: Waker) -> WakerKey {
        let (wakers, count) = &mut *lock(&self.by_step);
        *count += 1;
        wakers.insert((step, *count), waker);
        self.first.fetch_min(step, Relaxed);
        fence(SeqCst);
        (step, *count)
    }

    pub fn remove(&self, key: WakerKey) {
        self.take(|wakers| wakers.remove(&key));
    }

    /// A waker is the user's code, so it is neither run nor dropped under the lock.
    fn take(
        &self,
        choose: impl FnOnce(&mut BTreeMap<WakerKey, Waker>) -> Option<Waker>,
    ) -> Option<Waker> {
        let (wakers, _) = &mut *lock(&self.by_step);
        let taken = choose(wakers);
        self.first.store(wakers.first_key_value().map_or(u64::MAX, |(key, _)| key.0), Relaxed);
        taken
    }

    /// To be called once `step` is published.
    #[inline]
    pub fn wake_up_to(&self, step: u64) {
        // Pairs with the fence in `add`: either its caller sees the step, or we see its waker.
        fence(SeqCst);
        if self.first.load(Relaxed) <= step {
            self.wake(step);
        }
    }

    #[cold]
    fn wake(&self, step: u64) {
        while let Some(waker) = self.take(|wakers| {
            wakers.first_entry().filter(|first| first.key().0 <= step).map(|first| first.remove())
        }) {
            wake(waker);
        }
    }
}

/// A waker's panic must not end one of our threads.
pub(crate) fn wake(waker: Waker) {
    if let Err(payload) = catch_unwind(AssertUnwindSafe(|| waker.wake())) {
        std::mem::forget(payload);
    }
}

/// A thread's own doorbell, so that waking the thread wakes no other.
#[derive(Default)]
pub(super) struct Sleeper(pub Doorbell);

impl Sleeper {
    pub fn current() -> Arc<Self> {
        thread_local!(static OWN: Arc<Sleeper> = Arc::default());
        OWN.try_with(Arc::clone).unwrap_or_default()
    }
}

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        self.0.ring();
    }
}
