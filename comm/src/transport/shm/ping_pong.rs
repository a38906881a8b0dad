//! Ping-pong buffers: room for long messages that passes back and forth between two ranks.
//!
//! A core writes for free to cache lines that it has just read, whereas a ring's lines must first
//! be taken back from their reader. So each pair has two *ping-pong buffers*, one beside each ring.
//! A message may start in one if its sender owns one, and ownership then passes to the receiver. A
//! sender that gets no replies soon owns none, and uses the ring.

use leancomm_kernels::LINE;

/// A shorter message is fetched together with its cell, from a place that its reader can predict.
const SHORTEST: usize = 4 * LINE + 1;

/// Where a record's bulk lies in a ping-pong buffer.
#[derive(Clone, Copy)]
pub(super) struct PingPongPosition {
    /// The buffer is the one in the segment of the pair's higher rank.
    pub is_upper: bool,
    pub offset: usize,
    /// With this record the buffer passes to the receiver.
    pub is_last: bool,
}

impl PingPongPosition {
    pub const BITS: u32 = 3;

    /// Never 0. The offset is left out, as the reader knows it.
    #[inline(always)]
    pub fn encode(self) -> u32 {
        1 | u32::from(self.is_upper) << 1 | u32::from(self.is_last) << 2
    }
}

/// One rank's view of a pair's ping-pong buffers.
pub(super) struct PingPong {
    bytes: usize,
    /// The buffers that it owns and has not begun, by `is_upper`, most recently read last.
    held: smallvec::SmallVec<[bool; 2]>,
    /// The buffer that it is writing, and how far.
    loading: Option<(bool, usize)>,
    /// How far it has read the buffer that is arriving.
    unloaded: usize,
}

impl PingPong {
    pub fn new(bytes: usize, is_upper: bool) -> Self {
        Self { bytes, held: [is_upper].into_iter().collect(), loading: None, unloaded: 0 }
    }

    /// The position and the size for a `piece` of a message of which `left` bytes are still to go.
    #[inline(always)]
    pub fn position_for(&self, piece: usize, left: usize) -> Option<(PingPongPosition, usize)> {
        let fresh = || self.held.last().filter(|_| left >= SHORTEST).map(|&is_upper| (is_upper, 0));
        let (is_upper, offset) = self.loading.or_else(fresh).filter(|_| piece > 0)?;
        let piece = piece.min(self.bytes - offset);
        let is_last = piece == left || offset + piece.next_multiple_of(LINE) == self.bytes;
        Some((PingPongPosition { is_upper, offset, is_last }, piece))
    }

    #[inline(always)]
    pub fn note_written(&mut self, position: PingPongPosition, bytes: usize) {
        if self.loading.is_none() {
            self.held.pop();
        }
        self.loading = (!position.is_last)
            .then_some((position.is_upper, position.offset + bytes.next_multiple_of(LINE)));
    }

    /// The next incoming record's position in a ping-pong buffer, if it is in one.
    #[inline(always)]
    pub fn decode(&self, bits: u32) -> Option<PingPongPosition> {
        (bits != 0).then_some(PingPongPosition {
            is_upper: bits & 2 != 0,
            offset: self.unloaded,
            is_last: bits & 4 != 0,
        })
    }

    /// A record has been read to its end, which is at `position`.
    #[inline(always)]
    pub fn note_read(&mut self, position: PingPongPosition) {
        self.unloaded = if position.is_last { 0 } else { position.offset.next_multiple_of(LINE) };
        self.held.extend(position.is_last.then_some(position.is_upper));
    }
}

#[test]
fn a_ping_pong_buffer_has_one_owner_and_follows_the_messages() {
    /// Returns the bytes that went through a ping-pong buffer, and through which.
    fn carry(writer: &mut PingPong, reader: &mut PingPong, bytes: usize) -> (usize, Option<bool>) {
        let (mut sent, mut used) = (0, None);
        while let Some((position, piece)) =
            writer.position_for((bytes - sent).min(1000), bytes - sent)
        {
            writer.note_written(position, piece);
            let seen = reader.decode(position.encode()).unwrap();
            assert_eq!((seen.is_upper, seen.offset), (position.is_upper, position.offset));
            assert!(position.offset + piece <= 4096 && !reader.held.contains(&position.is_upper));
            reader.note_read(PingPongPosition { offset: seen.offset + piece, ..seen });
            (sent, used) = (sent + piece, Some(position.is_upper));
        }
        (sent, used)
    }
    let [lower, upper] = &mut [false, true].map(|is_upper| PingPong::new(4096, is_upper));
    assert_eq!(carry(lower, upper, 256), (0, None));
    assert_eq!(carry(lower, upper, 2500), (2500, Some(false)));
    assert_eq!(carry(lower, upper, 2500), (0, None));
    assert_eq!(carry(upper, lower, 2500), (2500, Some(false)));
    assert_eq!(carry(upper, lower, 9000), (4000, Some(true)));
    assert_eq!(carry(lower, upper, 300), (300, Some(true)));
}
