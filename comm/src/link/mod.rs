//! How bytes and signals get from one rank to another.
//!
//! Ranks that share memory form an *island*, and run collectives through `shm`. Any two ranks can
//! also talk through a `pipe`, which runs over a ring in shared memory or over `tcp`. A [`Team`]
//! is one rank's use of all this for one context.

mod blame;
mod inquiry;
mod pipe;
mod scratch;
pub(crate) mod shm;
pub(crate) mod tcp;
mod team;
mod terms;

use std::time::Duration;

pub(crate) use pipe::Purpose;
pub(crate) use scratch::Scratch;
pub(crate) use team::{Head, Island, Team, Transfer};
pub(crate) use team::{Note, Notes, Suspects};

use crate::types::Footprint;
use pipe::Switchboard;
use scratch::ScratchPool;
use shm::Host;
use tcp::Network;
use terms::Terms;

/// One rank's end of all links. Its manager and its contexts share it.
pub(crate) struct Link {
    rank: usize,
    world_size: usize,
    host: Host,
    /// `None` if the job is one island.
    network: Option<Network>,
    pipes: Switchboard,
    scratch: ScratchPool,
}

impl Link {
    pub fn new(host: Host, network: Option<Network>) -> Self {
        let world_size = network.as_ref().map_or(host.ranks.len(), |network| network.peers.len());
        let scratch = ScratchPool::new(network.as_ref().map_or(0, |network| network.staging_cap));
        Self {
            rank: host.rank(),
            world_size,
            host,
            network,
            pipes: Switchboard::new(world_size),
            scratch,
        }
    }

    /// Tells those who wait in `create` that this rank will join no further context.
    pub fn depart(&self) {
        self.host.depart();
    }

    /// Sleeps until there is news on a pipe, or a neighbour rings, unless `has_news`.
    pub fn await_news(&self, has_news: impl FnOnce() -> bool, limit: Duration) {
        let sleep = || self.host.post_bell().sleep_unless(has_news, limit);
        match &self.network {
            Some(network) => network.with_service_reading(sleep),
            None => sleep(),
        }
    }

    /// The shared memory that this rank owns, and its staging for the network.
    pub fn footprint(&self) -> Footprint {
        Footprint::on_host(self.host.bytes() + self.scratch.bytes())
    }

    /// A number that all ranks of the job have, and no other job's. It is no secret.
    pub fn job_id(&self) -> u64 {
        self.network.as_ref().map_or_else(|| self.host.nonce(), Network::tag)
    }

    pub fn describe(&self) -> String {
        let Some(network) = &self.network else { return "shared memory".to_owned() };
        let addresses: Vec<_> =
            network.peers[self.rank].addresses.iter().map(ToString::to_string).collect();
        let near = if network.keeps_apart { "" } else { "shared memory, and " };
        format!("{near}TCP at {}", addresses.join(", "))
    }

    /// The first rank that `rank` has lost, as far as this one knows.
    fn first_loss_of(&self, rank: usize) -> Option<usize> {
        match self.host.index_of(rank) {
            Some(index) => self.host.first_loss_of(index),
            None => self.connection(rank).first_loss,
        }
    }
}
