//! The fast path for messages that fit in one ring record, whose latency is mostly code overhead.
//! The frames are the same, and either side may take the general path instead.

use super::connection::{Connection, HEADER_BYTES, MAX_PREFIX_BYTES, frame_header};
use super::raw::RawConnection;
use super::stream_id::StreamId;

const PREFIX_BYTES: usize = size_of::<u64>();

/// Longer messages take the general path.
const LONGEST_BODY: usize = 32 << 10;

impl<H> Connection<H> {
    /// Returns whether it has sent `prefix` and `body`. If not, nothing has changed.
    #[inline(always)]
    pub fn send_whole<const WORDS: usize>(
        &mut self,
        stream: StreamId,
        prefix: [u64; WORDS],
        body: &[u8],
    ) -> bool {
        let (RawConnection::Ring(ring), Some(flow)) = (&mut self.raw, self.flows.get_mut(&stream))
        else {
            return false;
        };
        let bytes = size_of_val(&prefix) + body.len();
        if flow.credit() < bytes
            || !ring
                .room(&self.shm, body.len(), body.len())
                .is_ok_and(|room| room == Some(body.len()))
        {
            return false;
        }
        let mut header = [0; HEADER_BYTES + MAX_PREFIX_BYTES];
        let header = &mut header[..HEADER_BYTES + size_of_val(&prefix)];
        header[..HEADER_BYTES].copy_from_slice(&frame_header(
            stream,
            bytes,
            flow.grant(self.window),
        ));
        header[HEADER_BYTES..].copy_from_slice(bytemuck::cast_slice(&prefix));
        ring.write(&self.shm, header, body);
        flow.note_sent(bytes);
        true
    }

    /// Returns whether the next frame was just this message, and is now in `body`.
    #[inline(always)]
    pub fn receive_whole(&mut self, stream: StreamId, prefix: u64, body: &mut [u8]) -> bool {
        let (RawConnection::Ring(ring), Some(flow)) = (&mut self.raw, self.flows.get_mut(&stream))
        else {
            return false;
        };
        let bytes = PREFIX_BYTES + body.len();
        flow.expect(bytes);
        if body.len() > LONGEST_BODY
            || self.arriving.1 > 0
            || !flow.inbox.is_empty()
            || flow.owes_credit(self.window)
        {
            return false;
        }
        let Some((header, _)) = ring
            .peek(&self.shm, body.len())
            .and_then(|cell| cell.split_first_chunk::<{ HEADER_BYTES + PREFIX_BYTES }>())
        else {
            return false;
        };
        let limit = u32::from_le_bytes([header[12], header[13], header[14], header[15]]);
        if header[..HEADER_BYTES] != frame_header(stream, bytes, limit)
            || header[HEADER_BYTES..] != prefix.to_ne_bytes()
        {
            return false;
        }
        flow.admit(bytes, limit);
        ring.read_after(&self.shm, HEADER_BYTES + PREFIX_BYTES, body, 0);
        flow.note_consumed(bytes);
        true
    }
}
