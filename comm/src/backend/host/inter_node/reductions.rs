//! Across islands, the collectives that reduce.
//!
//! A message goes in *chunks*. Each island reduces its members' data on its leader, into a partial
//! result. Each leader then *collects* one *slice* of all partial results and folds them: first
//! those of each host, then the hosts', each in the order of their first ranks, or for many hosts
//! in that of the `tree`. So the bits depend only on which ranks share a host.

use std::ops::Range;

use smallvec::SmallVec;

use super::tree::tree_of;
use super::{Agreement, Crossing, Transfers, cut};
use crate::backend::host::intra_node::{broadcast, copies, folds, pieces};
use crate::device::host::Memory;
use crate::kernel::{Kernel, LINE, Partial};
use crate::op::Data;
use crate::team::{Head, Team, Transfer};
use crate::transport::Scratch;
use crate::types::{ElementType, ReduceOp, Result, Tree};

/// Up to this much in all, a leader sends its whole chunk to each other, which saves a round.
const MOST_SENT_WHOLE: usize = 64 << 10;

/// How a leader folds the slices that it has collected.
struct Folding<'t> {
    team: &'t Team,
    partial: Partial,
    /// The islands of each host. Empty if one pass over all islands gives the same bits.
    stages: Vec<SmallVec<[usize; 2]>>,
    /// Has a *slot* for each island's slice. Only leaders have it.
    slots: Option<Scratch<'t>>,
}

impl<'t> Folding<'t> {
    fn new(team: &'t Team, element: ElementType, op: ReduceOp) -> Self {
        let hosts = team.islands.iter().map(|island| island.host + 1).max().unwrap_or(1);
        let has_stages = hosts > 1 && (hosts < team.size() || tree_of(hosts).is_some());
        let mut stages = vec![SmallVec::new(); if has_stages { hosts } else { 0 }];
        for (place, island) in team.islands.iter().enumerate().filter(|_| has_stages) {
            stages[island.host].push(place);
        }
        Self {
            team,
            partial: Partial::new(element, op, team.size(), !stages.is_empty()),
            stages,
            slots: None,
        }
    }

    /// The bytes of elements for each of `shares` shares of a chunk, in whole `units`.
    fn share_bytes(&self, shares: usize, unit: usize) -> usize {
        (self.team.piece_bytes() / self.partial.growth() / shares / unit).max(1) * unit
    }

    /// Sends each island its `slice` of this one's partial result, and collects ours.
    fn collect(
        &mut self,
        crossing: &mut Crossing<'_, '_>,
        partial: &[u8],
        slice: impl Fn(usize) -> Range<usize>,
    ) -> Result<()> {
        let (growth, islands) = (self.partial.growth(), self.team.islands.len());
        let len = slice(self.team.own_island).len() * growth;
        let slots = match &mut self.slots {
            Some(slots) => slots,
            // The first chunk is the largest, but one that goes whole may follow.
            empty => empty.insert(self.team.scratch(islands * len)?),
        };
        let slots = cut(
            slots.first(islands * len),
            (0..islands).map(|place| place * len..(place + 1) * len),
        );
        crossing
            .swap(|place| &partial[slice(place).start * growth..slice(place).end * growth], slots)
    }

    /// Folds what was collected with this island's `own` slice, or with `result` if that is it.
    fn fold(&mut self, own: Option<&[u8]>, result: &mut [u8]) {
        let (len, islands, own_island) =
            (result.len() * self.partial.growth(), self.team.islands.len(), self.team.own_island);
        let Some(slots) =
            self.slots.as_mut().filter(|_| len > 0).map(|slots| slots.first(islands * len))
        else {
            return;
        };
        if self.stages.is_empty() {
            let inputs = slots
                .chunks(len)
                .enumerate()
                .map(|(place, slot)| if place == own_island { own } else { Some(slot) });
            return self.partial.kernel.fold(inputs, result);
        }
        slots[own_island * len..][..len].copy_from_slice(own.unwrap_or(result));
        let mut fold_into = |first: usize, others: &mut dyn Iterator<Item = usize>| {
            let (output, rest) = slots[first * len..].split_at_mut(len);
            let others = others.map(|place| Some(&rest[(place - first - 1) * len..][..len]));
            self.partial.kernel.fold(std::iter::once(None).chain(others), output);
        };
        for host in self.stages.iter().filter(|host| host.len() > 1) {
            fold_into(host[0], &mut host[1..].iter().copied());
        }
        let hosts = self.stages.len();
        let tree = tree_of(hosts).unwrap_or(Tree { nodes: hosts, fan_out: hosts });
        for host in (0..hosts).rev().filter(|&host| !tree.children(host).is_empty()) {
            fold_into(
                self.stages[host][0],
                &mut tree.children(host).map(|child| self.stages[child][0]),
            );
        }
        self.partial.finish(&mut slots[..len], result);
    }
}

impl Crossing<'_, '_> {
    /// Leaves the island's partial result in the leader's `partial`.
    pub(super) fn reduce_on_leader(&mut self, kernel: Kernel, partial: &mut [u8]) -> Result<()> {
        let memory =
            if self.team.is_leader() { (None, partial) } else { (Some(&*partial), &mut [][..]) };
        folds::reduce(self.session, self.reducer, kernel, self.team.leaders_seat(), memory)
    }

    /// The leaders swap their slices of the result, and each spreads the whole on its island.
    pub(super) fn allreduce(
        &mut self,
        element: ElementType,
        op: ReduceOp,
        (source, target): Memory<'_>,
    ) -> Result<()> {
        if target.is_empty() {
            return self.agree();
        }
        let (team, islands) = (self.team, self.team.islands.len());
        if let Some(tree) =
            tree_of(islands).filter(|_| team.islands[islands - 1].host == islands - 1)
        {
            return self.allreduce_through_tree(
                tree,
                Partial::new(element, op, team.size(), true),
                (source, target),
            );
        }
        let mut folding = Folding::new(team, element, op);
        let (growth, chunk_bytes) =
            (folding.partial.growth(), folding.share_bytes(islands, LINE) * islands);
        let needs_a_copy = growth > 1 || team.island().members.len() > 1;
        let mut copy = needs_a_copy.then(|| team.scratch(chunk_bytes * growth)).transpose()?;

        for chunk in pieces(0..target.len(), chunk_bytes) {
            let (len, mut input, result) =
                (chunk.len(), source.map(|source| &source[chunk.clone()]), &mut target[chunk]);
            if let Some(copy) = &mut copy {
                let partial = copy.first(len * growth);
                folding.partial.begin(input.unwrap_or(result), partial);
                self.reduce_on_leader(folding.partial.kernel, partial)?;
                input = Some(partial);
            }
            if team.is_leader() {
                let goes_whole = (islands - 1) * len * growth <= MOST_SENT_WHOLE
                    && islands * len * growth <= team.piece_bytes();
                let slice_bytes = len.div_ceil(islands).next_multiple_of(LINE);
                let slice = |place: usize| {
                    if goes_whole {
                        0..len
                    } else {
                        len.min(place * slice_bytes)..len.min((place + 1) * slice_bytes)
                    }
                };
                folding.collect(self, input.unwrap_or(result), slice)?;
                let own = slice(team.own_island);
                folding.fold(
                    input.map(|input| &input[own.start * growth..own.end * growth]),
                    &mut result[own],
                );
                if !goes_whole {
                    self.swap_slices(result, slice)?;
                }
            }
            broadcast::run(self.session, team.leaders_seat(), result)?;
        }
        self.agreement = Agreement::Reached;
        Ok(())
    }

    fn swap_slices(&self, result: &mut [u8], slice: impl Fn(usize) -> Range<usize>) -> Result<()> {
        let (team, mut transfers) = (self.team, Transfers::new());
        for (island, slice) in
            team.islands.iter().zip(cut(result, (0..team.islands.len()).map(slice)))
        {
            if island.leader == team.own {
                let own = &*slice;
                transfers.insert_many(
                    0,
                    team.other_islands()
                        .map(|(_, other)| Transfer::to(other.leader, Head::default(), own)),
                );
            } else {
                transfers.push(Transfer::from(island.leader, Head::default(), slice));
            }
        }
        self.transfer(&mut transfers)
    }

    /// Reduce, where the `root` *owns* the one block, and reduce-scatter, where each member owns one.
    /// An island's slice is its owners' pieces, which its leader deals out.
    pub(super) fn reduce_for_owners(
        &mut self,
        block: Data,
        op: ReduceOp,
        root: Option<usize>,
        (source, target): Memory<'_>,
    ) -> Result<()> {
        if block.count == 0 {
            return self.agree();
        }
        let team = self.team;
        let owners_on = |place: usize| {
            team.islands[place]
                .members
                .iter()
                .copied()
                .filter(|&member| root.is_none_or(|root| root == member))
        };
        let counts: Vec<_> =
            (0..team.islands.len()).map(|place| owners_on(place).count()).collect();
        let (owners, most) =
            (crate::op::Blocks::of(&counts, 1), counts.iter().copied().max().unwrap_or(1));
        let (all, ours) = (counts.iter().sum::<usize>(), counts[team.own_island]);

        let mut folding = Folding::new(team, block.element, op);
        let (growth, piece_bytes) =
            (folding.partial.growth(), folding.share_bytes(counts.len() * most, 8));
        let (mut partials, mut results) =
            (team.scratch(all * piece_bytes * growth)?, team.scratch(ours * piece_bytes)?);
        for piece in pieces(0..block.bytes(), piece_bytes) {
            let len = piece.len();
            let (partial, result) = (partials.first(all * len * growth), results.first(ours * len));
            for (owner, into) in
                (0..counts.len()).flat_map(owners_on).zip(partial.chunks_mut(len * growth))
            {
                let start = root.map_or(owner * block.bytes(), |_| 0);
                folding.partial.begin(&source.unwrap_or(target)[start..][piece.clone()], into);
            }
            self.reduce_on_leader(folding.partial.kernel, partial)?;
            if team.is_leader() {
                let slice = |place: usize| owners.at(place).start * len..owners.at(place).end * len;
                folding.collect(self, partial, slice)?;
                let own = slice(team.own_island);
                folding.fold(Some(&partial[own.start * growth..own.end * growth]), result);
            }
            let part_for = |seat: usize| match root {
                None => seat * len..(seat + 1) * len,
                Some(root) => 0..if team.island().members[seat] == root { len } else { 0 },
            };
            let into = target.get_mut(piece).unwrap_or_default();
            copies::scatter(
                self.session,
                team.leaders_seat(),
                (result, part_for),
                into,
                len.min(ours * len),
            )?;
        }
        self.agreement = Agreement::Reached;
        Ok(())
    }
}
