//! Flow control: one stream's counts of bytes and credit, in both directions.

use std::collections::VecDeque;
use std::num::Wrapping;

use super::StreamId;

/// The limits of a *window*: the requested bytes that a receiver allows in flight.
const LEAST_WINDOW: usize = 2 << 20;
const LARGEST_WINDOW: usize = 256 << 20;

/// Just short of the wrap, so that every job soon crosses it.
const START: Wrapping<u32> = Wrapping(0u32.wrapping_sub(100_000));

/// Positions count the stream's bytes, and wrap.
pub(crate) struct Flow {
    /// What a sender may send before the receiver asks for it.
    eager: u32,
    sent: Wrapping<u32>,
    /// How far the peer lets us send.
    limit: Wrapping<u32>,
    /// The socket's position after our last frame.
    pub socket_position: u64,
    /// What has arrived while nobody was receiving.
    pub inbox: VecDeque<u8>,
    /// The end of the last frame that the peer has begun.
    announced: Wrapping<u32>,
    consumed: Wrapping<u32>,
    /// How much more the receiver has asked for.
    pub ahead: usize,
    /// How far we have let the peer send.
    granted: Wrapping<u32>,
    /// The peer has had a frame, and so knows that we want to hear of the context's end.
    pub is_known: bool,
}

impl Flow {
    /// A receiver that is busy elsewhere buffers what is in flight, so the staging cap bounds it.
    pub fn window_within(staging_cap: usize) -> u32 {
        staging_cap.clamp(LEAST_WINDOW, LARGEST_WINDOW) as u32
    }

    pub fn new(stream: &StreamId) -> Self {
        // A collective's receiver is never far behind, and a whole slice saves a round trip for
        // credit.
        let eager = if stream.is_for_collectives() { 384 << 10 } else { 64 << 10 };
        Self {
            eager,
            sent: START,
            limit: START + Wrapping(eager),
            socket_position: 0,
            inbox: VecDeque::new(),
            announced: START,
            consumed: START,
            ahead: 0,
            granted: START + Wrapping(eager),
            is_known: false,
        }
    }

    #[inline]
    pub fn credit(&self) -> usize {
        (self.limit - self.sent).0 as usize
    }

    #[inline]
    pub fn note_sent(&mut self, bytes: usize) {
        self.sent += bytes as u32;
    }

    #[inline]
    pub fn note_consumed(&mut self, bytes: usize) {
        self.consumed += bytes as u32;
        self.ahead = self.ahead.saturating_sub(bytes);
    }

    /// Notes a frame of `bytes` that carries our new limit. Returns whether the peer has kept to
    /// the rules.
    #[inline]
    pub fn admit(&mut self, bytes: usize, limit: u32) -> bool {
        let (has_credit, before) =
            (bytes <= (self.granted - self.announced).0 as usize, self.credit());
        self.announced += bytes as u32;
        self.limit = Wrapping(limit);
        has_credit && (before..=LARGEST_WINDOW + self.eager as usize).contains(&self.credit())
    }

    #[inline]
    pub fn expect(&mut self, bytes: usize) {
        self.ahead = self.ahead.max(bytes);
    }

    /// How far the receiver has come, if it wants more than has been buffered.
    pub fn awaited_position(&self) -> Option<u32> {
        (self.ahead > self.inbox.len()).then_some(self.consumed.0)
    }

    /// Whether the peer is so short of credit that it is worth a frame of its own.
    #[inline]
    pub fn owes_credit(&self, window: u32) -> bool {
        ((self.granted - self.consumed).0 as usize)
            < self.ahead.clamp(32 << 10, window as usize / 2)
    }

    /// The peer's new limit, for a frame that is about to go.
    #[inline]
    pub fn grant(&mut self, window: u32) -> u32 {
        self.is_known = true;
        let wanted = Wrapping(self.ahead.min(window as usize) as u32 + self.eager);
        self.granted = self.consumed + wanted.max(self.granted - self.consumed);
        self.granted.0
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
        self.note_consumed(bytes);
        if self.inbox.is_empty() {
            self.inbox.shrink_to(1024);
        }
        bytes
    }
}

#[test]
fn credit_survives_the_wrap_of_its_32_bits_and_bounds_the_sender() {
    let (mut sender, mut receiver) = (Flow::new(&StreamId::CONTROL), Flow::new(&StreamId::CONTROL));
    let window = Flow::window_within(usize::MAX);
    receiver.expect(9 << 30);
    while receiver.ahead > 0 {
        assert!(receiver.owes_credit(window) && sender.admit(0, receiver.grant(window)));
        let bytes = sender.credit();
        sender.note_sent(bytes);
        assert!(receiver.admit(bytes, sender.grant(window)));
        receiver.note_consumed(bytes);
    }
    assert!(!receiver.admit(1, sender.grant(window)));
    assert!(!sender.admit(0, receiver.grant(window).wrapping_add(1 << 30)));
}
