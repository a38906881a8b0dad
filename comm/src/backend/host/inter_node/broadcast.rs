//! Broadcast between nodes: direct, or along a chain, a tree or a `double_tree`.
//!
//! Direct takes one hop, and the root sends the message once to each node. The chain and the tree
//! are pipelines, in which a leader sends it once, or up to three times.

use super::hierarchy::{Hierarchy, Transfers};
use crate::backend::host::intra_node::{broadcast, pieces};
use crate::backend::host::select::{Choice, select};
use crate::op::Algorithm;
use crate::team::{Streams, Transfer, TransferHeader};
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
        let algorithm = select(
            &team.channel,
            Choice::Broadcast { nodes: count, ranks: team.size(), bytes: data.len() },
        );
        if algorithm == Algorithm::DoubleTree {
            return self.broadcast_along_double_tree(NodeIndex(first), data);
        } else if algorithm == Algorithm::Chain {
            let leader = |node: usize| team.nodes[NodeIndex(node % count)].leader;
            let previous = (own != first).then(|| leader(own + count - 1));
            let next = ((own + 1) % count != first).then(|| leader(own + 1));
            return self.broadcast_along_chain(root, [previous, next], data);
        }
        let followers = team.other_nodes().filter(|_| own == first).map(|(_, node)| node.leader);
        for piece in data.chunks_mut(team.piece_bytes()) {
            let none = TransferHeader::default();
            if let Some(local) = team.local_rank_of(root) {
                broadcast::run(self.session, local, piece)?;
            }
            match algorithm {
                _ if !team.is_leader() => {}
                Algorithm::Tree => {
                    self.tree_broadcast(Tree::binary(count), NodeIndex(first), piece)?
                }
                _ if own == first => {
                    let sends = followers.clone().map(|leader| Transfer::to(leader, none, piece));
                    self.transfer(&mut sends.collect::<Transfers<'_>>())?;
                }
                _ => self.transfer(&mut [Transfer::from(
                    team.nodes[NodeIndex(first)].leader,
                    none,
                    piece,
                )])?,
            }
            if own != first {
                broadcast::run(self.session, team.local_leader(), piece)?;
            }
        }
        Ok(())
    }

    /// A leader passes bytes on as soon as they arrive, so that a hop costs no piece's time.
    fn broadcast_along_chain(
        &mut self,
        root: ContextRank,
        [previous, next]: [Option<ContextRank>; 2],
        data: &mut [u8],
    ) -> Result<()> {
        let (team, call, mut received, mut sent) = (self.team, self.call, 0, 0);
        // Until the leader has `needed` bytes. On the root's node, it has just got them.
        let mut forward = |data: &mut [u8], needed: usize, is_last: bool| {
            let pass = &mut |streams: &mut Streams<'_>| {
                match previous {
                    Some(previous) => _ = streams.receive(previous, data, &mut received)?,
                    None => received = needed,
                }
                let Some(next) = next else { return Ok(received >= needed) };
                let has_sent = streams.send(next, &data[..received], &mut sent)?;
                Ok(received >= needed && (!is_last || has_sent && streams.has_delivered(next)))
            };
            if team.is_leader() { team.stream_until(call, pass) } else { Ok(()) }
        };
        let is_alone = team.node().members.len() == 1;
        for piece in pieces(0..if is_alone { 0 } else { data.len() }, team.piece_bytes()) {
            if let Some(local) = team.local_rank_of(root) {
                broadcast::run(self.session, local, &mut data[piece.clone()])?;
            }
            forward(data, piece.end, false)?;
            if previous.is_some() {
                broadcast::run(self.session, team.local_leader(), &mut data[piece])?;
            }
        }
        forward(data, data.len(), true)
    }
}
