//! The segments of all ranks on a node, as one of them has mapped them.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use super::deaths::Deaths;
use super::segment::{OwnSegment, Segment};
use crate::os::{Deadline, Doorbell};
use crate::types::{SegmentIndex, Table};

pub(crate) struct Segments {
    /// The world ranks, in ascending order.
    pub ranks: Table<SegmentIndex, usize>,
    pub index: SegmentIndex,
    pub own: OwnSegment,
    /// By index, this rank's included.
    pub segments: Table<SegmentIndex, Arc<Segment>>,
    pub deaths: Deaths,
}

impl Segments {
    pub fn rank(&self) -> usize {
        self.ranks[self.index]
    }
    pub fn index_of(&self, rank: usize) -> Option<SegmentIndex> {
        self.ranks.binary_search(&rank).ok().map(SegmentIndex)
    }
    /// This rank's doorbell, rung for any event on its byte streams.
    #[inline]
    pub fn doorbell(&self) -> &Doorbell {
        &self.own.header().doorbell.0
    }
    /// Each check of a wait reads from every local peer, so many ranks check less often.
    pub fn longest_tick(&self) -> Duration {
        const LONGEST: Duration = Duration::from_millis(500);
        (Deadline::TICK * self.ranks.len() as u32 / 8).clamp(Deadline::TICK, LONGEST)
    }
    pub fn refresh_deaths(&self) {
        self.deaths.refresh();
    }
    #[inline]
    pub fn refresh_deaths_now_and_then(&self) {
        self.deaths.refresh_now_and_then();
    }
    pub fn first_loss_of(&self, index: SegmentIndex) -> Option<usize> {
        self.segments[index].header().first_loss.load(Relaxed).checked_sub(1)
    }
    /// The local peers that have died, as of the last refresh.
    pub fn dead_ranks(&self) -> impl Iterator<Item = usize> {
        (0..self.ranks.len())
            .map(SegmentIndex)
            .filter(|&index| self.deaths.has_died(index))
            .map(|index| self.ranks[index])
    }
    /// A number that only this node's ranks have.
    pub fn nonce(&self) -> u64 {
        self.segments[SegmentIndex(0)].header().nonce.load(Relaxed)
    }
    /// Whether the rank has died or dropped its manager, as of the last refresh.
    pub fn has_gone(&self, index: SegmentIndex) -> bool {
        self.deaths.has_died(index) || self.segments[index].header().departed.load(Acquire)
    }
    pub fn depart(&self) {
        self.own.depart();
    }
}
