//! What lies where in a segment: a header, the slots, then the lanes.
//!
//! Everything here is valid as zeroed memory. Fields that change often are kept off the cache
//! lines of those that peers read in every operation. A change to this file needs a new
//! `VERSION` in the rendezvous.

use std::cell::UnsafeCell;
use std::mem::offset_of;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use crate::kernel::LINE;
use crate::os::{Bell, Counter, Mailbox};
use crate::vocabulary::{MAX_KEY_BYTES, MAX_LOCAL_RANKS};

/// The most contexts that a rank may hold at a time.
pub(super) const MAX_CONTEXTS: usize = 4096;

/// The data that one letter carries.
pub(crate) const PAYLOAD_BYTES: usize = 1184;

/// The part of a payload that shares a cache line with the stamp.
pub(super) const HEAD_BYTES: usize = LINE - size_of::<Counter>() - offset_of!(Letter, payload);

pub(crate) const SLOT_BYTES: usize = size_of::<Slot>();

/// The parts start at multiples of the largest common page size.
pub(super) const SLOTS_OFFSET: usize = size_of::<Header>().next_multiple_of(64 << 10);
pub(super) const LANES_OFFSET: usize = SLOTS_OFFSET + MAX_CONTEXTS * SLOT_BYTES;

const _: () = assert!(SLOT_BYTES == 3072 && LANES_OFFSET.is_multiple_of(64 << 10));

/// Two cache lines, since processors fetch them in pairs.
#[repr(C, align(128))]
pub(super) struct Apart<T>(pub T);

#[repr(C)]
pub(super) struct Header {
    pub lane_bytes: AtomicUsize,
    /// No slot from this index on is in use.
    pub slots_end: AtomicUsize,
    /// Rung when a slot starts to invite, and on departure.
    pub invitation_bell: Bell,
    /// The rank will join no further context.
    pub departed: AtomicBool,
    /// One more than the first rank that this one has lost; 0 before that.
    pub first_loss: AtomicUsize,
    /// One more than the number of the core where the rank last waited; 0 before that.
    pub core: Apart<AtomicUsize>,
    /// The [`State`] of each slot. It lies here so that the slot's own pages can be given back.
    pub directory: [AtomicU32; MAX_CONTEXTS],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Free, or its context was removed. Only the owner knows which.
    Closed,
    /// In `create`, and to be found by its key.
    Inviting,
    Open,
    /// The owner has stopped for good and recorded why.
    Failed,
}

/// A slot's phase, and a generation that counts the contexts that have had the slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct State(pub u32);

impl State {
    pub fn phase(self) -> Phase {
        [Phase::Closed, Phase::Inviting, Phase::Open, Phase::Failed][self.0 as usize % 4]
    }

    #[inline]
    pub fn in_phase(self, phase: Phase) -> Self {
        Self(self.0 & !3 | phase as u32)
    }

    pub fn next_generation(self) -> Self {
        Self(self.0.wrapping_add(4))
    }
}

/// One rank's part of one context. Only the owner writes it, apart from the bell.
#[repr(C)]
pub(super) struct Slot {
    pub mailbox: Mailbox<Letter>,
    /// How far the owner is within an operation that uses lanes.
    pub progress: Apart<Counter>,
    /// Rung after each post, each step of progress and each change of phase.
    pub bell: Bell,
    pub key: Key,
    pub fault: Fault,
    /// For a context whose data goes another way: see `journal`.
    pub tallies: [Counter; 5],
}

#[repr(C)]
pub(super) struct Letter {
    pub sequence: AtomicU64,
    pub signature: [AtomicU64; 2],
    pub payload: UnsafeCell<[u8; PAYLOAD_BYTES]>,
}

/// The context's key. Atomic, because a peer may be reading it as the slot changes hands.
#[repr(C)]
pub(super) struct Key {
    pub len: AtomicUsize,
    pub words: [AtomicU64; MAX_KEY_BYTES / 8],
}

/// Why the owner stopped, so that its peers blame the same ranks and not the owner.
#[repr(C)]
pub(super) struct Fault {
    /// The code of an error kind, or 0 for no fault.
    pub kind: AtomicU32,
    pub sequence: AtomicU64,
    /// A bit for each rank.
    pub culprits: [AtomicU64; MAX_LOCAL_RANKS / 64],
}
