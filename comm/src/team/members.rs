//! One rank's view of the transport for one context.
//!
//! *Members* are numbered by their rank in the context. Those on this rank's node share a
//! [`Channel`]. Each node has a *leader*, its lowest world rank, which speaks for it in
//! collectives. The lowest of all leaders is the *coordinator*.

use std::collections::HashMap;
use std::sync::MutexGuard;

use super::channel::Channel;
use crate::control::{Endpoint, Handler, status_in};
use crate::transport::mux::{Connection, StreamId, StreamKind};
use crate::transport::shm::SlotHandle;
use crate::transport::{PeerStatus, Scratch};
use crate::types::{ContextRank, LocalRank, NodeIndex, Result, Table};

/// A node: the members that share memory.
pub(crate) struct Node {
    /// In ascending order.
    pub members: Vec<ContextRank>,
    pub leader: ContextRank,
    /// The hosts are numbered in the order of their first members. Several nodes can share a host
    /// if the job keeps all ranks apart.
    pub host: usize,
}

pub(crate) struct Team {
    pub channel: Channel,
    /// The world rank of each member.
    pub ranks: Table<ContextRank, usize>,
    /// This rank's number as a member.
    pub own: ContextRank,
    /// In the order of their first members. Empty if there is only one.
    pub nodes: Table<NodeIndex, Node>,
    pub own_node: NodeIndex,
}

/// The nodes of these world ranks, if there are several.
pub(super) fn nodes_of(
    endpoint: &Endpoint,
    ranks: &Table<ContextRank, usize>,
) -> Table<NodeIndex, Node> {
    let Some(network) = &endpoint.network else { return Table::new([]) };
    let (mut nodes, mut indices, mut hosts) = (Vec::new(), HashMap::new(), HashMap::new());
    for (member, &rank) in ranks.iter().enumerate() {
        let (member, host) = (ContextRank(member), network.peers[rank].host);
        let index =
            *indices.entry(if network.is_tcp_only { rank } else { host }).or_insert_with(|| {
                let next = hosts.len();
                nodes.push(Node {
                    members: Vec::new(),
                    leader: member,
                    host: *hosts.entry(host).or_insert(next),
                });
                nodes.len() - 1
            });
        let node = &mut nodes[index];
        node.members.push(member);
        if rank < ranks[node.leader] {
            node.leader = member;
        }
    }
    Table::new(if nodes.len() == 1 { Vec::new() } else { nodes })
}

impl Team {
    #[inline]
    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    #[inline]
    pub fn spans_nodes(&self) -> bool {
        !self.nodes.is_empty()
    }

    pub fn members(&self) -> impl Iterator<Item = ContextRank> + Clone + use<> {
        (0..self.size()).map(ContextRank)
    }

    pub fn node_indices(&self) -> impl Iterator<Item = NodeIndex> + Clone + use<> {
        (0..self.nodes.len()).map(NodeIndex)
    }

    // The next five are for a team that spans nodes.

    pub fn node(&self) -> &Node {
        &self.nodes[self.own_node]
    }

    pub fn is_leader(&self) -> bool {
        self.node().leader == self.own
    }

    /// The local rank of this node's leader: its number in the channel.
    pub fn local_leader(&self) -> LocalRank {
        LocalRank(self.node().members.partition_point(|&member| member < self.node().leader))
    }

    /// The other nodes with their numbers, from the next one on, so that not all ranks start with
    /// the same node.
    pub fn other_nodes(&self) -> impl Iterator<Item = (NodeIndex, &Node)> + Clone {
        let indices =
            (self.own_node.0 + 1..self.nodes.len()).chain(0..self.own_node.0).map(NodeIndex);
        indices.map(|index| (index, &self.nodes[index]))
    }

    /// How many hosts the nodes are on.
    pub fn hosts(&self) -> usize {
        self.nodes.iter().map(|node| node.host + 1).max().unwrap_or(1)
    }

    pub fn coordinator(&self) -> ContextRank {
        coordinator_of(&self.nodes, &self.ranks)
    }

    /// The size of the pieces in which data crosses the network. It is the same on all ranks.
    pub fn piece_bytes(&self) -> usize {
        self.channel.endpoint.scratch.piece_bytes
    }

    /// The least of all ranks' staging caps.
    pub fn staging_cap(&self) -> usize {
        self.channel.endpoint.scratch.cap
    }

    pub(super) fn connection(&self, member: ContextRank) -> MutexGuard<'_, Connection<Handler>> {
        self.channel.endpoint.connection(self.ranks[member])
    }

    pub fn scratch(&self, bytes: usize) -> Result<Scratch<'_>> {
        self.channel.endpoint.scratch.borrow(bytes)
    }

    pub fn heap_bytes(&self) -> usize {
        let nodes =
            self.nodes.iter().map(|node| size_of::<Node>() + size_of_val(&node.members[..]));
        self.channel.heap_bytes() + nodes.sum::<usize>()
    }

    /// A number that all members have, and no other context of the job.
    #[inline]
    pub fn id(&self) -> u64 {
        *self.channel.id.get().expect("a team's streams are open")
    }

    #[inline]
    pub fn key(&self, purpose: StreamKind) -> StreamId {
        StreamId::new(self.id(), purpose)
    }

    /// A member's status. If it is on another node, as of the last read from its connection.
    pub(super) fn status(&self, member: ContextRank) -> PeerStatus {
        let Channel { endpoint, id, .. } = &self.channel;
        match self.handle_of(member) {
            Some(handle) => handle.status(&endpoint.shm),
            None => status_in(&endpoint.connection(self.ranks[member]), id.get().copied()),
        }
    }

    /// `None` if the member is on another node.
    #[inline]
    pub fn handle_of(&self, member: ContextRank) -> Option<SlotHandle> {
        Some(self.channel.handles[self.local_rank_of(member)?])
    }

    /// `None` if the member is on another node.
    #[inline]
    pub fn local_rank_of(&self, member: ContextRank) -> Option<LocalRank> {
        if self.spans_nodes() {
            self.node().members.binary_search(&member).ok()
        } else {
            Some(member.0)
        }
        .map(LocalRank)
    }

    pub fn context_rank_of(&self, local: LocalRank) -> ContextRank {
        if self.spans_nodes() { self.node().members[local.0] } else { ContextRank(local.0) }
    }

    /// As `check_status` of all members, from what is known already. It connects to none.
    pub fn check_members(&self) -> Result<()> {
        let endpoint = &self.channel.endpoint;
        endpoint.shm.refresh_deaths();
        let mut statuses = Vec::new();
        for member in self.members().filter(|&member| member != self.own) {
            let rank = self.ranks[member];
            if let Some(handle) = self.handle_of(member) {
                statuses.push((rank, handle.status(&endpoint.shm)));
            } else if let Some(connection) = endpoint.connection_in_use(rank) {
                statuses.push((rank, status_in(&connection, Some(self.id()))));
                let dead = connection.handler.dead_local_peers.iter();
                let dead = dead.filter(|rank| self.ranks.contains(rank));
                statuses.extend(dead.map(|&rank| (rank, PeerStatus::Dead)));
            }
        }
        // A member's own word counts before its neighbours'.
        statuses.retain(|(_, status)| !matches!(status, PeerStatus::Active));
        statuses.sort_by_key(|(rank, status)| (*rank, matches!(status, PeerStatus::Dead)));
        statuses.dedup_by_key(|(rank, _)| *rank);
        self.channel.check_statuses(statuses.into_iter())
    }

    /// The first word that `member` has sent on a byte stream and that nobody has read yet.
    pub fn peek(&self, member: ContextRank, purpose: StreamKind) -> Option<u64> {
        let rank = Some(self.ranks[member]).filter(|_| member != self.own)?;
        self.channel.endpoint.connection_in_use(rank)?.peek(self.key(purpose))
    }

    /// Whether the member has removed the context, with no failure.
    pub fn has_left(&self, member: ContextRank) -> bool {
        matches!(self.status(member), PeerStatus::Left)
    }

    /// Fails if one of these members is gone or has failed.
    pub fn check_status(&self, needed: impl Iterator<Item = ContextRank>) -> Result<()> {
        self.channel.check_statuses(needed.map(|member| (self.ranks[member], self.status(member))))
    }
}

pub(super) fn coordinator_of(nodes: &[Node], ranks: &Table<ContextRank, usize>) -> ContextRank {
    nodes
        .iter()
        .map(|node| node.leader)
        .min_by_key(|&leader| ranks[leader])
        .unwrap_or(ContextRank(0))
}
