//! Allreduce between nodes: direct, as a reduce-scatter and an allgather, or along a tree.
//!
//! Direct takes one round, and a leader sends its chunk to each other. The second takes two rounds
//! and twice the chunk in all. The tree takes two hops for each of its levels.

use std::ops::Range;

use leancomm_kernels::{LINE, Partial};

use super::hierarchy::{Agreement, Hierarchy, Transfers, cut};
use super::reductions::LeaderReduction;
use crate::backend::host::fused::Operand;
use crate::backend::host::intra_node::{broadcast, pieces};
use crate::backend::host::select::{Choice, select};
use crate::device::host::Memory;
use crate::op::Algorithm;
use crate::team::{Transfer, TransferHeader};
use crate::types::{ElementType, NodeIndex, ReduceOp, Result, Tree};

impl Hierarchy<'_, '_> {
    /// The leaders allgather their slices of the result, and each broadcasts it on its node.
    pub(super) fn allreduce(
        &mut self,
        element: ElementType,
        op: ReduceOp,
        (source, target): Memory<'_>,
    ) -> Result<()> {
        if target.is_empty() {
            return self.agree();
        }
        let (team, nodes) = (self.team, self.team.nodes.len());
        if select(&team.channel, Choice::Allreduce { nodes, hosts: team.hosts() })
            == Algorithm::Tree
        {
            return self.allreduce_through_tree(
                Tree::binary(nodes),
                Partial::new(element, op.kind(), team.size(), true),
                (source, target),
            );
        }
        let mut reduction = LeaderReduction::new(team, element, op);
        let (growth, chunk_bytes) =
            (reduction.partial.growth(), reduction.share_bytes(nodes, LINE) * nodes);
        let needs_a_copy = growth > 1 || team.node().members.len() > 1;
        let mut copy = needs_a_copy.then(|| team.scratch(chunk_bytes * growth)).transpose()?;

        for chunk in pieces(0..target.len(), chunk_bytes) {
            let (len, mut input, result) =
                (chunk.len(), source.map(|source| &source[chunk.clone()]), &mut target[chunk]);
            if let Some(copy) = &mut copy {
                let partial = copy.first(len * growth);
                reduction.partial.begin(input.unwrap_or(result), partial);
                self.reduce_on_leader(reduction.partial.kernel, partial)?;
                input = Some(partial);
            }
            if team.is_leader() {
                let choice =
                    Choice::AllreduceChunk { nodes, bytes: len * growth, room: team.piece_bytes() };
                let goes_whole = select(&team.channel, choice) == Algorithm::Direct;
                let slice_bytes = len.div_ceil(nodes).next_multiple_of(LINE);
                let slice = |NodeIndex(index)| {
                    if goes_whole {
                        0..len
                    } else {
                        len.min(index * slice_bytes)..len.min((index + 1) * slice_bytes)
                    }
                };
                reduction.collect(self, input.unwrap_or(result), slice)?;
                let own = slice(team.own_node);
                reduction.fold(
                    input.map(|input| &input[own.start * growth..own.end * growth]),
                    &mut result[own],
                );
                if !goes_whole {
                    self.swap_slices(result, slice)?;
                }
            }
            broadcast::run(self.session, team.local_leader(), result)?;
        }
        self.agreement = Agreement::Reached;
        Ok(())
    }

    fn swap_slices(
        &self,
        result: &mut [u8],
        slice: impl Fn(NodeIndex) -> Range<usize>,
    ) -> Result<()> {
        let (team, mut transfers) = (self.team, Transfers::new());
        for (node, slice) in team.nodes.iter().zip(cut(result, team.node_indices().map(slice))) {
            if node.leader == team.own {
                let own = &*slice;
                transfers.insert_many(
                    0,
                    team.other_nodes().map(|(_, other)| {
                        Transfer::to(other.leader, TransferHeader::default(), own)
                    }),
                );
            } else {
                transfers.push(Transfer::from(node.leader, TransferHeader::default(), slice));
            }
        }
        self.transfer(&mut transfers)
    }

    /// Tree reduce, then tree broadcast. Each node must be a host of its own.
    fn allreduce_through_tree(
        &mut self,
        tree: Tree,
        partial: Partial,
        (source, target): Memory<'_>,
    ) -> Result<()> {
        self.agree()?;
        let (team, growth) = (self.team, partial.growth());
        let chunk_bytes = team.piece_bytes() / 2 / growth;
        let mut scratch = team.scratch(chunk_bytes * growth)?;
        for chunk in pieces(0..target.len(), chunk_bytes) {
            let sum = scratch.first(chunk.len() * growth);
            partial.begin(&source.unwrap_or(target)[chunk.clone()], sum);
            self.reduce_on_leader(partial.kernel, sum)?;
            if team.is_leader() {
                self.tree_reduce(tree, partial.kernel, sum)?;
            }
            if team.is_leader() && team.own_node == NodeIndex(0) {
                partial.finish(sum, &mut target[chunk]);
            }
        }
        for piece in target.chunks_mut(team.piece_bytes()) {
            if team.is_leader() {
                self.tree_broadcast(tree, NodeIndex(0), piece)?;
            }
            broadcast::run(self.session, team.local_leader(), piece)?;
        }
        Ok(())
    }

    /// An allreduce of a message that is not contiguous.
    pub fn allreduce_packed(
        &mut self,
        element: ElementType,
        op: ReduceOp,
        mut message: impl Operand,
    ) -> Result<()> {
        let (piece_bytes, team) = (self.team.piece_bytes(), self.team);
        let mut scratch = team.scratch(piece_bytes)?;
        for piece in pieces(0..message.len(), piece_bytes) {
            let packed = scratch.first(piece.len());
            message.visit(piece.clone(), |at, (source, target)| {
                packed[at..][..target.len()].copy_from_slice(source.unwrap_or(target))
            });
            self.allreduce(element, op, (None, packed))?;
            message.visit(piece, |at, (_, target)| {
                target.copy_from_slice(&packed[at..][..target.len()])
            });
        }
        Ok(())
    }
}
