//! Asking the kernel about sockets.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Duration;

use rustix::event::{PollFd, Timespec, poll};

/// The peer's process and user. The pid is 0 if the peer is in a foreign pid namespace, which is
/// why this does not use rustix, whose `Pid` cannot be 0.
pub(crate) fn peer_of(socket: RawFd) -> Option<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes. A wrong descriptor only makes the call fail.
    let status = unsafe {
        libc::getsockopt(
            socket,
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut len,
        )
    };
    (status == 0).then_some(peer)
}

/// The bytes that a TCP socket has taken from us and still holds.
#[derive(Clone, Copy)]
pub(crate) enum Backlog {
    Unsent,
    Unacknowledged,
}

impl Backlog {
    /// 0 where the kernel does not say.
    pub fn of(self, socket: impl AsFd) -> usize {
        let request = match self {
            Self::Unsent => 0x894b, // SIOCOUTQNSD
            Self::Unacknowledged => libc::TIOCOUTQ,
        };
        let mut bytes: libc::c_int = 0;
        // SAFETY: both requests write one integer.
        unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), request, &raw mut bytes) };
        bytes as usize
    }
}

/// Waits until one of `awaited` is ready, for `limit` at most. May return early.
pub(crate) fn await_events(awaited: &mut [PollFd<'_>], limit: Duration) {
    let _ = poll(awaited, Timespec::try_from(limit).ok().as_ref());
}
