//! Broadcast between nodes: direct, along a chain, or along a tree.
//!
//! Direct takes one hop, and the root sends the message once to each node. The chain and the tree
//! are pipelines, in which a leader sends it once or twice.

use super::hierarchy::{Crossing, Transfers};
use crate::backend::host::intra_node::broadcast;
use crate::backend::host::select::{Choice, select};
use crate::op::Algorithm;
use crate::team::{Head, Transfer};
use crate::types::{ContextRank, NodeIndex, Result, Tree};

impl Crossing<'_, '_> {
    /// A large message is pipelined along a chain of the leaders, so that none sends it twice.
    pub(super) fn broadcast(&mut self, root: ContextRank, data: &mut [u8]) -> Result<()> {
        self.agree()?;
        let team = self.team;
        let (count, own) = (team.islands.len(), team.own_island.0);
        let first = team
            .islands
            .iter()
            .position(|island| island.members.binary_search(&root).is_ok())
            .expect("the root is a member");
        let algorithm =
            select(&team.channel, Choice::Broadcast { nodes: count, bytes: data.len() });
        let (previous, next) = match algorithm {
            Algorithm::Direct => (first, if own == first { count - 1 } else { 0 }),
            _ => ((own + count - 1) % count, usize::from((own + 1) % count != first)),
        };
        let followers = team.other_islands().take(next).map(|(_, island)| island.leader);
        // A byte stream has no boundaries, so a rank that forwards nothing needs no pieces.
        let tree = (algorithm == Algorithm::Tree).then(|| Tree::binary(count));
        let has_one_job =
            tree.is_none() && team.island().members.len() == 1 && (own == first || next == 0);
        let piece_bytes = if has_one_job { data.len().max(1) } else { team.piece_bytes() };

        for piece in data.chunks_mut(piece_bytes) {
            if let Some(seat) = team.local_rank_of(root) {
                broadcast::run(self.session, seat, piece)?;
            } else if team.is_leader() && tree.is_none() {
                self.transfer(&mut [Transfer::from(
                    team.islands[NodeIndex(previous)].leader,
                    Head::default(),
                    piece,
                )])?;
            }
            if let Some(tree) = tree.filter(|_| team.is_leader()) {
                self.spread(tree, NodeIndex(first), piece)?;
            } else if team.is_leader() {
                self.transfer(
                    &mut followers
                        .clone()
                        .map(|leader| Transfer::to(leader, Head::default(), piece))
                        .collect::<Transfers<'_>>(),
                )?;
            }
            if own != first {
                broadcast::run(self.session, team.leaders_seat(), piece)?;
            }
        }
        Ok(())
    }
}
