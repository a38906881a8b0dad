//! One member's slot in one context, and that member's status.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::layout::{Phase, Slot, State};
use super::segments::Segments;
use crate::transport::status::Standing;
use crate::types::{Report, SegmentIndex};

/// A slot handle: it names a slot for as long as one context has it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Seat {
    /// The owner's index on the node.
    owner: u16,
    index: u16,
    /// The slot's state while that context is open.
    open: State,
}

impl Seat {
    pub(super) fn new(owner: SegmentIndex, index: usize, state: State) -> Self {
        Self { owner: owner.0 as u16, index: index as u16, open: state.in_phase(Phase::Open) }
    }

    /// The slots that the rank with this index has in use, as they are now.
    pub fn all_of(host: &Segments, owner: SegmentIndex) -> impl Iterator<Item = (Self, Phase)> {
        let header = host.segments[owner].header();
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
    pub fn rank(self, host: &Segments) -> usize {
        host.ranks[self.owner()]
    }

    /// A number of 58 bits that no other context of the job has.
    pub fn id(self, host: &Segments) -> u64 {
        (self.rank(host) as u64) << 42 | u64::from(self.index) << 30 | u64::from(self.open.0 >> 2)
    }

    #[inline]
    pub fn index(self) -> usize {
        self.index.into()
    }

    #[inline]
    pub fn slot(self, host: &Segments) -> &Slot {
        host.segments[self.owner()].slot(self.index())
    }

    pub fn key(self, host: &Segments) -> String {
        String::from_utf8_lossy(&self.slot(host).key.read()).into_owned()
    }

    #[inline]
    fn state(self, host: &Segments) -> State {
        State(host.segments[self.owner()].header().directory[self.index()].load(Acquire))
    }

    #[inline]
    pub fn is_open(self, host: &Segments) -> bool {
        self.state(host) == self.open
    }

    #[inline]
    pub fn is_active(self, host: &Segments) -> bool {
        self.is_open(host) && !host.deaths.has_died(self.owner())
    }

    /// `None` once the slot has gone to another context.
    pub fn phase(self, host: &Segments) -> Option<Phase> {
        let state = self.state(host);
        (state.in_phase(Phase::Open) == self.open).then(|| state.phase())
    }

    /// For this rank's own slot only.
    pub fn enter(self, host: &Segments, phase: Phase) {
        host.own.header().directory[self.index()].store(self.open.in_phase(phase).0, Release);
        self.slot(host).bell.ring();
    }

    /// Says why this rank has stopped. For its own slot only.
    pub fn record(self, host: &Segments, report: &Report) {
        self.slot(host).record(report, self.phase(host) == Some(Phase::Inviting));
    }

    /// Whether the member will never touch a staging buffer for this context again.
    pub fn has_stopped(self, host: &Segments) -> bool {
        self.phase(host) == Some(Phase::Failed) || self.has_let_go(host)
    }

    /// Whether the member will never read this context's slots again.
    pub(super) fn has_let_go(self, host: &Segments) -> bool {
        matches!(self.phase(host), None | Some(Phase::Closed)) || host.deaths.has_died(self.owner())
    }

    pub fn standing(self, host: &Segments) -> Standing {
        // Read first: a dead rank changes nothing, so what is read below is then its final state.
        let died = host.deaths.has_died(self.owner());
        match self.phase(host) {
            Some(Phase::Inviting | Phase::Open) if died => Standing::Dead,
            Some(Phase::Inviting | Phase::Open) => Standing::Active,
            Some(Phase::Failed | Phase::Closed) => {
                let report = self.slot(host).report().filter(|_| self.phase(host).is_some());
                report.map_or(Standing::Left, Standing::Failed)
            }
            None => Standing::Left,
        }
    }
}
