//! Broadcast between nodes: direct, along a chain, or along a tree.
//!
//! Direct takes one hop, and the root sends the message once to each node. The chain and the tree
//! are pipelines, in which a leader sends it once or twice.

use super::hierarchy::{Hierarchy, Transfers};
use crate::backend::host::intra_node::broadcast;
use crate::backend::host::select::{Choice, select};
use crate::op::Algorithm;
use crate::team::{Transfer, TransferHeader};
use crate::types::{ContextRank, NodeIndex, Result, Tree};

impl Hierarchy<'_, '_> {
    /// A large message is pipelined along a chain of the leaders, so that none sends it twice.
    pub(super) fn broadcast(&mut self, root: ContextRank, data: &mut [u8]) -> Result<()> {
        self.agree()?;
        let team = self.team;
        let (count, own) = (team.nodes.len(), team.own_node.0);
        let first = team
            .nodes
            .iter()
            .position(|node| node.members.binary_search(&root).is_ok())
            .expect("the root is a member");
        let algorithm =
            select(&team.channel, Choice::Broadcast { nodes: count, bytes: data.len() });
        let (previous, next) = match algorithm {
            Algorithm::Direct => (first, if own == first { count - 1 } else { 0 }),
            _ => ((own + count - 1) % count, usize::from((own + 1) % count != first)),
        };
        let followers = team.other_nodes().take(next).map(|(_, node)| node.leader);
        // A byte stream has no boundaries, so a rank that forwards nothing needs no pieces.
        let tree = (algorithm == Algorithm::Tree).then(|| Tree::binary(count));
        let has_one_job =
            tree.is_none() && team.node().members.len() == 1 && (own == first || next == 0);
        let piece_bytes = if has_one_job { data.len().max(1) } else { team.piece_bytes() };

        for piece in data.chunks_mut(piece_bytes) {
            if let Some(local) = team.local_rank_of(root) {
                broadcast::run(self.session, local, piece)?;
            } else if team.is_leader() && tree.is_none() {
                self.transfer(&mut [Transfer::from(
                    team.nodes[NodeIndex(previous)].leader,
                    TransferHeader::default(),
                    piece,
                )])?;
            }
            if let Some(tree) = tree.filter(|_| team.is_leader()) {
                self.tree_broadcast(tree, NodeIndex(first), piece)?;
            } else if team.is_leader() {
                self.transfer(
                    &mut followers
                        .clone()
                        .map(|leader| Transfer::to(leader, TransferHeader::default(), piece))
                        .collect::<Transfers<'_>>(),
                )?;
            }
            if own != first {
                broadcast::run(self.session, team.local_leader(), piece)?;
            }
        }
        Ok(())
    }
}
