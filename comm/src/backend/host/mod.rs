//! The back end for CPU buffers: algorithms over the host links, ordered on CPU streams.

mod allreduce;
mod broadcast;
mod route;
mod transfer;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::failure::Failure;
use super::{Backend, Operation};
use crate::bootstrap::Job;
use crate::device::Stream;
use crate::device::cpu::{Memory, Tail};
use crate::kernel::Kernel;
use crate::link::shm::{Channel, Cursor, Interrupt, Reducer, SLOT_BYTES, Session};
use crate::os::lock;
use crate::vocabulary::{Call, Error, Footprint, Result, Signature};

pub(crate) struct HostBackend {
    issuer: Mutex<Issuer>,
    /// Queued operations keep it alive.
    engine: Arc<Engine>,
    timeout: Duration,
}

/// What puts operations in order.
#[derive(Default)]
struct Issuer {
    sequence: u64,
    tail: Tail,
    closed: bool,
}

impl AsMut<Tail> for Issuer {
    fn as_mut(&mut self) -> &mut Tail {
        &mut self.tail
    }
}

/// What runs operations, one at a time.
struct Engine {
    key: Arc<str>,
    job: Arc<Job>,
    channel: Channel,
    /// `None` once the channel is closed.
    tools: Mutex<Option<(Cursor, Reducer)>>,
    failure: Failure,
}

impl HostBackend {
    /// Meets the other ranks of the job under `key`.
    pub fn create(job: &Arc<Job>, key: &Arc<str>, timeout: Duration) -> Result<Self> {
        let (channel, cursor) =
            Channel::join(&job.link, key, &job.ranks, job.rank, Call::create(false), timeout)
                .inspect_err(|error| job.tell_launcher(error))?;
        let tools = Mutex::new(Some((cursor, Reducer::new(channel.own(), channel.size()))));
        let engine = Engine {
            key: key.clone(),
            job: job.clone(),
            channel,
            tools,
            failure: Failure::default(),
        };
        Ok(Self { issuer: Mutex::default(), engine: Arc::new(engine), timeout })
    }
}

impl Backend for HostBackend {
    fn issue(
        &self,
        Operation { signature, operands }: &mut Operation<'_>,
        stream: &Stream,
    ) -> Result<()> {
        let stream = stream.cpu()?;
        let mut issuer = lock(&self.issuer);
        if issuer.closed {
            return Err(super::removed(&self.engine.key));
        }
        self.engine.failure.report(self.engine.failure.check())?;
        issuer.sequence += 1;
        let sequence = issuer.sequence;

        if operands.can_be_queued() {
            let (engine, signature) = (self.engine.clone(), *signature);
            return operands.enqueue(stream, &mut issuer.tail, move |memory| {
                engine.run(sequence, &signature, memory)
            });
        }
        self.engine.failure.report(
            operands
                .run_here(stream, issuer, |memory| self.engine.run(sequence, signature, memory)),
        )
    }

    fn skip(&self) {
        lock(&self.issuer).sequence += 1;
    }

    fn synchronize(&self, stream: &Stream) -> Result<()> {
        self.engine.failure.report(stream.synchronize().and_then(|()| self.engine.failure.check()))
    }

    fn close(&self) -> Result<()> {
        let mut issuer = lock(&self.issuer);
        issuer.closed = true;
        let pending = issuer.tail.pending();
        drop(issuer);

        let drained = pending.map_or(Ok(true), |work| work.wait_at_most(self.timeout));
        let is_overdue = matches!(drained, Ok(false));
        self.engine.shut_down(if is_overdue { Interrupt::Overdue } else { Interrupt::Abandon });
        self.engine.failure.on_removal(&self.engine.key, drained, self.timeout)
    }

    fn abort(&self) {
        let engine = &self.engine;
        engine.channel.interrupt(Interrupt::Abort);
        // A running operation has failed by the time that this lock is free.
        let tools = lock(&engine.tools);
        if tools.is_some() && engine.failure.check().is_ok() {
            let error = engine.channel.interrupted();
            let call = Call::between(lock(&self.issuer).sequence);
            engine.channel.fail(&error, call.sequence);
            engine.fail(call, error);
        }
    }

    fn footprint(&self) -> Footprint {
        let channel = &self.engine.channel;
        let lists = channel.heap_bytes() + Reducer::heap_bytes(channel.size());
        Footprint::on_host(SLOT_BYTES + size_of::<Self>() + size_of::<Engine>() + lists)
    }
}

impl Drop for HostBackend {
    fn drop(&mut self) {
        self.engine.shut_down(Interrupt::Abandon);
    }
}

impl Engine {
    fn run(&self, sequence: u64, signature: &Signature, memory: Result<Memory<'_>>) -> Result<()> {
        let mut tools = lock(&self.tools);
        self.failure.check()?;
        // With a spoilt input this rank still shows up, so that its peers neither wait for it
        // nor take its data. The context goes on if all ranks do the same.
        let signature = if memory.is_ok() { signature } else { &Signature::Skipped };
        let call = Call::new(sequence, *signature);
        let Some((cursor, reducer)) = &mut *tools else {
            return Err(self.fail(call, self.channel.interrupted()));
        };

        let mut spoilt = Ok(());
        let memory = memory.unwrap_or_else(|error| {
            spoilt = Err(error);
            (None, &mut [])
        });
        let outcome = Session::run(&self.channel, cursor, call, |session| match *signature {
            Signature::Allreduce { data, op } => {
                allreduce::run(session, reducer, Kernel::best(data.element, op), memory)
            }
            Signature::Broadcast { root, .. } => broadcast::run(session, root, memory.1),
            Signature::Create { .. } | Signature::Skipped | Signature::Barrier => {
                session.exchange()
            }
        });
        let outcome = outcome.map_err(|error| self.fail(call, error));
        spoilt.and(outcome)
    }

    #[cold]
    fn fail(&self, call: Call, error: Error) -> Error {
        self.job.tell_launcher(&error);
        self.failure.set(&self.key, call, error)
    }

    /// Ends the running operation, if any, and leaves the channel.
    fn shut_down(&self, reason: Interrupt) {
        self.channel.interrupt(reason);
        if lock(&self.tools).take().is_some() {
            self.channel.close();
        }
    }
}
