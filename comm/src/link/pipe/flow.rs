//! One pipe's counts of bytes and credit, in both directions.

use std::collections::VecDeque;

use super::Key;

/// How much of what it has asked for a receiver lets be under way.
const WINDOW_BYTES: u64 = 2 << 20;

/// Positions count bytes from the start of the pipe.
pub(super) struct Flow {
    /// What a sender may send before the receiver asks for it.
    eager: u64,
    pub sent: u64,
    /// How far the peer lets us send.
    limit: u64,
    /// The wire's position after our last frame.
    pub wire_mark: u64,
    /// What has arrived while nobody was receiving.
    pub inbox: VecDeque<u8>,
    /// The end of the last frame that the peer has begun.
    announced: u64,
    pub consumed: u64,
    /// How far the receiver has asked.
    wanted: u64,
    /// How far we have let the peer send.
    granted: u64,
    /// The peer has had a frame, and so knows that we want to hear of the context's end.
    pub is_known: bool,
}

impl Flow {
    pub fn new(key: &Key) -> Self {
        // A collective's receiver is never far behind, and a whole slice saves a trip for credit.
        let eager = if key.is_for_collectives() { 384 << 10 } else { 64 << 10 };
        Self {
            eager,
            sent: 0,
            limit: eager,
            wire_mark: 0,
            inbox: VecDeque::new(),
            announced: 0,
            consumed: 0,
            wanted: 0,
            granted: eager,
            is_known: false,
        }
    }

    #[inline]
    pub fn credit(&self) -> usize {
        (self.limit - self.sent) as usize
    }

    /// Notes a frame of `bytes` that carries the low half of our new limit. Returns whether the
    /// peer has kept to the rules.
    #[inline]
    pub fn admit(&mut self, bytes: usize, limit: u32) -> bool {
        self.announced += bytes as u64;
        self.limit += u64::from(limit.wrapping_sub(self.limit as u32));
        self.announced <= self.granted && self.limit - self.sent <= WINDOW_BYTES + self.eager
    }

    #[inline]
    pub fn expect(&mut self, bytes: usize) {
        self.wanted = self.wanted.max(self.consumed + bytes as u64);
    }

    #[inline]
    pub fn ahead(&self) -> u64 {
        self.wanted.saturating_sub(self.consumed)
    }

    /// Whether the peer is so short of credit that it is worth a frame of its own.
    #[inline]
    pub fn owes_credit(&self) -> bool {
        self.granted - self.consumed < self.ahead().clamp(32 << 10, WINDOW_BYTES / 2)
    }

    /// The low half of the peer's new limit, for a frame that is about to go.
    #[inline]
    pub fn grant(&mut self) -> u32 {
        self.is_known = true;
        self.granted =
            self.granted.max(self.consumed + self.ahead().min(WINDOW_BYTES) + self.eager);
        self.granted as u32
    }

    /// Fills `into` from the inbox, as far as that goes.
    #[inline]
    pub fn unpack(&mut self, into: &mut [u8]) -> usize {
        if self.inbox.is_empty() {
            return 0;
        }
        let bytes = into.len().min(self.inbox.len());
        std::io::Read::read_exact(&mut self.inbox, &mut into[..bytes])
            .expect("the inbox has that many");
        if self.inbox.is_empty() {
            self.inbox.shrink_to(1024);
        }
        bytes
    }
}

#[test]
fn credit_survives_the_wrap_of_its_32_bits_and_bounds_the_sender() {
    let (mut sender, mut receiver) = (Flow::new(&Key::CONTROL), Flow::new(&Key::CONTROL));
    receiver.expect(9 << 30);
    while receiver.consumed < 9 << 30 {
        assert!(receiver.owes_credit() && sender.admit(0, receiver.grant()));
        let bytes = sender.credit();
        sender.sent += bytes as u64;
        assert!(receiver.admit(bytes, sender.grant()));
        receiver.consumed += bytes as u64;
    }
    assert!(!receiver.admit(1, sender.grant()));
    assert!(!sender.admit(0, receiver.grant().wrapping_add(1 << 30)));
}
