//! Intra-node collectives, among members that share memory.

pub(super) mod allreduce;
mod block_exchange;
pub(super) mod broadcast;
mod cache_route;
pub(super) mod copies;
mod parts;
pub(super) mod reductions;
mod registered;
mod round_trip;
mod transfer;

pub(crate) use parts::Shape;
pub(super) use transfer::{pieces, slice_of};

use leancomm_kernels::Kernel;

use crate::device::host::Memory;
use crate::op::{Blocks, Collective, Counts, Pairwise};
use crate::team::Session;
use crate::transport::shm::Reducer;
use crate::types::{LocalRank, Result};

/// Runs a collective of a context whose ranks are all on one node.
#[inline]
pub(super) fn run(
    session: &mut Session<'_>,
    reducer: &mut Reducer,
    collective: &Collective,
    counts: &Counts<'_>,
    memory: Memory<'_>,
) -> Result<()> {
    if let Collective::Allreduce { data, op } = *collective {
        allreduce::run(session, reducer, Kernel::best(data.element, op.kind()), memory)
    } else if let Collective::Broadcast { root, .. } = *collective {
        broadcast::run(session, LocalRank(root), memory.1)
    } else {
        run_by_blocks(session, reducer, collective, counts, memory)
    }
}

/// A separate function, so that the two commonest collectives keep a short path.
#[inline(never)]
fn run_by_blocks(
    session: &mut Session<'_>,
    reducer: &mut Reducer,
    collective: &Collective,
    counts: &Counts<'_>,
    memory: Memory<'_>,
) -> Result<()> {
    let (source, target) = (memory.0.unwrap_or_default(), memory.1);
    let own = session.channel().own().0;
    match *collective {
        Collective::Reduce { data, op, root } => reductions::reduce(
            session,
            reducer,
            Kernel::best(data.element, op.kind()),
            LocalRank(root),
            (memory.0, target),
        ),
        Collective::ReduceScatter { block, op } if memory.0.is_none() => {
            reductions::reduce_scatter_in_place(
                session,
                reducer,
                Kernel::best(block.element, op.kind()),
                block.bytes(),
                target,
            )
        }
        Collective::ReduceScatter { block, op } => reductions::reduce_scatter(
            session,
            reducer,
            Kernel::best(block.element, op.kind()),
            source,
            target,
        ),
        Collective::Allgather { block } if memory.0.is_none() => {
            let bytes = block.bytes();
            copies::allgather_in_place(session, bytes, target, move |member| {
                member.0 * bytes..(member.0 + 1) * bytes
            })
        }
        Collective::Allgather { .. } => copies::allgather_even(session, source, target),
        Collective::Allgatherv { total, .. } => {
            let blocks = Blocks::of(counts[1], total.element.bytes());
            copies::allgather(session, source, target, |member| blocks.at(member.0))
        }
        Collective::Alltoall { block } => copies::alltoall(session, block.bytes(), source, target),
        Collective::Alltoallv { element, .. } => {
            copies::alltoallv(session, &Pairwise::alltoallv(element, *counts), source, target)
        }
        Collective::Gather { block, root } => copies::pairwise(
            session,
            Shape::gather(LocalRank(root), block.bytes()),
            &Pairwise::gather(block, root, own),
            source,
            target,
        ),
        Collective::Scatter { block, root } => copies::pairwise(
            session,
            Shape::scatter(LocalRank(root), block.bytes()),
            &Pairwise::scatter(block, root, own),
            source,
            target,
        ),
        Collective::Barrier | Collective::Split { .. } => session.exchange(),
        Collective::Allreduce { .. } | Collective::Broadcast { .. } => {
            unreachable!("`run` has these")
        }
    }
}
