//! One member's slot in one context, and that member's status.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::layout::{Phase, Slot, State};
use super::segments::Segments;
use crate::transport::status::PeerStatus;
use crate::types::{RemoteError, SegmentIndex};

/// A slot handle: it names a slot for as long as one context has it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct SlotHandle {
    /// The owner's index on the node.
    owner: u16,
    index: u16,
    /// The slot's state while that context is open.
    open: State,
}

impl SlotHandle {
    pub(super) fn new(owner: SegmentIndex, index: usize, state: State) -> Self {
        Self { owner: owner.0 as u16, index: index as u16, open: state.in_phase(Phase::Open) }
    }

    /// The slots that the rank with this index has in use, as they are now.
    pub fn all_of(shm: &Segments, owner: SegmentIndex) -> impl Iterator<Item = (Self, Phase)> {
        let header = shm.segments[owner].header();
        let directory = header.directory.iter().take(header.slots_end.load(Acquire));
        directory.enumerate().map(move |(index, state)| {
            let state = State(state.load(Acquire));
            (Self::new(owner, index, state), state.phase())
        })
    }

    #[inline]
    pub fn owner(self) -> SegmentIndex {
        SegmentIndex(self.owner.into())
    }

    /// The owner's world rank.
    #[inline]
    pub fn rank(self, shm: &Segments) -> usize {
        shm.ranks[self.owner()]
    }

    /// A number of 58 bits that no other context of the job has.
    pub fn id(self, shm: &Segments) -> u64 {
        (self.rank(shm) as u64) << 42 | u64::from(self.index) << 30 | u64::from(self.open.0 >> 2)
    }

    #[inline]
    pub fn index(self) -> usize {
        self.index.into()
    }

    #[inline]
    pub fn slot(self, shm: &Segments) -> &Slot {
        shm.segments[self.owner()].slot(self.index())
    }

    pub fn key(self, shm: &Segments) -> String {
        String::from_utf8_lossy(&self.slot(shm).key.read()).into_owned()
    }

    #[inline]
    fn state(self, shm: &Segments) -> State {
        State(shm.segments[self.owner()].header().directory[self.index()].load(Acquire))
    }

    #[inline]
    pub fn is_open(self, shm: &Segments) -> bool {
        self.state(shm) == self.open
    }

    #[inline]
    pub fn is_active(self, shm: &Segments) -> bool {
        self.is_open(shm) && !shm.deaths.has_died(self.owner())
    }

    /// `None` once the slot has gone to another context.
    pub fn phase(self, shm: &Segments) -> Option<Phase> {
        let state = self.state(shm);
        (state.in_phase(Phase::Open) == self.open).then(|| state.phase())
    }

    /// For this rank's own slot only.
    pub fn enter(self, shm: &Segments, phase: Phase) {
        shm.own.header().directory[self.index()].store(self.open.in_phase(phase).0, Release);
        self.slot(shm).doorbell.ring();
    }

    /// Says why this rank has stopped. For its own slot only.
    pub fn record(self, shm: &Segments, report: &RemoteError) {
        self.slot(shm).record(report, self.phase(shm) == Some(Phase::Inviting));
    }

    /// Whether the member will never touch a staging buffer for this context again.
    pub fn has_stopped(self, shm: &Segments) -> bool {
        self.phase(shm) == Some(Phase::Failed) || self.has_let_go(shm)
    }

    /// Whether the member will never read this context's slots again.
    pub(super) fn has_let_go(self, shm: &Segments) -> bool {
        matches!(self.phase(shm), None | Some(Phase::Closed)) || shm.deaths.has_died(self.owner())
    }

    pub fn status(self, shm: &Segments) -> PeerStatus {
        // Read first: a dead rank changes nothing, so what is read below is then its final state.
        let died = shm.deaths.has_died(self.owner());
        match self.phase(shm) {
            Some(Phase::Inviting | Phase::Open) if died => PeerStatus::Dead,
            Some(Phase::Inviting | Phase::Open) => PeerStatus::Active,
            Some(Phase::Failed | Phase::Closed) => {
                let report = self.slot(shm).report().filter(|_| self.phase(shm).is_some());
                report.map_or(PeerStatus::Left, PeerStatus::Failed)
            }
            None => PeerStatus::Left,
        }
    }
}
