//! PMI-1, the channel of MPICH's and Intel MPI's `mpirun` and of `srun --mpi=pmi2`: lines of text
//! on an inherited socket.
//!
//! An MPI in this process uses the same socket, so it is left open. The launcher kills the job if
//! a process sends `init` and ends without `finalize`, so we send that at exit, unless MPI does.

#![allow(unsafe_code)]

use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Mutex;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use super::mpi_state::{self, REMEDY};
use super::{Exchange, hex, unhex};
use crate::bootstrap::errors::check_deadline;
use crate::os::{Deadline, await_events, lock};
use crate::types::{Error, ErrorKind, Result};

const MAX_LINE_BYTES: usize = 4096;
const TIME_TO_PUBLISH: Duration = Duration::from_secs(5);
const TIME_TO_LOOK_UP: Duration = Duration::from_secs(10);
/// The replies in which a failure code is a normal result.
const MAY_FAIL: [&str; 3] = ["get_result", "publish_result", "lookup_result"];

/// The channel belongs to the process, and serves one exchange at a time.
static STATE: Mutex<PmiState> =
    Mutex::new(PmiState { rounds: 0, initialized: None, is_poisoned: false });

struct PmiState {
    rounds: usize,
    /// The socket, its inode, and the process that has sent `init` on it.
    initialized: Option<(RawFd, u64, u32)>,
    /// A reply is outstanding, and would be mistaken for the next command's.
    is_poisoned: bool,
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
        if std::mem::replace(&mut state.is_poisoned, true) {
            return Err(broken("has failed before"));
        }
        // SAFETY: the caller has found a socket there, which is the launcher's for the process's life.
        let socket = unsafe { BorrowedFd::borrow_raw(socket) };
        let mut client = PmiClient::new(socket, timeout, (rank, size));
        if state.initialized.is_none() && !mpi_state::has_started() {
            client.request("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
            state.initialized = inode(socket)
                .map(|inode| (std::os::fd::AsRawFd::as_raw_fd(&socket), inode, std::process::id()));
            // SAFETY: the function lives as long as the process.
            unsafe { libc::atexit(finalize_at_exit) };
        }
        let name = client.request("get_my_kvsname", "my_kvsname")?;
        let name = field(&name, "kvsname").ok_or_else(|| broken("has not named the job"))?;
        state.rounds += 1;
        let entry = |rank: usize| format!("kvsname={name} key=leancomm-{}-{rank}", state.rounds);
        client.request(&format!("put {} value={}", entry(rank), hex(own)), "put_result")?;
        client.barrier(&format!("leancomm-{name}-{}", state.rounds))?;

        let mut all = Vec::new();
        for other in 0..size {
            let reply = client.request(&format!("get {}", entry(other)), "get_result");
            let info =
                reply.map(|reply| field(&reply, "value").and_then(|value| unhex(value.as_bytes())));
            all.extend(info?.ok_or_else(|| {
                broken(&format!("has nothing from rank {other}, which may be in MPI_Init"))
            })?);
        }
        state.is_poisoned = false;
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

/// The commands and replies of one exchange.
struct PmiClient<'a> {
    socket: BorrowedFd<'a>,
    deadline: Deadline,
    rank_and_size: (usize, usize),
    unread: Vec<u8>,
    /// The barrier's reply can come between any others.
    has_passed_barrier: bool,
}

impl<'a> PmiClient<'a> {
    fn new(socket: BorrowedFd<'a>, timeout: Duration, rank_and_size: (usize, usize)) -> Self {
        Self {
            socket,
            deadline: Deadline::new(timeout),
            rank_and_size,
            unread: Vec::new(),
            has_passed_barrier: false,
        }
    }

    fn send(&self, command: &str) -> Result<()> {
        // In one piece, which is how the launchers read.
        let line = format!("cmd={command}\n");
        let sent = rustix::io::retry_on_intr(|| {
            net::send(self.socket, line.as_bytes(), SendFlags::NOSIGNAL)
        });
        sent.map(drop).map_err(|errno| broken(&format!("takes nothing ({errno})")))
    }

    /// The next reply, if it comes within a tick and is not the barrier's.
    fn receive(&mut self) -> Result<Option<String>> {
        if !self.unread.contains(&b'\n') {
            await_events(&mut [PollFd::new(&self.socket, PollFlags::IN)], Deadline::TICK);
            let room = &mut [0; MAX_LINE_BYTES][self.unread.len()..];
            match net::recv(self.socket, &mut *room, RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN | Errno::INTR) => {}
                Ok((0, _)) | Err(_) => {
                    return Err(broken("was closed, or has sent too long a line"));
                }
                Ok((bytes, _)) => self.unread.extend_from_slice(&room[..bytes]),
            }
        }
        let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') else { return Ok(None) };
        let line = String::from_utf8_lossy(self.unread.drain(..=end).as_slice()).into_owned();
        let is_barriers = field(&line, "cmd") == Some("barrier_out") && !has_failed(&line);
        self.has_passed_barrier |= is_barriers;
        Ok((!is_barriers).then_some(line))
    }

    fn request(&mut self, command: &str, reply: &str) -> Result<String> {
        self.send(command)?;
        loop {
            match self.receive()? {
                None => check_deadline(&mut self.deadline, self.rank_and_size, || {
                    (Vec::new(), ", as the launcher is silent".to_owned())
                })?,
                Some(line)
                    if field(&line, "cmd") == Some(reply)
                        && (!has_failed(&line) || MAY_FAIL.contains(&reply)) =>
                {
                    return Ok(line);
                }
                Some(line) => return Err(unexpected(command, &line)),
            }
        }
    }

    /// A `put` is invisible until all ranks have reached the barrier. So a rank that waits for long
    /// also publishes a name that starts with `stem`, by which the others can tell who is absent.
    fn barrier(&mut self, stem: &str) -> Result<()> {
        self.send("barrier_in")?;
        let (socket, (rank, size), mut has_published) = (self.socket, self.rank_and_size, false);
        while !self.has_passed_barrier {
            if let Some(line) = self.receive()? {
                return Err(unexpected("barrier_in", &line));
            }
            if !has_published
                && self.deadline.waited() >= TIME_TO_PUBLISH.min(self.deadline.timeout() / 4)
            {
                self.request(
                    &format!("publish_name service={stem}-{rank} port=here"),
                    "publish_result",
                )?;
                has_published = true;
            }
            let mut lookup = PmiClient {
                unread: std::mem::take(&mut self.unread),
                ..PmiClient::new(socket, TIME_TO_LOOK_UP, self.rank_and_size)
            };
            let checked = check_deadline(&mut self.deadline, self.rank_and_size, || {
                (
                    lookup.absent(stem, size).unwrap_or_default(),
                    ", at the launcher's barrier".to_owned(),
                )
            });
            self.unread = lookup.unread;
            self.has_passed_barrier |= lookup.has_passed_barrier;
            if !self.has_passed_barrier {
                checked?;
            }
        }
        Ok(())
    }

    /// The ranks that have published no name. `None` if even this rank's name is missing, which
    /// means that the launcher keeps no names.
    fn absent(&mut self, stem: &str, size: usize) -> Option<Vec<usize>> {
        let mut absent = Vec::new();
        for rank in 0..size {
            let reply = self
                .request(&format!("lookup_name service={stem}-{rank}"), "lookup_result")
                .ok()?;
            absent.extend((field(&reply, "port") != Some("here")).then_some(rank));
        }
        (!absent.contains(&self.rank_and_size.0)).then_some(absent)
    }
}

fn has_failed(reply: &str) -> bool {
    field(reply, "rc").is_some_and(|code| code != "0")
}

fn unexpected(command: &str, reply: &str) -> Error {
    let verb = command.split(' ').next().unwrap_or_default();
    broken(&format!("has answered {verb} with {:?}", reply.chars().take(80).collect::<String>()))
}

extern "C" fn finalize_at_exit() {
    let Ok(state) = STATE.try_lock() else { return };
    let Some((socket, known, process)) = state.initialized else { return };
    // SAFETY: a descriptor that has been closed only makes the calls fail.
    let socket = unsafe { BorrowedFd::borrow_raw(socket) };
    // Without `finalize` the launcher ends the job, which is right if the others cannot go on.
    if process == std::process::id()
        && !state.is_poisoned
        && !mpi_state::has_started()
        && inode(socket) == Some(known)
    {
        let _ = PmiClient::new(socket, Duration::from_secs(1), (0, 1))
            .request("finalize", "finalize_ack");
    }
}

#[test]
fn no_reply_makes_the_client_panic_or_wait() {
    use std::io::Write;
    use std::os::fd::AsFd;
    let sample =
        format!("cmd=get_result rc=0 msg=success value={}\n", hex(&[0xab; super::PEER_INFO_BYTES]));
    let parse = |bytes: &[u8]| {
        let (ours, mut theirs) = std::os::unix::net::UnixStream::pair().unwrap();
        theirs.write_all(bytes).and_then(|()| theirs.shutdown(std::net::Shutdown::Write)).unwrap();
        let reply =
            PmiClient::new(ours.as_fd(), Duration::MAX, (0, 1)).request("get", "get_result");
        reply.is_ok_and(|reply| {
            field(&reply, "value").and_then(|value| unhex(value.as_bytes())).is_some()
        })
    };
    assert!(crate::types::fuzz(&[sample.into()], parse) > 5000);
}
