//! Kernels that outlive their context's failure, where the vendor's abort is missing or unproven.
//!
//! Such a kernel may wait for a dead peer for ever. Once it has run for a grace period it counts as
//! *stuck*, and so does all that is queued behind it, on any stream. A wait for stuck work returns
//! the context's error. If the kernel ends after all, nothing is stuck any longer.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::position::{Position, TrackedEvent};
use crate::os::{Backoff, lock};
use crate::types::{Error, Result};
use crate::vendor::RawStream;

/// How long a kernel may run before it counts as stuck, after an abort and without one.
const GRACE_AFTER_ABORT: Duration = Duration::from_secs(5);
const GRACE: Duration = Duration::from_millis(250);

/// How many waits are kept before those that are over are looked for.
const LEAST_WAITS_KEPT: usize = 32;

/// Beyond this many, one wait that lasts does not keep all later ones.
const MOST_WAITS_UNCHECKED: usize = 1024;

/// The events around one operation's kernels.
pub(crate) struct Kernel<E> {
    pub reached: E,
    /// `None` while the launch is under way, and for good if the caller has given up on it.
    pub done: Option<E>,
}

enum State {
    Ended,
    Queued(Position),
    Running,
    Stuck(Position),
}

/// The kernels that a communicator had open when it failed. They end in order.
pub(crate) struct AbandonedKernels<E> {
    error: Error,
    /// The context's deadline.
    timeout: Duration,
    /// The library has been told to end them, or is about to be.
    is_aborted: AtomicBool,
    /// With the time when the first was seen to be running.
    kernels: Mutex<(VecDeque<Kernel<E>>, Option<Instant>)>,
}

// The functions that query events need the device to be current.
impl<E: TrackedEvent> AbandonedKernels<E> {
    /// Completes the last kernel, whose launch was under way at the failure.
    pub fn launched(&self, done: &E) {
        if let Some(last) = lock(&self.kernels).0.back_mut() {
            last.done.get_or_insert_with(|| done.clone());
        }
    }

    /// The library could not be told to end them after all.
    pub fn note_missed_abort(&self) {
        self.is_aborted.store(false, Release);
    }

    pub fn have_ended(&self) -> bool {
        matches!(self.state(), State::Ended)
    }

    fn state(&self) -> State {
        let (kernels, running_since) = &mut *lock(&self.kernels);
        while let Some(Kernel { reached, done }) = kernels.front() {
            if done.as_ref().is_some_and(|done| done.is_done().unwrap_or(false)) {
                kernels.pop_front();
                *running_since = None;
                continue;
            }
            if running_since.is_none() {
                if !reached.is_done().unwrap_or(true) {
                    return State::Queued(reached.position());
                }
                // Later work will no longer wait for what came before the kernel.
                let _ = reached.synchronize();
            }
            let grace = if self.is_aborted.load(Acquire) { GRACE_AFTER_ABORT } else { GRACE };
            let is_overdue = running_since.get_or_insert_with(Instant::now).elapsed() > grace;
            return if is_overdue { State::Stuck(reached.position()) } else { State::Running };
        }
        State::Ended
    }
}

/// What one device knows of its stuck work.
pub(crate) struct StuckWork<E> {
    ticks: AtomicU64,
    has_abandoned: AtomicBool,
    /// The watchdog takes this lock, so it is never held across a driver call.
    abandoned: Mutex<Vec<Arc<AbandonedKernels<E>>>>,
    /// Where a stream waits for which event, oldest first, and the length at which to prune them.
    waits: Mutex<(Vec<(Position, E)>, usize)>,
}

impl<E: TrackedEvent> StuckWork<E> {
    pub(super) fn new() -> Self {
        let (ticks, has_abandoned, abandoned, waits) = Default::default();
        Self { ticks, has_abandoned, abandoned, waits }
    }

    /// The present end of `stream`.
    pub(super) fn next_position(&self, stream: RawStream) -> Position {
        Position { stream, tick: self.ticks.fetch_add(1, AcqRel) }
    }

    /// It never calls the driver.
    pub fn abandon(
        &self,
        kernels: VecDeque<Kernel<E>>,
        error: &Error,
        timeout: Duration,
        is_aborted: bool,
    ) -> Arc<AbandonedKernels<E>> {
        let error = error.with_remark("\n  its kernel has not ended");
        let (kernels, is_aborted) = ((kernels, None).into(), is_aborted.into());
        let kernels = Arc::new(AbandonedKernels { error, timeout, is_aborted, kernels });
        let mut abandoned = lock(&self.abandoned);
        abandoned.push(kernels.clone());
        self.has_abandoned.store(true, Release);
        kernels
    }

    #[inline]
    pub fn has_abandoned_kernels(&self) -> bool {
        self.has_abandoned.load(Acquire)
    }

    /// To be called before `stream` is made to wait for `event`. Fails if that wait would not end.
    pub(super) fn note_wait(&self, stream: RawStream, event: &E) -> Result<()> {
        self.check(event.position())?;
        let (waits, limit) = &mut *lock(&self.waits);
        if waits.len() >= *limit {
            // Only up to the first that is not over, as the later ones mostly are not either.
            let over = waits.iter().take_while(|(_, event)| event.is_done().unwrap_or(true));
            let over = over.count();
            waits.drain(..over);
            if waits.len() >= MOST_WAITS_UNCHECKED {
                waits.retain(|(_, event)| !event.is_done().unwrap_or(true));
            }
            *limit = LEAST_WAITS_KEPT.max(2 * waits.len());
        }
        waits.push((self.next_position(stream), event.clone()));
        Ok(())
    }

    /// Returns the failure of a stuck kernel that `position` is behind.
    pub(super) fn check(&self, position: Position) -> Result<()> {
        if !self.has_abandoned_kernels() {
            return Ok(());
        }
        let stuck = self.states().into_iter().filter_map(|(kernels, state)| match state {
            State::Stuck(position) => Some((position, kernels)),
            State::Ended | State::Queued(_) | State::Running => None,
        });
        let mut stuck: Vec<_> = stuck.collect();
        let cause_of = |stuck: &[(Position, Arc<AbandonedKernels<E>>)], position: Position| {
            stuck.iter().find(|(other, _)| position.is_behind(*other)).map(|(_, it)| it.clone())
        };
        if !stuck.is_empty() {
            for (wait, event) in &lock(&self.waits).0 {
                let cause = cause_of(&stuck, event.position());
                let is_news = cause.is_some() && cause_of(&stuck, *wait).is_none();
                stuck.extend(cause.filter(|_| is_news).map(|cause| (*wait, cause))); // edge: stuck through a wait
            }
        }
        cause_of(&stuck, position).map_or(Ok(()), |cause| Err(cause.error.clone()))
    }

    /// Streams may share a hardware queue, so any wait may be behind a stuck kernel. This returns
    /// that kernel's failure once a wait has lasted as long as its context's deadline.
    pub(super) fn check_long_wait(&self, waited: Duration) -> Result<()> {
        let is_due = |(kernels, state): &(Arc<AbandonedKernels<E>>, State)| {
            matches!(state, State::Stuck(_)) && waited > kernels.timeout
        };
        let due = self.has_abandoned_kernels().then(|| self.states().into_iter().find(is_due));
        due.flatten().map_or(Ok(()), |(kernels, _)| {
            Err(kernels.error.with_remark(", and may hold up all work on the device"))
        })
    }

    /// Waits until all abandoned kernels have ended or count as stuck.
    pub fn await_abandoned_kernels(&self) {
        let all = lock(&self.abandoned).clone();
        all.iter().for_each(|kernels| _ = self.await_end(kernels));
    }

    /// Waits until the kernels have ended or count as stuck. Returns whether they have ended.
    pub fn await_end(&self, kernels: &AbandonedKernels<E>) -> bool {
        let start = Instant::now();
        Backoff::until(Duration::MAX, || match kernels.state() {
            State::Ended | State::Stuck(_) => true,
            State::Queued(position) => {
                self.check(position).and(self.check_long_wait(start.elapsed())).is_err()
            }
            State::Running => false,
        });
        kernels.have_ended()
    }

    /// Also forgets the kernels that have ended.
    fn states(&self) -> Vec<(Arc<AbandonedKernels<E>>, State)> {
        let all = lock(&self.abandoned).clone();
        let states: Vec<_> = all.into_iter().map(|it| (it.clone(), it.state())).collect();
        for (ended, _) in states.iter().filter(|(_, state)| matches!(state, State::Ended)) {
            let mut abandoned = lock(&self.abandoned);
            abandoned.retain(|kernels| !Arc::ptr_eq(kernels, ended));
            self.has_abandoned.store(!abandoned.is_empty(), Release);
        }
        states
    }
}
