//! The data that a rank has sent in contexts that it has left, and that has not arrived yet.
//!
//! A `send` is done once its bytes are on the network. If they are lost there and the socket is
//! closed, the peer's next packet resets the connection, and the kernel stops repeating them.

use super::connection::Connection;
use super::handler::ControlHandler;
use super::state::{Outcome, Owed};
use crate::os::Timeout;
use crate::transport::status::PeerStatus;

impl<H: ControlHandler> Connection<H> {
    /// Notes the data of a context that this rank leaves without a failure.
    pub fn owe(&mut self, context: u64, timeout: Timeout) {
        let flows = self.flows.iter().filter(|(stream, _)| stream.context() == context);
        let end = flows.map(|(_, flow)| flow.socket_position).max().unwrap_or(0);
        let known = self.owed.data.map_or(0, |(position, _)| position);
        if end > known.max(self.owed.waived) && !self.breaks.has_cut(context) {
            self.owed.data = Some((end, timeout));
        }
    }

    pub fn waive_owed(&mut self) {
        let waived = self.socket().map_or(0, |socket| socket.position());
        self.owed = Owed { waived, ..Owed::default() };
    }

    pub(super) fn note_break(&mut self) {
        self.owed.is_lost |= self.owed_bytes().is_some();
        self.owed.data = None;
    }

    /// How much is still to be acknowledged, and how long to wait for that.
    pub fn owed_bytes(&mut self) -> Option<(u64, Timeout)> {
        let (position, timeout) = self.owed.data?;
        Some((self.socket()?.unacknowledged_up_to(position), timeout))
            .filter(|(bytes, _)| *bytes > 0)
    }

    /// Whether a break has lost owed data for a peer that has not exited. `None` until that is known.
    pub fn has_lost_owed(&self) -> Option<bool> {
        let is_lost = self.owed.is_lost && matches!(self.status(), PeerStatus::Active);
        (!is_lost || self.breaks.outcome != Outcome::Unknown).then_some(is_lost)
    }
}
