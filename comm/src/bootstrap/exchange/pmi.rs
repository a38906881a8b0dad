//! PMI-1, the channel of MPICH's and Intel MPI's `mpirun` and of `srun --mpi=pmi2`: lines of text
//! on an inherited socket.
//!
//! An MPI in this process uses the same socket, so it is left open. The launcher kills the job if
//! a process that has spoken ends without saying goodbye, so that is said at exit, unless MPI has.

#![allow(unsafe_code)]

use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use super::mpi_state::{self, REMEDY};
use super::{Exchange, check_deadline, hex, unhex};
use crate::os::{Patience, await_events, lock};
use crate::vocabulary::{Error, ErrorKind, Result};

const MAX_LINE_BYTES: usize = 4096;

/// The channel belongs to the process, and serves one exchange at a time.
static STATE: Mutex<State> = Mutex::new(State { rounds: 0, greeted: None, is_out_of_step: false });

struct State {
    rounds: usize,
    /// The socket, its inode, and the process that has greeted on it.
    greeted: Option<(RawFd, u64, u32)>,
    /// A reply is outstanding, and would be taken for that to the next command.
    is_out_of_step: bool,
}

pub(in crate::bootstrap) fn through_pmi(
    socket: RawFd,
    rank: usize,
    size: usize,
    timeout: Duration,
) -> Exchange<'static> {
    Box::new(move |own| {
        mpi_state::check_not_finalized()?;
        let state = &mut *lock(&STATE);
        if std::mem::replace(&mut state.is_out_of_step, true) {
            return Err(broken("has failed before"));
        }
        let mut patience = Patience::new(timeout);
        let mut wait = || {
            check_deadline(&mut patience, (rank, size), || {
                (Vec::new(), ", at the launcher's barrier".to_owned())
            })
        };
        // SAFETY: the caller has found a socket there, which is the launcher's for the process's life.
        let socket = unsafe { BorrowedFd::borrow_raw(socket) };
        let mut ask = |command: &str, reply: &str| converse(socket, command, reply, &mut wait);

        if state.greeted.is_none() && !mpi_state::has_started() {
            ask("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
            state.greeted = inode(socket)
                .map(|inode| (std::os::fd::AsRawFd::as_raw_fd(&socket), inode, std::process::id()));
            // SAFETY: the function lives as long as the process.
            unsafe { libc::atexit(say_goodbye) };
        }
        let name = ask("get_my_kvsname", "my_kvsname")?;
        let name = field(&name, "kvsname").ok_or_else(|| broken("has not named the job"))?;
        state.rounds += 1;
        let entry = |rank: usize| format!("kvsname={name} key=leancomm-{}-{rank}", state.rounds);
        ask(&format!("put {} value={}", entry(rank), hex(own)), "put_result")?;
        ask("barrier_in", "barrier_out")?;

        let mut all = Vec::new();
        for other in 0..size {
            let reply = ask(&format!("get {}", entry(other)), "get_result");
            let card =
                reply.map(|reply| field(&reply, "value").and_then(|value| unhex(value.as_bytes())));
            all.extend(card?.ok_or_else(|| {
                broken(&format!("has nothing from rank {other}, which may be in MPI_Init"))
            })?);
        }
        state.is_out_of_step = false;
        Ok(all)
    })
}

fn broken(how: &str) -> Error {
    Error::new(ErrorKind::Unavailable, format!("the launcher's channel (PMI_FD) {how}; {REMEDY}"))
}

fn inode(socket: BorrowedFd<'_>) -> Option<u64> {
    rustix::fs::fstat(socket).ok().map(|status| status.st_ino)
}

fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

/// Sends a command and returns the reply, calling `wait` until that has come.
fn converse(
    socket: BorrowedFd<'_>,
    command: &str,
    reply: &str,
    wait: &mut dyn FnMut() -> Result<()>,
) -> Result<String> {
    // In one piece, which is how the launchers read.
    let sent = rustix::io::retry_on_intr(|| {
        net::send(socket, format!("cmd={command}\n").as_bytes(), SendFlags::NOSIGNAL)
    });
    sent.map_err(|errno| broken(&format!("takes nothing ({errno})")))?;
    let (mut line, mut len) = (vec![0; MAX_LINE_BYTES], 0);
    while !line[..len].ends_with(b"\n") {
        await_events(&mut [PollFd::new(&socket, PollFlags::IN)], Patience::TICK);
        match net::recv(socket, &mut line[len..], RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN | Errno::INTR) => wait()?,
            Ok((0, _)) | Err(_) => return Err(broken("was closed, or has sent too long a line")),
            Ok((bytes, _)) => len += bytes,
        }
    }
    let line = String::from_utf8_lossy(&line[..len]).into_owned();
    let has_failed = field(&line, "rc").is_some_and(|code| code != "0") && reply != "get_result";
    if field(&line, "cmd") != Some(reply) || has_failed {
        let verb = command.split(' ').next().unwrap_or_default();
        return Err(broken(&format!(
            "has answered {verb} with {:?}",
            line.chars().take(80).collect::<String>()
        )));
    }
    Ok(line)
}

extern "C" fn say_goodbye() {
    let Ok(state) = STATE.try_lock() else { return };
    let Some((socket, known, process)) = state.greeted else { return };
    // SAFETY: a descriptor that has been closed only makes the calls fail.
    let socket = unsafe { BorrowedFd::borrow_raw(socket) };
    // Without a goodbye the launcher ends the job, which is right if the others cannot go on.
    if process == std::process::id()
        && !state.is_out_of_step
        && !mpi_state::has_started()
        && inode(socket) == Some(known)
    {
        let start = Instant::now();
        let mut wait = || {
            if start.elapsed() < Duration::from_secs(1) { Ok(()) } else { Err(broken("is silent")) }
        };
        let _ = converse(socket, "finalize", "finalize_ack", &mut wait);
    }
}

#[test]
fn no_reply_makes_the_client_panic_or_wait() {
    use std::io::Write;
    use std::os::fd::AsFd;
    let sample =
        format!("cmd=get_result rc=0 msg=success value={}\n", hex(&[0xab; super::CARD_BYTES]));
    let parse = |bytes: &[u8]| {
        let (ours, mut theirs) = std::os::unix::net::UnixStream::pair().unwrap();
        theirs.write_all(bytes).and_then(|()| theirs.shutdown(std::net::Shutdown::Write)).unwrap();
        let reply = converse(ours.as_fd(), "get", "get_result", &mut || panic!("it waits"));
        reply.is_ok_and(|reply| {
            field(&reply, "value").and_then(|value| unhex(value.as_bytes())).is_some()
        })
    };
    assert!(crate::vocabulary::fuzz(&[sample.into()], parse) > 5000);
}
