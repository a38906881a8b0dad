//! Pipelined binary tree algorithms between the leaders of many nodes.
//!
//! If each leader talked to all the others, its messages and sockets would grow with their number.
//! In the tree it has at most three neighbours. A tree reduce takes data to the root, and a tree
//! broadcast brings the result back. Both go in pieces, so all levels work at once.
//!
//! An allreduce of n bytes on k nodes takes about 2 log2(k) hops. A leader sends up to 3n bytes.

use leancomm_kernels::Kernel;

use super::hierarchy::{Hierarchy, Transfers, cut};
use crate::backend::host::intra_node::pieces;
use crate::op::Call;
use crate::team::{Transfer, TransferHeader};
use crate::transport::mux::StreamKind;
use crate::types::{ContextRank, NodeIndex, Result, Tree};

impl Hierarchy<'_, '_> {
    /// The tree's vertices are the nodes, by index.
    fn leader_of(&self, vertex: usize) -> ContextRank {
        self.team.nodes[NodeIndex(vertex)].leader
    }

    /// On a leader: the combined call of all nodes, given its own node's call.
    pub(super) fn join_calls(&self, tree: Tree, own: Call) -> Result<Call> {
        let (children, parent) =
            (tree.children(self.team.own_node.0), tree.parent(self.team.own_node.0));
        let run = |transfers: &mut Transfers<'_>| {
            self.team.transfer(self.call, StreamKind::Collectives, transfers, true)
        };
        let hear = |indices: &mut dyn Iterator<Item = usize>| {
            let mut transfers = indices
                .map(|index| {
                    Transfer::from(self.leader_of(index), TransferHeader::of(own.words()), &mut [])
                })
                .collect();
            run(&mut transfers).map(|()| {
                transfers.into_iter().map(|transfer| Call::from_words(transfer.heard.words))
            })
        };
        let tell = |indices: &mut dyn Iterator<Item = usize>, call: Call| {
            run(&mut indices
                .map(|index| {
                    Transfer::to(self.leader_of(index), TransferHeader::of(call.words()), &[])
                })
                .collect())
        };
        let branch =
            Call::joined(hear(&mut children.clone())?.chain([own])).unwrap_or(Call::MISMATCHED);
        children
            .clone()
            .try_for_each(|child| self.team.check_lateness(self.leader_of(child), self.call))?;
        tell(&mut parent.into_iter(), branch)?;
        let all = hear(&mut parent.into_iter())?.next().unwrap_or(branch);
        tell(&mut children.clone(), all).map(|()| all)
    }

    /// Tree reduce, on a leader: reduces its children's pieces into `piece`, in order, and sends
    /// the result to its parent.
    pub(super) fn tree_reduce(&self, tree: Tree, kernel: Kernel, piece: &mut [u8]) -> Result<()> {
        let (children, len) = (tree.children(self.team.own_node.0), piece.len());
        let mut scratch = self.team.scratch(children.len() * len)?;
        let theirs = scratch.first(children.len() * len);
        let slots = cut(theirs, pieces(0..children.len() * len, len));
        self.transfer(
            &mut children
                .zip(slots)
                .map(|(child, slot)| {
                    Transfer::from(self.leader_of(child), TransferHeader::default(), slot)
                })
                .collect::<Transfers<'_>>(),
        )?;
        kernel.fold(std::iter::once(None).chain(theirs.chunks(len).map(Some)), piece);
        let parent = tree.parent(self.team.own_node.0);
        self.transfer(
            parent
                .map(|parent| {
                    Transfer::to(self.leader_of(parent), TransferHeader::default(), piece)
                })
                .as_mut_slice(),
        )
    }

    /// Tree broadcast from the node `source`, on a leader: receives `piece` and passes it on.
    pub(super) fn tree_broadcast(
        &self,
        tree: Tree,
        source: NodeIndex,
        piece: &mut [u8],
    ) -> Result<()> {
        let (from, onward) = tree.broadcast_from(source.0, self.team.own_node.0);
        self.transfer(
            from.map(|from| Transfer::from(self.leader_of(from), TransferHeader::default(), piece))
                .as_mut_slice(),
        )?;
        self.transfer(
            &mut onward
                .map(|next| Transfer::to(self.leader_of(next), TransferHeader::default(), piece))
                .collect::<Transfers<'_>>(),
        )
    }
}
