//! Across islands, the collectives that only move bytes.

use super::tree::tree_of;
use super::{Crossing, Transfers, cut};
use crate::backend::host::intra_node::{broadcast, copies};
use crate::kernel::copy_slice;
use crate::op::{Blocks, Pairwise};
use crate::team::{Head, Transfer};
use crate::types::Result;

/// Up to this size the root's island sends to all others itself, which saves their hops.
const LARGEST_STAR: usize = 32 << 10;
/// Up to this much from each island, a message from each costs more than the tree's extra bytes.
const LARGEST_MERGED: usize = 8 << 10;

impl Crossing<'_, '_> {
    /// A large message goes in pieces along a chain of the leaders, so that none sends it twice.
    pub(super) fn broadcast(&mut self, root: usize, data: &mut [u8]) -> Result<()> {
        self.agree()?;
        let team = self.team;
        let (count, own) = (team.islands.len(), team.own_island);
        let first = team
            .islands
            .iter()
            .position(|island| island.members.binary_search(&root).is_ok())
            .expect("the root is a member");
        let (previous, next) = match data.len() {
            0..=LARGEST_STAR => (first, if own == first { count - 1 } else { 0 }),
            _ => ((own + count - 1) % count, usize::from((own + 1) % count != first)),
        };
        let followers = team.other_islands().take(next).map(|(_, island)| island.leader);
        // A pipe knows no pieces, so a rank that passes nothing on can do without them.
        let tree = tree_of(count);
        let has_one_job =
            tree.is_none() && team.island().members.len() == 1 && (own == first || next == 0);
        let piece_bytes = if has_one_job { data.len().max(1) } else { team.piece_bytes() };

        for piece in data.chunks_mut(piece_bytes) {
            if let Ok(seat) = team.island().members.binary_search(&root) {
                broadcast::run(self.session, seat, piece)?;
            } else if team.is_leader() && tree.is_none() {
                self.transfer(&mut [Transfer::from(
                    team.islands[previous].leader,
                    Head::default(),
                    piece,
                )])?;
            }
            if let Some(tree) = tree.filter(|_| team.is_leader()) {
                self.spread(tree, first, piece)?;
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

    /// Each island gathers its own blocks, the leaders swap those, and each spreads what it got.
    pub(super) fn allgather(
        &mut self,
        source: &[u8],
        target: &mut [u8],
        blocks: &Blocks<'_>,
    ) -> Result<()> {
        self.agree()?;
        let (team, members) = (self.team, &self.team.island().members);
        copies::allgather(self.session, source, target, |seat| blocks.at(members[seat]))?;

        let starts = std::iter::once(0).chain(members.iter().map(|&member| blocks.at(member).end));
        let ends = members.iter().map(|&member| blocks.at(member).start).chain([target.len()]);
        let gaps = starts.zip(ends).filter(|(start, end)| start < end);
        let tree =
            tree_of(team.islands.len()).filter(|tree| target.len() <= tree.nodes * LARGEST_MERGED);
        if let Some(tree) = tree.filter(|_| team.is_leader()) {
            gaps.clone().for_each(|(start, end)| target[start..end].fill(0));
            self.merge_through_tree(tree, target)?;
        } else if team.is_leader() {
            let mut by_member: Vec<_> =
                cut(target, (0..team.size()).map(|member| blocks.at(member))).collect();
            let own: Vec<&[u8]> =
                members.iter().map(|&member| &*std::mem::take(&mut by_member[member])).collect();
            let mut transfers = Transfers::new();
            for (_, island) in team.other_islands() {
                transfers.extend(
                    own.iter().map(|block| Transfer::to(island.leader, Head::default(), block)),
                );
                let theirs =
                    island.members.iter().map(|&member| std::mem::take(&mut by_member[member]));
                transfers.extend(
                    theirs.map(|block| Transfer::from(island.leader, Head::default(), block)),
                );
            }
            self.transfer(&mut transfers)?;
        }
        for (start, end) in gaps {
            broadcast::run(self.session, team.leaders_seat(), &mut target[start..end])?;
        }
        Ok(())
    }

    /// Where each byte has one receiver, it goes straight there.
    pub(super) fn pairwise(
        &mut self,
        Pairwise { sent, received, .. }: &Pairwise<'_>,
        source: &[u8],
        target: &mut [u8],
    ) -> Result<()> {
        self.agree()?;
        let (own, size) = (self.team.own, self.team.size());
        let receivers = (own + 1..size).chain(0..own);
        let mut transfers: Transfers<'_> = receivers
            .map(|member| Transfer::to(member, Head::default(), &source[sent.at(member)]))
            .collect();
        for (member, block) in cut(target, (0..size).map(|member| received.at(member))).enumerate()
        {
            if member == own {
                copy_slice(
                    &source[sent.at(own)],
                    block,
                    block.len() >= self.team.channel.chunks().huge_bytes,
                );
            } else {
                transfers.push(Transfer::from(member, Head::default(), block));
            }
        }
        self.transfer(&mut transfers)
    }
}
