//! One member's slot in one context, and what it tells about that member.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::Link;
use super::layout::{Fault, Key, Phase, Slot, State};
use crate::vocabulary::{Error, ErrorKind, MAX_KEY_BYTES};

/// Names a slot for as long as one context has it.
#[derive(Clone, Copy)]
pub(super) struct Seat {
    rank: u16,
    index: u16,
    /// The slot's state while that context is open.
    open: State,
}

/// A member's own account of why it stopped.
pub(super) struct Report {
    pub kind: ErrorKind,
    pub sequence: u64,
    pub culprits: Vec<usize>,
}

pub(super) enum Standing {
    Active,
    Failed(Report),
    /// It closed the context with nothing to report.
    Left,
    Dead,
}

impl Seat {
    pub fn new(rank: usize, index: usize, state: State) -> Self {
        Self { rank: rank as u16, index: index as u16, open: state.in_phase(Phase::Open) }
    }

    #[inline]
    pub fn rank(self) -> usize {
        self.rank.into()
    }

    #[inline]
    pub fn index(self) -> usize {
        self.index.into()
    }

    #[inline]
    pub fn slot(self, link: &Link) -> &Slot {
        link.segments[self.rank()].slot(self.index())
    }

    #[inline]
    fn state(self, link: &Link) -> State {
        State(link.segments[self.rank()].header().directory[self.index()].load(Acquire))
    }

    #[inline]
    pub fn is_open(self, link: &Link) -> bool {
        self.state(link) == self.open
    }

    /// `None` once the slot has gone to another context.
    pub fn phase(self, link: &Link) -> Option<Phase> {
        let state = self.state(link);
        (state.in_phase(Phase::Open) == self.open).then(|| state.phase())
    }

    /// For this rank's own seat only.
    pub fn enter(self, link: &Link, phase: Phase) {
        link.own.header().directory[self.index()].store(self.open.in_phase(phase).0, Release);
        self.slot(link).bell.ring();
    }

    /// Whether the member will never touch a lane for this context again.
    pub fn has_stopped(self, link: &Link) -> bool {
        self.phase(link) == Some(Phase::Failed) || self.has_let_go(link)
    }

    /// Whether the member will never read this context's slots again.
    pub fn has_let_go(self, link: &Link) -> bool {
        matches!(self.phase(link), None | Some(Phase::Closed)) || link.deaths.has_died(self.rank())
    }

    pub fn standing(self, link: &Link) -> Standing {
        // Read first: the dead change nothing, so what is read below is then their last word.
        let died = link.deaths.has_died(self.rank());
        match self.phase(link) {
            Some(Phase::Inviting | Phase::Open) if died => Standing::Dead,
            Some(Phase::Inviting | Phase::Open) => Standing::Active,
            Some(Phase::Failed | Phase::Closed) => {
                let report = self.slot(link).fault.read().filter(|_| self.phase(link).is_some());
                report.map_or(Standing::Left, Standing::Failed)
            }
            None => Standing::Left,
        }
    }
}

impl Fault {
    pub(super) fn record(&self, error: &Error, sequence: u64) {
        self.sequence.store(sequence, Release);
        for (index, word) in self.culprits.iter().enumerate() {
            let ranks = error.ranks().iter().filter(|&rank| rank / 64 == index);
            word.store(ranks.map(|rank| 1 << (rank % 64)).sum(), Release);
        }
        self.kind.store(error.kind().code(), Release);
    }

    fn read(&self) -> Option<Report> {
        let kind = ErrorKind::from_code(self.kind.load(Acquire))?;
        let blamed = |rank: &usize| self.culprits[rank / 64].load(Acquire) >> (rank % 64) & 1 == 1;
        let culprits = (0..self.culprits.len() * 64).filter(blamed).collect();
        Some(Report { kind, sequence: self.sequence.load(Acquire), culprits })
    }
}

impl Key {
    pub(super) fn write(&self, key: &str) {
        let mut bytes = [0; MAX_KEY_BYTES];
        bytes[..key.len()].copy_from_slice(key.as_bytes());
        for (word, chunk) in self.words.iter().zip(bytes.as_chunks().0) {
            word.store(u64::from_le_bytes(*chunk), Release);
        }
        self.len.store(key.len(), Release);
    }

    pub(super) fn read(&self) -> String {
        let bytes = self.words.iter().flat_map(|word| word.load(Acquire).to_le_bytes());
        String::from_utf8_lossy(&bytes.take(self.len.load(Acquire)).collect::<Vec<_>>())
            .into_owned()
    }
}
