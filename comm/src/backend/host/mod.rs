//! The back end for CPU buffers: algorithms over the host links, ordered on CPU streams.

mod collectives;
mod engine;
mod fused;
mod inter_node;
mod intra_node;
mod messages;
mod mismatch;

use std::sync::{Arc, Mutex, MutexGuard};

pub(super) use collectives::Tools;

use super::{Backend, Bundle, Charter, Entry, Operation};
use crate::device::Stream;
use crate::device::host::{Batch, Memory, Tail};
use crate::os::lock;
use crate::team::Interrupt;
use crate::transport::shm::{Reducer, SLOT_BYTES};
use crate::types::{Footprint, Place, Result};
use engine::Engine;

pub(crate) struct HostBackend {
    issuer: Mutex<Issuer>,
    /// Queued operations keep it alive.
    engine: Arc<Engine>,
}

/// What puts operations in order.
struct Issuer {
    /// The number of the last collective.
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
    /// Meets the other members.
    pub fn create(charter: &Charter<'_>) -> Result<Self> {
        let (team, cursor) = charter.join(Place::Cpu)?;
        Ok(Self {
            issuer: Mutex::new(Issuer {
                sequence: charter.first_sequence,
                tail: Tail::default(),
                closed: false,
            }),
            engine: Arc::new(Engine::new(charter, team, cursor)),
        })
    }

    /// Gives a collective its number.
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
}

/// Puts the memories of a group's owned buffers in their `places`, unless an input is spoilt.
#[inline]
fn lend<'a>(
    entries: &mut [Entry<'a>],
    places: impl Iterator<Item = usize>,
    memories: Result<Vec<Memory<'a>>>,
) -> Result<()> {
    memories
        .map(|memories| places.zip(memories).for_each(|(place, memory)| entries[place].1 = memory))
}

impl Backend for HostBackend {
    fn issue(
        &self,
        Operation { request, operands }: &mut Operation<'_>,
        stream: &Stream,
    ) -> Result<()> {
        let stream = stream.cpu()?;
        let mut issuer = self.admit(!request.op.is_message())?;
        let sequence = issuer.sequence;
        if operands.can_be_queued() {
            let (engine, request) = (self.engine.clone(), request.into_owned());
            return operands.enqueue(stream, &mut issuer.tail, move |memory| {
                engine.run(sequence, &request.lend(), memory)
            });
        }
        self.engine.failure.report(
            operands.run_here(stream, issuer, |memory| self.engine.run(sequence, request, memory)),
        )
    }

    fn issue_group(
        &self,
        Bundle { entries, held, places, joint }: &mut Bundle<'_>,
        stream: &Stream,
    ) -> Result<()> {
        let (stream, has_borrowed) = (stream.cpu()?, held.len() < entries.len());
        let batch = Batch::of(held.iter_mut().map(|operation| &mut operation.operands));
        let mut issuer = self.admit(joint.call(0).is_some())?;
        let (sequence, joint) = (issuer.sequence, joint.call(issuer.sequence));
        if batch.can_be_queued() && !has_borrowed {
            let (engine, requests): (_, Vec<_>) = (
                self.engine.clone(),
                entries.iter().map(|(request, _)| request.into_owned()).collect(),
            );
            return batch.enqueue(stream, &mut issuer.tail, move |memories| {
                let mut entries: Vec<_> =
                    requests.iter().map(|request| (request.lend(), Memory::default())).collect();
                let lent = lend(&mut entries, 0.., memories);
                engine.run_group(sequence, joint, &mut entries, lent)
            });
        }
        self.engine.failure.report(batch.run_here(stream, issuer, |memories| {
            let mut entries = std::mem::take(entries);
            let lent = lend(&mut entries, places.iter().copied(), memories);
            self.engine.run_group(sequence, joint, &mut entries, lent)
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
