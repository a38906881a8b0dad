//! Having the kernel fail this process, in ways that need no privileges.
#![allow(unsafe_code)]

use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_int, sock_filter, sock_fprog,
};
use rustix::net::{connect_unspec, getpeername, sockopt};

fn instruction(code: u32, k: u32, jf: u8) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf, k }
}

fn descriptors() -> impl Iterator<Item = c_int> {
    let names =
        std::fs::read_dir("/proc/self/fd").unwrap().flatten().map(|entry| entry.file_name());
    names.filter_map(|name| name.to_str()?.parse().ok())
}

fn set_on_all_sockets(level: c_int, option: c_int, value: c_int) {
    for socket in descriptors() {
        // SAFETY: the length is that of the value. On any other descriptor the call fails.
        let status = unsafe {
            libc::setsockopt(
                socket,
                level,
                option,
                (&raw const value).cast(),
                size_of::<c_int>() as u32,
            )
        };
        let error = std::io::Error::last_os_error();
        let is_of_another_kind = matches!(
            error.raw_os_error(),
            Some(libc::EBADF | libc::ENOTSOCK | libc::EOPNOTSUPP | libc::ENOPROTOOPT)
        );
        assert!(status == 0 || is_of_another_kind, "cannot set a socket's option: {error}");
    }
}

fn demand_time_to_live(least: c_int) {
    set_on_all_sockets(libc::IPPROTO_IP, libc::IP_MINTTL, least);
    set_on_all_sockets(libc::IPPROTO_IPV6, libc::IPV6_MINHOPCOUNT, least);
}

/// Drops every packet that arrives at one of this process's TCP sockets, listeners included. Done
/// on both sides, it is a network that has gone silent.
///
/// The sockets demand a time to live that no packet has. A packet filter needs root on new kernels.
pub fn cut_network() {
    demand_time_to_live(255);
}

/// Undoes `cut_network`.
pub fn mend_network() {
    demand_time_to_live(0);
}

/// Slows down what each of this process's present sockets sends.
pub fn limit_rate(bytes_per_second: c_int) {
    set_on_all_sockets(libc::SOL_SOCKET, libc::SO_MAX_PACING_RATE, bytes_per_second);
}

/// Copies of this process's sockets.
pub fn sockets() -> Vec<OwnedFd> {
    // SAFETY: a descriptor that has been closed meanwhile only makes the call fail.
    let copy = |number| unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned().ok();
    descriptors().filter_map(copy).filter(|socket| sockopt::socket_type(socket).is_ok()).collect()
}

/// Those that are TCP connections between two ranks.
pub fn connections() -> Vec<OwnedFd> {
    let is_established = |socket: &OwnedFd| {
        getpeername(socket)
            .is_ok_and(|peer| peer.is_some_and(|peer| SocketAddr::try_from(peer).is_ok()))
            && sockopt::socket_keepalive(socket) == Ok(true)
    };
    sockets().into_iter().filter(is_established).collect()
}

/// Resets one of this process's connections, as a firewall may. Returns whether there was one.
pub fn reset_connection(choice: usize) -> bool {
    let all = connections();
    !all.is_empty() && connect_unspec(&all[choice % all.len()]).is_ok()
}

/// From now on the calling thread gets no more shared memory, as if the host had none left.
pub fn exhaust_shared_memory() {
    let mut instructions = [
        instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        instruction(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_fallocate as u32, 1),
        instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | libc::ENOMEM as u32, 0),
        instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel copies the program.
    let status = unsafe {
        libc::prctl(
            libc::PR_SET_SECCOMP,
            libc::SECCOMP_MODE_FILTER as libc::c_ulong,
            &sock_fprog { len: instructions.len() as u16, filter: instructions.as_mut_ptr() },
        )
    };
    assert_eq!(status, 0, "{}", std::io::Error::last_os_error());
}
