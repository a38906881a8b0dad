//! Events on the CPU, and waiting for them.

use std::cell::RefCell;
use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::task::Waker;
use std::time::Duration;

use smallvec::SmallVec;

use super::wakers::{Sleeper, WakerKey, Wakers};
use crate::device::hazards::Recorded;
use crate::op::Message;
use crate::os::{Counter, Deadline, DeadlineStatus, lock};
use crate::types::{Error, Result};

/// Other timelines' events that some work waits for: mostly a communicator's and two buffers'.
pub(crate) type Dependencies = SmallVec<[StreamPosition; 3]>;

/// The progress of one stream, or of one `isend` or `irecv`, which has a single ticket. Tickets
/// start after [`Counter::ORIGIN`], and complete in order.
pub(super) struct Timeline {
    completed: Counter,
    wakers: Wakers,
    /// The events that the first unfinished ticket is waiting for.
    pub blocked_on: Mutex<SmallVec<[StreamPosition; 1]>>,
    pub message: Option<OpenMessage>,
}

/// What the timeline of an `isend` or `irecv` has in addition.
pub(crate) struct OpenMessage {
    pub message: Message,
    /// It rises with each of the context's messages.
    pub number: u64,
    pub(super) progress: Weak<dyn Progress>,
    pub(super) failure: OnceLock<Error>,
    /// `Progress::watch` has been called, and the message is still being watched.
    pub is_watched: AtomicBool,
    /// It has succeeded, though its event may not say so yet.
    pub has_ended: AtomicBool,
    /// There was earlier work for it to wait for.
    has_dependencies: bool,
}

/// The context that carries messages out, as those who wait for one need it.
pub(crate) trait Progress: Send + Sync {
    /// Moves what can be moved at once, and notices if the message's peer has gone.
    fn poll(&self, message: &StreamPosition);
    /// Works until the message is done, or nothing has moved for a moment.
    fn spin(&self, message: &StreamPosition);
    /// Someone depends on the message now, and leaves the work to the progress thread.
    fn watch(&self, message: &StreamPosition);
    /// The local work that an earlier message waits for, if this message cannot overtake that one.
    fn held_up_by(&self, message: &OpenMessage) -> Option<StreamPosition>;
    /// A caller has been given a message's failure.
    fn note_report(&self);
}

impl OpenMessage {
    pub(super) fn new(
        message: Message,
        number: u64,
        progress: Weak<dyn Progress>,
        has_dependencies: bool,
    ) -> Self {
        let (is_watched, has_ended) = (AtomicBool::new(false), AtomicBool::new(false));
        Self {
            message,
            number,
            progress,
            failure: OnceLock::new(),
            is_watched,
            has_ended,
            has_dependencies,
        }
    }
}

impl Default for Timeline {
    fn default() -> Self {
        Self::new(None)
    }
}

/// Whether one ticket of a timeline comes before another.
pub(super) fn precedes(ticket: u64, other: u64) -> bool {
    (ticket.wrapping_sub(other) as i64) < 0
}

#[inline]
fn step_of(ticket: u64) -> u64 {
    ticket.wrapping_sub(Counter::ORIGIN)
}

impl Timeline {
    #[inline]
    pub fn new(message: Option<OpenMessage>) -> Self {
        let (completed, wakers, blocked_on) = Default::default();
        let timeline = Self { completed, wakers, blocked_on, message };
        timeline.completed.publish(Counter::ORIGIN);
        timeline
    }

    #[inline]
    pub fn has_completed(&self, ticket: u64) -> bool {
        self.completed.has_reached(ticket)
    }

    #[inline]
    pub fn complete(&self, ticket: u64) {
        self.completed.publish(ticket);
        self.wakers.wake_up_to(step_of(ticket));
    }

    /// Runs `wait`, and meanwhile records that this timeline cannot advance before `event` is done.
    pub fn while_blocked_on<R>(&self, position: &StreamPosition, wait: impl FnOnce() -> R) -> R {
        lock(&self.blocked_on).push(position.clone());
        let outcome = wait();
        lock(&self.blocked_on).pop();
        outcome
    }
}

thread_local! {
    /// The timeline whose task this thread is running.
    static RUNNING: RefCell<Option<Arc<Timeline>>> = const { RefCell::new(None) };
}

/// Runs a task of `timeline`, so that the waits within it are known to hold that timeline up.
pub(super) fn as_task_of<R>(timeline: &Arc<Timeline>, task: impl FnOnce() -> R) -> R {
    RUNNING.set(Some(timeline.clone()));
    let outcome = task();
    RUNNING.set(None);
    outcome
}

fn running() -> Option<Arc<Timeline>> {
    RUNNING.try_with(|running| running.borrow().clone()).ok().flatten()
}

/// An event on the CPU: a ticket on a timeline.
#[derive(Clone)]
pub(crate) struct StreamPosition {
    pub(super) timeline: Arc<Timeline>,
    pub(super) ticket: u64,
}

impl Recorded for StreamPosition {
    fn covers(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.timeline, &other.timeline) && !precedes(self.ticket, other.ticket)
    }

    fn has_ended(&self) -> bool {
        self.is_done()
    }
}

impl StreamPosition {
    #[inline]
    pub fn is_done(&self) -> bool {
        self.timeline.has_completed(self.ticket)
    }

    /// `None` on a stream.
    pub fn message(&self) -> Option<&OpenMessage> {
        self.timeline.message.as_ref()
    }

    /// Whether any thread, future or work waits for the event's timeline.
    pub fn is_awaited(&self) -> bool {
        !self.timeline.wakers.is_empty()
    }

    /// Whether a message still waits for earlier work on its stream or its buffer.
    pub fn is_blocked(&self) -> bool {
        if self.message().is_some_and(|open| !open.has_dependencies) {
            return false;
        }
        let mut blocked_on = lock(&self.timeline.blocked_on);
        while blocked_on.last().is_some_and(Self::is_done) {
            blocked_on.pop();
        }
        !blocked_on.is_empty()
    }

    fn progress(&self) -> Option<Arc<dyn Progress>> {
        self.message().filter(|_| !self.is_done())?.progress.upgrade()
    }

    /// As `is_done`, for a user, who may ask again and again and never wait.
    pub fn poll(&self) -> bool {
        self.progress().inspect(|progress| progress.poll(self));
        self.is_done()
    }

    /// Has `waker` woken once the event is done. `None` if it is done already.
    pub fn add_waker(&self, waker: Waker) -> Option<WakerKey> {
        let key = self.timeline.wakers.add(step_of(self.ticket), waker);
        if self.is_done() {
            self.remove_waker(key);
            return None;
        }
        if let Some((open, progress)) = self.message().zip(self.progress())
            && !open.is_watched.swap(true, SeqCst)
        {
            progress.watch(self);
        }
        Some(key)
    }

    pub fn remove_waker(&self, key: WakerKey) {
        self.timeline.wakers.remove(key);
    }

    /// Blocks until the event is done. It fails only within a task that the event itself waits for.
    pub fn wait(&self) -> Result<()> {
        self.wait_at_most(Duration::MAX).map(drop)
    }

    /// As `wait`, but for `timeout` at most. Returns whether the event is done.
    pub fn wait_at_most(&self, timeout: Duration) -> Result<bool> {
        self.progress().inspect(|progress| progress.spin(self));
        if self.is_done() {
            return Ok(true);
        }
        let (sleeper, running) = (Sleeper::current(), running());
        let Some(key) = self.add_waker(sleeper.clone().into()) else { return Ok(true) };
        let has_checks = running.is_some() || timeout != Duration::MAX;
        let (mut deadline, nap) =
            (Deadline::new(timeout), if has_checks { Deadline::TICK } else { LONG_SLEEP });
        let mut wait = || {
            while !self.is_done() && deadline.poll() != DeadlineStatus::GiveUp {
                self.check_cycle()?;
                sleeper.0.sleep_unless(|| self.is_done(), nap);
            }
            Ok(self.is_done())
        };
        let outcome = match &running {
            Some(running) => running.while_blocked_on(self, wait),
            None => wait(),
        };
        self.remove_waker(key);
        outcome
    }

    /// Fails if the event cannot be done before the task that this thread is running returns.
    pub fn check_cycle(&self) -> Result<()> {
        let Some(running) = running() else { return Ok(()) };
        let (mut paths, mut seen) = (vec![(self.clone(), 0)], HashSet::new());
        let mut index = 0;
        while let Some((position, _)) = paths.get(index).cloned() {
            if Arc::ptr_eq(&position.timeline, &running) {
                // Checked from the end: only then is it certain that each timeline is stuck.
                let mut path =
                    std::iter::successors(Some(index), |&at| (at > 0).then(|| paths[at].1));
                if path.all(|at| !paths[at].0.is_done()) {
                    return Err(Error::invalid(
                        "a task cannot wait for its own stream, or for work that waits for it",
                    ));
                }
            } else if !position.is_done() && seen.insert(Arc::as_ptr(&position.timeline)) {
                let earlier = position.message().zip(position.progress());
                let earlier = earlier.and_then(|(open, progress)| progress.held_up_by(open));
                let blocked_on = lock(&position.timeline.blocked_on).clone();
                paths.extend(blocked_on.into_iter().chain(earlier).map(|next| (next, index)));
            }
            index += 1;
        }
        Ok(())
    }
}

const LONG_SLEEP: Duration = Duration::from_secs(60);

/// The last work that was issued on a communicator, whose work runs in order.
#[derive(Clone, Default)]
pub(crate) struct Tail(Option<StreamPosition>);

impl Tail {
    #[inline]
    pub fn is_done(&self) -> bool {
        self.0.as_ref().is_none_or(StreamPosition::is_done)
    }

    /// The last work, unless it is done.
    pub fn pending(&self) -> Option<StreamPosition> {
        self.0.as_ref().filter(|position| !position.is_done()).cloned()
    }

    /// Makes `ticket` the last work, and adds the earlier work if the ticket has to wait for it.
    #[inline]
    pub(super) fn advance(
        &mut self,
        timeline: &Arc<Timeline>,
        ticket: u64,
        dependencies: &mut Dependencies,
    ) {
        match &mut self.0 {
            Some(last) if Arc::ptr_eq(&last.timeline, timeline) => last.ticket = ticket,
            other => {
                let last = other.replace(StreamPosition { timeline: timeline.clone(), ticket });
                if let Some(last) = last.filter(|last| !last.is_done()) {
                    dependencies.push(last);
                }
            }
        }
    }
}
