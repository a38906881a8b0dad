//! Waking the futures of a device's events. One thread polls for all of them, while there are any.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;

use super::DeviceEvent;
use crate::device::host::wake;
use crate::os::{Backoff, Doorbell, lock};
use crate::types::{Error, Result};

struct Pending {
    event: DeviceEvent,
    waker: Waker,
    is_over: AtomicBool,
}

/// A device's pending events.
#[derive(Default)]
pub(super) struct PendingEvents {
    /// Those that the thread has not taken yet. `None` while there is no thread.
    new: Mutex<Option<Vec<Weak<Pending>>>>,
    doorbell: Doorbell,
}

/// A future's request to be woken. Dropping it withdraws the request.
pub(crate) struct PendingEvent(Arc<Pending>);

impl PendingEvent {
    pub(super) fn new(
        event: &DeviceEvent,
        waker: Waker,
        all: &'static PendingEvents,
    ) -> Result<Self> {
        event.recorded.pooled.futures.fetch_add(1, Relaxed);
        let this = Self(Arc::new(Pending { event: event.clone(), waker, is_over: false.into() }));
        let mut new = lock(&all.new);
        if new.is_none() {
            std::thread::Builder::new()
                .name("leancomm-wake".to_owned())
                .spawn(|| all.run())
                .map_err(|cause| Error::io("start a thread for futures", cause))?;
        }
        new.get_or_insert_default().push(Arc::downgrade(&this.0));
        drop(new);
        all.doorbell.ring();
        Ok(this)
    }

    /// Whether the waker has been woken.
    pub fn is_over(&self) -> bool {
        self.0.is_over.load(Acquire)
    }
}

impl Drop for PendingEvent {
    fn drop(&mut self) {
        self.0.event.recorded.pooled.futures.fetch_sub(1, Relaxed); // edge: no deadline after a future
    }
}

impl PendingEvents {
    fn run(&self) {
        let (mut all, mut backoff) = (Vec::new(), Backoff::default());
        loop {
            let mut new = lock(&self.new);
            match new.as_mut() {
                Some(new) if !new.is_empty() => {
                    all.append(new);
                    backoff = Backoff::default();
                }
                _ if all.is_empty() => return *new = None,
                _ => {}
            }
            drop(new);
            all.retain(|pending: &Weak<Pending>| {
                pending.upgrade().is_some_and(|pending| {
                    let is_over = pending.event.has_outcome();
                    if is_over {
                        pending.is_over.store(true, Release);
                        wake(pending.waker.clone());
                    }
                    !is_over
                })
            });
            let has_new = || lock(&self.new).as_ref().is_some_and(|new| !new.is_empty());
            backoff.pause_with(|limit| self.doorbell.sleep_unless(has_new, limit));
        }
    }
}
