//! A team whose data goes another way, as through NCCL. Its ranks only pass *side messages* of five
//! words, and never wait for them.

use std::collections::BTreeSet;

use super::Team;
use super::journal::Journal;
use crate::control::Inquiry;
use crate::op::Call;
use crate::os::{Patience, Verdict};
use crate::transport::Standing;
use crate::transport::mux::Purpose;
use crate::types::{ContextRank, Ranks, Result};

pub(crate) type Note = [u64; 5];

/// The side messages to and from one member.
pub(crate) struct Notes {
    pub member: ContextRank,
    purpose: Purpose,
    unsent: Vec<u8>,
    arriving: Note,
    arrived_bytes: usize,
}

impl Notes {
    pub fn new(member: ContextRank, purpose: Purpose) -> Self {
        Self { member, purpose, unsent: Vec::new(), arriving: Note::default(), arrived_bytes: 0 }
    }

    pub fn push(&mut self, note: Note) {
        self.unsent.extend_from_slice(bytemuck::bytes_of(&note));
    }

    /// Sends what it can. Returns whether all messages would arrive even if this process ended now.
    pub fn flush(&mut self, team: &Team) -> Result<bool> {
        let (link, key) = (&team.channel.link, team.key(self.purpose));
        let mut connection = link.connection(team.ranks[self.member]);
        while !self.unsent.is_empty() {
            match connection.send(key, &[], &self.unsent)? {
                0 => return Ok(false),
                sent => _ = self.unsent.drain(..sent),
            }
        }
        Ok(connection.has_delivered(key))
    }

    pub fn next(&mut self, team: &Team) -> Result<Option<Note>> {
        let (link, key) = (&team.channel.link, team.key(self.purpose));
        let mut connection = link.connection(team.ranks[self.member]);
        while self.arrived_bytes < size_of::<Note>() {
            match connection.receive(
                key,
                &mut bytemuck::bytes_of_mut(&mut self.arriving)[self.arrived_bytes..],
            )? {
                0 => return Ok(None),
                bytes => self.arrived_bytes += bytes,
            }
        }
        self.arrived_bytes = 0;
        Ok(Some(self.arriving))
    }
}

/// The members that an operation is waiting for, and what to say about them if they wait for
/// nobody.
pub(crate) struct Suspects(pub Vec<ContextRank>, pub &'static str);

impl Team {
    pub fn is_on_island(&self, member: ContextRank) -> bool {
        self.seat_of(member).is_some()
    }

    #[inline]
    pub fn journal(&self) -> Journal<'_> {
        Journal(&self.channel)
    }

    pub fn refresh_deaths(&self) {
        self.channel.link.host.refresh_deaths();
    }

    pub fn is_active(&self, member: ContextRank) -> bool {
        matches!(self.standing(member), Standing::Active)
    }

    /// Whether the member has failed or left, and so may have aborted its kernels.
    pub fn has_quit(&self, member: ContextRank) -> bool {
        matches!(self.standing(member), Standing::Failed(_) | Standing::Left)
    }

    /// Records that an operation waits behind another context's, as its GPU keeps issue order.
    pub fn note_gpu_order_wait(&self) {
        self.channel.link.host.note_gpu_order_wait();
    }

    /// Waits a little until what was sent across the network has arrived.
    pub fn settle_network(&self) {
        self.channel.link.settle_network();
    }

    /// Checks a deadline. `nobody` is what is being waited for if no rank is at fault.
    pub fn keep_watch(
        &self,
        call: Call,
        patience: &mut Patience,
        Suspects(members, why): Suspects,
        nobody: &str,
    ) -> Result<()> {
        let (link, seat) = (&self.channel.link, self.channel.seats[self.channel.own()]);
        let awaited: BTreeSet<_> = members.iter().map(|&member| self.ranks[member]).collect();
        seat.slot(&link.host).vigil.publish(awaited.iter().copied());
        let verdict = patience.look();
        if verdict == Verdict::Wait {
            return Ok(());
        }
        let suspects: Vec<_> = awaited.iter().copied().collect();
        let mut inquiry = Inquiry::new(link, seat, call, patience.timeout());
        let mut found = match inquiry.follow(&awaited) {
            Some((ranks, whom))
                if (ranks != suspects || why.is_empty()) && !members.contains(&self.own) =>
            {
                (ranks, whom)
            }
            _ if why.is_empty() => (Vec::new(), nobody.to_owned()),
            _ => (suspects.clone(), format!("{} {why}", Ranks(&suspects))),
        };
        if let Some(rank) = inquiry.find_gpu_order_wait(&awaited) {
            found.1 += &format!(
                "; on rank {rank} an operation waits behind another context's, as a GPU runs them in \
                 the order of issue unless the contexts have ContextOptions::concurrent"
            );
        }
        patience.conclude_inquiry(verdict, &call.scope(&seat.key(&link.host)), found)
    }
}
