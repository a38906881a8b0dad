//! One rank's shared memory, network and connection table.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use super::mux::{Connection, ControlHandler};
use super::scratch::ScratchPool;
use super::shm::SharedMemory;
use super::tcp::Network;
use crate::os::{Backoff, Deadline, DeadlineStatus, Timeout, lock, warn};
use crate::types::{Footprint, Ranks, encode};

/// How long to linger for the final control messages to be acknowledged.
const LINGER: Duration = Duration::from_secs(1);

/// Boxed, as a rank of a large job talks to few of its peers.
type LazyConnection<H> = OnceLock<Box<Mutex<Connection<H>>>>;

/// A rank's manager and its contexts share it.
pub(crate) struct Transport<H> {
    pub rank: usize,
    pub world_size: usize,
    pub shm: Arc<SharedMemory>,
    /// `None` if the job is one node.
    pub network: Option<Arc<Network>>,
    pub scratch: ScratchPool,
    /// What each new connection's handler is cloned from.
    pub handler: H,
    /// By world rank. A connection's lock is taken before any of its handler's.
    connections: Box<[LazyConnection<H>]>,
}

impl<H: ControlHandler> Transport<H> {
    pub fn with_handler(shm: Arc<SharedMemory>, network: Option<Network>, handler: H) -> Self {
        let world_size = network.as_ref().map_or(shm.ranks.len(), |network| network.peers.len());
        let scratch = ScratchPool::new(network.as_ref().map_or(0, |network| network.staging_cap));
        let connections = (0..world_size).map(|_| OnceLock::new()).collect();
        let transport = Self {
            rank: shm.rank(),
            world_size,
            shm,
            network: network.map(Arc::new),
            scratch,
            handler,
            connections,
        };
        let network = transport.network.as_ref();
        let contact =
            network.map(|network| (&network.job_key, &network.peers[transport.rank].addresses));
        transport.shm.own.header().owner.publish_job(
            transport.job_id(),
            world_size,
            &encode(&contact),
        );
        transport
    }

    /// The connection to another rank. It connects when it is first needed.
    #[inline]
    pub fn connection(&self, rank: usize) -> MutexGuard<'_, Connection<H>> {
        lock(self.connections[rank].get_or_init(|| {
            let (shm, network) = (self.shm.clone(), self.network.clone());
            Box::new(Mutex::new(Connection::new(rank, shm, network, self.handler.clone())))
        }))
    }

    /// The connection to a rank that has been in touch with this one. It connects to no other.
    pub fn connection_in_use(&self, rank: usize) -> Option<MutexGuard<'_, Connection<H>>> {
        let has_sent = || self.shm.index_of(rank).is_some_and(|peer| self.shm.has_ring_from(peer));
        (self.connections[rank].get().is_some() || has_sent()).then(|| self.connection(rank))
    }

    /// The connections that have been used.
    pub fn connections(&self) -> impl Iterator<Item = MutexGuard<'_, Connection<H>>> {
        self.connections.iter().filter_map(OnceLock::get).map(|connection| lock(connection))
    }

    /// Tells the peers that wait in `create` that this rank will join no further context.
    pub fn depart(&self) {
        self.shm.depart();
    }

    /// Sleeps until a byte stream has an event or a local peer rings the doorbell, unless
    /// `has_news`.
    pub fn await_news(&self, has_news: impl FnOnce() -> bool, limit: Duration) {
        let sleep = || self.shm.doorbell().sleep_unless(has_news, limit);
        match &self.network {
            Some(network) => network.with_progress_thread_reading(sleep),
            None => sleep(),
        }
    }

    /// The shared memory that this rank owns, and its staging for the network.
    pub fn footprint(&self) -> Footprint {
        Footprint::on_host(self.shm.bytes() + self.scratch.bytes())
    }

    /// A number that all ranks of the job have, and no other job's. It is no secret.
    pub fn job_id(&self) -> u64 {
        self.network.as_ref().map_or_else(|| self.shm.nonce(), |network| network.tag())
    }

    pub fn describe(&self) -> String {
        let Some(network) = &self.network else { return "shared memory".to_owned() };
        let addresses: Vec<_> =
            network.peers[self.rank].addresses.iter().map(ToString::to_string).collect();
        let near = if network.is_tcp_only { "" } else { "shared memory, and " };
        format!("{near}TCP at {}", addresses.join(", "))
    }

    /// Waits for the other hosts to acknowledge the data of the contexts that this rank has left, for
    /// as long as those contexts' deadlines allow.
    pub fn await_owed_data(&self) {
        let (mut backoff, mut wait) = (Backoff::default(), None::<(u64, Deadline)>);
        let mut open: Vec<_> =
            (0..self.world_size).filter(|&rank| self.connections[rank].get().is_some()).collect();
        let (scope, mut lost) = (format!("ending rank {}", self.rank), Vec::new());
        loop {
            let (mut bytes, mut timeout) = (0, Timeout::from(Duration::from_secs(10)));
            open.retain(|&rank| {
                let mut connection = self.connection(rank);
                if let Some(owed) = connection.owed_bytes() {
                    let is_longest = bytes == 0 || owed.1.duration > timeout.duration;
                    (bytes, timeout) = (bytes + owed.0, if is_longest { owed.1 } else { timeout });
                    connection.drain();
                    return true;
                }
                let is_lost = connection.has_lost_owed();
                lost.extend((is_lost == Some(true)).then_some(rank));
                is_lost.is_none()
            });
            if open.is_empty() {
                break;
            }
            wait.take_if(|(before, _)| *before != bytes);
            let (_, deadline) = wait.get_or_insert_with(|| (bytes, Deadline::new(timeout)));
            let status = deadline.poll();
            let whom =
                || (open.clone(), format!("{} to acknowledge this rank's last data", Ranks(&open)));
            if status != DeadlineStatus::Wait && deadline.conclude(status, &scope, whom()).is_err()
            {
                lost.append(&mut open);
                break;
            }
            backoff.pause();
        }
        if !lost.is_empty() {
            warn(&format!(
                "{scope}: its last data to {} was never acknowledged, and may be lost",
                Ranks(&lost)
            ));
        }
    }

    /// Waits a little for the other hosts' kernels to acknowledge all that was sent.
    pub fn settle_network(&self) {
        Backoff::until(LINGER, || {
            self.shm.heartbeat();
            self.connections().all(|mut connection| {
                let is_settled = connection.socket().is_none_or(|socket| socket.is_settled());
                if !is_settled {
                    connection.drain();
                }
                is_settled
            })
        });
    }
}
