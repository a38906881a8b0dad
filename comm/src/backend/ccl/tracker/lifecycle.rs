//! The tracker as callers and the watchdog use it: its lock, and the context's failure.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::capture::Capture;
use super::family::{Family, Member};
use super::open::OpenOperations;
use super::poller::{Awaited, OperationEvents, Poller};
use crate::backend::backlog::BacklogWarning;
use crate::backend::ccl::communicator::Communicator;
use crate::backend::failure::CallError;
use crate::backend::failure::Failure;
use crate::backend::interface::InitArgs;
use crate::backend::operation::Operation;
use crate::bootstrap::Job;
use crate::device::accel::{Device, DeviceStream, Helper, Outcomes, StreamEvent};
use crate::op::{Call, GroupSignature, Request, Signature};
use crate::os::{Backoff, SharedTimeout, lock};
use crate::team::{Interrupt, Team};
use crate::trace::Trace;
use crate::types::{Error, ErrorKind, Result};

/// Often enough to keep the operation log's ring from filling, and seldom enough to cost nothing.
const CALLS_BETWEEN_ADVANCES: u64 = 32;

/// How long a failure waits for the GPU to say whether the operation had already ended.
const TIME_TO_ANSWER: Duration = Duration::from_millis(250);

/// A query that takes this long is held up by another thread's driver call.
const DRIVER_IS_BLOCKED: Duration = Duration::from_millis(500);

/// A tracker's place in its context.
pub(in crate::backend::ccl) struct Role {
    pub family: Arc<Family>,
    /// It has the messages in one direction between two members.
    pub is_one_way: bool,
}

pub(in crate::backend::ccl) struct Tracker {
    pub(super) rank: usize,
    device: &'static Device,
    pub(super) timeout: SharedTimeout,
    /// `None` in a context of one rank.
    pub communicator: Option<Communicator>,
    pub(super) poller: Arc<Poller>,
    /// `None` once the context has ended, so that streams and buffers keep no transport alive.
    pub(super) open: Mutex<Option<(OpenOperations, Arc<Job>)>>,
    sequence: AtomicU64,
    /// A copy of `OpenOperations::finished`, for reading without the lock.
    finished: AtomicU64,
    pub failure: Failure,
    pub(super) is_removed: AtomicBool,
    pub(super) has_ended: AtomicBool,
    pub role: Role,
    backlog_warning: BacklogWarning,
    /// The watchdog runs it at each tick. It must not call the driver.
    pub on_tick: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

/// Finds the rank at fault for a failure of NCCL or the driver. It is this rank, unless a peer has
/// gone or made a different call, which NCCL can run into a moment before the tracker sees it.
pub(crate) fn attribute(
    error: Error,
    rank: usize,
    mut check_peers: impl FnMut() -> Result<()>,
) -> Error {
    if error.kind() != ErrorKind::Backend || !error.ranks().is_empty() {
        return error;
    }
    Backoff::until(Duration::from_millis(100), || check_peers().is_err());
    check_peers().err().unwrap_or(Error::blaming(error.kind(), vec![rank], error.to_string()))
}

impl Tracker {
    pub fn new(
        args: &InitArgs<'_>,
        device: &'static Device,
        team: Team,
        communicator: Option<Communicator>,
        poller: Arc<Poller>,
        role: Role,
    ) -> Self {
        Self {
            rank: args.job.rank,
            device,
            timeout: team.channel.timeout.clone(),
            communicator,
            poller,
            open: Mutex::new(Some((
                OpenOperations::new(team, args.trace.clone(), device.vendor, role.is_one_way),
                args.job.clone(),
            ))),
            sequence: AtomicU64::new(args.first_sequence),
            finished: AtomicU64::new(0),
            failure: Failure::new(args),
            is_removed: AtomicBool::new(false),
            has_ended: AtomicBool::new(false),
            role,
            backlog_warning: BacklogWarning::new(),
            on_tick: OnceLock::new(),
        }
    }

    /// Whether another operation may be issued.
    #[inline]
    pub fn admit(&self) -> Result<()> {
        if self.is_removed.load(Relaxed) {
            Err(self.failure.removed())
        } else {
            self.check_failure()
        }
    }

    /// Returns the failure of any of the context's communicators.
    #[inline]
    pub fn check_failure(&self) -> Result<()> {
        if self.role.family.failure().is_some() {
            self.with_state(|_| Ok(()))?;
        }
        self.failure.check()
    }

    /// Runs `read` on the team, unless the context has failed or ended.
    pub fn with_team<T>(&self, read: impl FnOnce(&Team) -> T) -> Result<T> {
        self.with_state(|state| Ok(read(&state.team)))
    }

    /// No operation may be open.
    pub fn trace_to(&self, trace: Trace) {
        lock(&self.open).iter_mut().for_each(|(state, _)| state.trace = trace.clone());
    }

    pub fn skip(&self) {
        self.sequence.fetch_add(1, Relaxed);
    }

    /// Runs `step` on the open operations, unless the context has failed or ended. An error from
    /// `step` fails the context.
    #[inline]
    pub(super) fn with_state<T>(
        &self,
        step: impl FnOnce(&mut OpenOperations) -> Result<T, CallError>,
    ) -> Result<T> {
        let mut open = lock(&self.open);
        self.failure.check()?;
        let (state, job) = open.as_mut().ok_or_else(|| self.failure.removed())?;
        let outcome = self.role.family.failure().cloned().map_or_else(|| step(state), Err);
        self.finished.store(state.finished, Release);
        let outcome = outcome.map_err(|failure| self.fail(state, job, failure));
        drop(open);
        outcome.inspect_err(|_| self.role.family.abort())
    }

    /// Tells peers and local readers, who must know before the abort lets any kernel end.
    #[cold]
    fn fail(&self, state: &mut OpenOperations, job: &Job, (error, call): CallError) -> Error {
        let error = attribute(error, self.rank, || {
            state.check_peers().and_then(|()| state.compare_calls())
        });
        let is_a_symptom = error.kind() == ErrorKind::Timeout || error.kind() == ErrorKind::Backend;
        let (error, call) = state.finding().filter(|_| is_a_symptom).unwrap_or((error, call));
        self.role.family.fail(&error, call);
        state.team.channel.fail(&error, call.sequence);
        job.tell_launcher(&error);
        let error = self.failure.set(&state.team, call, error);
        self.abandon_kernels(state, &error);
        self.role.family.owes_notices.fetch_or(state.owes_notices(), SeqCst);
        error
    }

    pub(super) fn abandon_kernels(&self, state: &OpenOperations, reason: &Error) {
        if let Some(communicator) = &self.communicator {
            communicator.handles.abandon(state.kernels(), reason, self.timeout.get().duration);
        }
    }

    /// For a failed launch, or one in a context that has failed: no kernel of it comes after `done`.
    #[cold]
    pub fn note_last_launch(&self, done: &StreamEvent) {
        if let Some(communicator) = &self.communicator {
            communicator.handles.note_last_launch(done);
        }
    }

    /// The event after the last open operation.
    pub fn last_event(&self) -> Result<Option<StreamEvent>> {
        self.with_state(|state| Ok(state.events(state.last()).and_then(|last| last.done)))
    }

    /// The call that `operations` (all collectives or all messages) would be if they came next.
    #[inline]
    fn next_call(&self, operations: &[Operation<'_>]) -> Call {
        let sequence = self.sequence.load(Relaxed).wrapping_add(1);
        let mut joint = GroupSignature::default();
        joint.label = operations[0].request.label;
        operations.iter().for_each(|operation| joint.add(operation.request.op));
        joint.call(sequence).unwrap_or_else(|| Call::of(sequence, operations[0].request.op))
    }

    /// Enters `operations` (all collectives or all messages) before they are launched, so that
    /// their deadline covers the launch too. Returns their number in the tracker. `placement` is as in
    /// `Call::placed`.
    #[inline]
    pub fn enter(
        &self,
        operations: &[Operation<'_>],
        placement: u32,
        stream: &DeviceStream,
        events: OperationEvents,
    ) -> Result<u64> {
        let requests = operations.iter().map(|operation| &operation.request);
        let mut call = self.next_call(operations).placed(placement);
        self.with_state(|state| {
            if operations[0].request.op.is_message() {
                state.trace.begin(call, requests.clone());
                let messages = requests.filter_map(|request| request.op.message().copied());
                state
                    .enter_messages(call, messages, stream, events)
                    .map_err(|error| (error, call))?;
            } else {
                call.sequence = self.sequence.fetch_add(1, Relaxed).wrapping_add(1);
                state.trace.begin(call, requests.clone());
                state.enter_collective(call, requests, stream, events);
            }
            Ok(state.last())
        })
    }

    /// Enters a collective that runs on the host, and so needs only the check. Returns its number in
    /// the tracker, and its call. The GPU must be current, and no launch under way.
    pub fn enter_host_call(
        &self,
        signature: Signature,
        request: &Request<'_>,
    ) -> Result<(u64, Call)> {
        let done = self.end_so_far()?;
        self.enter_without_kernel(signature, request, done.clone(), Some(done))
    }

    /// As `enter_host_call`, for one that runs in the library. Returns its number, and the event for
    /// `launched`.
    pub fn enter_library_call(
        &self,
        signature: Signature,
        request: &Request<'_>,
    ) -> Result<(u64, StreamEvent)> {
        let done = self.end_so_far()?;
        Ok((self.enter_without_kernel(signature, request, done.clone(), None)?.0, done))
    }

    /// Entries end on the GPU in order, so one without a kernel ends with the last.
    fn end_so_far(&self) -> Result<StreamEvent> {
        self.last_event()?.map_or_else(|| self.device.helper(Helper::Idle)?.event(), Ok)
    }

    fn enter_without_kernel(
        &self,
        signature: Signature,
        request: &Request<'_>,
        reached: StreamEvent,
        done: Option<StreamEvent>,
    ) -> Result<(u64, Call)> {
        let events = OperationEvents { other_context: None, reached, done };
        self.with_state(|state| {
            let sequence = self.sequence.fetch_add(1, Relaxed).wrapping_add(1);
            let call = Call::new(sequence, signature).labelled(request.label);
            state.trace.begin(call, std::iter::once(request));
            state.enter_host_call(call, events);
            Ok((state.last(), call))
        })
    }

    /// Waits until the peers' calls are known to agree with the entry `number`.
    #[cold]
    pub fn await_check(&self, number: u64) -> Result<()> {
        let count = |change| {
            self.with_state(|state| {
                state.checks_awaited += change; // edge: a deadline for the check alone
                Ok(())
            })
        };
        count(1)?;
        self.wait(|| {
            self.with_state(|state| state.advance().map(|()| state.is_number_checked(number)))
        })?;
        count(-1)
    }

    /// A failure that comes to light here is for a later call to return.
    #[inline]
    pub fn launched(&self, operation: u64, done: &StreamEvent) {
        match self.with_state(|state| Ok(state.launched(done.clone()))) {
            Ok(true) => self.poller.wake(),
            Ok(false) => {}
            Err(_) => self.note_last_launch(done),
        }
        if operation.is_multiple_of(CALLS_BETWEEN_ADVANCES) {
            let _ = self.catch_up();
            let backlog = self.with_state(|state| Ok(state.backlog_bytes())).unwrap_or(0);
            self.backlog_warning.check(&self.failure.key, backlog);
        }
    }

    /// Runs the NCCL call that puts `operations` in a graph, under the watchdog.
    pub fn while_capturing(
        &self,
        operations: &[Operation<'_>],
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let call = self.next_call(operations);
        let ops = operations.iter().map(|operation| operation.request.op);
        self.with_state(|state| {
            state.capture = Some(Capture::begin(&state.team, call, ops)); // edge: a captured call's deadline
            Ok(())
        })?;
        let launched = launch();
        self.with_state(|state| {
            launched.map_err(|error| (error, call))?;
            if let Some(capture) = state.capture.take() {
                capture.end(&state.team);
            }
            Ok(())
        })
    }

    /// The last open operation on `stream`, or 0.
    pub fn last_on(&self, stream: &DeviceStream) -> u64 {
        self.with_state(|state| Ok(state.last_on(stream))).unwrap_or(0)
    }

    /// Advances as far as possible without waiting for a peer, and returns any failure.
    pub fn catch_up(&self) -> Result<()> {
        let _ = self.advance(|_| (), |_| ());
        self.failure.check()
    }

    /// Queries the GPU without the lock, and then advances the open operations and `read`s them. An
    /// abort ends kernels too, but the tracker has failed or ended by then.
    ///
    /// `in_driver` is told when this thread goes into the driver, and when it comes out.
    fn advance<T>(
        &self,
        in_driver: impl Fn(bool),
        read: impl FnOnce(&OpenOperations) -> T,
    ) -> Result<T> {
        let (known, last) = self.with_state(|state| Ok((state.progress, state.last())))?;
        let events = |number| {
            in_driver(false);
            let events = self.with_state(|state| Ok(state.events(number))).ok().flatten();
            in_driver(true);
            events
        };
        in_driver(true);
        let progress =
            (known.ended < last).then(|| known.query(self.device, last, events)).transpose();
        in_driver(false);
        self.with_state(|state| {
            if let Some(progress) = progress.map_err(|error| (error, self.first_call(state)))? {
                state.note(progress);
            }
            state.advance().map(|()| read(state))
        })
    }

    /// One poll by the poller. The number changes whenever anything has made progress.
    pub fn poll(&self) -> Result<(Awaited, u64)> {
        self.advance(
            |is_in| self.poller.set_in_driver(is_in),
            |state| (state.awaited(), state.moves()),
        )
    }

    /// Polls until `ready` or a failure, and sleeps on the doorbell. The watchdog has the deadline.
    fn wait(&self, ready: impl Fn() -> Result<bool>) -> Result<()> {
        let mut backoff = Backoff::default();
        while !ready()? {
            backoff.pause_with(|limit| self.poller.await_news(|| ready().unwrap_or(true), limit));
        }
        Ok(())
    }

    /// Fails the context in the operation that is being issued. Returns the context's failure.
    #[cold]
    pub fn fail_here(&self, error: Error) -> Error {
        let failed = self.with_state(|state| Err::<(), _>((error.clone(), self.last_call(state))));
        failed.err().unwrap_or(error)
    }

    /// Fails the context in `call`. Returns the context's failure.
    #[cold]
    pub fn fail_in(&self, call: Call, error: Error) -> Error {
        self.with_state(|_| Err::<(), _>((error.clone(), call))).err().unwrap_or(error)
    }

    fn last_call(&self, state: &OpenOperations) -> Call {
        state.last_open().unwrap_or(Call::between(self.sequence.load(Relaxed)))
    }

    fn first_call(&self, state: &OpenOperations) -> Call {
        state.first_call().unwrap_or(Call::between(self.sequence.load(Relaxed)))
    }

    /// The watchdog's check. It never waits for the driver. Returns whether a failure is pending.
    pub fn inspect(&self) -> Result<bool> {
        self.on_tick.get().inspect(|on_tick| on_tick());
        self.with_state(|state| {
            self.examine(state)?;
            state.check_deadline().map(|()| state.pending_failure.is_some())
        })
    }

    pub(super) fn examine(&self, state: &mut OpenOperations) -> Result<(), CallError> {
        state.team.log().heartbeat();
        let (operation, earlier_failure) = (state.finished + 1, state.pending_failure.take());
        let Some(call) = state.first_call() else { return state.advance() };
        if state.has_work_on_the_gpu() {
            self.poller.wake();
        }
        let waited = self.poller.time_in_driver().min(state.progress.asked.elapsed());
        state.note_driver(state.has_work_on_the_gpu() && waited > DRIVER_IS_BLOCKED); // edge: a blocked driver

        let is_wanted = state.update_interest() || earlier_failure.is_some();

        // Failures are gathered first, and count only if the operation is still open afterwards.
        let mut news = state.check_peers();
        if let Some(communicator) = &self.communicator {
            news = news.and_then(|()| communicator.health()); // edge: asynchronous errors
        }
        state.advance()?;
        // A receive that nobody waits for may outlive a peer that was merely done.
        if !is_wanted && state.team.members().any(|member| state.team.has_left(member)) {
            return Ok(());
        }
        let Some(error) = news.err().filter(|_| state.finished < operation) else { return Ok(()) };
        let since = earlier_failure
            .filter(|&(earlier, _)| earlier == operation)
            .map_or_else(Instant::now, |(_, since)| since);
        state.pending_failure = Some((operation, since));
        // A captured call that needs no peer returns by itself in that time.
        if state.capture.is_none() && state.has_answer_since(since)
            || since.elapsed() > TIME_TO_ANSWER
        {
            return Err((error, call));
        }
        Ok(())
    }

    /// Has the poller query the GPU, for a caller that the driver must not hold up beyond `limit`.
    pub(super) fn ask_poller(&self, limit: Duration) {
        let since = Instant::now();
        Backoff::until(limit, || {
            self.poller.wake();
            self.with_state(|state| Ok(state.has_answer_since(since))).unwrap_or(true)
        });
    }

    pub fn abort(&self) {
        self.ask_poller(TIME_TO_ANSWER);
        let _ = self.with_state(|state| {
            state.advance()?;
            state.team.channel.interrupt(Interrupt::Abort);
            Err::<(), _>((state.team.channel.interrupted(), self.first_call(state)))
        });
    }

    pub fn heap_bytes(&self) -> usize {
        size_of::<Self>() + lock(&self.open).as_ref().map_or(0, |(state, _)| state.heap_bytes())
    }
}

impl Member for Tracker {
    fn publish_failure(&self) {
        if let (Some((state, job)), Ok(()), Some(failure)) =
            (&mut *lock(&self.open), self.failure.check(), self.role.family.failure())
        {
            self.fail(state, job, failure.clone());
        }
    }

    fn abort_communicator(&self) {
        if let Some(communicator) = &self.communicator {
            let reason = self.failure.check().err().unwrap_or_else(|| self.failure.removed());
            self.role.family.await_notices();
            communicator.handles.abort(&reason);
        }
    }
}

impl Outcomes for Tracker {
    #[inline]
    fn known(&self, operation: u64) -> Option<Result<()>> {
        // Read first: once there is a failure, no more operations finish.
        let failure = self.failure.check().err();
        if operation <= self.finished.load(Acquire) { Some(Ok(())) } else { failure.map(Err) }
    }

    fn refresh(&self) {
        let _ = self.catch_up();
    }

    fn settle(&self, operation: u64) -> Result<()> {
        if self.known(operation).is_none() {
            let _ = self.wait(|| self.advance(|_| (), |state| state.finished >= operation));
        }
        let outcome = self.known(operation).unwrap_or_else(|| Err(self.failure.removed()));
        if outcome.is_err() && self.role.is_one_way && self.role.family.failure().is_some() {
            self.role.family.is_reported.store(true, Relaxed);
        }
        outcome
    }
}
