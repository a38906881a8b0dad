//! One rank's view of the transport for one context.
//!
//! *Members* are numbered by their rank in the context. Those on this rank's node share a
//! [`Channel`]. Each node has a *leader*, its lowest world rank, which speaks for it in
//! collectives. The lowest of all leaders is the *coordinator*.

use std::collections::HashMap;

use super::channel::Channel;
use crate::control::{Link, standing_in};
use crate::transport::mux::{Key, Purpose};
use crate::transport::shm::Seat;
use crate::transport::{Scratch, Standing};
use crate::types::{ContextRank, LocalRank, NodeIndex, Result, Table};

/// A node: the members that share memory.
pub(crate) struct Island {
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
    pub islands: Table<NodeIndex, Island>,
    pub own_island: NodeIndex,
}

/// The nodes of these world ranks, if there are several.
pub(super) fn islands_of(
    link: &Link,
    ranks: &Table<ContextRank, usize>,
) -> Table<NodeIndex, Island> {
    let Some(network) = &link.network else { return Table::new([]) };
    let (mut islands, mut places, mut hosts) = (Vec::new(), HashMap::new(), HashMap::new());
    for (member, &rank) in ranks.iter().enumerate() {
        let (member, host) = (ContextRank(member), network.peers[rank].host);
        let place =
            *places.entry(if network.keeps_apart { rank } else { host }).or_insert_with(|| {
                let next = hosts.len();
                islands.push(Island {
                    members: Vec::new(),
                    leader: member,
                    host: *hosts.entry(host).or_insert(next),
                });
                islands.len() - 1
            });
        let island = &mut islands[place];
        island.members.push(member);
        if rank < ranks[island.leader] {
            island.leader = member;
        }
    }
    Table::new(if islands.len() == 1 { Vec::new() } else { islands })
}

impl Team {
    #[inline]
    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    #[inline]
    pub fn spans_islands(&self) -> bool {
        !self.islands.is_empty()
    }

    pub fn members(&self) -> impl Iterator<Item = ContextRank> + Clone + use<> {
        (0..self.size()).map(ContextRank)
    }

    pub fn nodes(&self) -> impl Iterator<Item = NodeIndex> + Clone + use<> {
        (0..self.islands.len()).map(NodeIndex)
    }

    // The next five are for a team that spans nodes.

    pub fn island(&self) -> &Island {
        &self.islands[self.own_island]
    }

    pub fn is_leader(&self) -> bool {
        self.island().leader == self.own
    }

    /// The local rank of this node's leader: its number in the channel.
    pub fn leaders_seat(&self) -> LocalRank {
        LocalRank(self.island().members.partition_point(|&member| member < self.island().leader))
    }

    /// The other nodes with their numbers, from the next one on, so that not all ranks start with
    /// the same node.
    pub fn other_islands(&self) -> impl Iterator<Item = (NodeIndex, &Island)> + Clone {
        let places =
            (self.own_island.0 + 1..self.islands.len()).chain(0..self.own_island.0).map(NodeIndex);
        places.map(|place| (place, &self.islands[place]))
    }

    /// How many hosts the nodes are on.
    pub fn hosts(&self) -> usize {
        self.islands.iter().map(|island| island.host + 1).max().unwrap_or(1)
    }

    pub fn chief(&self) -> ContextRank {
        chief_of(&self.islands, &self.ranks)
    }

    /// The size of the pieces in which data crosses the network. It is the same on all ranks.
    pub fn piece_bytes(&self) -> usize {
        self.channel.link.scratch.piece_bytes
    }

    pub fn scratch(&self, bytes: usize) -> Result<Scratch<'_>> {
        self.channel.link.scratch.borrow(bytes)
    }

    pub fn heap_bytes(&self) -> usize {
        let islands = self
            .islands
            .iter()
            .map(|island| size_of::<Island>() + size_of_val(&island.members[..]));
        self.channel.heap_bytes() + islands.sum::<usize>()
    }

    /// A number that all members have, and no other context of the job.
    #[inline]
    pub fn id(&self) -> u64 {
        *self.channel.id.get().expect("a team's pipes are open")
    }

    #[inline]
    pub fn key(&self, purpose: Purpose) -> Key {
        Key::new(self.id(), purpose)
    }

    /// A member's status. If it is on another node, as of the last read from its connection.
    pub(super) fn standing(&self, member: ContextRank) -> Standing {
        let Channel { link, id, .. } = &self.channel;
        match self.seat_of(member) {
            Some(seat) => seat.standing(&link.host),
            None => standing_in(&link.connection(self.ranks[member]), id.get().copied()),
        }
    }

    /// `None` if the member is on another node.
    #[inline]
    pub fn seat_of(&self, member: ContextRank) -> Option<Seat> {
        Some(self.channel.seats[self.local_rank_of(member)?])
    }

    /// `None` if the member is on another node.
    #[inline]
    pub fn local_rank_of(&self, member: ContextRank) -> Option<LocalRank> {
        if self.spans_islands() {
            self.island().members.binary_search(&member).ok()
        } else {
            Some(member.0)
        }
        .map(LocalRank)
    }

    pub fn context_rank_of(&self, local: LocalRank) -> ContextRank {
        if self.spans_islands() { self.island().members[local.0] } else { ContextRank(local.0) }
    }

    /// Fails if one of these members is gone or has failed.
    pub fn check_standing(&self, needed: impl Iterator<Item = ContextRank>) -> Result<()> {
        self.channel
            .check_standings(needed.map(|member| (self.ranks[member], self.standing(member))))
    }
}

pub(super) fn chief_of(islands: &[Island], ranks: &Table<ContextRank, usize>) -> ContextRank {
    islands
        .iter()
        .map(|island| island.leader)
        .min_by_key(|&leader| ranks[leader])
        .unwrap_or(ContextRank(0))
}
