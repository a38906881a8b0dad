//! An open message, and one round of moving the bytes between this rank and a peer.

use std::collections::VecDeque;
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use crate::backend::failure::CallError;
use crate::control::Handler;
use crate::device::host::{Detached, StreamPosition};
use crate::op::{Call, Data, Message, Op};
use crate::team::Team;
use crate::transport::mux::{Connection, StreamKind, StreamSet};
use crate::types::{ContextRank, Error, Result};

/// So that a round ends, and others get the lock, however fast the peer is.
pub(super) const MOST_IN_A_ROUND: usize = 64;

/// An `isend` or `irecv` that has not ended. It is boxed, as it moves from queue to queue.
pub(in crate::backend::host) struct Posted {
    pub buffer: Detached,
    /// Its number in the trace.
    pub post: u64,
    /// With tag 0: its turn, and the context's last work if that may have the turn before it.
    pub turn: u32,
    pub behind: Option<StreamPosition>,
    /// It had to wait for other work on this rank.
    pub is_delayed: bool,
    /// The bytes of header and body that have moved.
    pub moved: usize,
}

/// The messages that have ended, for after the lock is released.
pub(in crate::backend::host) type Finished = SmallVec<[(Box<Posted>, Result<()>); 4]>;

impl Posted {
    #[inline]
    pub fn message(&self) -> Message {
        self.buffer.open().message
    }

    #[inline]
    pub fn number(&self) -> u64 {
        self.buffer.open().number
    }

    pub fn blame(&self, error: Error) -> CallError {
        (error, Call::of(0, Op::Message(self.message())))
    }

    #[inline]
    pub fn succeed(self: Box<Self>, finished: &mut Finished) {
        self.buffer.open().has_ended.store(true, Relaxed);
        finished.push((self, Ok(())));
    }

    /// The earlier work that it waits for, as an event.
    pub fn local_wait(&self) -> Option<StreamPosition> {
        Some(self.buffer.position()).filter(|position| position.is_blocked()).cloned()
    }

    /// For a send that is ready.
    #[inline]
    pub fn check_source(&self, team: &Team) -> Result<(), CallError> {
        let (peer, mut checked) = (ContextRank(self.message().peer), self.buffer.check_poison());
        // A ring takes bytes even for a receiver that has gone since the call.
        if self.is_delayed && team.is_on_node(peer) {
            checked = checked.and_then(|()| team.check_receiver(peer));
        }
        checked.map_err(|error| self.blame(error))
    }

    /// For a receive, given the word that its sender has put in front.
    #[inline]
    pub fn check_match(&self, team: &Team, sent: u64) -> Result<(), CallError> {
        let Message { data, peer, tag, .. } = self.message();
        if sent == data.encode() {
            return Ok(());
        }
        let (sender, receiver) = (team.ranks[ContextRank(peer)], team.ranks[team.own]);
        Err(self.blame(Data::mismatch((sender, sent, tag), (receiver, data.encode(), tag))))
    }
}

/// What has happened between this rank and one peer, beyond their queues.
#[derive(Default)]
pub(super) struct Traffic {
    /// The sends that only wait for their bytes to leave this host, with their socket positions.
    pub leaving: VecDeque<(u64, Box<Posted>)>,
    /// For each direction, the number of the oldest message that has moved since this was cleared.
    pub oldest_moved: [Option<u64>; 2],
}

/// One round with one peer.
pub(super) struct Step<'a> {
    pub team: &'a Team,
    pub peer: ContextRank,
    pub connection: MutexGuard<'a, Connection<Handler>>,
    /// The streams that this round is going to read.
    pub spared: StreamSet,
    pub traffic: &'a mut Traffic,
    pub finished: &'a mut Finished,
    pub has_moved: bool,
}

impl Step<'_> {
    #[inline]
    pub fn note_move(&mut self, posted: &Posted) {
        let oldest = &mut self.traffic.oldest_moved[posted.message().direction as usize];
        *oldest = Some(posted.number().min(oldest.unwrap_or(u64::MAX)));
        self.has_moved = true;
    }

    /// Sends more of `header` and `body`, of which `moved` bytes have gone. Returns how much.
    #[inline]
    pub fn send(
        &mut self,
        kind: StreamKind,
        header: &[u8],
        body: &[u8],
        moved: usize,
    ) -> Result<usize> {
        let (header, body) =
            (&header[moved.min(header.len())..], &body[moved.saturating_sub(header.len())..]);
        let sent = self.connection.send_beside(self.team.key(kind), header, body, self.spared)?;
        self.has_moved |= sent > 0;
        Ok(sent)
    }

    #[inline]
    pub fn receive(&mut self, kind: StreamKind, into: &mut [u8]) -> Result<usize> {
        if into.is_empty() {
            return Ok(0);
        }
        let received = self.connection.receive_beside(self.team.key(kind), into, self.spared)?;
        self.has_moved |= received > 0;
        Ok(received)
    }

    /// Sends more of a message behind its `header`. Returns whether all of it has been handed over.
    #[inline]
    pub fn send_body(
        &mut self,
        kind: StreamKind,
        header: &[u8],
        posted: &mut Posted,
    ) -> Result<bool, CallError> {
        let body = posted.buffer.source();
        let len = header.len() + body.len();
        let sent =
            self.send(kind, header, body, posted.moved).map_err(|error| posted.blame(error))?;
        if sent > 0 {
            posted.moved += sent;
            self.note_move(posted);
        }
        Ok(posted.moved == len)
    }

    /// Receives more of a message whose `header_len` bytes have come. Returns whether it is whole.
    #[inline]
    pub fn receive_body(
        &mut self,
        kind: StreamKind,
        header_len: usize,
        posted: &mut Posted,
    ) -> Result<bool, CallError> {
        let rest = &mut posted.buffer.target()[posted.moved - header_len..];
        let wanted = rest.len();
        let received = self.receive(kind, rest).map_err(|error| posted.blame(error))?;
        if received > 0 {
            posted.moved += received;
            self.note_move(posted);
        }
        Ok(received == wanted)
    }

    /// Ends a send that has been handed over, once it would arrive even if this process ended.
    #[inline]
    pub fn finish_send(&mut self, kind: StreamKind, posted: Box<Posted>) {
        match self.connection.end_of(self.team.key(kind)) {
            Some(position) => self.traffic.leaving.push_back((position, posted)),
            None => self.finish(posted),
        }
    }

    #[inline]
    pub fn finish_leaving(&mut self) {
        while let Some(&(position, _)) = self.traffic.leaving.front()
            && self.connection.has_delivered_up_to(position)
            && let Some((_, posted)) = self.traffic.leaving.pop_front()
        {
            self.finish(posted);
        }
    }

    #[inline]
    pub fn finish(&mut self, posted: Box<Posted>) {
        self.note_move(&posted);
        posted.succeed(self.finished);
    }
}
