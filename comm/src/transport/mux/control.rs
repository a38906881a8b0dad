//! Control messages, which belong to no stream and need no credit.
//!
//! A short one is one frame, and only crosses the network. A long one goes in pieces, with its length
//! in front, and also reaches a local peer whenever that peer next reads its ring.

use super::connection::{Connection, frame_header};
use super::handler::{Action, ControlHandler, MAX_CONTROL_BYTES};
use super::stream_id::StreamId;

const MAX_LONG_CONTROL_BYTES: usize = 4 << 20;

impl<H: ControlHandler> Connection<H> {
    /// Queues a message for a rank on another node.
    pub fn send_control(&mut self, message: &[u8]) {
        self.request();
        if let Some(socket) = self.socket() {
            socket.write(&frame_header(StreamId::CONTROL, message.len(), 0), message);
        }
    }

    pub fn send_control_if_connected(&mut self, message: &[u8]) {
        if self.is_requested {
            self.send_control(message);
        }
    }

    /// Queues a message for any rank. `drain` goes on with what a ring has no room for.
    pub fn send_long_control(&mut self, message: &[u8]) {
        self.request();
        let bytes = [&(message.len() as u32).to_le_bytes(), message].concat();
        match self.socket() {
            Some(socket) => {
                for piece in bytes.chunks(MAX_CONTROL_BYTES) {
                    socket.write(&frame_header(StreamId::LONG_CONTROL, piece.len(), 0), piece);
                }
            }
            None => self.control.unsent_long.extend(bytes),
        }
        self.flush_long_control();
    }

    /// Returns whether the ring has taken everything.
    pub fn flush_long_control(&mut self) -> bool {
        let unsent = &mut self.control.unsent_long;
        while !unsent.is_empty() {
            let wanted = unsent.len().min(MAX_CONTROL_BYTES);
            let Ok(Some(room @ 1..)) = self.raw.room(&self.shm, wanted, wanted) else {
                return false;
            };
            self.raw.write(
                &self.shm,
                &frame_header(StreamId::LONG_CONTROL, room, 0),
                &unsent[..room],
            );
            unsent.drain(..room);
        }
        true
    }

    pub(super) fn take_control(&mut self, bytes: &[u8], is_last: bool) {
        self.control.arriving.extend_from_slice(bytes);
        if is_last {
            let message = std::mem::take(&mut self.control.arriving);
            self.act_on(&message);
        }
    }

    pub(super) fn take_long_control(&mut self, bytes: &[u8]) {
        self.control.arriving_long.extend_from_slice(bytes);
        while let Some((len, rest)) = self.control.arriving_long.split_first_chunk() {
            let len = u32::from_le_bytes(*len) as usize;
            if len > MAX_LONG_CONTROL_BYTES {
                return self.protocol_error();
            } else if rest.len() < len {
                return;
            }
            let rest = self.control.arriving_long.split_off(4 + len);
            let message = std::mem::replace(&mut self.control.arriving_long, rest);
            self.act_on(&message[4..]);
        }
    }

    fn act_on(&mut self, message: &[u8]) {
        match self.handler.on_frame(self.peer, message) {
            Action::Nothing => {}
            Action::Reply(reply) => self.send_control(&reply),
            Action::CloseStreams(context) => _ = self.close_streams(context),
            Action::Disconnect => self.protocol_error(),
        }
    }
}
