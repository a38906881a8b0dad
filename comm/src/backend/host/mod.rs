//! The back end for CPU buffers: algorithms over the host links, ordered on CPU streams.

mod across;
mod collectives;
mod engine;
mod fused;
mod inquest;
mod island;
mod messages;

use std::sync::{Arc, Mutex, MutexGuard};

use smallvec::SmallVec;

#[cfg(feature = "cuda")]
pub(super) use collectives::Tools;

use super::{Backend, Charter, Operation};
use crate::device::Stream;
use crate::device::cpu::{Batch, Tail};
use crate::link::shm::{Interrupt, Reducer, SLOT_BYTES};
use crate::os::lock;
use crate::vocabulary::{Footprint, OwnedRequest, Place, Request, Result};
use engine::Engine;

pub(crate) struct HostBackend {
    issuer: Mutex<Issuer>,
    /// Queued operations keep it alive.
    engine: Arc<Engine>,
}

/// What puts operations in order.
#[derive(Default)]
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
            issuer: Mutex::default(),
            engine: Arc::new(Engine::new(charter.job, charter.key, team, cursor)),
        })
    }

    /// Gives a collective its number.
    #[inline]
    fn admit(&self, is_collective: bool) -> Result<MutexGuard<'_, Issuer>> {
        let mut issuer = lock(&self.issuer);
        if issuer.closed {
            return Err(super::removed(&self.engine.key));
        }
        self.engine.failure.report(self.engine.failure.check())?;
        issuer.sequence += u64::from(is_collective);
        Ok(issuer)
    }
}

impl Backend for HostBackend {
    fn issue(
        &self,
        Operation { request, operands }: &mut Operation<'_>,
        stream: &Stream,
    ) -> Result<()> {
        let stream = stream.cpu()?;
        let mut issuer = self.admit(!request.signature.is_message())?;
        let sequence = issuer.sequence;
        if operands.can_be_queued() {
            let (engine, request) = (self.engine.clone(), request.to_owned());
            return operands.enqueue(stream, &mut issuer.tail, move |memory| {
                engine.run(sequence, &request.lend(), memory)
            });
        }
        self.engine.failure.report(
            operands.run_here(stream, issuer, |memory| self.engine.run(sequence, request, memory)),
        )
    }

    fn issue_group(&self, operations: &mut [Operation<'_>], stream: &Stream) -> Result<()> {
        let stream = stream.cpu()?;
        let requests: SmallVec<[_; 4]> = operations.iter().map(|operation| operation.request).collect();
        let joint = Request::joint_signature(requests.iter());
        let batch = Batch::of(operations.iter_mut().map(|operation| &mut operation.operands));
        let mut issuer = self.admit(joint.is_some())?;
        let sequence = issuer.sequence;
        if batch.can_be_queued() {
            let (engine, requests): (_, Vec<_>) =
                (self.engine.clone(), requests.into_iter().map(Request::to_owned).collect());
            return batch.enqueue(stream, &mut issuer.tail, move |memories| {
                engine.run_group(
                    sequence,
                    joint,
                    &requests.iter().map(OwnedRequest::lend).collect::<Vec<_>>(),
                    memories,
                )
            });
        }
        self.engine.failure.report(batch.run_here(stream, issuer, |memories| {
            self.engine.run_group(sequence, joint, &requests, memories)
        }))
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

        let team = &self.engine.team;
        let timeout = team.channel.timeout;
        let drained = pending.map_or(Ok(true), |work| work.wait_at_most(timeout));
        let is_overdue = matches!(drained, Ok(false));
        self.engine.shut_down(if is_overdue { Interrupt::Overdue } else { Interrupt::Abandon });
        self.engine.failure.on_removal(&self.engine.key, team.ranks[team.own], drained, timeout)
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
