//! Allgather between nodes: direct, or merged along a tree.
//!
//! Direct, a leader sends one message to each other leader. In the tree it has three neighbours,
//! but sends each the whole result.

use leancomm_kernels::Kernel;

use super::hierarchy::{Hierarchy, Transfers, cut};
use crate::backend::host::intra_node::{broadcast, copies};
use crate::backend::host::select::{Choice, select};
use crate::device::host::Memory;
use crate::op::{Algorithm, Blocks};
use crate::team::{Transfer, TransferHeader};
use crate::types::{ElementType, NodeIndex, ReduceOp, Result, Tree};

impl Hierarchy<'_, '_> {
    /// Each node allgathers its own blocks, the leaders exchange them, and each leader broadcasts
    /// what it received on its node.
    pub(super) fn allgather(
        &mut self,
        (source, target): Memory<'_>,
        blocks: &Blocks<'_>,
    ) -> Result<()> {
        self.agree()?;
        let (team, members) = (self.team, &self.team.node().members);
        let place_of = |local| blocks.at(team.context_rank_of(local).0);
        match source {
            Some(source) => copies::allgather(self.session, source, target, place_of)?,
            None => copies::allgather_in_place(self.session, blocks.at(0).len(), target, place_of)?,
        }

        let starts =
            std::iter::once(0).chain(members.iter().map(|&member| blocks.at(member.0).end));
        let ends = members.iter().map(|&member| blocks.at(member.0).start).chain([target.len()]);
        let gaps = starts.zip(ends).filter(|(start, end)| start < end);
        let (nodes, bytes) = (team.nodes.len(), target.len());
        if team.is_leader()
            && select(&team.channel, Choice::Allgather { nodes, bytes }) == Algorithm::Tree
        {
            gaps.clone().for_each(|(start, end)| target[start..end].fill(0));
            self.merge_through_tree(Tree::binary(nodes), target)?;
        } else if team.is_leader() {
            let mut by_member: Vec<_> =
                cut(target, (0..team.size()).map(|member| blocks.at(member))).collect();
            let own: Vec<&[u8]> =
                members.iter().map(|&member| &*std::mem::take(&mut by_member[member.0])).collect();
            let mut transfers = Transfers::new();
            for (_, node) in team.other_nodes() {
                transfers.extend(
                    own.iter()
                        .map(|block| Transfer::to(node.leader, TransferHeader::default(), block)),
                );
                let theirs =
                    node.members.iter().map(|&member| std::mem::take(&mut by_member[member.0]));
                transfers
                    .extend(theirs.map(|block| {
                        Transfer::from(node.leader, TransferHeader::default(), block)
                    }));
            }
            self.transfer(&mut transfers)?;
        }
        for (start, end) in gaps {
            broadcast::run(self.session, team.local_leader(), &mut target[start..end])?;
        }
        Ok(())
    }

    /// Allgather, on a leader whose `target` has zeros in place of the other nodes' blocks.
    fn merge_through_tree(&self, tree: Tree, target: &mut [u8]) -> Result<()> {
        let (kernel, piece_bytes) =
            (Kernel::best(ElementType::U8, ReduceOp::Max.kind()), self.team.piece_bytes() / 2);
        target
            .chunks_mut(piece_bytes)
            .try_for_each(|piece| self.tree_reduce(tree, kernel, piece))?;
        target
            .chunks_mut(piece_bytes)
            .try_for_each(|piece| self.tree_broadcast(tree, NodeIndex(0), piece))
    }
}
