//! Across many islands, the leaders talk along a binary tree.
//!
//! If each talked to all the others, its messages and sockets would grow with their number. In the
//! tree it has three neighbours. Data *climbs* to the root, joined on the way, and then *spreads*.
//! Both go in pieces, so all levels work at once.

use super::{Crossing, Transfers, cut};
use crate::backend::host::intra_node::{broadcast, pieces};
use crate::device::host::Memory;
use crate::kernel::{Kernel, Partial};
use crate::op::Call;
use crate::team::{Head, Transfer};
use crate::transport::mux::Purpose;
use crate::types::{ElementType, ReduceOp, Result, Tree};

/// With up to this many, going straight takes fewer hops and half the bytes. It decides the order of
/// a sum, so a change changes results.
const MOST_DIRECT: usize = 24;

/// The tree for this many islands or hosts, if they are too many to go straight.
pub(super) fn tree_of(nodes: usize) -> Option<Tree> {
    (nodes > MOST_DIRECT).then_some(Tree { nodes, fan_out: 2 })
}

impl Crossing<'_, '_> {
    fn leader_of(&self, place: usize) -> usize {
        self.team.islands[place].leader
    }

    /// On a leader: the call that stands for all islands, given that of its own.
    pub(super) fn join_calls(&self, tree: Tree, own: Call) -> Result<Call> {
        let (children, parent) =
            (tree.children(self.team.own_island), tree.parent(self.team.own_island));
        let run = |transfers: &mut Transfers<'_>| {
            self.team.transfer(self.call, Purpose::Collectives, transfers, true)
        };
        let hear = |places: &mut dyn Iterator<Item = usize>| {
            let mut transfers = places
                .map(|place| Transfer::from(self.leader_of(place), Head::of(own.words()), &mut []))
                .collect();
            run(&mut transfers).map(|()| {
                transfers.into_iter().map(|transfer| Call::from_words(transfer.heard.words))
            })
        };
        let tell = |places: &mut dyn Iterator<Item = usize>, call: Call| {
            run(&mut places
                .map(|place| Transfer::to(self.leader_of(place), Head::of(call.words()), &[]))
                .collect())
        };
        let branch =
            Call::joined(hear(&mut children.clone())?.chain([own])).unwrap_or(Call::DISCORD);
        children
            .clone()
            .try_for_each(|child| self.team.check_lateness(self.leader_of(child), self.call))?;
        tell(&mut parent.into_iter(), branch)?;
        let all = hear(&mut parent.into_iter())?.next().unwrap_or(branch);
        tell(&mut children.clone(), all).map(|()| all)
    }

    /// On a leader: folds its children's pieces into `piece`, in order, and passes that on.
    fn climb(&self, tree: Tree, kernel: Kernel, piece: &mut [u8]) -> Result<()> {
        let (children, len) = (tree.children(self.team.own_island), piece.len());
        let mut scratch = self.team.scratch(children.len() * len)?;
        let theirs = scratch.first(children.len() * len);
        let slots = cut(theirs, pieces(0..children.len() * len, len));
        self.transfer(
            &mut children
                .zip(slots)
                .map(|(child, slot)| Transfer::from(self.leader_of(child), Head::default(), slot))
                .collect::<Transfers<'_>>(),
        )?;
        kernel.fold(std::iter::once(None).chain(theirs.chunks(len).map(Some)), piece);
        let parent = tree.parent(self.team.own_island);
        self.transfer(
            parent
                .map(|parent| Transfer::to(self.leader_of(parent), Head::default(), piece))
                .as_mut_slice(),
        )
    }

    /// On a leader: gets `piece` from the direction of the island `source`, and passes it on.
    pub(super) fn spread(&self, tree: Tree, source: usize, piece: &mut [u8]) -> Result<()> {
        let (from, onward) = tree.spread(source, self.team.own_island);
        self.transfer(
            from.map(|from| Transfer::from(self.leader_of(from), Head::default(), piece))
                .as_mut_slice(),
        )?;
        self.transfer(
            &mut onward
                .map(|next| Transfer::to(self.leader_of(next), Head::default(), piece))
                .collect::<Transfers<'_>>(),
        )
    }

    /// Where each island is a host of its own.
    pub(super) fn allreduce_through_tree(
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
                self.climb(tree, partial.kernel, sum)?;
            }
            if team.is_leader() && team.own_island == 0 {
                partial.finish(sum, &mut target[chunk]);
            }
        }
        for piece in target.chunks_mut(team.piece_bytes()) {
            if team.is_leader() {
                self.spread(tree, 0, piece)?;
            }
            broadcast::run(self.session, team.leaders_seat(), piece)?;
        }
        Ok(())
    }

    /// On a leader whose `target` has zeros in place of the other islands' blocks: fills those in.
    pub(super) fn merge_through_tree(&self, tree: Tree, target: &mut [u8]) -> Result<()> {
        let (kernel, piece_bytes) =
            (Kernel::best(ElementType::U8, ReduceOp::Max), self.team.piece_bytes() / 2);
        target.chunks_mut(piece_bytes).try_for_each(|piece| self.climb(tree, kernel, piece))?;
        target.chunks_mut(piece_bytes).try_for_each(|piece| self.spread(tree, 0, piece))
    }
}
