//! The fast path for messages that fit in one ring record, whose latency is mostly code overhead.
//! The frames are the same, and either side may take the general path instead.

use super::connection::{Connection, frame_head};
use super::key::Key;
use super::wire::Wire;
use crate::transport::shm::HEAD_BYTES;
const PREFIX_BYTES: usize = size_of::<u64>();

/// Longer messages take the general path.
const LONGEST_BODY: usize = 32 << 10;

impl<H> Connection<H> {
    /// Returns whether it has sent `prefix` and `body`. If not, nothing has changed.
    #[inline(always)]
    pub fn send_whole(&mut self, key: Key, prefix: u64, body: &[u8]) -> bool {
        let (Wire::Ring(ring), Some(flow)) = (&mut self.wire, self.flows.get_mut(&key)) else {
            return false;
        };
        let bytes = PREFIX_BYTES + body.len();
        if flow.credit() < bytes
            || !ring
                .room(&self.host, body.len(), body.len())
                .is_ok_and(|room| room == Some(body.len()))
        {
            return false;
        }
        let mut head = [0; HEAD_BYTES + PREFIX_BYTES];
        head[..HEAD_BYTES].copy_from_slice(&frame_head(key, bytes, flow.grant()));
        head[HEAD_BYTES..].copy_from_slice(&prefix.to_ne_bytes());
        ring.write(&self.host, &head, body);
        flow.note_sent(bytes);
        true
    }

    /// Returns whether the next frame was just this message, and is now in `body`.
    #[inline(always)]
    pub fn receive_whole(&mut self, key: Key, prefix: u64, body: &mut [u8]) -> bool {
        let (Wire::Ring(ring), Some(flow)) = (&mut self.wire, self.flows.get_mut(&key)) else {
            return false;
        };
        let bytes = PREFIX_BYTES + body.len();
        flow.expect(bytes);
        if body.len() > LONGEST_BODY
            || self.arriving.1 > 0
            || !flow.inbox.is_empty()
            || flow.owes_credit()
        {
            return false;
        }
        let Some((head, _)) = ring
            .peek(&self.host, body.len())
            .and_then(|cell| cell.split_first_chunk::<{ HEAD_BYTES + PREFIX_BYTES }>())
        else {
            return false;
        };
        let limit = u32::from_le_bytes([head[12], head[13], head[14], head[15]]);
        if head[..HEAD_BYTES] != frame_head(key, bytes, limit)
            || head[HEAD_BYTES..] != prefix.to_ne_bytes()
        {
            return false;
        }
        flow.admit(bytes, limit);
        ring.read_after(&self.host, HEAD_BYTES + PREFIX_BYTES, body, 0);
        flow.note_consumed(bytes);
        true
    }
}
