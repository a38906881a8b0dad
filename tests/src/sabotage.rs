//! Having the kernel fail this process, in ways that need no privileges.
#![allow(unsafe_code)]

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_int, sock_filter, sock_fprog,
};

fn instruction(code: u32, k: u32, jf: u8) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf, k }
}

/// Drops every packet that arrives at one of this process's TCP sockets, listeners included. Done
/// on both sides, it is a network that has gone silent.
///
/// The sockets demand a time to live that no packet has. A packet filter needs root on new kernels.
pub fn cut_network() {
    let names =
        std::fs::read_dir("/proc/self/fd").unwrap().flatten().map(|entry| entry.file_name());
    for socket in names.filter_map(|name| name.to_str()?.parse::<c_int>().ok()) {
        for (level, option) in
            [(libc::IPPROTO_IP, libc::IP_MINTTL), (libc::IPPROTO_IPV6, libc::IPV6_MINHOPCOUNT)]
        {
            let least: c_int = 255;
            // SAFETY: the length is that of the value. On any other descriptor the call fails.
            let status = unsafe {
                libc::setsockopt(
                    socket,
                    level,
                    option,
                    (&raw const least).cast(),
                    size_of::<c_int>() as u32,
                )
            };
            let error = std::io::Error::last_os_error();
            let is_of_another_kind = matches!(
                error.raw_os_error(),
                Some(libc::EBADF | libc::ENOTSOCK | libc::EOPNOTSUPP | libc::ENOPROTOOPT)
            );
            assert!(status == 0 || is_of_another_kind, "cannot cut a socket off: {error}");
        }
    }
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
