//! Sending to and receiving from several members at once, so that no order can deadlock.

use std::ops::Range;
use std::time::Duration;

use smallvec::SmallVec;

use super::{Pulled, Team, Turn, UntaggedPull};
use crate::op::{Call, Data};
use crate::os::Deadline;
use crate::transport::PeerStatus;
use crate::transport::mux::{StreamId, StreamKind, StreamSet};
use crate::transport::shm::Wait;
use crate::types::{ContextRank, Result};

/// A header: up to three words in front of a body, which must be as the receiver expects.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct TransferHeader {
    pub words: [u64; 3],
    bytes: usize,
}

impl TransferHeader {
    #[inline]
    pub fn of<const N: usize>(given: [u64; N]) -> Self {
        let mut words = [0; 3];
        words[..N].copy_from_slice(&given);
        Self { words, bytes: 8 * N }
    }
}

enum TransferBody<'a> {
    Out(&'a [u8]),
    In(&'a mut [u8]),
}

/// Bytes for or from one other member.
pub(crate) struct Transfer<'a> {
    pub member: ContextRank,
    pub header: TransferHeader,
    /// The header that has arrived. If it differs, the body is left alone.
    pub heard: TransferHeader,
    body: TransferBody<'a>,
    /// The bytes of header and body that have moved.
    moved: usize,
    is_done: bool,
    /// A message's turn on the byte stream, until it has passed it on.
    turn: Option<Turn<'a>>,
    /// While a message that has come as a reference is being read.
    pull: Option<Box<UntaggedPull>>,
}

/// The context's open `isend`s and `irecv`s, which a `send` or `recv` may be waiting for.
pub(crate) trait EarlierMessages {
    fn progress(&self);

    /// Whether the message that has the turn waits for this rank's own work. It fails if that work
    /// waits for the calling task.
    fn waits_for_local_work(&self, member: ContextRank, is_incoming: bool) -> Result<bool>;
}

impl<'a> Transfer<'a> {
    #[inline]
    pub fn to(member: ContextRank, header: TransferHeader, body: &'a [u8]) -> Self {
        Self::new(member, header, TransferBody::Out(body), body.len())
    }

    #[inline]
    pub fn from(member: ContextRank, header: TransferHeader, body: &'a mut [u8]) -> Self {
        let len = body.len();
        Self::new(member, header, TransferBody::In(body), len)
    }

    #[inline]
    fn new(
        member: ContextRank,
        header: TransferHeader,
        body: TransferBody<'a>,
        len: usize,
    ) -> Self {
        let is_done = header.bytes + len == 0;
        Self { member, header, heard: header, body, moved: 0, is_done, turn: None, pull: None }
    }

    #[inline]
    pub fn in_turn(self, turn: Turn<'a>) -> Self {
        Self { turn: Some(turn), ..self }
    }

    #[inline]
    fn awaits_its_turn(&self) -> bool {
        self.turn.is_some_and(|turn| !turn.has_come())
    }

    #[inline]
    pub fn is_incoming(&self) -> bool {
        matches!(self.body, TransferBody::In(_))
    }

    #[inline]
    fn has_moved_its_header(&self) -> bool {
        self.moved >= self.header.bytes
    }

    #[inline]
    pub fn differs(&self) -> bool {
        self.has_moved_its_header() && self.heard != self.header
    }

    /// Has handed over all its bytes, and only waits for them to leave this host.
    fn is_leaving(&self) -> bool {
        matches!(self.body, TransferBody::Out(body) if self.moved == self.header.bytes + body.len())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum StepOutcome {
    Stuck,
    Moved,
    Done,
}

struct Transferring<'t, 'a> {
    team: &'t Team,
    key: StreamId,
    transfers: &'t mut [Transfer<'a>],
    /// For each member and direction, the transfers from the first that is pending on.
    queues: SmallVec<[Range<usize>; 6]>,
    earlier: Option<&'t dyn EarlierMessages>,
    /// The sum of the current turns that were last waited for. It changes as they advance.
    turns_seen: u32,
    /// After a header that differs, the other headers still have to move.
    needs_all_headers: bool,
    has_difference: bool,
    call: Call,
    needs_node: bool,
    has_slept: bool,
    /// The outcome of the last step.
    progress: Result<StepOutcome>,
}

impl Team {
    /// Carries out `transfers`, and stops early if a header differs. Those with the same member and
    /// direction must be next to each other, and go in that order.
    ///
    /// With `needs_node` it also fails if any member on this node is gone.
    #[inline]
    pub fn transfer(
        &self,
        call: Call,
        purpose: StreamKind,
        transfers: &mut [Transfer<'_>],
        needs_node: bool,
    ) -> Result<()> {
        self.transfer_behind(None, call, purpose, transfers, needs_node)
    }

    /// As `transfer`, for messages that take turns with `earlier` ones.
    pub fn transfer_behind(
        &self,
        earlier: Option<&dyn EarlierMessages>,
        call: Call,
        purpose: StreamKind,
        transfers: &mut [Transfer<'_>],
        needs_node: bool,
    ) -> Result<()> {
        self.channel.check_interrupt()?;
        let (mut queues, mut start) = (SmallVec::new(), 0);
        let way = |transfer: &Transfer<'_>| (transfer.member, transfer.is_incoming());
        for alike in transfers.chunk_by(|one, next| way(one) == way(next)) {
            queues.push(start..start + alike.len());
            start += alike.len();
        }
        let (key, needs_all_headers) =
            (self.key(purpose), !matches!(purpose, StreamKind::Messages));
        let progress = Ok(StepOutcome::Stuck);
        let mut running = Transferring {
            team: self,
            key,
            call,
            transfers,
            queues,
            earlier,
            turns_seen: 0,
            needs_node,
            needs_all_headers,
            has_difference: false,
            has_slept: false,
            progress,
        };
        running.ask_ahead();
        let (shm, polls_sockets) = (self.channel.shm(), self.spans_nodes());
        loop {
            if !(if polls_sockets { running.is_over() } else { shm.spin(|| running.is_over()) }) {
                running.wait()?;
            }
            if std::mem::replace(&mut running.progress, Ok(StepOutcome::Stuck))?
                == StepOutcome::Done
            {
                return Ok(());
            }
        }
    }

    /// Sends a message whole to an active member on this node, if its ring has room for that.
    #[inline]
    pub fn send_at_once<const WORDS: usize>(
        &self,
        member: ContextRank,
        purpose: StreamKind,
        header: [u64; WORDS],
        body: &[u8],
    ) -> bool {
        let endpoint = &*self.channel.endpoint;
        self.refresh_deaths_now_and_then();
        self.handle_of(member).is_some_and(|handle| handle.is_active(&endpoint.shm))
            && self.channel.check_interrupt().is_ok()
            && endpoint.connection(self.ranks[member]).send_whole(self.key(purpose), header, body)
    }

    /// Receives a message that a local peer has sent whole, or sends in the next microseconds.
    #[inline]
    pub fn receive_at_once(&self, member: ContextRank, header: u64, body: &mut [u8]) -> bool {
        let endpoint = &*self.channel.endpoint;
        self.channel.check_interrupt().is_ok()
            && endpoint.connection(self.ranks[member]).receive_whole(
                self.key(StreamKind::Messages),
                header,
                body,
            )
    }

    /// Fails if a member that this rank is about to send to is gone or has failed.
    #[inline]
    pub fn check_receiver(&self, member: ContextRank) -> Result<()> {
        self.refresh_deaths_now_and_then();
        if self.handle_of(member).is_some_and(|handle| handle.is_active(&self.channel.endpoint.shm))
        {
            return Ok(());
        }
        self.check_status([member].into_iter())
    }

    #[inline]
    pub fn refresh_deaths_now_and_then(&self) {
        self.channel.endpoint.shm.refresh_deaths_now_and_then();
    }

    /// Fails if a member has died on the node of one of these leaders, which have yet to begin the
    /// operation.
    fn check_nodes_behind(&self, leaders: impl Iterator<Item = ContextRank>) -> Result<()> {
        let mut dead = Vec::new();
        for leader in leaders {
            let connection = self.channel.endpoint.connection(self.ranks[leader]);
            dead.extend(
                connection.handler.dead_local_peers.iter().filter(|rank| self.ranks.contains(rank)),
            );
        }
        self.channel.check_statuses(dead.into_iter().map(|rank| (rank, PeerStatus::Dead)))
    }

    /// Fails if `member` is known to have given up on this very operation, so that this rank is
    /// late.
    pub fn check_lateness(&self, member: ContextRank, call: Call) -> Result<()> {
        let endpoint = &self.channel.endpoint;
        endpoint.connection(self.ranks[member]).drain_what_is_read();
        match self.status(member) {
            PeerStatus::Failed(report) if report.sequence == call.sequence => {
                Err(report.to_error())
            }
            _ => Ok(()),
        }
    }
}

impl Transferring<'_, '_> {
    /// Lets the credit for large bodies travel with our own first frames.
    #[inline]
    fn ask_ahead(&self) {
        for transfer in self.transfers.iter() {
            if let TransferBody::In(body) = &transfer.body
                && body.len() > 16 << 10
            {
                let mut connection =
                    self.team.channel.endpoint.connection(self.team.ranks[transfer.member]);
                connection.expect(self.key, transfer.header.bytes + body.len());
            }
        }
    }

    #[inline]
    fn is_pending(&self, transfer: &Transfer<'_>) -> bool {
        let only_its_header_counts = self.has_difference && transfer.has_moved_its_header();
        !transfer.is_done && !only_its_header_counts
    }

    /// The first pending transfer for each member and direction.
    fn pending(&self) -> impl Iterator<Item = &Transfer<'_>> + Clone {
        let first = |queue: &Range<usize>| {
            self.transfers[queue.clone()].iter().find(|transfer| self.is_pending(transfer))
        };
        self.queues.iter().filter_map(first)
    }

    #[inline]
    fn step(&mut self) -> Result<StepOutcome> {
        self.earlier.inspect(|earlier| earlier.progress());
        let (mut has_moved, mut is_done, mut turns) = (false, true, 0u32);
        for queue in 0..self.queues.len() {
            let mut leaving = None;
            for index in self.queues[queue].clone() {
                let transfer = &self.transfers[index];
                if let Some(turn) = transfer.turn.filter(|turn| !turn.has_come()) {
                    (is_done, turns) = (false, turns.wrapping_add(turn.current()));
                    break;
                }
                if self.is_pending(transfer) {
                    has_moved |= self.advance(index)?;
                }
                let transfer = &self.transfers[index];
                if transfer.differs() {
                    if !self.needs_all_headers {
                        return Ok(StepOutcome::Done);
                    }
                    self.has_difference = true;
                } else if self.is_pending(transfer) {
                    is_done = false;
                    if !transfer.is_leaving() {
                        break;
                    }
                    // Once this one has left, so have those before it.
                    leaving = Some(index);
                }
                self.queues[queue].start = leaving.unwrap_or(index + 1);
            }
        }
        has_moved |= turns != std::mem::replace(&mut self.turns_seen, turns);
        Ok(if is_done {
            StepOutcome::Done
        } else if has_moved {
            StepOutcome::Moved
        } else {
            StepOutcome::Stuck
        })
    }

    /// Returns whether anything has moved.
    #[inline]
    fn advance(&mut self, index: usize) -> Result<bool> {
        let endpoint = &*self.team.channel.endpoint;
        let Transfer { member, header, heard, body, moved, is_done, turn, pull } =
            &mut self.transfers[index];
        let (mut connection, before) = (endpoint.connection(self.team.ranks[*member]), *moved);
        match body {
            TransferBody::Out(body) => {
                if *moved < header.bytes + body.len() {
                    let prefix =
                        &bytemuck::bytes_of(&header.words)[header.bytes.min(*moved)..header.bytes];
                    *moved += connection.send(
                        self.key,
                        prefix,
                        &body[moved.saturating_sub(header.bytes)..],
                    )?;
                }
                *is_done =
                    *moved == header.bytes + body.len() && connection.has_delivered(self.key);
            }
            TransferBody::In(body) => {
                if *moved < header.bytes {
                    *moved += connection.receive(
                        self.key,
                        &mut bytemuck::bytes_of_mut(&mut heard.words)[*moved..header.bytes],
                    )?;
                }
                if turn.is_some()
                    && *moved == header.bytes
                    && heard.words[0] == header.words[0] | Data::BY_REFERENCE
                {
                    (*heard, *pull) = (*header, Some(Box::default()));
                }
                if let Some(under_way) = pull {
                    match under_way.advance(
                        (self.team, *member),
                        &mut connection,
                        body,
                        StreamSet::EMPTY,
                    )? {
                        Pulled::Nothing => return Ok(*moved > before),
                        Pulled::Some => return Ok(true),
                        Pulled::All => *moved += body.len(),
                        Pulled::Refused => {}
                    }
                    *pull = None;
                }
                if (header.bytes..header.bytes + body.len()).contains(moved) && heard == header {
                    *moved += connection.receive(self.key, &mut body[*moved - header.bytes..])?;
                }
                *is_done = *moved == header.bytes + body.len();
            }
        }
        drop(connection);
        let len = match body {
            TransferBody::Out(body) => body.len(),
            TransferBody::In(body) => body.len(),
        };
        if turn.take_if(|_| *moved == header.bytes + len).is_some_and(Turn::pass) {
            endpoint.shm.doorbell().ring();
        }
        Ok(*moved > before)
    }

    #[inline(never)]
    fn wait(&mut self) -> Result<()> {
        let Team { channel, .. } = self.team;
        channel.shm().wait(&channel.timeout, self.team.spans_nodes(), self)?;
        if self.has_slept
            || self.team.spans_nodes() && matches!(self.progress, Ok(StepOutcome::Moved))
        {
            channel.note_movement();
        }
        // After an error the wait record stays, so that this rank does not seem idle until it has said why.
        if std::mem::take(&mut self.has_slept) && self.progress.is_ok() {
            channel.clear_wait_record();
        }
        Ok(())
    }
}

/// How long to sleep while bytes leave the kernel, for which no doorbell rings.
pub(super) fn leaving_pause(waited: Duration) -> Duration {
    (waited / 10).clamp(Duration::from_micros(100), Deadline::TICK)
}

/// Until something moves.
impl Wait for Transferring<'_, '_> {
    #[inline]
    fn is_over(&mut self) -> bool {
        if matches!(self.progress, Ok(StepOutcome::Stuck)) {
            self.progress = self.step();
        }
        !matches!(self.progress, Ok(StepOutcome::Stuck))
    }

    fn sleep(&mut self, waited: Duration, tick: Duration) {
        let is_leaving = self.pending().any(Transfer::is_leaving);
        let limit = if is_leaving { leaving_pause(waited) } else { tick };
        self.team.channel.endpoint.await_news(|| self.is_over(), limit);
    }

    fn inspect(&mut self, deadline: &mut Deadline) -> Result<()> {
        self.has_slept = true;
        let (call, needs_node) = (self.call, self.needs_node);
        let team = self.team;
        team.channel.check_interrupt_or_expire(deadline)?;
        let pending = self.pending();
        let mut is_local_wait = self.earlier.is_some();
        for transfer in pending.clone() {
            is_local_wait &= match self.earlier.filter(|_| transfer.awaits_its_turn()) {
                Some(earlier) => {
                    earlier.waits_for_local_work(transfer.member, transfer.is_incoming())?
                }
                None => false,
            };
        }
        if is_local_wait {
            deadline.restart();
            return team.channel.check_interrupt();
        }
        let mut last = None;
        let awaited = pending
            .clone()
            .map(|transfer| transfer.member)
            .filter(move |&member| last.replace(member) != Some(member));
        let node = team
            .nodes
            .get(team.own_node.0)
            .filter(|_| needs_node)
            .map_or(&[][..], |node| &node.members);
        team.check_status(awaited.clone().chain(node.iter().copied()))?;
        if needs_node {
            team.check_nodes_behind(
                pending
                    .filter(|transfer| transfer.is_incoming() && !transfer.has_moved_its_header())
                    .map(|transfer| transfer.member),
            )?;
        }
        team.channel.check_deadline(call, deadline, awaited.map(|member| team.ranks[member]))
    }
}
