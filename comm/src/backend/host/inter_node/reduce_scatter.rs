//! Reduce and reduce-scatter between nodes: each leader sends each other the slices that its
//! members own, in one round.

use super::hierarchy::{Agreement, Hierarchy};
use super::reductions::LeaderReduction;
use crate::backend::host::intra_node::{Shape, copies, pieces};
use crate::device::host::Memory;
use crate::op::{Blocks, Data, Pairwise};
use crate::types::{ContextRank, LocalRank, NodeIndex, ReduceOp, Result};

impl Hierarchy<'_, '_> {
    /// Reduce, where `root` *owns* the only block, and reduce-scatter, where each member owns a
    /// block. A node's slice is its owners' pieces, which its leader scatters to them.
    pub(super) fn reduce_for_owners(
        &mut self,
        block: Data,
        op: ReduceOp,
        root: Option<ContextRank>,
        (source, target): Memory<'_>,
    ) -> Result<()> {
        if block.count == 0 {
            return self.agree();
        }
        let team = self.team;
        let owners_on = |index: NodeIndex| {
            team.nodes[index]
                .members
                .iter()
                .copied()
                .filter(|&member| root.is_none_or(|root| root == member))
        };
        let counts: Vec<_> = team.node_indices().map(|index| owners_on(index).count()).collect();
        let (owners, most) = (Blocks::of(&counts, 1), counts.iter().copied().max().unwrap_or(1));
        let (all, ours) = (counts.iter().sum::<usize>(), counts[team.own_node.0]);

        let mut reduction = LeaderReduction::new(team, block.element, op);
        let (growth, piece_bytes) =
            (reduction.partial.growth(), reduction.share_bytes(counts.len() * most, 8));
        let (mut partials, mut results) =
            (team.scratch(all * piece_bytes * growth)?, team.scratch(ours * piece_bytes)?);
        for piece in pieces(0..block.bytes(), piece_bytes) {
            let len = piece.len();
            let (partial, result) = (partials.first(all * len * growth), results.first(ours * len));
            for (owner, into) in
                team.node_indices().flat_map(owners_on).zip(partial.chunks_mut(len * growth))
            {
                let start = root.map_or(owner.0 * block.bytes(), |_| 0);
                reduction.partial.begin(&source.unwrap_or(target)[start..][piece.clone()], into);
            }
            self.reduce_on_leader(reduction.partial.kernel, partial)?;
            if team.is_leader() {
                let slice =
                    |NodeIndex(index)| owners.at(index).start * len..owners.at(index).end * len;
                reduction.collect(self, partial, slice)?;
                let own = slice(team.own_node);
                reduction.fold(Some(&partial[own.start * growth..own.end * growth]), result);
            }
            let sent = match root.map(|root| team.local_rank_of(root)) {
                None => Blocks::Even(len),
                Some(Some(LocalRank(rank))) => Blocks::Only { rank, bytes: len },
                Some(None) => Blocks::Even(0),
            };
            // A reduce-scatter in place has all blocks in its target.
            let start =
                if root.is_none() && source.is_none() { team.own.0 * block.bytes() } else { 0 };
            let (leader, into) =
                (team.local_leader(), target[start..].get_mut(piece).unwrap_or_default());
            let pairwise = Pairwise {
                element: block.element,
                sent,
                received: Blocks::Only { rank: leader.0, bytes: into.len() },
            };
            copies::pairwise(
                self.session,
                Shape::scatter(leader, len.min(ours * len)),
                &pairwise,
                result,
                into,
            )?;
        }
        self.agreement = Agreement::Reached;
        Ok(())
    }
}
