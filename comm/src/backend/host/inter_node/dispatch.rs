//! From a collective to its algorithm between nodes.

use super::hierarchy::Hierarchy;
use crate::device::host::Memory;
use crate::op::{Blocks, Collective, Counts, Pairwise};
use crate::types::{ContextRank, Result};

impl Hierarchy<'_, '_> {
    pub fn collective(
        &mut self,
        collective: &Collective,
        counts: &Counts<'_>,
        memory: Memory<'_>,
    ) -> Result<()> {
        let (own, source) = (self.team.own.0, memory.0.unwrap_or_default());
        match *collective {
            Collective::Allreduce { data, op } => self.allreduce(data.element, op, memory),
            Collective::Reduce { data, op, root } => {
                self.reduce_for_owners(data, op, Some(ContextRank(root)), memory)
            }
            Collective::ReduceScatter { block, op } => {
                self.reduce_for_owners(block, op, None, memory)
            }
            Collective::Broadcast { root, .. } => self.broadcast(ContextRank(root), memory.1),
            Collective::Allgather { block } => self.allgather(memory, &Blocks::Even(block.bytes())),
            Collective::Allgatherv { total, .. } => {
                self.allgather(memory, &Blocks::of(counts[1], total.element.bytes()))
            }
            Collective::Alltoall { block } => {
                self.pairwise(&Pairwise::alltoall(block), source, memory.1)
            }
            Collective::Alltoallv { element, .. } => {
                self.pairwise(&Pairwise::alltoallv(element, *counts), source, memory.1)
            }
            Collective::Gather { block, root } => {
                self.pairwise(&Pairwise::gather(block, root, own), source, memory.1)
            }
            Collective::Scatter { block, root } => {
                self.pairwise(&Pairwise::scatter(block, root, own), source, memory.1)
            }
            Collective::Barrier | Collective::Split { .. } => self.agree(),
        }
    }
}
