//! Moving a collective's bytes as they become ready, for algorithms that have no rounds.

use std::time::Duration;

use super::Team;
use crate::op::Call;
use crate::os::Deadline;
use crate::transport::mux::{StreamId, StreamKind};
use crate::transport::shm::Wait;
use crate::types::{ContextRank, Result};

/// The byte streams to the other nodes, during one *pass* of an algorithm. Nothing here waits.
pub(crate) struct Streams<'t> {
    team: &'t Team,
    key: StreamId,
    has_moved: bool,
    /// Some bytes have yet to leave this host.
    is_leaving: bool,
    /// The members that have held this pass up.
    awaited: Vec<ContextRank>,
}

impl Streams<'_> {
    /// Sends what it can of `bytes` from `moved` on. Returns whether all are sent.
    pub fn send(&mut self, member: ContextRank, bytes: &[u8], moved: &mut usize) -> Result<bool> {
        while *moved < bytes.len() {
            let sent = self.team.connection(member).send(self.key, &[], &bytes[*moved..])?;
            if !self.note(member, sent, moved) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Fills what it can of `into` from `moved` on. Returns whether it is full.
    pub fn receive(
        &mut self,
        member: ContextRank,
        into: &mut [u8],
        moved: &mut usize,
    ) -> Result<bool> {
        while *moved < into.len() {
            let mut connection = self.team.connection(member);
            connection.flush();
            let received = connection.receive(self.key, &mut into[*moved..])?;
            if !self.note(member, received, moved) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Lets `member` send this many bytes ahead of their `receive`, as far as the window allows.
    pub fn expect(&mut self, member: ContextRank, bytes: usize) {
        self.team.connection(member).expect(self.key, bytes);
    }

    /// Whether all that was sent to `member` has left this host.
    pub fn has_delivered(&mut self, member: ContextRank) -> bool {
        let has_delivered = self.team.connection(member).has_delivered(self.key);
        if !has_delivered {
            self.is_leaving = true;
            self.awaited.push(member);
        }
        has_delivered
    }

    fn note(&mut self, member: ContextRank, bytes: usize, moved: &mut usize) -> bool {
        *moved += bytes;
        self.has_moved |= bytes > 0;
        if bytes == 0 && self.awaited.last() != Some(&member) {
            self.awaited.push(member);
        }
        bytes > 0
    }
}

/// One pass. It returns whether the algorithm has come far enough.
pub(crate) type Pass<'p> = &'p mut dyn FnMut(&mut Streams<'_>) -> Result<bool>;

struct Streaming<'t, 'p> {
    streams: Streams<'t>,
    call: Call,
    pass: Pass<'p>,
    /// Set by a pass that has moved something: whether that was the last.
    outcome: Option<Result<bool>>,
    has_slept: bool,
}

impl Team {
    /// Repeats `pass` until it returns `true`. The deadline runs while no bytes move.
    pub fn stream_until(&self, call: Call, pass: Pass<'_>) -> Result<()> {
        let (key, channel) = (self.key(StreamKind::Collectives), &self.channel);
        let streams =
            Streams { team: self, key, has_moved: false, is_leaving: false, awaited: Vec::new() };
        let mut running = Streaming { streams, call, pass, outcome: None, has_slept: false };
        loop {
            channel.check_interrupt()?;
            if !running.is_over() {
                channel.shm().wait(&channel.timeout, true, &mut running)?;
            }
            // After an error the wait record stays, so that this rank does not seem idle until it
            // has said why.
            let is_done = running.outcome.take().unwrap_or(Ok(false))?;
            channel.note_movement();
            if std::mem::take(&mut running.has_slept) {
                channel.clear_wait_record();
            }
            if is_done {
                return Ok(());
            }
        }
    }
}

/// Until something moves.
impl Wait for Streaming<'_, '_> {
    fn is_over(&mut self) -> bool {
        if self.outcome.is_none() {
            let streams = &mut self.streams;
            (streams.has_moved, streams.is_leaving) = (false, false);
            streams.awaited.clear();
            let outcome = (self.pass)(streams);
            self.outcome = (streams.has_moved || !matches!(outcome, Ok(false))).then_some(outcome);
        }
        self.outcome.is_some()
    }

    fn sleep(&mut self, waited: Duration, tick: Duration) {
        let limit =
            if self.streams.is_leaving { super::transfer::leaving_pause(waited) } else { tick };
        self.streams.team.channel.endpoint.await_news(|| self.is_over(), limit);
    }

    fn inspect(&mut self, deadline: &mut Deadline) -> Result<()> {
        self.has_slept = true;
        let Streams { team, awaited, .. } = &self.streams;
        team.channel.check_interrupt_or_expire(deadline)?;
        team.check_status(awaited.iter().copied())?;
        let ranks = awaited.iter().map(|&member| team.ranks[member]);
        team.channel.check_deadline(self.call, deadline, ranks)
    }
}
