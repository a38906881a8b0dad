//! Numbering operations, and running or queueing them in the order of their streams.

use std::sync::{Arc, Mutex, MutexGuard};

use super::engine::Engine;
use crate::backend::GroupOperations;
use crate::backend::interface::{Backend, InitArgs};
use crate::backend::operation::Operation;
use crate::device::Stream;
use crate::device::host::{Batch, CpuStream, Memory, Tail, run_borrowed};
use crate::os::lock;
use crate::team::Interrupt;
use crate::transport::shm::{Reducer, SLOT_BYTES};
use crate::types::{Footprint, Place, Result};

pub(crate) struct HostBackend {
    issuer: Mutex<Issuer>,
    /// Queued operations keep it alive.
    engine: Arc<Engine>,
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
    pub fn create(args: &InitArgs<'_>) -> Result<Self> {
        let (mut team, cursor) = args.join(Place::Cpu)?;
        team.channel.forced_algorithm = args.forced_algorithm;
        Ok(Self {
            issuer: Mutex::new(Issuer {
                sequence: args.first_sequence,
                tail: Tail::default(),
                closed: false,
            }),
            engine: Arc::new(Engine::new(args, team, cursor)),
        })
    }

    /// Gives a collective its sequence number.
    #[inline]
    fn admit(&self, is_collective: bool) -> Result<MutexGuard<'_, Issuer>> {
        let mut issuer = lock(&self.issuer);
        if issuer.closed {
            return Err(self.engine.failure.removed());
        }
        self.engine.failure.report(self.engine.failure.check())?;
        issuer.sequence = issuer.sequence.wrapping_add(is_collective.into());
        Ok(issuer)
    }

    /// As `issue`, for an operation that has owned buffers or none.
    #[inline(never)]
    fn issue_owned(
        &self,
        Operation { request, operands }: &mut Operation<'_>,
        stream: &CpuStream,
        mut issuer: MutexGuard<'_, Issuer>,
    ) -> Result<()> {
        let (sequence, has_borrowed, mut batch) =
            (issuer.sequence, operands.has_borrowed(), Batch::default());
        let borrowed = operands.split(0, &mut batch);
        if !has_borrowed {
            let (engine, request) = (self.engine.clone(), request.into_owned());
            return batch.enqueue(stream, Some(&mut issuer.tail), move |access| {
                engine.run_owned(sequence, &request.lend(), access, Memory::default())
            });
        }
        self.engine.failure.report(batch.run_here(stream, issuer, |access| {
            self.engine.run_owned(sequence, request, access, borrowed)
        }))
    }
}

impl Backend for HostBackend {
    fn issue(&self, operation: &mut Operation<'_>, stream: &Stream) -> Result<()> {
        let stream = stream.cpu()?;
        let issuer = self.admit(!operation.request.op.is_message())?;
        let Some(memory) = operation.operands.only_borrowed() else {
            return self.issue_owned(operation, stream, issuer);
        };
        let (sequence, request) = (issuer.sequence, &operation.request);
        let run = || self.engine.run(sequence, request, Ok(memory));
        self.engine.failure.report(run_borrowed(stream, issuer, run))
    }

    fn issue_group(
        &self,
        GroupOperations { entries, held, places, joint }: &mut GroupOperations<'_>,
        stream: &Stream,
    ) -> Result<()> {
        let stream = stream.cpu()?;
        let has_borrowed = held.len() < entries.len()
            || held.iter().any(|operation| operation.operands.has_borrowed());
        let (mut entries, mut batch) = (std::mem::take(entries), Batch::default());
        for (operation, &place) in held.iter_mut().zip(&*places) {
            entries[place].1 = operation.operands.split(place, &mut batch);
        }
        let mut issuer = self.admit(joint.call(0).is_some())?;
        let (sequence, joint) = (issuer.sequence, joint.call(issuer.sequence));
        if !has_borrowed {
            let requests: Vec<_> =
                entries.iter().map(|(request, _)| request.into_owned()).collect();
            let engine = self.engine.clone();
            return batch.enqueue(stream, Some(&mut issuer.tail), move |access| {
                let entries = requests.iter().map(|request| (request.lend(), Memory::default()));
                engine.run_group(sequence, joint, entries.collect(), access)
            });
        }
        self.engine.failure.report(batch.run_here(stream, issuer, |access| {
            self.engine.run_group(sequence, joint, entries, access)
        }))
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
        let timeout = team.channel.timeout;
        let drained = pending.map_or(Ok(true), |work| work.wait_at_most(timeout));
        let is_overdue = matches!(drained, Ok(false));
        self.engine.shut_down(if is_overdue { Interrupt::Overdue } else { Interrupt::Abandon });
        self.engine.failure.on_removal(team.ranks[team.own], drained, timeout)
    }

    fn abort(&self) {
        self.engine.abort(|| lock(&self.issuer).sequence);
    }

    fn footprint(&self) -> Footprint {
        let team = &self.engine.team;
        let lists = team.heap_bytes() + Reducer::heap_bytes(team.channel.size());
        Footprint::on_host(SLOT_BYTES + size_of::<Self>() + size_of::<Engine>() + lists)
    }
}

impl Drop for HostBackend {
    fn drop(&mut self) {
        self.engine.shut_down(Interrupt::Abandon);
    }
}
