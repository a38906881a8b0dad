//! Going on with a new socket after a connection has broken.
//!
//! Bytes may have been lost, so every context that is open at the break is *cut*: this rank neither
//! sends nor takes a further frame of it on this connection. Each side cuts its own contexts, and so
//! no stream ever goes on after a gap. Later contexts use the new socket.

use std::net::TcpStream;

use super::connection::Connection;
use super::handler::ControlHandler;
use super::state::{ControlBuffers, Outcome};
use super::stream_id::StreamId;
use crate::os::ParentOnly;
use crate::transport::status::PeerStatus;
use crate::types::{Error, ErrorKind};

impl<H: ControlHandler> Connection<H> {
    pub fn generation(&self) -> u32 {
        self.breaks.generation
    }

    pub fn is_broken(&mut self) -> bool {
        self.socket().is_some_and(|socket| socket.is_broken())
    }

    /// Whether it takes a socket of this generation: its first, or one in place of a socket that the
    /// peer has found broken.
    pub fn takes(&mut self, generation: u32) -> bool {
        generation >= self.breaks.generation
            && self.socket().is_some_and(|socket| !socket.has_ended())
    }

    /// Whether it takes a further socket, beside the first of this generation.
    pub fn takes_further(&mut self, generation: u32, index: usize) -> bool {
        generation.saturating_add(1) == self.breaks.generation
            && self.socket().is_some_and(|socket| socket.lacks(index))
    }

    pub fn connect(&mut self, stream: ParentOnly<TcpStream>, generation: u32) {
        if self.socket().is_some_and(|socket| socket.stream().is_some()) {
            self.drain();
            self.cut();
        }
        (self.is_requested, self.dial_account) = (true, None);
        (self.breaks.generation, self.breaks.outcome) =
            (generation.saturating_add(1), Outcome::Connected);
        if let Some(socket) = self.socket() {
            socket.attach(0, stream);
        }
    }

    /// Drops the socket, and cuts the contexts that may have used it.
    pub fn cut(&mut self) {
        self.note_break();
        let Some(lost) = self.socket().map(|socket| socket.reset()) else { return };
        let in_use = self.flows.keys().map(|stream| stream.context());
        self.breaks.cut.extend(in_use.chain(self.handler.open_contexts()));
        (self.breaks.lost, self.breaks.outcome) = (lost, Outcome::Unknown);
        (self.header_len, self.arriving) = (0, (StreamId::CONTROL, 0));
        self.control = ControlBuffers::default();
    }

    /// Whether it has broken, and has no new socket yet.
    pub fn is_cut(&self) -> bool {
        self.breaks.outcome != Outcome::Connected
    }

    /// Lets the cut contexts fail, although the peer has neither answered nor refused.
    pub fn note_no_answer(&mut self) {
        if self.is_cut() {
            self.breaks.outcome = Outcome::NoAnswer;
        }
    }

    /// As `status`, for a rank that is needed in `context`.
    pub fn status_in(&self, context: u64) -> PeerStatus {
        let (status, peer, own) = (self.status(), self.peer, self.shm.rank());
        if !matches!(status, PeerStatus::Active) || !self.breaks.has_cut(context) {
            return status;
        }
        let broke =
            format!("the connection between ranks {} and {} broke", own.min(peer), own.max(peer));
        let (ranks, rest) = match self.breaks.outcome {
            Outcome::Unknown => return PeerStatus::Active,
            Outcome::Connected => (Vec::new(), "although both are alive".to_owned()),
            Outcome::NoAnswer => (vec![peer], format!("and rank {peer} does not answer")),
        };
        PeerStatus::Unreachable(Error::blaming(
            ErrorKind::PeerLost,
            ranks,
            format!("{broke}, {rest}"),
        ))
    }
}
