//! The collectives among members that share memory.

pub(super) mod allreduce;
pub(super) mod broadcast;
pub(super) mod copies;
mod deal;
pub(super) mod folds;
mod round_trip;
mod route;
mod transfer;

pub(super) use transfer::pieces;

use crate::device::host::Memory;
use crate::kernel::Kernel;
use crate::link::shm::{Reducer, Session};
use crate::vocabulary::{Blocks, Request, Result, Signature};

/// Runs a collective of a context that is one island.
#[inline]
pub(super) fn run(
    session: &mut Session<'_>,
    reducer: &mut Reducer,
    request: &Request<'_>,
    memory: Memory<'_>,
) -> Result<()> {
    match request.signature {
        Signature::Allreduce { data, op } => {
            allreduce::run(session, reducer, Kernel::best(data.element, op), memory)
        }
        Signature::Broadcast { root, .. } => broadcast::run(session, root, memory.1),
        _ => run_by_blocks(session, reducer, request, memory),
    }
}

/// Apart, so that the two commonest collectives keep a short path.
#[inline(never)]
fn run_by_blocks(
    session: &mut Session<'_>,
    reducer: &mut Reducer,
    request: &Request<'_>,
    memory: Memory<'_>,
) -> Result<()> {
    let (source, target) = (memory.0.unwrap_or_default(), memory.1);
    let at = |bytes: usize| move |member: usize| member * bytes..(member + 1) * bytes;
    match request.signature {
        Signature::Reduce { data, op, root } => folds::reduce(
            session,
            reducer,
            Kernel::best(data.element, op),
            root,
            (memory.0, target),
        ),
        Signature::ReduceScatter { block, op } => {
            folds::reduce_scatter(session, reducer, Kernel::best(block.element, op), source, target)
        }
        Signature::Allgather { block } => {
            copies::allgather(session, source, target, at(block.bytes()))
        }
        Signature::Allgatherv { total, .. } => {
            let blocks = Blocks::of(request.counts[1], total.element.bytes());
            copies::allgather(session, source, target, |member| blocks.at(member))
        }
        Signature::Alltoall { block } => copies::alltoall(session, source, target, block.bytes()),
        Signature::Alltoallv { element, .. } => {
            let [sent, received] = request.counts.map(|counts| Blocks::of(counts, element.bytes()));
            copies::alltoallv(session, (source, &sent), (target, &received))
        }
        Signature::Gather { root, .. } => copies::gather(session, root, source, target),
        Signature::Scatter { block, root } => {
            copies::scatter(session, root, (source, at(block.bytes())), target, block.bytes())
        }
        _ => session.exchange(),
    }
}
