//! A CPU stream: its queue, and the worker thread that runs the queued jobs.

use std::any::Any;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::failures::{Failures, FirstFailure};
use super::timeline::{Dependencies, StreamPosition, Timeline, as_task_of, precedes};
use crate::os::{Counter, Deadline, lock};
use crate::types::{Error, ErrorKind, Result};

/// Gets a new ticket on a timeline, records it wherever work is kept in order, and adds what the
/// ticket has to wait for.
pub(super) trait Order: FnOnce(&Arc<Timeline>, u64, &mut Dependencies) {}

impl<F: FnOnce(&Arc<Timeline>, u64, &mut Dependencies)> Order for F {}

/// An empty queue keeps room for this many jobs.
const JOBS_KEPT: usize = 4096;

/// How long the worker thread polls for more work before it sleeps.
const LINGER: Duration = Duration::from_micros(200);

pub(super) type Work = Box<dyn FnOnce() -> Result<()> + Send>;

/// A CPU stream. Dropping it lets the worker thread finish the queue and end.
#[derive(Default)]
pub(crate) struct CpuStream(Arc<Shared>);

#[derive(Default)]
struct Shared {
    timeline: Arc<Timeline>,
    queue: Mutex<Queue>,
    news: Condvar,
}

#[derive(Default)]
struct Queue {
    /// The number of tickets so far.
    issued: u64,
    /// Sorted by ticket. The work of the tickets in between runs on its callers' threads.
    jobs: VecDeque<QueuedWork>,
    failures: Failures,
    has_worker: bool,
    worker_is_idle: bool,
    dropped: bool,
}

impl Queue {
    #[inline]
    fn last_ticket(&self) -> u64 {
        Counter::ORIGIN.wrapping_add(self.issued)
    }
}

struct QueuedWork {
    ticket: u64,
    dependencies: Dependencies,
    work: Work,
}

impl CpuStream {
    /// Queues `work` behind all that is on this stream and that `order` adds.
    pub(super) fn enqueue(&self, order: impl Order, work: Work) -> Result<()> {
        let mut dependencies = Dependencies::new();
        let mut queue = self.0.queue_with_worker()?;
        let ticket = self.issue(&mut queue, order, &mut dependencies);
        self.0.push(queue, QueuedWork { ticket, dependencies, work });
        Ok(())
    }

    /// Takes a ticket as `enqueue` does, for work on the caller's thread. `await_turn` must follow.
    #[inline(always)]
    pub(super) fn reserve(&self, order: impl Order, dependencies: &mut Dependencies) -> u64 {
        self.issue(&mut lock(&self.0.queue), order, dependencies)
    }

    #[inline(always)]
    fn issue(&self, queue: &mut Queue, order: impl Order, dependencies: &mut Dependencies) -> u64 {
        queue.issued += 1;
        order(&self.0.timeline, queue.last_ticket(), dependencies);
        queue.last_ticket()
    }

    #[inline]
    pub(super) fn await_turn(
        &self,
        ticket: u64,
        dependencies: &mut Dependencies,
    ) -> Result<Turn<'_>> {
        let timeline = &*self.0.timeline;
        if !(dependencies.is_empty() && timeline.has_completed(ticket.wrapping_sub(1))) {
            self.0.wait_or_give_up(ticket, std::mem::take(dependencies))?;
        }
        Ok(Turn { timeline, ticket })
    }

    pub fn record(&self) -> CpuEvent {
        let queue = lock(&self.0.queue);
        CpuEvent {
            position: self.0.position(queue.last_ticket()),
            failure: Some(queue.failures.first.clone()),
        }
    }

    /// The last work, unless it is done.
    #[inline]
    pub(super) fn pending(&self) -> Option<StreamPosition> {
        let ticket = lock(&self.0.queue).last_ticket();
        (!self.0.timeline.has_completed(ticket)).then(|| self.0.position(ticket))
    }

    /// Makes later work wait until the event is done. The event's failure becomes this stream's
    /// too.
    pub fn wait_event(&self, event: &CpuEvent) -> Result<()> {
        if self.has(&event.position) || event.position.is_done() && event.outcome().is_ok() {
            return Ok(());
        }
        let (after, event) = (event.position.clone(), event.clone());
        let order = |_: &Arc<_>, _, dependencies: &mut Dependencies| dependencies.push(after);
        self.enqueue(order, Box::new(move || event.outcome()))
    }

    /// Waits for all work so far. Its first failure is reported, and then forgotten.
    pub fn synchronize(&self) -> Result<()> {
        let event = self.record();
        event.position.wait()?;
        event
            .outcome()
            .inspect_err(|_| lock(&self.0.queue).failures.reported(event.position.ticket))
    }

    /// Whether `position` is on this stream.
    pub fn has(&self, position: &StreamPosition) -> bool {
        Arc::ptr_eq(&position.timeline, &self.0.timeline)
    }

    /// The heap memory of a stream that has never had work queued.
    pub const IDLE_BYTES: usize = size_of::<Shared>() + size_of::<Timeline>() + 128;

    /// The heap memory of one queued job, without its closure.
    pub const JOB_BYTES: usize = size_of::<QueuedWork>();
}

impl Drop for CpuStream {
    fn drop(&mut self) {
        lock(&self.0.queue).dropped = true;
        self.0.news.notify_one();
    }
}

impl Shared {
    fn position(&self, ticket: u64) -> StreamPosition {
        StreamPosition { timeline: self.timeline.clone(), ticket }
    }

    fn queue_with_worker(self: &Arc<Self>) -> Result<MutexGuard<'_, Queue>> {
        let mut queue = lock(&self.queue);
        if !queue.has_worker {
            let stream = self.clone();
            std::thread::Builder::new()
                .name("leancomm-stream".to_owned())
                .spawn(move || stream.run_worker())
                .map_err(|cause| Error::io("start a stream's thread", cause))?;
            queue.has_worker = true;
        }
        Ok(queue)
    }

    fn push(&self, mut queue: MutexGuard<'_, Queue>, job: QueuedWork) {
        let place = queue.jobs.partition_point(|queued| precedes(queued.ticket, job.ticket));
        queue.jobs.insert(place, job);
        let wake = std::mem::take(&mut queue.worker_is_idle);
        drop(queue);
        if wake {
            self.news.notify_one();
        }
    }

    fn run_worker(&self) {
        while let Some(QueuedWork { ticket, dependencies, work }) = self.next_job() {
            // This thread is in no task now, so the wait cannot fail.
            let _ = self.await_dependencies(&dependencies);
            let outcome = as_task_of(&self.timeline, || catching_panics(work));
            if let Err(error) = outcome {
                lock(&self.queue).failures.record(ticket, error);
            }
            self.timeline.complete(ticket);
        }
    }

    /// The first job, once all earlier tickets are done. `None` when no more can come.
    fn next_job(&self) -> Option<QueuedWork> {
        let (mut queue, mut idle_since) = (lock(&self.queue), None);
        loop {
            match queue.jobs.front().map(|job| job.ticket.wrapping_sub(1)) {
                Some(previous) if self.timeline.has_completed(previous) => {
                    return queue.jobs.pop_front();
                }
                Some(previous) => {
                    drop(queue);
                    // Wait only briefly: a caller may give up its turn, which adds an earlier job.
                    let _ = self.position(previous).wait_at_most(Deadline::TICK);
                    queue = lock(&self.queue);
                }
                None if queue.dropped => return None,
                // Poll for a while: waking this thread would cost the next caller a system call.
                None if idle_since.get_or_insert_with(Instant::now).elapsed() < LINGER => {
                    drop(queue);
                    std::thread::yield_now();
                    queue = lock(&self.queue);
                }
                None => {
                    queue.jobs.shrink_to(JOBS_KEPT);
                    queue.worker_is_idle = true;
                    queue = self.news.wait(queue).unwrap_or_else(PoisonError::into_inner);
                }
            }
        }
    }

    /// Waits for a reserved ticket's turn. If the caller must not wait, an empty job takes the
    /// ticket over, so that later work goes on.
    #[cold]
    fn wait_or_give_up(self: &Arc<Self>, ticket: u64, dependencies: Dependencies) -> Result<()> {
        let waited = self
            .position(ticket.wrapping_sub(1))
            .wait()
            .and_then(|()| self.await_dependencies(&dependencies));
        if waited.is_err() {
            // If no thread can be started, the job waits for the next `enqueue` to start one.
            let queue = self.queue_with_worker().unwrap_or_else(|_| lock(&self.queue));
            self.push(queue, QueuedWork { ticket, dependencies, work: Box::new(|| Ok(())) });
        }
        waited
    }

    /// Only the stream's first unfinished ticket may call this.
    fn await_dependencies(&self, dependencies: &[StreamPosition]) -> Result<()> {
        dependencies
            .iter()
            .try_for_each(|position| self.timeline.while_blocked_on(position, || position.wait()))
    }
}

/// Turns a panic in a user's task into an error.
pub(super) fn catching_panics(work: impl FnOnce() -> Result<()>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload: Box<dyn Any + Send>| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        let error = Error::new(ErrorKind::Aborted, format!("a task panicked: {text}"));
        // The payload's own `Drop` may panic too, which must not end the stream's thread.
        if let Err(again) = catch_unwind(AssertUnwindSafe(|| drop(payload))) {
            std::mem::forget(again);
        }
        Err(error)
    })
}

/// The caller's turn on a stream. Dropping it lets later work go on.
pub(super) struct Turn<'a> {
    timeline: &'a Timeline,
    ticket: u64,
}

impl Drop for Turn<'_> {
    #[inline]
    fn drop(&mut self) {
        self.timeline.complete(self.ticket);
    }
}

/// The CPU side of a public `Event`: all the work that a stream had when it was recorded, or one
/// message.
#[derive(Clone)]
pub(crate) struct CpuEvent {
    pub position: StreamPosition,
    /// `None` for a message, whose timeline has its failure.
    failure: Option<FirstFailure>,
}

impl CpuEvent {
    /// An event that is done, with success.
    pub fn done() -> Self {
        thread_local!(static IDLE: Arc<Timeline> = Arc::default());
        let timeline = IDLE.try_with(Arc::clone).unwrap_or_default();
        Self::of_message(StreamPosition { timeline, ticket: Counter::ORIGIN })
    }

    pub(super) fn of_message(position: StreamPosition) -> Self {
        Self { position, failure: None }
    }

    pub fn synchronize(&self) -> Result<()> {
        self.position.wait()?;
        self.report()
    }

    /// The outcome of an event that is done, for the user.
    pub fn report(&self) -> Result<()> {
        self.outcome().inspect_err(|_| {
            let progress = self.position.message().and_then(|open| open.progress.upgrade());
            progress.inspect(|progress| progress.note_report());
        })
    }

    fn outcome(&self) -> Result<()> {
        match (&self.failure, self.position.message()) {
            (Some(failure), _) => failure.up_to(self.position.ticket),
            (None, open) => open.and_then(|open| open.failure.get().cloned()).map_or(Ok(()), Err),
        }
    }
}
