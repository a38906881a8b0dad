//! Events on a CPU stream, and waiting for them.

use std::cell::RefCell;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::os::{Counter, Deadline, DeadlineStatus, Doorbell, lock};
use crate::types::{Error, Result};

/// The progress of one stream. Tickets start after [`Counter::ORIGIN`], and complete in order.
pub(super) struct Timeline {
    completed: Counter,
    doorbell: Doorbell,
    /// The event that the first unfinished ticket is waiting for, if any.
    blocked_on: Mutex<Option<StreamPosition>>,
}

impl Default for Timeline {
    fn default() -> Self {
        let timeline = Self {
            completed: Counter::default(),
            doorbell: Doorbell::default(),
            blocked_on: Mutex::default(),
        };
        timeline.completed.publish(Counter::ORIGIN);
        timeline.doorbell.reset();
        timeline
    }
}

/// Whether one ticket of a timeline comes before another.
pub(super) fn precedes(ticket: u64, other: u64) -> bool {
    (ticket.wrapping_sub(other) as i64) < 0
}

impl Timeline {
    #[inline]
    pub fn has_completed(&self, ticket: u64) -> bool {
        self.completed.has_reached(ticket)
    }

    #[inline]
    pub fn complete(&self, ticket: u64) {
        self.completed.publish(ticket);
        self.doorbell.ring();
    }

    /// Runs `wait`, and meanwhile records that this timeline cannot advance before `event` is done.
    pub fn while_blocked_on<R>(&self, position: &StreamPosition, wait: impl FnOnce() -> R) -> R {
        *lock(&self.blocked_on) = Some(position.clone());
        let outcome = wait();
        *lock(&self.blocked_on) = None;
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

/// An event on a CPU stream: a ticket on a timeline.
#[derive(Clone)]
pub(crate) struct StreamPosition {
    pub(super) timeline: Arc<Timeline>,
    pub(super) ticket: u64,
}

impl StreamPosition {
    #[inline]
    pub fn is_done(&self) -> bool {
        self.timeline.has_completed(self.ticket)
    }

    /// Blocks until the event is done. It fails only within a task that the event itself waits for.
    pub fn wait(&self) -> Result<()> {
        self.wait_until(|| false).map(drop)
    }

    /// As `wait`, but for `timeout` at most. Returns whether the event is done.
    pub fn wait_at_most(&self, timeout: Duration) -> Result<bool> {
        let mut deadline = Deadline::new(timeout);
        self.wait_until(|| deadline.poll() == DeadlineStatus::GiveUp)
    }

    fn wait_until(&self, mut gives_up: impl FnMut() -> bool) -> Result<bool> {
        if self.is_done() {
            return Ok(true);
        }
        let running = RUNNING.try_with(|running| running.borrow().clone()).ok().flatten();
        let mut wait = || {
            while !self.is_done() && !gives_up() {
                if running.as_ref().is_some_and(|running| self.depends_on(running, LONGEST_CHAIN)) {
                    return Err(Error::invalid(
                        "a task cannot wait for its own stream, or for work that waits for it",
                    ));
                }
                self.timeline.doorbell.sleep_unless(|| self.is_done(), Deadline::TICK);
            }
            Ok(self.is_done())
        };
        match &running {
            Some(running) => running.while_blocked_on(self, wait),
            None => wait(),
        }
    }

    /// Whether the event cannot be done before the running task of `timeline` returns.
    fn depends_on(&self, timeline: &Arc<Timeline>, hops: usize) -> bool {
        let held_up = Arc::ptr_eq(&self.timeline, timeline) || {
            let next = lock(&self.timeline.blocked_on).clone();
            hops > 0 && next.is_some_and(|next| next.depends_on(timeline, hops - 1))
        };
        // Checked last: only now is it certain that the event's timeline is stuck.
        held_up && !self.is_done()
    }
}

/// Bounds the walk along waiting streams, in case it runs into a cycle of other streams.
const LONGEST_CHAIN: usize = 256;

/// The last work that was issued on a communicator or a buffer, whose work runs in order.
#[derive(Clone, Default)]
pub(crate) struct Tail(Option<StreamPosition>);

/// The tails that one piece of work waits for and then advances.
pub(super) type Tails<'a> = [Option<&'a mut Tail>];

impl Tail {
    pub(super) fn at(position: StreamPosition) -> Self {
        Self(Some(position))
    }

    /// The last work, unless it is done.
    pub fn pending(&self) -> Option<StreamPosition> {
        self.0.as_ref().filter(|position| !position.is_done()).cloned()
    }

    /// Makes `ticket` the last work. Returns the earlier work, if the ticket has to wait for it.
    #[inline]
    pub(super) fn advance(
        &mut self,
        timeline: &Arc<Timeline>,
        ticket: u64,
    ) -> Option<StreamPosition> {
        match &mut self.0 {
            Some(last) if Arc::ptr_eq(&last.timeline, timeline) => {
                last.ticket = ticket;
                None
            }
            other => other
                .replace(StreamPosition { timeline: timeline.clone(), ticket })
                .filter(|last| !last.is_done()),
        }
    }
}
