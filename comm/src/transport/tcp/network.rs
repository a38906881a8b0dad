//! The peers' addresses, and what callers share with the progress thread.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use rustix::event::{EventfdFlags, eventfd};
use serde::{Deserialize, Serialize};

use super::handshake::{JobKey, sign};
use crate::os::lock;
use crate::types::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Peer {
    /// The lowest rank on its host.
    pub host: usize,
    pub addresses: Vec<SocketAddr>,
    /// How many of the first addresses are on the network that the job should use.
    pub preferred: usize,
}

/// How two ranks spread their bytes.
#[derive(Clone, Copy)]
pub(crate) struct Striping {
    /// The same on all ranks.
    pub connections: usize,
    /// The connections take a peer's addresses in turn. Only a user knows that all are fit for it.
    pub is_over_interfaces: bool,
}

/// What callers and the progress thread share.
pub(crate) struct Network {
    /// By world rank, this rank included.
    pub peers: Vec<Peer>,
    /// Every rank is a node of its own, whatever its host.
    pub is_tcp_only: bool,
    /// The least of all ranks' staging caps.
    pub staging_cap: usize,
    pub striping: Striping,
    pub job_key: JobKey,
    /// Wakes the progress thread.
    pub waker: OwnedFd,
    /// The ranks to connect to.
    pub requests: Mutex<Vec<usize>>,
    /// The callers that rely on the progress thread to read for them.
    pub sleepers: AtomicUsize,
}

impl Network {
    /// `key` is known to this job's ranks alone.
    pub fn new(
        peers: Vec<Peer>,
        is_tcp_only: bool,
        key: [u8; 32],
        staging_cap: usize,
        striping: Striping,
    ) -> Result<Self> {
        let waker = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|errno| Error::io("create an eventfd", errno))?;
        let job_key = JobKey::new(&key, &sign(&key, &[b"job"]));
        Ok(Self {
            peers,
            is_tcp_only,
            staging_cap,
            striping,
            job_key,
            waker,
            requests: Mutex::default(),
            sleepers: AtomicUsize::new(0),
        })
    }

    pub fn tag(&self) -> u64 {
        u64::from_le_bytes(self.job_key.tag)
    }

    /// Whether the rank or the lowest rank on its host prefers this address. A rank that has reached
    /// rank 0 over loopback knows of no preferred network itself.
    pub fn is_preferred(&self, rank: usize, address: &SocketAddr) -> bool {
        [&self.peers[rank], &self.peers[self.peers[rank].host]]
            .iter()
            .flat_map(|peer| peer.addresses.iter().take(peer.preferred))
            .any(|preferred| preferred.ip() == address.ip())
    }

    pub fn wake(&self) {
        let _ = rustix::io::write(&self.waker, &1u64.to_ne_bytes());
    }

    pub fn request(&self, rank: usize) {
        lock(&self.requests).push(rank);
        self.wake();
    }

    /// During `sleep`, has the progress thread read all sockets without delay and ring the rank's
    /// doorbell.
    pub fn with_progress_thread_reading(&self, sleep: impl FnOnce()) {
        if self.sleepers.fetch_add(1, SeqCst) == 0 {
            self.wake();
        }
        sleep();
        self.sleepers.fetch_sub(1, SeqCst);
    }
}
