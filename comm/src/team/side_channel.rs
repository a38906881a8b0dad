//! A team whose data goes another way, as through NCCL. Its ranks only pass *side messages* of five
//! words, and never wait for them.

use std::collections::BTreeSet;

use super::Team;
use super::operation_log::OperationLog;
use crate::control::WaitForGraph;
use crate::op::Call;
use crate::os::{Deadline, DeadlineStatus};
use crate::transport::PeerStatus;
use crate::transport::mux::StreamKind;
use crate::types::{ContextRank, Ranks, Result};

pub(crate) type SideMessage = [u64; 5];

/// The side messages to and from one member.
pub(crate) struct SideChannel {
    pub member: ContextRank,
    purpose: StreamKind,
    unsent: Vec<u8>,
    arriving: SideMessage,
    arrived_bytes: usize,
}

impl SideChannel {
    pub fn new(member: ContextRank, purpose: StreamKind) -> Self {
        Self {
            member,
            purpose,
            unsent: Vec::new(),
            arriving: SideMessage::default(),
            arrived_bytes: 0,
        }
    }

    pub fn push(&mut self, message: SideMessage) {
        self.unsent.extend_from_slice(bytemuck::bytes_of(&message));
    }

    /// Sends what it can. Returns whether all messages would arrive even if this process ended now.
    pub fn flush(&mut self, team: &Team) -> Result<bool> {
        let (endpoint, key) = (&team.channel.endpoint, team.key(self.purpose));
        let mut connection = endpoint.connection(team.ranks[self.member]);
        while !self.unsent.is_empty() {
            match connection.send(key, &[], &self.unsent)? {
                0 => return Ok(false),
                sent => _ = self.unsent.drain(..sent),
            }
        }
        Ok(connection.has_delivered(key))
    }

    pub fn next(&mut self, team: &Team) -> Result<Option<SideMessage>> {
        let (endpoint, key) = (&team.channel.endpoint, team.key(self.purpose));
        let mut connection = endpoint.connection(team.ranks[self.member]);
        while self.arrived_bytes < size_of::<SideMessage>() {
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
    pub fn is_on_node(&self, member: ContextRank) -> bool {
        self.handle_of(member).is_some()
    }

    #[inline]
    pub fn log(&self) -> OperationLog<'_> {
        OperationLog(&self.channel)
    }

    pub fn refresh_deaths(&self) {
        self.channel.endpoint.shm.refresh_deaths();
    }

    /// For a wait that sends the member nothing in this team. If it is on another node, its failure
    /// or end would otherwise not be heard of.
    pub fn announce_interest(&self, member: ContextRank) {
        if !self.is_on_node(member) {
            let stream = self.key(StreamKind::Messages);
            self.channel.endpoint.connection(self.ranks[member]).announce_interest(stream);
        }
    }

    pub fn is_active(&self, member: ContextRank) -> bool {
        matches!(self.status(member), PeerStatus::Active)
    }

    /// Whether the member has failed or left, and so may have aborted its kernels.
    pub fn has_quit(&self, member: ContextRank) -> bool {
        matches!(self.status(member), PeerStatus::Failed(_) | PeerStatus::Left)
    }

    /// Records that an operation waits behind another context's, as its GPU keeps issue order.
    pub fn note_gpu_order_wait(&self) {
        self.channel.endpoint.shm.note_gpu_order_wait();
    }

    /// Waits a little until what was sent across the network has arrived.
    pub fn settle_network(&self) {
        self.channel.endpoint.settle_network();
    }

    /// Checks a deadline. `nobody` is what is being waited for if no rank is at fault.
    pub fn check_gpu_deadline(
        &self,
        call: Call,
        deadline: &mut Deadline,
        Suspects(members, why): Suspects,
        nobody: &str,
    ) -> Result<()> {
        let (endpoint, handle) = (&self.channel.endpoint, self.channel.handles[self.channel.own()]);
        let awaited: BTreeSet<_> = members.iter().map(|&member| self.ranks[member]).collect();
        handle.slot(&endpoint.shm).publish_wait(call, deadline.waited(), awaited.iter().copied());
        let status = deadline.poll();
        if status == DeadlineStatus::Wait {
            return Ok(());
        }
        let suspects: Vec<_> = awaited.iter().copied().collect();
        let mut graph = WaitForGraph::new(endpoint, handle, call, deadline.timeout());
        let mut found = match graph.follow(&awaited) {
            Some((ranks, whom))
                if (ranks != suspects || why.is_empty()) && !members.contains(&self.own) =>
            {
                (ranks, whom)
            }
            _ if why.is_empty() => (Vec::new(), nobody.to_owned()),
            _ => (suspects.clone(), format!("{} {why}", Ranks(&suspects))),
        };
        let is_deadlock = graph.has_found_cycle && !found.0.is_empty();
        if let Some(rank) = graph.find_gpu_order_wait(&awaited) {
            found.1 += &format!(
                "; on rank {rank} an operation waits behind another context's, as a device runs them in \
                 the order of issue unless the contexts have ContextOptions::concurrent"
            );
        }
        deadline
            .conclude_diagnosis(status, &call.scope(&handle.key(&endpoint.shm)), found)
            .map_err(|error| error.marked_as_deadlock(is_deadlock))
    }
}
