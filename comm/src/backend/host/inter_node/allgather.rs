//! Allgather between nodes: direct, around a ring, or merged along a tree.
//!
//! Direct, a leader sends one message to each other leader, and long blocks go in a `pipeline`. In the
//! ring it sends the same bytes to one neighbour. In the tree it has three, but sends each the whole result.

use std::ops::Range;

use leancomm_kernels::Kernel;

use super::hierarchy::{Hierarchy, Transfers, cut};
use super::pipeline::{Stages, Window};
use crate::backend::host::intra_node::{broadcast, copies};
use crate::backend::host::select::{Choice, select};
use crate::device::host::Memory;
use crate::op::{Algorithm, Blocks};
use crate::team::{Team, Transfer, TransferHeader};
use crate::types::{ContextRank, ElementType, NodeIndex, ReduceOp, Result, Tree};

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
        let longest = team.members().map(|member| blocks.at(member.0).len()).max().unwrap_or(0);
        let (nodes, bytes, room) = (team.nodes.len(), target.len(), team.piece_bytes());
        let algorithm =
            select(&team.channel, Choice::Allgather { nodes, ranks: team.size(), bytes });
        let is_tree = algorithm == Algorithm::Tree;
        // Only work within the nodes needs the pipeline.
        let choice =
            Choice::Exchange { bytes: if team.size() > nodes { longest } else { 0 }, room };
        if !is_tree && select(&team.channel, choice) == Algorithm::Pipeline {
            let depth = Window::of(team).depth;
            let mut stages = Allgather { team, source, target, blocks, piece_bytes: room };
            return self.run_pipeline(&mut stages, longest.div_ceil(room), [depth; 2]);
        }

        let place_of = |local| blocks.at(team.context_rank_of(local).0);
        match source {
            Some(source) => copies::allgather(self.session, source, target, place_of)?,
            None => copies::allgather_in_place(self.session, blocks.at(0).len(), target, place_of)?,
        }

        let starts =
            std::iter::once(0).chain(members.iter().map(|&member| blocks.at(member.0).end));
        let ends = members.iter().map(|&member| blocks.at(member.0).start).chain([target.len()]);
        let gaps = starts.zip(ends).filter(|(start, end)| start < end);
        if team.is_leader() && is_tree {
            gaps.clone().for_each(|(start, end)| target[start..end].fill(0));
            self.merge_through_tree(Tree::binary(nodes), target)?;
        } else if algorithm == Algorithm::Ring {
            self.pass_around_ring(target, blocks)?;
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

    /// Each node has one member. It passes bytes on as soon as they arrive.
    fn pass_around_ring(&self, target: &mut [u8], blocks: &Blocks<'_>) -> Result<()> {
        let (team, nodes) = (self.team, self.team.nodes.len());
        let behind = |hops| team.nodes[NodeIndex((team.own_node.0 + nodes - hops) % nodes)].leader;
        let (previous, next, block) =
            (behind(1), behind(nodes - 1), |hops| blocks.at(behind(hops).0));
        // How many hops away each direction's block has started, and how many of its bytes have moved.
        let ([mut sending, mut sent], [mut receiving, mut received]) = ([0, 0], [1, 0]);
        let mut unexpected = Some(target.len() - block(0).len());
        team.stream_until(self.call, &mut |streams| {
            unexpected.take().into_iter().for_each(|bytes| streams.expect(previous, bytes));
            while receiving < nodes
                && streams.receive(previous, &mut target[block(receiving)], &mut received)?
            {
                (receiving, received) = (receiving + 1, 0);
            }
            while sending < nodes - 1 {
                let (bytes, is_whole) = (&target[block(sending)], sending < receiving);
                let ready = if is_whole { bytes } else { &bytes[..received] };
                if !(streams.send(next, ready, &mut sent)? && is_whole) {
                    break;
                }
                (sending, sent) = (sending + 1, 0);
            }
            Ok(receiving == nodes && sending == nodes - 1 && streams.has_delivered(next))
        })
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

/// A chunk has one piece of each block.
struct Allgather<'a> {
    team: &'a Team,
    source: Option<&'a [u8]>,
    target: &'a mut [u8],
    blocks: &'a Blocks<'a>,
    piece_bytes: usize,
}

/// Where each member's piece of `chunk` lies in the target.
fn places(
    blocks: &Blocks<'_>,
    piece_bytes: usize,
    chunk: usize,
) -> impl Fn(ContextRank) -> Range<usize> {
    move |member| {
        let block = blocks.at(member.0);
        let start = block.end.min(block.start + chunk * piece_bytes);
        start..block.end.min(start + piece_bytes)
    }
}

impl Stages for Allgather<'_> {
    fn prepare(&mut self, hierarchy: &mut Hierarchy<'_, '_>, chunk: usize) -> Result<()> {
        let (team, place) = (self.team, places(self.blocks, self.piece_bytes, chunk));
        let (own, place_of) = (place(team.own), |local| place(team.context_rank_of(local)));
        let Some(source) = self.source else {
            return copies::allgather_in_place(hierarchy.session, own.len(), self.target, place_of);
        };
        let source = &source[own.start - self.blocks.at(team.own.0).start..][..own.len()];
        copies::allgather(hierarchy.session, source, self.target, place_of)
    }

    fn result_of(&mut self, chunk: usize, node: NodeIndex, part: usize) -> Option<&mut [u8]> {
        let &member = self.team.nodes[node].members.get(part)?;
        Some(&mut self.target[places(self.blocks, self.piece_bytes, chunk)(member)])
    }

    fn deliver(&mut self, hierarchy: &mut Hierarchy<'_, '_>, chunk: usize) -> Result<()> {
        let members = self.team.other_nodes().flat_map(|(_, node)| node.members.iter().copied());
        members.map(places(self.blocks, self.piece_bytes, chunk)).try_for_each(|piece| {
            broadcast::run(hierarchy.session, self.team.local_leader(), &mut self.target[piece])
        })
    }
}
