//! The meeting at which the ranks on one host swap their credentials.
//!
//! It is held at an abstract Unix socket, which has no file and no network port, and is named
//! after the user and the job. Whichever rank comes first is the *hub*, and the others are its
//! *guests*. Both sides ask the kernel who is at the other end. Afterwards the socket is gone, and
//! no rank is special.

mod guest;
mod hub;
mod wire;

use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;

use crate::link::shm::Credentials;
use crate::os::{Patience, Verdict, peer_of, warn};
use crate::vocabulary::{Error, ErrorKind, Ranks, Result};
use wire::Connection;

pub(super) struct Meeting<'a> {
    pub job: &'a str,
    pub rank: usize,
    pub size: usize,
    pub secret: &'a str,
    pub timeout: Duration,
}

impl Meeting<'_> {
    /// Hands in this rank's credentials and returns every rank's.
    pub fn attend(&self, own: Credentials) -> Result<Vec<Credentials>> {
        let name = format!("leancomm-{}-{:032x}", geteuid().as_raw(), fnv1a(self.job));
        let failed =
            |errno| Error::io(&format!("meet the other ranks at the socket @{name}"), errno);
        let address = SocketAddrUnix::new_abstract_name(name.as_bytes()).map_err(failed)?;
        let mut patience = Patience::new(self.timeout);
        loop {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)
                .map_err(failed)?;
            if net::bind(&socket, &address).is_ok() {
                net::listen(&socket, self.size as i32).map_err(failed)?;
                return hub::hold(self, socket, own, &mut patience);
            }
            match net::connect(&socket, &address) {
                Ok(()) if !is_own_user(&socket) => return Err(failed(Errno::ACCESS)),
                Ok(()) => {
                    if let Some(all) = guest::visit(self, &Connection(socket), &own, &mut patience)?
                    {
                        return Ok(all);
                    }
                }
                // The hub is not listening yet, is busy, or has just left.
                Err(Errno::CONNREFUSED | Errno::AGAIN) => {}
                Err(errno) => return Err(failed(errno)),
            }
            self.check_deadline(&mut patience, || self.absent(|rank| rank == self.rank))?;
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn absent(&self, is_present: impl Fn(usize) -> bool) -> Vec<usize> {
        (0..self.size).filter(|&rank| !is_present(rank)).collect()
    }

    /// Warns about the `absent` ranks, or gives up on them, when it is time.
    fn check_deadline(
        &self,
        patience: &mut Patience,
        absent: impl FnOnce() -> Vec<usize>,
    ) -> Result<()> {
        let verdict = patience.look();
        if verdict == Verdict::Wait {
            return Ok(());
        }
        let absent = absent();
        let whom = format!("{} to start on this host", Ranks(&absent));
        if verdict == Verdict::GiveUp {
            return Err(Error::blaming(ErrorKind::Timeout, absent, patience.complaint(&whom)));
        }
        warn(&format!("starting rank {} of {}: {}", self.rank, self.size, patience.warning(&whom)));
        Ok(())
    }
}

fn is_own_user(socket: &OwnedFd) -> bool {
    peer_of(socket.as_raw_fd()).is_some_and(|peer| peer.uid == geteuid().as_raw())
}

fn lost(rank: usize) -> Error {
    Error::blaming(
        ErrorKind::PeerLost,
        vec![rank],
        format!("rank {rank} exited or died during start-up"),
    )
}

/// A hash that is the same in every build, unlike the standard library's.
fn fnv1a(text: &str) -> u128 {
    const PRIME: u128 = (1 << 88) + 0x13b;
    const BASIS: u128 = 0x6c62_272e_07bb_0142_62b8_2175_6295_c58d;
    text.bytes().fold(BASIS, |hash, byte| (hash ^ u128::from(byte)).wrapping_mul(PRIME))
}
