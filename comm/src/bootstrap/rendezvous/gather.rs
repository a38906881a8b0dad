//! The server's collection of one contribution from each rank.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use rustix::event::PollFd;

use super::protocol::RendezvousMessage::{Join, Waiting};
use super::protocol::{Extent, Incoming, Participant, RendezvousSocket};
use crate::bootstrap::errors::{claimed_twice, lost, other_size};
use crate::os::{Deadline, await_events};
use crate::types::{Error, Result, encode};

/// Telling every client of each arrival would take as many messages as there are pairs of ranks.
const ANNOUNCEMENT_INTERVAL: Duration = Duration::from_millis(100);

/// Until it is complete, the server calls `wait`, admits new clients, and calls `receive`.
pub(super) struct Gathering<'a, S> {
    pub own: Participant<'a>,
    /// By world rank.
    pub clients: &'a mut BTreeMap<usize, S>,
    /// Connections that hold no rank, yet or any longer. They are told of a failure too.
    pub unranked: Vec<S>,
    /// By world rank, the server's included.
    pub contributions: BTreeMap<usize, Vec<u8>>,
    /// How many ranks had arrived at the last `Waiting` to all, and when that was.
    announced: (usize, Instant),
    /// The clients that have had a `Waiting`.
    greeted: BTreeSet<usize>,
}

impl<'a, S: RendezvousSocket> Gathering<'a, S> {
    pub fn new(own: Participant<'a>, clients: &'a mut BTreeMap<usize, S>, data: &[u8]) -> Self {
        let contributions = BTreeMap::from([(own.rank, data.to_vec())]);
        Self {
            own,
            clients,
            unranked: Vec::new(),
            contributions,
            announced: (0, Instant::now()),
            greeted: BTreeSet::new(),
        }
    }

    pub fn is_complete(&self) -> bool {
        self.contributions.len() == self.own.ranks.len()
    }

    fn absent(&self) -> Vec<usize> {
        self.own
            .ranks
            .iter()
            .copied()
            .filter(|rank| !self.contributions.contains_key(rank))
            .collect()
    }

    /// Checks the deadline, and waits one tick at most for a client or the `listener`.
    pub fn wait<'b>(
        &'b mut self,
        listener: impl IntoIterator<Item = PollFd<'b>>,
        remark: &str,
    ) -> Result<()> {
        self.own.check_deadline(&self.absent(), remark)?;
        let sockets = self.clients.values().chain(&self.unranked).filter_map(S::readable);
        await_events(&mut sockets.chain(listener).collect::<Vec<_>>(), Deadline::TICK);
        Ok(())
    }

    /// Takes the contribution of a client that claims to be `rank`, of `size` ranks.
    pub fn add(&mut self, rank: usize, size: usize, data: Vec<u8>) -> Result<()> {
        let Participant { rank: own_rank, ranks, .. } = self.own;
        if size != ranks.len() {
            return Err(other_size((rank, size), (own_rank, ranks.len())));
        }
        if ranks.binary_search(&rank).is_err() || self.contributions.insert(rank, data).is_some() {
            return Err(claimed_twice(rank));
        }
        Ok(())
    }

    /// Takes each client's next message, and tells the clients who is still absent.
    pub fn receive(&mut self) -> Result<()> {
        let mut joined = Vec::new();
        for (&rank, client) in &mut *self.clients {
            match client.receive()? {
                Incoming::NothingYet => {}
                Incoming::Message(Join { size, data }) => joined.push((rank, size, data)),
                Incoming::Message(_) | Incoming::Closed => return Err(lost(rank)),
            }
        }
        for (rank, size, data) in joined {
            self.add(rank, size, data)?;
        }
        let is_due = self.announced.0 != self.contributions.len()
            && self.announced.1.elapsed() >= ANNOUNCEMENT_INTERVAL;
        // On a node at once, since this is how a client learns the server's rank.
        let is_new =
            |rank: &usize| matches!(self.own.extent, Extent::Node) && !self.greeted.contains(rank);
        let told: Vec<_> =
            self.clients.keys().copied().filter(|rank| is_due || is_new(rank)).collect();
        if !told.is_empty() {
            let message = encode(&Waiting { server: self.own.rank, absent: self.absent() });
            for rank in told {
                self.clients.entry(rank).and_modify(|client| client.send(&message));
                self.greeted.insert(rank);
            }
        }
        if is_due {
            self.announced = (self.contributions.len(), Instant::now());
        }
        Ok(())
    }

    /// Passes `error` on to every connection.
    pub fn fail(&mut self, error: &Error) {
        let message = self.own.failure(error);
        for socket in self.clients.values_mut().chain(&mut self.unranked) {
            socket.send(&message);
        }
    }
}
