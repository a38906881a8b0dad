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

use super::Settings;
use super::exchange::hex;
use super::setbacks::check_deadline;
use super::settings::Transport;
use crate::os::{Patience, peer_of};
use crate::transport::shm::{Credentials, Host};
use crate::transport::tcp::sign;
use crate::types::{Error, Result};
use wire::Connection;

pub(super) struct Meeting<'a> {
    pub job: &'a str,
    pub rank: usize,
    /// The world ranks that are to come, in ascending order.
    pub ranks: &'a [usize],
    pub secret: &'a str,
    pub settings: &'a Settings,
}

impl Meeting<'_> {
    pub fn attend(&self) -> Result<Host> {
        Host::between_processes(self.rank, self.ranks, self.settings.staging_bytes, |own| {
            self.swap(own)
        })
    }

    fn wants_tcp(&self) -> bool {
        self.settings.transport == Transport::Tcp
    }

    /// Hands in this rank's credentials and returns every rank's.
    fn swap(&self, own: Credentials) -> Result<Vec<Credentials>> {
        let name = format!(
            "leancomm-{}-{}",
            geteuid().as_raw(),
            hex(&sign(self.job.as_bytes(), &[])[..16])
        );
        let failed =
            |errno| Error::io(&format!("meet the other ranks at the socket @{name}"), errno);
        let address = SocketAddrUnix::new_abstract_name(name.as_bytes()).map_err(failed)?;
        let mut patience = Patience::new(self.settings.timeout);
        loop {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)
                .map_err(failed)?;
            if net::bind(&socket, &address).is_ok() {
                net::listen(&socket, self.ranks.len() as i32).map_err(failed)?;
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
        self.ranks.iter().copied().filter(|&rank| !is_present(rank)).collect()
    }

    /// Warns about the `absent` ranks, or gives up on them, when it is time.
    fn check_deadline(
        &self,
        patience: &mut Patience,
        absent: impl FnOnce() -> Vec<usize>,
    ) -> Result<()> {
        check_deadline(patience, (self.rank, self.ranks.len()), || {
            (absent(), " on this host".to_owned())
        })
    }
}

fn is_own_user(socket: &OwnedFd) -> bool {
    peer_of(socket.as_raw_fd()).is_some_and(|peer| peer.uid == geteuid().as_raw())
}
