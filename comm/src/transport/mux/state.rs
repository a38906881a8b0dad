//! What a connection keeps for `control`, `reconnect` and `linger`.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::os::Timeout;

#[derive(Default)]
pub(super) struct ControlBuffers {
    pub arriving: Vec<u8>,
    pub arriving_long: Vec<u8>,
    /// What the ring has had no room for.
    pub unsent_long: Vec<u8>,
}

/// What has come of the latest break.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Outcome {
    #[default]
    Connected,
    /// A process that dies resets its connections too, so it takes a new dial to tell.
    Unknown,
    NoAnswer,
}

#[derive(Default)]
pub(super) struct Breaks {
    /// How many sockets the connection has had.
    pub generation: u32,
    pub cut: BTreeSet<u64>,
    /// The socket's positions that were not sent before the latest break.
    pub lost: Range<u64>,
    pub outcome: Outcome,
}

impl Breaks {
    #[inline]
    pub fn has_cut(&self, context: u64) -> bool {
        !self.cut.is_empty() && self.cut.contains(&context)
    }

    #[inline]
    pub fn has_lost(&self, position: u64) -> bool {
        self.lost.contains(&position)
    }

    pub fn forget(&mut self, context: u64) {
        self.cut.remove(&context);
    }
}

/// Data of contexts that this rank has left.
#[derive(Default)]
pub(super) struct Owed {
    /// The socket's position after that data, and the deadline of its context.
    pub data: Option<(u64, Timeout)>,
    /// Up to this position nothing is owed, as a deadline for the peer has run out since.
    pub waived: u64,
    pub is_lost: bool,
}
