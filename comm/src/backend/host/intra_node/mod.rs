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
use crate::op::{Blocks, Collective, Counts, Pairwise};
use crate::team::Session;
use crate::transport::shm::Reducer;
use crate::types::Result;

/// Runs a collective of a context that is one island.
#[inline]
pub(super) fn run(
    session: &mut Session<'_>,
    reducer: &mut Reducer,
    collective: &Collective,
    counts: &Counts<'_>,
    memory: Memory<'_>,
) -> Result<()> {
    if let Collective::Allreduce { data, op } = *collective {
        allreduce::run(session, reducer, Kernel::best(data.element, op), memory)
    } else if let Collective::Broadcast { root, .. } = *collective {
        broadcast::run(session, root, memory.1)
    } else {
        run_by_blocks(session, reducer, collective, counts, memory)
    }
}

/// Apart, so that the two commonest collectives keep a short path.
#[inline(never)]
fn run_by_blocks(
    session: &mut Session<'_>,
    reducer: &mut Reducer,
    collective: &Collective,
    counts: &Counts<'_>,
    memory: Memory<'_>,
) -> Result<()> {
    let (source, target) = (memory.0.unwrap_or_default(), memory.1);
    let at = |bytes: usize| move |member: usize| member * bytes..(member + 1) * bytes;
    match *collective {
        Collective::Reduce { data, op, root } => folds::reduce(
            session,
            reducer,
            Kernel::best(data.element, op),
            root,
            (memory.0, target),
        ),
        Collective::ReduceScatter { block, op } => {
            folds::reduce_scatter(session, reducer, Kernel::best(block.element, op), source, target)
        }
        Collective::Allgather { block } => {
            copies::allgather(session, source, target, at(block.bytes()))
        }
        Collective::Allgatherv { total, .. } => {
            let blocks = Blocks::of(counts[1], total.element.bytes());
            copies::allgather(session, source, target, |member| blocks.at(member))
        }
        Collective::Alltoall { block } => copies::alltoall(session, source, target, block.bytes()),
        Collective::Alltoallv { element, .. } => {
            let Pairwise { sent, received, .. } = Pairwise::alltoallv(element, *counts);
            copies::alltoallv(session, (source, &sent), (target, &received))
        }
        Collective::Gather { root, .. } => copies::gather(session, root, source, target),
        Collective::Scatter { block, root } => {
            copies::scatter(session, root, (source, at(block.bytes())), target, block.bytes())
        }
        Collective::Barrier | Collective::Split { .. } => session.exchange(),
        Collective::Allreduce { .. } | Collective::Broadcast { .. } => {
            unreachable!("`run` has these")
        }
    }
}
