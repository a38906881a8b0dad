//! Numbering operations, and running or queueing them in the order of their streams.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

use smallvec::SmallVec;

use super::engine::Engine;
use super::nonblocking::{MessageThread, Nonblocking};
use super::probe::{probe, try_probe};
use super::turnstile::{Delayed, Turnstile};
use crate::backend::interface::{Backend, InitArgs};
use crate::backend::operation::Operation;
use crate::backend::{GroupOperations, HostCall};
use crate::device::accel::DeviceMemory;
use crate::device::host::{Access, Batch, CpuStream, Memory, MessageBuffer, Tail, run_borrowed};
use crate::device::{Event, EventInner, Source, Stream, Target};
use crate::op::{Data, Message, Op, OwnedRequest};
use crate::os::lock;
use crate::team::Interrupt;
use crate::transport::shm::{Reducer, SLOT_BYTES};
use crate::types::{Footprint, Place, Reductions, Result};

pub(crate) struct HostBackend {
    issuer: Mutex<Issuer>,
    /// Queued operations keep it alive.
    engine: Arc<Engine>,
    turnstile: Turnstile,
}

/// The state that puts operations in order.
struct Issuer {
    /// The sequence number of the last collective.
    sequence: u64,
    tail: Tail,
    closed: bool,
}

impl AsMut<Tail> for Issuer {
    fn as_mut(&mut self) -> &mut Tail {
        &mut self.tail
    }
}

impl HostBackend {
    /// Performs the rendezvous with the other members.
    pub fn create(args: &InitArgs<'_>, message_thread: &Arc<MessageThread>) -> Result<Self> {
        let (mut team, cursor) = args.join(Place::Cpu)?;
        team.channel.forced_algorithm = args.forced_algorithm;
        Ok(Self {
            issuer: Mutex::new(Issuer {
                sequence: args.first_sequence,
                tail: Tail::default(),
                closed: false,
            }),
            engine: Arc::new(Engine::new(args, team, cursor, message_thread.clone())),
            turnstile: Turnstile::default(),
        })
    }

    /// Locks the order for a call that is to run on this thread.
    #[inline(always)]
    fn lock_for_caller(&self) -> (MutexGuard<'_, Issuer>, Option<Delayed<'_>>) {
        let issuer = lock(&self.issuer);
        if issuer.tail.is_done() {
            return (issuer, None);
        }
        drop(issuer);
        let delayed = self.turnstile.enter(|| lock(&self.issuer).tail.is_done());
        (lock(&self.issuer), Some(delayed))
    }

    #[inline]
    fn lock_for(&self, has_borrowed: bool) -> (MutexGuard<'_, Issuer>, Option<Delayed<'_>>) {
        if has_borrowed { self.lock_for_caller() } else { (lock(&self.issuer), None) }
    }

    /// Gives a collective its sequence number. Returns that, or else the last collective's.
    #[inline(always)]
    fn admit(&self, issuer: &mut Issuer, is_collective: bool) -> Result<u64> {
        if issuer.closed {
            return Err(self.engine.failure.removed());
        }
        self.engine.failure.report(self.engine.failure.check())?;
        issuer.sequence = issuer.sequence.wrapping_add(is_collective.into());
        Ok(issuer.sequence)
    }

    #[inline(never)]
    fn issue_borrowed_message(
        &self,
        message: &Message,
        memory: Memory<'_>,
        stream: &CpuStream,
    ) -> Result<()> {
        let (mut issuer, _delayed) = self.lock_for_caller();
        let sequence = self.admit(&mut issuer, false)?;
        let turn = self.engine.turns.take(message);
        let outcome = run_borrowed(stream, issuer, || {
            self.engine.run_message(sequence, message, turn, Ok(memory))
        });
        if outcome.is_err() {
            self.forfeit(&[*message], &[turn.number]);
        }
        self.engine.failure.report(outcome)
    }

    /// After an error. A message that has run has failed the context, so the others never ran.
    #[cold]
    fn forfeit(&self, messages: &[Message], turns: &[u32]) {
        if self.engine.failure.check().is_ok() {
            messages
                .iter()
                .zip(turns)
                .for_each(|(message, &turn)| self.engine.turns.forfeit(message, turn));
        }
    }

    /// Queues `run`, whose closure holds `heap_bytes` besides itself, and counts its memory meanwhile.
    #[inline]
    fn enqueue(
        &self,
        batch: Batch<'_>,
        (stream, mut issuer): (&CpuStream, MutexGuard<'_, Issuer>),
        heap_bytes: usize,
        run: impl FnOnce(&Engine, Access<'_>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let bytes = heap_bytes + size_of_val(&run) + batch.queued_bytes();
        self.engine.queued_bytes.fetch_add(bytes, Relaxed);
        let engine = self.engine.clone();
        let queued = batch.enqueue(stream, Some(&mut issuer.tail), move |access| {
            let outcome = run(&engine, access);
            engine.queued_bytes.fetch_sub(bytes, Relaxed);
            outcome
        });
        drop(issuer);
        self.engine.check_backlog();
        queued.inspect_err(|_| _ = self.engine.queued_bytes.fetch_sub(bytes, Relaxed))
    }

    /// As `issue`, for an operation that has owned buffers or none.
    #[inline(never)]
    fn issue_owned(
        &self,
        Operation { request, operands }: &mut Operation<'_>,
        stream: &CpuStream,
    ) -> Result<()> {
        let (has_borrowed, mut batch) = (operands.has_borrowed(), Batch::default());
        let borrowed = operands.split(0, &mut batch);
        let (mut issuer, _delayed) = self.lock_for(has_borrowed);
        let (sequence, message) =
            (self.admit(&mut issuer, !request.op.is_message())?, request.op.message());
        let turn = message.map_or(0, |message| self.engine.turns.take(message).number);
        let outcome = if has_borrowed {
            let run = |access: Access<'_>| {
                self.engine.run_owned(sequence, (request, turn), access, borrowed)
            };
            self.engine.failure.report(batch.run_here(stream, issuer, run))
        } else {
            let request = request.into_owned();
            self.enqueue(batch, (stream, issuer), request.heap_bytes(), move |engine, access| {
                engine.run_owned(sequence, (&request.lend(), turn), access, Memory::default())
            })
        };
        outcome.inspect_err(|_| self.forfeit(message.copied().as_slice(), &[turn]))
    }
}

impl Backend for HostBackend {
    fn issue(&self, operation: &mut Operation<'_>, stream: &Stream) -> Result<()> {
        let stream = stream.cpu()?;
        let Some(memory) = operation.operands.only_borrowed() else {
            return self.issue_owned(operation, stream);
        };
        let request = &operation.request;
        let collective = match &request.op {
            Op::Collective(collective) => collective,
            Op::Message(message) => return self.issue_borrowed_message(message, memory, stream),
        };
        let (mut issuer, _delayed) = self.lock_for_caller();
        let sequence = self.admit(&mut issuer, true)?;
        let run = || self.engine.run_collective(sequence, (request, collective), memory);
        self.engine.failure.report(run_borrowed(stream, issuer, run))
    }

    fn issue_group(&self, operations: &mut GroupOperations<'_>, stream: &Stream) -> Result<()> {
        let (stream, has_borrowed) = (stream.cpu()?, operations.has_borrowed());
        let GroupOperations { entries, held, places, joint, has_message } = operations;
        let (mut entries, mut batch) = (std::mem::take(entries), Batch::default());
        for (operation, &place) in held.iter_mut().zip(&*places) {
            entries[place].1 = operation.operands.split(place, &mut batch);
        }
        let messages = entries
            .iter()
            .take_while(|_| *has_message)
            .filter_map(|(request, _)| request.op.message());
        let messages: SmallVec<[Message; 4]> =
            messages.filter(|message| message.peer != self.engine.team.own.0).copied().collect();

        let (mut issuer, _delayed) = self.lock_for(has_borrowed);
        let sequence = self.admit(&mut issuer, joint.call(0).is_some())?;
        let turns: SmallVec<[u32; 4]> =
            messages.iter().map(|message| self.engine.turns.take(message).number).collect();
        let joint = joint.call(sequence);
        let outcome = if has_borrowed {
            self.engine.failure.report(batch.run_here(stream, issuer, |access| {
                self.engine.run_group(sequence, joint, (entries, &turns), access)
            }))
        } else {
            let requests: Vec<_> =
                entries.iter().map(|(request, _)| request.into_owned()).collect();
            let bytes = size_of_val(&requests[..])
                + requests.iter().map(OwnedRequest::heap_bytes).sum::<usize>();
            let turns = turns.clone();
            self.enqueue(batch, (stream, issuer), bytes, move |engine, access| {
                let entries = requests.iter().map(|request| (request.lend(), Memory::default()));
                engine.run_group(sequence, joint, (entries.collect(), &turns), access)
            })
        };
        outcome.inspect_err(|_| self.forfeit(&messages, &turns))
    }

    fn post(
        &self,
        Operation { request, operands }: &mut Operation<'_>,
        stream: &Stream,
    ) -> Result<Event> {
        let (message, buffer) = match (request.op, &operands.source, &mut operands.target) {
            (Op::Message(message), Some(Source::Owned(view)), _) => {
                (message, MessageBuffer::Source(*view))
            }
            (Op::Message(message), _, Some(Target::Owned(view))) => {
                (message, MessageBuffer::Target(view.reborrow()))
            }
            _ => unreachable!("the API layer refuses borrowed memory"),
        };
        let (stream, mut issuer) = (stream.cpu()?, lock(&self.issuer));
        self.admit(&mut issuer, false)?;
        let event =
            self.engine.failure.report(self.engine.post((message, buffer), stream, issuer))?;
        Ok(Event::new(EventInner::Cpu(event)))
    }

    fn probe(&self, peer: Option<usize>, tag: u32) -> Result<(usize, Data)> {
        self.admit(&mut lock(&self.issuer), false)?;
        self.engine.failure.report(probe(&self.engine, peer, tag))
    }

    fn try_probe(&self, peer: Option<usize>, tag: u32) -> Result<Option<(usize, Data)>> {
        self.admit(&mut lock(&self.issuer), false)?;
        self.engine.failure.report(try_probe(&self.engine, peer, tag))
    }

    fn run_host_call(&self, call: &mut dyn HostCall, stream: &Stream) -> Result<()> {
        let stream = stream.cpu()?;
        let (mut issuer, _delayed) = self.lock_for_caller();
        let sequence = self.admit(&mut issuer, true)?;
        self.engine
            .failure
            .report(run_borrowed(stream, issuer, || self.engine.run_host_call(sequence, call)))
    }

    fn alloc_device(&self, _: Data, _: Arc<Footprint>, _: &Stream) -> Result<DeviceMemory> {
        unreachable!("the API layer refuses it on the CPU")
    }

    fn check(&self) -> Result<()> {
        self.admit(&mut lock(&self.issuer), false)?;
        let members = self.engine.team.check_members();
        // Again, as the members' slots say nothing once this rank has let go of them.
        self.admit(&mut lock(&self.issuer), false)?;
        members.map_err(|error| error.within(format_args!("context {:?}", self.engine.failure.key)))
    }

    fn skip(&self) {
        let mut issuer = lock(&self.issuer);
        issuer.sequence = issuer.sequence.wrapping_add(1);
    }

    fn synchronize(&self, stream: &Stream) -> Result<()> {
        self.engine.failure.report(stream.synchronize().and_then(|()| self.engine.failure.check()))
    }

    fn close(&self) -> Result<()> {
        let mut issuer = lock(&self.issuer);
        issuer.closed = true;
        let pending = issuer.tail.pending();
        drop(issuer);

        let team = &self.engine.team;
        let timeout = team.channel.timeout.get().duration;
        let mut drained = pending.map_or(Ok(true), |work| work.wait_at_most(timeout));
        if let Ok(true) = drained {
            drained = self.engine.drain_messages();
            self.engine.warn_of_unreceived();
        }
        let is_overdue = matches!(drained, Ok(false));
        self.engine.shut_down(if is_overdue { Interrupt::Overdue } else { Interrupt::Abandon });
        self.engine.failure.on_removal(team.ranks[team.own], drained, timeout)
    }

    fn abort(&self) {
        self.engine.abort(|| lock(&self.issuer).sequence);
    }

    fn reductions(&self) -> Reductions {
        Reductions::supported(|_, _| true)
    }

    fn slots(&self) -> usize {
        1
    }

    fn footprint(&self) -> Footprint {
        let team = &self.engine.team;
        let lists = team.heap_bytes() + Reducer::heap_bytes(team.channel.size());
        let messages = self.engine.nonblocking_so_far().map_or(0, Nonblocking::heap_bytes)
            + self.engine.turns.heap_bytes();
        let fixed = SLOT_BYTES + size_of::<Self>() + size_of::<Engine>();
        Footprint::on_host(fixed + lists + messages + self.engine.backlog_bytes())
    }
}

impl Drop for HostBackend {
    fn drop(&mut self) {
        self.engine.shut_down(Interrupt::Abandon);
    }
}
