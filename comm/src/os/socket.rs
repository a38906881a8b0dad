//! Asking the kernel who is at the other end of a Unix socket.

#![allow(unsafe_code)]

use std::os::fd::RawFd;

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
