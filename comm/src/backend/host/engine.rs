//! Runs a context's operations, one at a time, on whichever thread's turn it is.

use std::iter::once;
use std::sync::{Arc, Mutex};

use super::collectives::CollectiveState;
use super::messages;
use crate::backend::Entry;
use crate::backend::failure::Failure;
use crate::backend::interface::InitArgs;
use crate::bootstrap::Job;
use crate::device::host::{Access, Memory};
use crate::op::{Call, Collective, Counts, Op, Request, Signature};
use crate::os::lock;
use crate::team::{Cursor, Interrupt, Session, Team};
use crate::trace::Trace;
use crate::types::{Error, Result};

pub(super) struct Engine {
    pub team: Team,
    /// `None` once the team is closed.
    state: Mutex<Option<CollectiveState>>,
    pub failure: Failure,
    trace: Trace,
    job: Arc<Job>,
}

impl Engine {
    pub fn new(args: &InitArgs<'_>, team: Team, cursor: Cursor) -> Self {
        let state = Mutex::new(Some(CollectiveState::new(&team, cursor)));
        Self {
            team,
            state,
            failure: Failure::new(args),
            trace: args.trace.clone(),
            job: args.job.clone(),
        }
    }

    /// `sequence` is this collective's number, or for a message the last collective's.
    #[inline(always)]
    pub fn run(
        &self,
        sequence: u64,
        request: &Request<'_>,
        memory: Result<Memory<'_>>,
    ) -> Result<()> {
        let collective = match &request.op {
            Op::Collective(collective) => collective,
            Op::Message(message) => {
                let call = Call::of(sequence.wrapping_add(1), request.op);
                self.trace.begin(call, once(request));
                return self
                    .with_messages(call, || messages::run_one(&self.team, call, message, memory?));
            }
        };
        let call = Call::of(sequence, request.op);
        match memory {
            Ok(memory) => {
                self.trace.begin(call, once(request));
                self.with_state(call, |state| {
                    state.run(&self.team, call, collective, &request.counts, memory)
                })
            }
            Err(poisoned) => self.skip(sequence, poisoned),
        }
    }

    /// As `run`, with the owned buffers in `access` besides the `borrowed` ones.
    #[inline(never)]
    pub fn run_owned<'a>(
        &self,
        sequence: u64,
        request: &Request<'_>,
        access: Access<'a>,
        mut borrowed: Memory<'a>,
    ) -> Result<()> {
        let inputs = access.lend(std::slice::from_mut(&mut borrowed), |memory| memory);
        self.run(sequence, request, inputs.map(|()| borrowed))
    }

    /// Runs the collectives, for which `joint` stands, and then the messages.
    pub fn run_group<'a>(
        &self,
        sequence: u64,
        joint: Option<Call>,
        mut entries: Vec<Entry<'a>>,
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
            inputs.and_then(|()| messages::run_all(&self.team, call, entries))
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
        self.failure.set(&self.team, call, error)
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
            self.team.channel.close();
            self.trace.close();
        }
    }
}
