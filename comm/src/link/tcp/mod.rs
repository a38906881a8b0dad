//! The link between islands: TCP.
//!
//! Callers read and write the sockets themselves. A *service* thread makes the connections, and
//! reads whatever no caller is reading, so that a busy rank still answers its peers.

mod admission;
mod dial;
mod door;
mod interfaces;
mod service;
mod socket;

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use rustix::event::{EventfdFlags, eventfd};

pub(crate) use admission::{Pass, sign};
pub(crate) use dial::{Dial, Dialled, Setback};
pub(crate) use door::Door;
pub(crate) use interfaces::{Interfaces, MAX_ADDRESSES, is_local};
pub(crate) use service::Service;
pub(crate) use socket::Socket;

use crate::os::lock;
use crate::types::{Error, Result};

pub(crate) struct Peer {
    /// The lowest rank on its host.
    pub host: usize,
    pub addresses: Vec<SocketAddr>,
}

/// What callers and the service share.
pub(crate) struct Network {
    /// By world rank, this one included.
    pub(super) peers: Vec<Peer>,
    /// Every rank is an island of its own, whatever its host.
    pub(super) keeps_apart: bool,
    /// The least of all ranks' caps.
    pub(super) staging_cap: usize,
    pass: Pass,
    /// Wakes the service.
    waker: OwnedFd,
    /// The ranks to connect to.
    requests: Mutex<Vec<usize>>,
    /// The callers that rely on the service to read for them.
    sleepers: AtomicUsize,
}

impl Network {
    /// `key` is known to this job's ranks alone.
    pub fn new(
        peers: Vec<Peer>,
        keeps_apart: bool,
        key: [u8; 32],
        staging_cap: usize,
    ) -> Result<Self> {
        let waker = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|errno| Error::io("create an eventfd", errno))?;
        let pass = Pass::new(&key, &sign(&key, &[b"job"]));
        Ok(Self {
            peers,
            keeps_apart,
            staging_cap,
            pass,
            waker,
            requests: Mutex::default(),
            sleepers: AtomicUsize::new(0),
        })
    }

    pub(super) fn tag(&self) -> u64 {
        u64::from_le_bytes(self.pass.tag)
    }

    fn wake(&self) {
        let _ = rustix::io::write(&self.waker, &1u64.to_ne_bytes());
    }

    pub(super) fn request(&self, rank: usize) {
        lock(&self.requests).push(rank);
        self.wake();
    }

    /// Has the service read all sockets at once, and ring the post bell, during `sleep`.
    pub(super) fn with_service_reading(&self, sleep: impl FnOnce()) {
        if self.sleepers.fetch_add(1, SeqCst) == 0 {
            self.wake();
        }
        sleep();
        self.sleepers.fetch_sub(1, SeqCst);
    }
}
