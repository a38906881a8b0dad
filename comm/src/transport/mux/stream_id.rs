//! What tells the streams of a connection apart.

#[derive(Clone, Copy)]
pub(crate) enum StreamKind {
    Collectives = 1,
    /// The messages with tag 0.
    Messages,
    /// The side channel among the nodes' leaders, which is not ordered with the collectives' data.
    SideChannel,
    /// The records about the messages with other tags, and the short ones among those.
    Tagged,
    /// The long ones, in the order in which the receiver has accepted them.
    TaggedBodies,
    /// The answers to the messages with tag 0 that have come as references.
    Receipts,
}

/// A context's id and a purpose. The key 0 is for control frames.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StreamId(pub(super) u64);

impl StreamId {
    pub const CONTROL: Self = Self(0);
    /// Pieces of long control messages. Neither this key nor the next is any context's.
    pub const LONG_CONTROL: Self = Self(u64::MAX);
    /// For a frame that nobody may receive.
    pub(super) const DISCARDED: Self = Self(u64::MAX - 1);

    #[inline]
    pub fn new(context: u64, purpose: StreamKind) -> Self {
        Self(context << 3 | purpose as u64)
    }

    pub(super) fn is_for_collectives(self) -> bool {
        self.0 & 7 == StreamKind::Collectives as u64
    }

    pub(super) fn context(self) -> u64 {
        self.0 >> 3
    }
}

/// Some of one context's streams.
#[derive(Clone, Copy)]
pub(crate) struct StreamSet {
    context: u64,
    kinds: u8,
}

impl StreamSet {
    pub const EMPTY: Self = Self::in_context(0);

    /// An empty set.
    #[inline]
    pub const fn in_context(context: u64) -> Self {
        Self { context, kinds: 0 }
    }

    #[inline]
    pub fn with_if(self, is_member: bool, kind: StreamKind) -> Self {
        Self { kinds: self.kinds | u8::from(is_member) << kind as u8, ..self }
    }

    #[inline]
    pub(super) fn has(self, stream: StreamId) -> bool {
        self.kinds >> (stream.0 & 7) & 1 == 1 && self.context == stream.context()
    }
}
