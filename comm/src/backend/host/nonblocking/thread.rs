//! The thread that moves a manager's open messages while their callers are elsewhere.
//!
//! A thread that sleeps on the rank's doorbell costs each sender a system call, and takes the core of
//! a caller that is polling. So it sleeps there only while someone depends on it, and otherwise
//! looks from time to time.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use crate::control::Endpoint;
use crate::os::{Deadline, Doorbell, lock};
use crate::transport::shm::SPIN;
use crate::types::{Error, Result};

/// Bounds on the pause between two looks, which is a fiftieth of the time since anything has moved.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

/// After a move, the peer is likely to answer within this time.
const ANSWER_TIME: Duration = Duration::from_millis(5);

/// How long a context keeps the thread after its last message.
const LINGER: Duration = Duration::from_millis(200);

/// What a context needs from the thread, from the least to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::backend::host) enum Need {
    Nothing,
    /// Messages are open, and nobody waits for them.
    Open,
    /// A caller has been doing the work.
    Attended,
    Watched,
    /// A send waits for its bytes to leave this host.
    Leaving,
    Moved,
}

pub(in crate::backend::host) trait Tended: Send + Sync {
    /// Does one round of the work, unless a caller is doing it.
    fn tend(&self) -> Need;

    /// Calls `remove` if no message is open, and none can be added meanwhile.
    fn retire(&self, remove: &dyn Fn());
}

/// The thread runs for as long as it has any context.
pub(crate) struct MessageThread {
    endpoint: Weak<Endpoint>,
    /// `None` while there is no thread.
    contexts: Mutex<Option<Vec<Arc<dyn Tended>>>>,
    doorbell: Doorbell,
    is_wanted: AtomicBool,
}

impl MessageThread {
    pub fn new(endpoint: &Arc<Endpoint>) -> Arc<Self> {
        let (contexts, doorbell, is_wanted) = Default::default();
        Arc::new(Self { endpoint: Arc::downgrade(endpoint), contexts, doorbell, is_wanted })
    }

    pub(in crate::backend::host) fn add(self: &Arc<Self>, context: Arc<dyn Tended>) -> Result<()> {
        let mut contexts = lock(&self.contexts);
        if contexts.is_none() {
            let this = self.clone();
            std::thread::Builder::new()
                .name("leancomm-msg".to_owned())
                .spawn(move || this.run())
                .map_err(|cause| Error::io("start a thread for messages", cause))?;
        }
        contexts.get_or_insert_default().push(context);
        Ok(())
    }

    /// Lets go of a context, unless it has open messages.
    pub(in crate::backend::host) fn release(&self, context: &dyn Tended) {
        context.retire(&|| {
            let is_it = |other: &Arc<dyn Tended>| std::ptr::addr_eq(Arc::as_ptr(other), context);
            lock(&self.contexts).iter_mut().for_each(|all| all.retain(|other| !is_it(other)));
        });
    }

    pub fn wake(&self) {
        if !self.is_wanted.swap(true, SeqCst) {
            self.doorbell.ring();
            self.endpoint.upgrade().inspect(|endpoint| endpoint.shm.doorbell().ring());
        }
    }

    /// Copies the list of contexts. Returns `false`, and counts the thread as ended, if it is empty.
    fn copy_contexts(&self, copy: &mut Vec<Arc<dyn Tended>>) -> bool {
        let mut contexts = lock(&self.contexts);
        contexts.take_if(|all| all.is_empty());
        copy.extend(contexts.iter().flatten().cloned());
        contexts.is_some()
    }

    fn run(&self) {
        let (mut contexts, mut moved_at) = (Vec::new(), Instant::now());
        let (mut busy_at, is_wanted) = (moved_at, || self.is_wanted.load(SeqCst));
        while self.copy_contexts(&mut contexts) {
            self.is_wanted.store(false, SeqCst);
            let round =
                || contexts.iter().map(|context| context.tend()).max().unwrap_or(Need::Nothing);
            let (need, now) = (round(), Instant::now());
            let (quiet, mut pause) = (now - moved_at, None);
            let mut await_news = |limit| {
                let has_news = || {
                    let has_moved = round() == Need::Moved;
                    moved_at = if has_moved { now } else { moved_at };
                    has_moved || is_wanted()
                };
                self.endpoint.upgrade().inspect(|endpoint| endpoint.await_news(has_news, limit));
            };
            match need {
                Need::Moved => moved_at = now,
                Need::Open | Need::Watched | Need::Leaving if quiet < SPIN => {
                    std::thread::yield_now()
                }
                Need::Leaving => await_news((quiet / 10).clamp(SPIN / 2, Deadline::TICK)),
                Need::Watched => await_news(Deadline::TICK),
                Need::Open if quiet < ANSWER_TIME => await_news(SHORTEST_PAUSE),
                Need::Attended => (moved_at, pause) = (now - ANSWER_TIME, Some(SHORTEST_PAUSE)),
                Need::Open | Need::Nothing => {
                    pause = Some((quiet / 50).clamp(SHORTEST_PAUSE, LONGEST_PAUSE))
                }
            }
            if need != Need::Nothing {
                busy_at = now;
            } else if now - busy_at > LINGER {
                contexts.iter().for_each(|context| self.release(&**context));
            }
            // So that a context which is removed meanwhile is not dropped on this thread.
            contexts.clear();
            pause.inspect(|&pause| self.doorbell.sleep_unless(is_wanted, pause));
        }
    }
}
