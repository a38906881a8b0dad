//! Runs a context's operations, one at a time, on whichever thread's turn it is.

use std::iter::once;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use super::collectives::CollectiveState;
use super::messages::{self, Route};
use super::nonblocking::{MessageQueues, MessageThread, Nonblocking};
use crate::backend::backlog::BacklogWarning;
use crate::backend::failure::{CallError, Failure};
use crate::backend::interface::InitArgs;
use crate::backend::{Entry, HostCall};
use crate::bootstrap::Job;
use crate::device::host::{Access, Memory};
use crate::op::{Call, Collective, Counts, Message, Op, Request, Signature};
use crate::os::{lock, try_lock};
use crate::team::{Cursor, Interrupt, Session, Team, Turn, Turns};
use crate::trace::Trace;
use crate::types::{Error, Result};

pub(super) struct Engine {
    pub team: Team,
    /// `None` once the team is closed.
    state: Mutex<Option<CollectiveState>>,
    pub failure: Failure,
    pub trace: Trace,
    job: Arc<Job>,
    pub turns: Turns,
    /// From the first `isend`, `irecv` or `probe` on.
    nonblocking: OnceLock<Box<Nonblocking>>,
    message_thread: Arc<MessageThread>,
    /// What the operations that wait in streams take.
    pub queued_bytes: AtomicUsize,
    backlog_warning: BacklogWarning,
}

impl Engine {
    pub fn new(
        args: &InitArgs<'_>,
        team: Team,
        cursor: Cursor,
        message_thread: Arc<MessageThread>,
    ) -> Self {
        Self {
            state: Mutex::new(Some(CollectiveState::new(&team, cursor))),
            turns: Turns::new(team.size()),
            team,
            failure: Failure::new(args),
            trace: args.trace.clone(),
            job: args.job.clone(),
            nonblocking: OnceLock::new(),
            message_thread,
            queued_bytes: AtomicUsize::new(0),
            backlog_warning: BacklogWarning::new(),
        }
    }

    #[inline]
    pub fn nonblocking(&self) -> &Nonblocking {
        self.nonblocking.get_or_init(|| Box::new(Nonblocking::new(self.message_thread.clone())))
    }

    #[inline]
    pub fn nonblocking_so_far(&self) -> Option<&Nonblocking> {
        self.nonblocking.get().map(Box::as_ref)
    }

    /// What the queued operations and the open messages take.
    #[inline]
    pub fn backlog_bytes(&self) -> usize {
        let open =
            self.nonblocking_so_far().map_or(0, |nonblocking| nonblocking.open.load(Relaxed));
        self.queued_bytes.load(Relaxed) + open * MessageQueues::MESSAGE_BYTES
    }

    #[inline]
    pub fn check_backlog(&self) {
        self.backlog_warning.check(&self.failure.key, self.backlog_bytes());
    }

    #[inline(always)]
    fn route(&self) -> Route<'_> {
        Route { team: &self.team, turns: &self.turns, earlier: self }
    }

    #[inline(always)]
    pub fn run_collective(
        &self,
        sequence: u64,
        (request, collective): (&Request<'_>, &Collective),
        memory: Memory<'_>,
    ) -> Result<()> {
        let call = Call::of(sequence, request.op).labelled(request.label);
        self.trace.begin(call, once(request));
        self.with_state(call, |state| {
            state.run(&self.team, call, collective, &request.counts, memory)
        })
    }

    /// `sequence` is the last collective's number.
    #[inline(always)]
    pub fn run_message(
        &self,
        sequence: u64,
        message: &Message,
        turn: Turn<'_>,
        memory: Result<Memory<'_>>,
    ) -> Result<()> {
        let call = Call::of(sequence.wrapping_add(1), Op::Message(*message));
        self.trace.begin(call, once(&Request::of(Op::Message(*message))));
        self.with_messages(call, || messages::run_one(self.route(), call, message, turn, memory?))
    }

    pub fn run_host_call(&self, sequence: u64, steps: &mut dyn HostCall) -> Result<()> {
        let (request, mut verdict) = (steps.request(), Ok(()));
        let call = Call::new(sequence, steps.signature()).labelled(request.label);
        self.trace.begin(call, once(&request));
        self.with_state(call, |state| {
            state.run_host_call(&self.team, call, steps).map(|found| verdict = found)
        })?;
        verdict.map_err(|refusal| refusal.within(call.scope(&self.failure.key)))
    }

    /// Runs an operation with the owned buffers in `access` besides the `borrowed` ones. `turn` is a
    /// message's.
    #[inline(never)]
    pub fn run_owned<'a>(
        &self,
        sequence: u64,
        (request, turn): (&Request<'_>, u32),
        access: Access<'a>,
        mut borrowed: Memory<'a>,
    ) -> Result<()> {
        let inputs = access.lend(std::slice::from_mut(&mut borrowed), |memory| memory);
        match (&request.op, inputs.map(|()| borrowed)) {
            (Op::Message(message), memory) => {
                self.run_message(sequence, message, self.turns.get(message, turn), memory)
            }
            (Op::Collective(collective), Ok(memory)) => {
                self.run_collective(sequence, (request, collective), memory)
            }
            (Op::Collective(_), Err(poisoned)) => self.skip(sequence, poisoned),
        }
    }

    /// Runs the collectives, for which `joint` stands, and then the messages, in their `turns`.
    pub fn run_group<'a>(
        &self,
        sequence: u64,
        joint: Option<Call>,
        (mut entries, turns): (Vec<Entry<'a>>, &[u32]),
        access: Access<'a>,
    ) -> Result<()> {
        let entries = &mut entries[..];
        let inputs = access.lend(entries, |entry| &mut entry.1);
        let inputs = match (joint, inputs) {
            (None, inputs) => inputs,
            (Some(_), Err(poisoned)) => self.skip(sequence, poisoned),
            (Some(call), Ok(())) => {
                self.trace.begin(call, entries.iter().map(|(request, _)| request));
                Ok(self.with_state(call, |state| state.run_group(&self.team, call, entries))?)
            }
        };
        let Some(&(first, _)) = entries.iter().find(|(request, _)| request.op.is_message()) else {
            return inputs;
        };
        let call = Call::of(sequence.wrapping_add(1), first.op);
        self.trace.begin(call, entries.iter().map(|(request, _)| request));
        self.with_messages(call, || {
            inputs.and_then(|()| messages::run_all(self.route(), call, entries, turns))
        })
    }

    /// With a poisoned input this rank still takes part, so that its peers neither wait for it nor
    /// use its data. The context stays usable if all ranks do the same.
    #[cold]
    fn skip(&self, sequence: u64, poisoned: Error) -> Result<()> {
        self.failure.check()?;
        let (call, barrier) = (Call::new(sequence, Signature::Skipped), Collective::Barrier);
        self.trace.begin(call, once(&Request::of(Op::Collective(barrier))));
        let _ = self.with_state(call, |state| {
            state.run(&self.team, call, &barrier, &Counts::default(), Memory::default())
        });
        Err(poisoned)
    }

    /// Any failure of `run`, even a poisoned input, fails the context: the peer needs the message.
    #[inline]
    fn with_messages(&self, call: Call, run: impl FnOnce() -> Result<()>) -> Result<()> {
        self.with_state(call, |state| {
            Session::run(&self.team.channel, &mut state.cursor, call, |_| run())
        })
    }

    #[inline]
    fn with_state(
        &self,
        call: Call,
        run: impl FnOnce(&mut CollectiveState) -> Result<()>,
    ) -> Result<()> {
        let mut state = lock(&self.state);
        self.failure.check()?;
        let outcome = state.as_mut().map_or_else(|| Err(self.team.channel.interrupted()), run);
        outcome.map(|()| self.trace.end()).map_err(|error| self.fail(call, error))
    }

    #[cold]
    fn fail(&self, call: Call, error: Error) -> Error {
        self.job.tell_launcher(&error);
        let error = self.failure.set(&self.team, call, error);
        if let Some(nonblocking) = self.nonblocking_so_far() {
            nonblocking.is_attended.store(false, Relaxed);
            self.message_thread.wake();
        }
        error
    }

    /// Fails the context from outside its operations. It does not wait for one that is running.
    #[cold]
    pub fn fail_between_operations(&self, (error, call): CallError) -> Error {
        let first = self.fail(call, error.clone());
        // With a number that no collective has, as the peers may yet finish any that has begun.
        self.team.channel.interrupt_with(&error, Call::MISMATCH_REPORT.sequence);
        if let Some(_state) = try_lock(&self.state).filter(|state| state.is_some()) {
            self.team.channel.publish_cause();
        }
        first
    }

    /// Tells the peers of such a failure, if an operation was in the way then.
    pub fn publish_cause(&self) {
        let state = lock(&self.state);
        if state.is_some() {
            self.team.channel.publish_cause();
        }
    }

    /// Adds to the flight recorder, unless a running operation has that.
    #[inline]
    pub fn record_between_operations(&self, call: Call) {
        if let Some(_state) = try_lock(&self.state) {
            self.team.channel.record_call(call);
        }
    }

    /// `last_issued` gives the number of the last collective.
    pub fn abort(&self, last_issued: impl FnOnce() -> u64) {
        let channel = &self.team.channel;
        channel.interrupt(Interrupt::Abort);
        // Any running operation has failed by the time this lock is free.
        let state = lock(&self.state);
        if state.is_some() && self.failure.check().is_ok() {
            let (error, call) = (channel.interrupted(), Call::between(last_issued()));
            channel.fail(&error, call.sequence);
            self.fail(call, error);
        }
    }

    /// Ends the running operation, if any, and leaves the team.
    pub fn shut_down(&self, reason: Interrupt) {
        self.team.channel.interrupt(reason);
        if lock(&self.state).take().is_some() {
            self.abandon_messages();
            self.team.channel.publish_cause();
            self.team.channel.close();
            self.trace.close();
        }
    }
}
