//! PMI-1, the channel of MPICH's and Intel MPI's `mpirun` and of `srun --mpi=pmi2`: lines of text
//! on an inherited socket.
//!
//! An MPI in this process uses the same socket, so it is left open. The launcher kills the job if
//! a process sends `init` and ends without `finalize`, so we send that at exit, unless MPI does.

#![allow(unsafe_code)]

use std::ops::RangeInclusive;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Mutex;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use super::mpi_state::{self, REMEDY};
use super::{Exchange, hex, unhex};
use crate::bootstrap::errors::check_deadline;
use crate::os::{Deadline, DeadlineStatus, Timeout, await_events, lock};
use crate::types::{Error, ErrorKind, Result, digest};

const MAX_LINE_BYTES: usize = 4096;
const TIME_TO_PUBLISH: Duration = Duration::from_secs(5);
const TIME_TO_LOOK_UP: Duration = Duration::from_secs(10);
/// The ranks spread their first requests over this time, so that one is the first.
const TIME_TO_TAKE_TURNS: Duration = Duration::from_secs(1);
/// What fits in a published value.
const MOST_RUNS_PUBLISHED: usize = 16;

/// The channel belongs to the process, and serves one exchange at a time.
static STATE: Mutex<PmiState> =
    Mutex::new(PmiState { rounds: 0, initialized: None, is_poisoned: false, input: Input::new() });

struct PmiState {
    rounds: usize,
    /// The socket, its inode, and the process that has sent `init` on it.
    initialized: Option<(RawFd, u64, u32)>,
    /// A reply is outstanding, and would be mistaken for the next command's.
    is_poisoned: bool,
    input: Input,
}

#[derive(Clone)]
struct Input {
    unread: Vec<u8>,
    /// The replies about names that are still to come, and that nobody waits for any longer.
    late_replies: usize,
}

impl Input {
    const fn new() -> Self {
        Self { unread: Vec::new(), late_replies: 0 }
    }
}

pub(in crate::bootstrap) fn through_pmi(
    socket: RawFd,
    rank: usize,
    size: usize,
    timeout: Timeout,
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
        client.input = state.input.clone();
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
        (state.is_poisoned, state.input) = (false, client.input);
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
    input: Input,
    time_to_look_up: Duration,
    /// The barrier's reply can come between any others.
    has_passed_barrier: bool,
}

impl<'a> PmiClient<'a> {
    fn new(
        socket: BorrowedFd<'a>,
        timeout: impl Into<Timeout>,
        rank_and_size: (usize, usize),
    ) -> Self {
        Self {
            socket,
            deadline: Deadline::new(timeout),
            rank_and_size,
            input: Input::new(),
            time_to_look_up: TIME_TO_LOOK_UP,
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

    /// The next reply, if it comes within a tick and is neither the barrier's nor a late one.
    fn receive(&mut self) -> Result<Option<String>> {
        if !self.input.unread.contains(&b'\n') {
            await_events(&mut [PollFd::new(&self.socket, PollFlags::IN)], Deadline::TICK);
            let room = &mut [0; MAX_LINE_BYTES][self.input.unread.len()..];
            match net::recv(self.socket, &mut *room, RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN | Errno::INTR) => {}
                Ok((0, _)) | Err(_) => {
                    return Err(broken("was closed, or has sent too long a line"));
                }
                Ok((bytes, _)) => self.input.unread.extend_from_slice(&room[..bytes]),
            }
        }
        let Some(end) = self.input.unread.iter().position(|&byte| byte == b'\n') else {
            return Ok(None);
        };
        let line = String::from_utf8_lossy(self.input.unread.drain(..=end).as_slice()).into_owned();
        let is_barriers = field(&line, "cmd") == Some("barrier_out") && !has_failed(&line);
        self.has_passed_barrier |= is_barriers;
        let is_about_a_name =
            matches!(field(&line, "cmd"), Some("lookup_result" | "publish_result"));
        let is_late = is_about_a_name && self.input.late_replies > 0;
        self.input.late_replies -= usize::from(is_late);
        Ok((!is_barriers && !is_late).then_some(line))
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
                        && (!has_failed(&line) || reply == "get_result") =>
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
        let (rank_and_size, mut has_published) = (self.rank_and_size, false);
        let mut deadline = std::mem::replace(&mut self.deadline, Deadline::new(Duration::MAX));
        while !self.has_passed_barrier {
            if let Some(line) = self.receive()? {
                return Err(unexpected("barrier_in", &line));
            }
            let (waited, timeout) = (deadline.waited(), deadline.timeout());
            if !has_published && waited >= TIME_TO_PUBLISH.min(timeout / 4) {
                self.publish(&format!("{stem}-{}", rank_and_size.0), "here");
                has_published = true;
            }
            let occasion = if deadline.has_warned() { "deadline" } else { "warning" };
            let checked = check_deadline(&mut deadline, rank_and_size, || {
                let absent = self.absent(stem, &format!("{stem}-{occasion}"), timeout);
                (absent.unwrap_or_default(), ", at the launcher's barrier".to_owned())
            });
            if !self.has_passed_barrier {
                checked?;
            }
        }
        deadline.restart();
        self.deadline = deadline;
        Ok(())
    }

    /// A request about a name only improves a message, so it is given up if the launcher is slow.
    fn request_name(&mut self, command: &str) -> Option<String> {
        if self.input.late_replies > 0 {
            return None;
        }
        self.send(command).ok()?;
        let mut deadline = Deadline::new(self.time_to_look_up);
        while deadline.poll() != DeadlineStatus::GiveUp {
            if let Some(line) = self.receive().ok()? {
                return Some(line);
            }
        }
        self.input.late_replies += 1;
        None
    }

    fn publish(&mut self, name: &str, value: &str) {
        self.request_name(&format!("publish_name service={name} port={value}"));
    }

    /// `None` without a reply, and `Some(None)` if there is no such name.
    fn look_up(&mut self, name: &str) -> Option<Option<String>> {
        let reply = self.request_name(&format!("lookup_name service={name}"))?;
        let value = field(&reply, "port")
            .filter(|value| ["here", "absent"].iter().any(|ours| value.starts_with(ours)));
        Some(value.map(str::to_owned))
    }

    /// The ranks that have published no name under `stem`. Each look-up is a request to the launcher,
    /// so only the first rank to ask looks up all of them, and publishes the list as `report`.
    fn absent(&mut self, stem: &str, report: &str, timeout: Duration) -> Option<Vec<usize>> {
        let (rank, size) = self.rank_and_size;
        let turn = (digest([rank as u64]) % 1000) as u32;
        std::thread::sleep(TIME_TO_TAKE_TURNS.min(timeout / 10) * turn / 1000);
        let claim = format!("{report}-claimed");
        if self.look_up(&claim)?.is_some() {
            let mut list = None;
            let mut pause = Duration::from_millis(50);
            while list.is_none() && pause < TIME_TO_LOOK_UP / 2 && !self.has_passed_barrier {
                std::thread::sleep(pause);
                (list, pause) = (self.look_up(report)?, 2 * pause);
            }
            let runs = list?.split('.').skip(1).map(parse_run).collect::<Option<Vec<_>>>()?;
            return Some(
                (0..size)
                    .filter(|other| *other != rank && runs.iter().any(|run| run.contains(other)))
                    .collect(),
            );
        }
        self.publish(&claim, "here");
        let mut absent = Vec::new();
        for other in 0..size {
            if self.has_passed_barrier {
                return None;
            }
            absent.extend(self.look_up(&format!("{stem}-{other}"))?.is_none().then_some(other));
        }
        // If even this rank's name is missing, the launcher keeps no names.
        if absent.contains(&rank) {
            return None;
        }
        let runs = absent.chunk_by(|a, b| a + 1 == *b).take(MOST_RUNS_PUBLISHED);
        let list: String = runs.map(|run| format!(".{}-{}", run[0], run[run.len() - 1])).collect();
        self.publish(report, &format!("absent{list}"));
        Some(absent)
    }
}

fn parse_run(text: &str) -> Option<RangeInclusive<usize>> {
    let (first, last) = text.split_once('-')?;
    Some(first.parse().ok()?..=last.parse().ok()?)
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
        let mut client = PmiClient::new(socket, Duration::from_secs(1), (0, 1));
        client.input = state.input.clone();
        let _ = client.request("finalize", "finalize_ack");
    }
}

#[cfg(test)]
mod tests;
