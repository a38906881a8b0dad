//! Reduce and reduce-scatter between nodes: each leader sends each other the slices that its
//! members own, in one round or in a `pipeline`.

use std::ops::Range;

use super::hierarchy::{Agreement, Hierarchy};
use super::pipeline::{Stages, Window};
use super::reductions::LeaderReduction;
use crate::backend::host::intra_node::{Shape, copies};
use crate::backend::host::select::{Choice, select};
use crate::device::host::Memory;
use crate::op::{Algorithm, Blocks, Data, Pairwise};
use crate::team::Team;
use crate::transport::Scratch;
use crate::types::{ContextRank, LocalRank, NodeIndex, ReduceOp, Result};

impl Hierarchy<'_, '_> {
    /// Reduce, where `root` *owns* the only block, and reduce-scatter, where each member owns a
    /// block. A chunk has one piece of each block. A node's slice is its owners' pieces, which its
    /// leader scatters to them.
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
        let (team, bytes) = (self.team, block.bytes());
        let counts: Vec<_> =
            team.node_indices().map(|node| owners_on(team, node, root).count()).collect();
        let (all, ours) = (counts.iter().sum::<usize>(), counts[team.own_node.0]);
        let shares = counts.len() * counts.iter().copied().max().unwrap_or(1);

        let reduction = LeaderReduction::new(team, block.element, op);
        let (growth, Window { chunk_bytes, depth }) =
            (reduction.partial.growth(), Window::of(team));
        let choice = Choice::Exchange { bytes: shares * bytes * growth, room: team.piece_bytes() };
        let is_pipelined = select(&team.channel, choice) == Algorithm::Pipeline;
        let chunks = if is_pipelined {
            bytes.div_ceil(reduction.share_bytes(chunk_bytes, shares, 8))
        } else {
            1
        };
        let piece_bytes = bytes.div_ceil(chunks).next_multiple_of(8);
        let places = if team.is_leader() { depth.min(chunks) } else { 1 };
        let mut stages = ForOwners {
            team,
            block,
            root,
            source,
            target,
            owners: Blocks::of(&counts, 1),
            all,
            reduction,
            piece_bytes,
            places,
            partials: team.scratch(places * all * piece_bytes * growth)?,
            results: team.scratch(places * ours * piece_bytes)?,
        };
        if is_pipelined {
            if team.is_leader() {
                stages.reduction.reserve(ours * piece_bytes)?;
            }
            return self.run_pipeline(&mut stages, chunks, [depth; 2]);
        }

        stages.prepare(self, 0)?;
        if team.is_leader() {
            let ForOwners { reduction, partials, owners, .. } = &mut stages;
            let slice =
                |NodeIndex(node)| owners.at(node).start * bytes..owners.at(node).end * bytes;
            reduction.collect(self, partials.first(all * bytes * growth), slice)?;
            stages.fold(0);
        }
        stages.deliver(self, 0)?;
        self.agreement = Agreement::Reached;
        Ok(())
    }
}

fn owners_on(
    team: &Team,
    node: NodeIndex,
    root: Option<ContextRank>,
) -> impl Iterator<Item = ContextRank> {
    let members = team.nodes[node].members.iter().copied();
    members.filter(move |&member| root.is_none_or(|root| root == member))
}

struct ForOwners<'a> {
    team: &'a Team,
    block: Data,
    root: Option<ContextRank>,
    source: Option<&'a [u8]>,
    target: &'a mut [u8],
    /// The owners on each node, numbered in the order of the nodes, and how many there are in all.
    owners: Blocks<'a>,
    all: usize,
    reduction: LeaderReduction<'a>,
    piece_bytes: usize,
    /// How many chunks the two buffers hold.
    places: usize,
    partials: Scratch<'a>,
    results: Scratch<'a>,
}

impl ForOwners<'_> {
    fn piece(&self, chunk: usize) -> Range<usize> {
        let bytes = self.block.bytes();
        bytes.min(chunk * self.piece_bytes)..bytes.min((chunk + 1) * self.piece_bytes)
    }

    /// Where the pieces of these `owners` lie in `partials`.
    fn partial(&self, chunk: usize, owners: Range<usize>) -> Range<usize> {
        let (start, len) =
            (chunk % self.places * self.all * self.piece_bytes, self.piece(chunk).len());
        let growth = self.reduction.partial.growth();
        (start + owners.start * len) * growth..(start + owners.end * len) * growth
    }

    /// Where this node's pieces lie in `results`.
    fn result(&self, chunk: usize) -> Range<usize> {
        let ours = self.owners.at(self.team.own_node.0).len();
        let start = chunk % self.places * ours * self.piece_bytes;
        start..start + ours * self.piece(chunk).len()
    }
}

impl Stages for ForOwners<'_> {
    fn prepare(&mut self, hierarchy: &mut Hierarchy<'_, '_>, chunk: usize) -> Result<()> {
        let (team, piece, partial) = (self.team, self.piece(chunk), self.reduction.partial);
        let (place, len) =
            (self.partials.at(self.partial(chunk, 0..self.all)), piece.len() * partial.growth());
        let owners = team.node_indices().flat_map(|node| owners_on(team, node, self.root));
        for (owner, into) in owners.zip(place.chunks_mut(len.max(1))) {
            let start = self.root.map_or(owner.0 * self.block.bytes(), |_| 0);
            partial.begin(&self.source.unwrap_or(self.target)[start..][piece.clone()], into);
        }
        hierarchy.reduce_on_leader(partial.kernel, place)
    }

    fn slice_for(&mut self, chunk: usize, node: NodeIndex) -> &[u8] {
        self.partials.at(self.partial(chunk, self.owners.at(node.0)))
    }

    fn slot_for(&mut self, chunk: usize, node: NodeIndex) -> &mut [u8] {
        self.reduction.slot(node, self.result(chunk).len())
    }

    fn fold(&mut self, chunk: usize) {
        let (own, result) =
            (self.partial(chunk, self.owners.at(self.team.own_node.0)), self.result(chunk));
        self.reduction.fold(Some(self.partials.at(own)), self.results.at(result));
    }

    fn deliver(&mut self, hierarchy: &mut Hierarchy<'_, '_>, chunk: usize) -> Result<()> {
        let (team, piece, result) = (self.team, self.piece(chunk), self.result(chunk));
        let (len, leader) = (piece.len(), team.local_leader());
        let sent = match self.root.map(|root| team.local_rank_of(root)) {
            None => Blocks::Even(len),
            Some(Some(LocalRank(rank))) => Blocks::Only { rank, bytes: len },
            Some(None) => Blocks::Even(0),
        };
        // A reduce-scatter in place has all blocks in its target.
        let is_in_place = self.root.is_none() && self.source.is_none();
        let start = if is_in_place { team.own.0 * self.block.bytes() } else { 0 };
        let into = self.target[start..].get_mut(piece).unwrap_or_default();
        let received = Blocks::Only { rank: leader.0, bytes: into.len() };
        let pairwise = Pairwise { element: self.block.element, sent, received };
        let shape = Shape::scatter(leader, len.min(result.len()));
        copies::pairwise(hierarchy.session, shape, &pairwise, self.results.at(result), into)
    }
}
