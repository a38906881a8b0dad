//! What tells the streams of a connection apart.

#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Collectives = 1,
    /// `send` and `recv`.
    Messages,
    /// The side channel among the nodes' leaders, which is not ordered with the collectives' data.
    Asides,
}

/// A context's id and a purpose. The key 0 is for control frames.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key(pub(super) u64);

impl Key {
    pub const CONTROL: Self = Self(0);

    #[inline]
    pub fn new(context: u64, purpose: Purpose) -> Self {
        Self(context << 2 | purpose as u64)
    }

    pub(super) fn is_for_collectives(self) -> bool {
        self.0 & 3 == Purpose::Collectives as u64
    }

    pub(super) fn context(self) -> u64 {
        self.0 >> 2
    }
}
