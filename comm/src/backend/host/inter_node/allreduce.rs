//! Allreduce between nodes: direct, as a reduce-scatter and an allgather, or along a tree.
//!
//! Direct takes one round, and a leader sends the message to each other. The second takes two rounds
//! and twice the message in all, and a large message goes through it in a `pipeline`. The tree takes two hops for each of its levels.

use std::ops::Range;

use leancomm_kernels::{LINE, Partial};

use super::hierarchy::{Agreement, Hierarchy, Transfers, cut};
use super::pipeline::{Stages, Window};
use super::reductions::LeaderReduction;
use crate::backend::host::fused::Operand;
use crate::backend::host::intra_node::{broadcast, pieces, reductions, slice_of};
use crate::backend::host::select::{Choice, select};
use crate::device::host::Memory;
use crate::op::Algorithm;
use crate::team::{Team, Transfer, TransferHeader};
use crate::transport::Scratch;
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
        let (hosts, bytes) = (team.hosts(), target.len());
        if select(&team.channel, Choice::Allreduce { nodes, hosts, bytes }) == Algorithm::Tree {
            return self.allreduce_through_tree(
                Tree::binary(nodes),
                Partial::new(element, op.kind(), team.size(), true),
                (source, target),
            );
        }
        let mut reduction = LeaderReduction::new(team, element, op);
        let (growth, room) = (reduction.partial.growth(), team.piece_bytes());
        if select(&team.channel, Choice::Exchange { bytes: bytes * growth, room })
            == Algorithm::Pipeline
        {
            return self.allreduce_in_pipeline(reduction, (source, target));
        }

        let needs_a_copy = growth > 1 || team.node().members.len() > 1;
        let (mut copy, mut input) =
            (needs_a_copy.then(|| team.scratch(bytes * growth)).transpose()?, source);
        if let Some(copy) = &mut copy {
            let partial = copy.first(bytes * growth);
            reduction.partial.begin(input.unwrap_or(target), partial);
            self.reduce_on_leader(reduction.partial.kernel, partial)?;
            input = Some(partial);
        }
        if team.is_leader() {
            let choice = Choice::AllreduceChunk { nodes, bytes: bytes * growth, room };
            let goes_whole = select(&team.channel, choice) == Algorithm::Direct;
            let slice = |NodeIndex(node)| {
                if goes_whole { 0..bytes } else { slice_of(0..bytes, node, nodes) }
            };
            reduction.collect(self, input.unwrap_or(target), slice)?;
            let own = slice(team.own_node);
            reduction.fold(
                input.map(|input| &input[own.start * growth..own.end * growth]),
                &mut target[own],
            );
            if !goes_whole {
                self.swap_slices(target, slice)?;
            }
        }
        broadcast::run(self.session, team.local_leader(), target)?;
        self.agreement = Agreement::Reached;
        Ok(())
    }

    #[inline(never)]
    fn allreduce_in_pipeline(
        &mut self,
        mut reduction: LeaderReduction<'_>,
        (source, target): Memory<'_>,
    ) -> Result<()> {
        let (team, nodes, growth) = (self.team, self.team.nodes.len(), reduction.partial.growth());
        let Window { chunk_bytes, depth } = Window::of(team);
        let slice_bytes = reduction.share_bytes(chunk_bytes, nodes, LINE);
        // Equal chunks, so that the last is no straggler.
        let chunks = target.len().div_ceil(slice_bytes * nodes);
        let chunk_bytes = target.len().div_ceil(chunks * nodes).next_multiple_of(LINE) * nodes;
        if team.is_leader() {
            reduction.reserve(chunk_bytes / nodes)?;
        }
        let places = if team.is_leader() { depth.min(chunks) } else { 1 };
        let widened =
            (growth > 1).then(|| team.scratch(places * chunk_bytes * growth)).transpose()?;
        // A node's partial result takes the place of its leader's input.
        let is_in_target = team.node().members.len() > 1 && team.is_leader();
        let mut stages = Allreduce {
            team,
            reduction,
            source,
            target,
            chunk_bytes,
            widened,
            places,
            is_in_target,
        };
        self.run_pipeline(&mut stages, chunks, [depth, 2 * depth])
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

struct Allreduce<'a, 't> {
    team: &'a Team,
    reduction: LeaderReduction<'t>,
    source: Option<&'a [u8]>,
    target: &'a mut [u8],
    chunk_bytes: usize,
    /// The partial results of the last `places` chunks, if they are wider than the elements.
    widened: Option<Scratch<'a>>,
    places: usize,
    is_in_target: bool,
}

impl Allreduce<'_, '_> {
    fn chunk(&self, chunk: usize) -> Range<usize> {
        let len = self.target.len();
        len.min(chunk * self.chunk_bytes)..len.min((chunk + 1) * self.chunk_bytes)
    }

    fn slice(&self, chunk: usize, node: NodeIndex) -> Range<usize> {
        slice_of(self.chunk(chunk), node.0, self.team.nodes.len())
    }

    /// Where some `bytes` of the chunk lie in `widened`.
    fn widened_range(&self, chunk: usize, bytes: &Range<usize>) -> Range<usize> {
        let start = chunk % self.places * self.chunk_bytes + bytes.start - self.chunk(chunk).start;
        let growth = self.reduction.partial.growth();
        start * growth..(start + bytes.len()) * growth
    }
}

impl Stages for Allreduce<'_, '_> {
    fn prepare(&mut self, hierarchy: &mut Hierarchy<'_, '_>, chunk: usize) -> Result<()> {
        let (bytes, partial) = (self.chunk(chunk), self.reduction.partial);
        let (place, source) =
            (self.widened_range(chunk, &bytes), self.source.map(|it| &it[bytes.clone()]));
        let target = &mut self.target[bytes];
        let memory = match &mut self.widened {
            Some(widened) => {
                let place = widened.at(place);
                partial.begin(source.unwrap_or(target), place);
                return hierarchy.reduce_on_leader(partial.kernel, place);
            }
            None if self.team.is_leader() => (source, target),
            None => (Some(source.unwrap_or(target)), &mut [][..]),
        };
        let Hierarchy { session, reducer, .. } = hierarchy;
        reductions::reduce(session, reducer, partial.kernel, self.team.local_leader(), memory)
    }

    fn slice_for(&mut self, chunk: usize, node: NodeIndex) -> &[u8] {
        let slice = self.slice(chunk, node);
        let (place, source) =
            (self.widened_range(chunk, &slice), self.source.filter(|_| !self.is_in_target));
        match &mut self.widened {
            Some(widened) => widened.at(place),
            None => &source.unwrap_or(self.target)[slice],
        }
    }

    fn slot_for(&mut self, chunk: usize, node: NodeIndex) -> &mut [u8] {
        self.reduction.slot(node, self.slice(chunk, self.team.own_node).len())
    }

    fn fold(&mut self, chunk: usize) {
        let slice = self.slice(chunk, self.team.own_node);
        let (place, source) =
            (self.widened_range(chunk, &slice), self.source.filter(|_| !self.is_in_target));
        let own = match &mut self.widened {
            Some(widened) => Some(&*widened.at(place)),
            None => source.map(|source| &source[slice.clone()]),
        };
        self.reduction.fold(own, &mut self.target[slice]);
    }

    fn result_of(&mut self, chunk: usize, node: NodeIndex, part: usize) -> Option<&mut [u8]> {
        let slice = self.slice(chunk, node);
        (part == 0).then(|| &mut self.target[slice])
    }

    fn deliver(&mut self, hierarchy: &mut Hierarchy<'_, '_>, chunk: usize) -> Result<()> {
        let bytes = self.chunk(chunk);
        broadcast::run(hierarchy.session, self.team.local_leader(), &mut self.target[bytes])
    }
}
