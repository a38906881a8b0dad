//! Sending to and receiving from several members at once, so that no order can deadlock.

use std::time::Duration;

use super::Team;
use crate::op::Call;
use crate::os::Patience;
use crate::transport::Standing;
use crate::transport::mux::{Key, Purpose};
use crate::transport::shm::Wait;
use crate::types::{ContextRank, Result};

/// A header: up to three words in front of a body, which must be as the receiver expects.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Head {
    pub words: [u64; 3],
    bytes: usize,
}

impl Head {
    #[inline]
    pub fn of<const N: usize>(given: [u64; N]) -> Self {
        let mut words = [0; 3];
        words[..N].copy_from_slice(&given);
        Self { words, bytes: 8 * N }
    }
}

enum Body<'a> {
    Out(&'a [u8]),
    In(&'a mut [u8]),
}

/// Bytes for or from one other member.
pub(crate) struct Transfer<'a> {
    pub member: ContextRank,
    pub head: Head,
    /// The header that has arrived. If it differs, the body is left alone.
    pub heard: Head,
    body: Body<'a>,
    /// The bytes of header and body that have moved.
    moved: usize,
    is_done: bool,
}

impl<'a> Transfer<'a> {
    #[inline]
    pub fn to(member: ContextRank, head: Head, body: &'a [u8]) -> Self {
        Self::new(member, head, Body::Out(body), body.len())
    }

    #[inline]
    pub fn from(member: ContextRank, head: Head, body: &'a mut [u8]) -> Self {
        let len = body.len();
        Self::new(member, head, Body::In(body), len)
    }

    #[inline]
    fn new(member: ContextRank, head: Head, body: Body<'a>, len: usize) -> Self {
        Self { member, head, heard: head, body, moved: 0, is_done: head.bytes + len == 0 }
    }

    #[inline]
    pub fn is_incoming(&self) -> bool {
        matches!(self.body, Body::In(_))
    }

    #[inline]
    fn has_moved_its_head(&self) -> bool {
        self.moved >= self.head.bytes
    }

    #[inline]
    pub fn differs(&self) -> bool {
        self.has_moved_its_head() && self.heard != self.head
    }

    /// Has handed over all its bytes, and only waits for them to leave this host.
    fn is_leaving(&self) -> bool {
        matches!(self.body, Body::Out(body) if self.moved == self.head.bytes + body.len())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    Stuck,
    Moved,
    Done,
}

struct Traffic<'t, 'a> {
    team: &'t Team,
    key: Key,
    transfers: &'t mut [Transfer<'a>],
    /// After a header that differs, the other headers still have to move.
    needs_all_heads: bool,
    has_difference: bool,
    call: Call,
    needs_island: bool,
    has_slept: bool,
    /// The outcome of the last step.
    progress: Result<Progress>,
}

impl Team {
    /// Carries out `transfers`, and stops early if a header differs. Those with the same member and
    /// direction must be next to each other, and go in that order.
    ///
    /// With `needs_island` it also fails if any member on this node is gone.
    #[inline]
    pub fn transfer(
        &self,
        call: Call,
        purpose: Purpose,
        transfers: &mut [Transfer<'_>],
        needs_island: bool,
    ) -> Result<()> {
        self.channel.check_interrupt()?;
        let (key, needs_all_heads) = (self.key(purpose), !matches!(purpose, Purpose::Messages));
        let progress = Ok(Progress::Stuck);
        let mut traffic = Traffic {
            team: self,
            key,
            call,
            transfers,
            needs_island,
            needs_all_heads,
            has_difference: false,
            has_slept: false,
            progress,
        };
        traffic.ask_ahead();
        let (host, polls_sockets) = (self.channel.host(), self.spans_islands());
        loop {
            if !(if polls_sockets { traffic.is_over() } else { host.glance(|| traffic.is_over()) })
            {
                traffic.wait()?;
            }
            if std::mem::replace(&mut traffic.progress, Ok(Progress::Stuck))? == Progress::Done {
                return Ok(());
            }
        }
    }

    /// Sends a message whole to an active member on this node, if its ring has room for that.
    #[inline]
    pub fn send_at_once(&self, member: ContextRank, head: u64, body: &[u8]) -> bool {
        let link = &*self.channel.link;
        self.refresh_deaths_now_and_then();
        self.seat_of(member).is_some_and(|seat| seat.is_active(&link.host))
            && self.channel.check_interrupt().is_ok()
            && link.connection(self.ranks[member]).send_whole(
                self.key(Purpose::Messages),
                head,
                body,
            )
    }

    /// Receives a message that a local peer has sent whole, or sends in the next microseconds.
    #[inline]
    pub fn receive_at_once(&self, member: ContextRank, head: u64, body: &mut [u8]) -> bool {
        let link = &*self.channel.link;
        self.channel.check_interrupt().is_ok()
            && link.connection(self.ranks[member]).receive_whole(
                self.key(Purpose::Messages),
                head,
                body,
            )
    }

    #[inline]
    pub fn refresh_deaths_now_and_then(&self) {
        self.channel.link.host.refresh_deaths_now_and_then();
    }

    /// Fails if a member has died on the node of one of these leaders, which have yet to begin the
    /// operation.
    fn check_islands_behind(&self, leaders: impl Iterator<Item = ContextRank>) -> Result<()> {
        let mut dead = Vec::new();
        for leader in leaders {
            let connection = self.channel.link.connection(self.ranks[leader]);
            dead.extend(
                connection.handler.dead_neighbours.iter().filter(|rank| self.ranks.contains(rank)),
            );
        }
        self.channel.check_standings(dead.into_iter().map(|rank| (rank, Standing::Dead)))
    }

    /// Fails if `member` is known to have given up on this very operation, so that this rank is
    /// late.
    pub fn check_lateness(&self, member: ContextRank, call: Call) -> Result<()> {
        let link = &self.channel.link;
        link.connection(self.ranks[member]).drain_what_is_read();
        match self.standing(member) {
            Standing::Failed(report) if report.sequence == call.sequence => Err(report.to_error()),
            _ => Ok(()),
        }
    }
}

impl Traffic<'_, '_> {
    /// Lets the credit for large bodies travel with our own first frames.
    #[inline]
    fn ask_ahead(&self) {
        for transfer in self.transfers.iter() {
            if let Body::In(body) = &transfer.body
                && body.len() > 16 << 10
            {
                let mut connection =
                    self.team.channel.link.connection(self.team.ranks[transfer.member]);
                connection.expect(self.key, transfer.head.bytes + body.len());
            }
        }
    }

    #[inline]
    fn is_pending(&self, transfer: &Transfer<'_>) -> bool {
        let only_its_head_counts = self.has_difference && transfer.has_moved_its_head();
        !transfer.is_done && !only_its_head_counts
    }

    #[inline]
    fn step(&mut self) -> Result<Progress> {
        let (mut has_moved, mut is_done, mut blocked) = (false, true, None);
        for index in 0..self.transfers.len() {
            let transfer = &self.transfers[index];
            if !self.is_pending(transfer) {
                continue;
            }
            let way = Some((transfer.member, transfer.is_incoming()));
            if blocked != way {
                has_moved |= self.advance(index)?;
            }
            let transfer = &self.transfers[index];
            if transfer.differs() {
                if !self.needs_all_heads {
                    return Ok(Progress::Done);
                }
                self.has_difference = true;
            } else if !transfer.is_done {
                is_done = false;
                blocked = if transfer.is_leaving() { blocked } else { way };
            }
        }
        Ok(if is_done {
            Progress::Done
        } else if has_moved {
            Progress::Moved
        } else {
            Progress::Stuck
        })
    }

    /// Returns whether anything has moved.
    #[inline]
    fn advance(&mut self, index: usize) -> Result<bool> {
        let link = &*self.team.channel.link;
        let Transfer { member, head, heard, body, moved, is_done } = &mut self.transfers[index];
        let (mut connection, before) = (link.connection(self.team.ranks[*member]), *moved);
        match body {
            Body::Out(body) => {
                if *moved < head.bytes + body.len() {
                    let prefix =
                        &bytemuck::bytes_of(&head.words)[head.bytes.min(*moved)..head.bytes];
                    *moved += connection.send(
                        self.key,
                        prefix,
                        &body[moved.saturating_sub(head.bytes)..],
                    )?;
                }
                *is_done = *moved == head.bytes + body.len() && connection.has_delivered(self.key);
            }
            Body::In(body) => {
                if *moved < head.bytes {
                    *moved += connection.receive(
                        self.key,
                        &mut bytemuck::bytes_of_mut(&mut heard.words)[*moved..head.bytes],
                    )?;
                }
                if *moved >= head.bytes && heard == head && !body.is_empty() {
                    *moved += connection.receive(self.key, &mut body[*moved - head.bytes..])?;
                }
                *is_done = *moved == head.bytes + body.len();
            }
        }
        Ok(*moved > before)
    }

    #[inline(never)]
    fn wait(&mut self) -> Result<()> {
        let Team { channel, .. } = self.team;
        channel.host().wait(channel.timeout, self.team.spans_islands(), self)?;
        // After an error the wait record stays, so that this rank does not seem idle until it has said why.
        if std::mem::take(&mut self.has_slept) && self.progress.is_ok() {
            channel.end_vigil();
        }
        Ok(())
    }
}

/// Until something moves.
impl Wait for Traffic<'_, '_> {
    #[inline]
    fn is_over(&mut self) -> bool {
        if matches!(self.progress, Ok(Progress::Stuck)) {
            self.progress = self.step();
        }
        !matches!(self.progress, Ok(Progress::Stuck))
    }

    fn sleep(&mut self, waited: Duration) {
        // No doorbell rings when bytes leave the kernel.
        let is_leaving = self
            .transfers
            .iter()
            .any(|transfer| self.is_pending(transfer) && transfer.is_leaving());
        let limit = if is_leaving {
            (waited / 10).clamp(Duration::from_micros(100), Patience::TICK)
        } else {
            Patience::TICK
        };
        self.team.channel.link.await_news(|| self.is_over(), limit);
    }

    fn inspect(&mut self, patience: &mut Patience) -> Result<()> {
        self.has_slept = true;
        let (call, needs_island) = (self.call, self.needs_island);
        let team = self.team;
        team.channel.check_interrupt_or_run_out(patience)?;
        let pending = self.transfers.iter().filter(|transfer| self.is_pending(transfer));
        let mut last = None;
        let awaited = pending
            .clone()
            .map(|transfer| transfer.member)
            .filter(move |&member| last.replace(member) != Some(member));
        let island = team
            .islands
            .get(team.own_island.0)
            .filter(|_| needs_island)
            .map_or(&[][..], |island| &island.members);
        team.check_standing(awaited.clone().chain(island.iter().copied()))?;
        if needs_island {
            team.check_islands_behind(
                pending
                    .filter(|transfer| transfer.is_incoming() && !transfer.has_moved_its_head())
                    .map(|transfer| transfer.member),
            )?;
        }
        team.channel.keep_vigil(call, patience, awaited.map(|member| team.ranks[member]))
    }
}
