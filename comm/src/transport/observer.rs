//! Reading a running job's state from outside, for `leancomm status`.
//!
//! An *observer* reads the segments of the ranks on its own host. There it also finds the job's key,
//! with which it dials one rank on each other host, at the port that the rank has for its peers. That
//! rank's progress thread answers for its whole node, and closes the connection.

use std::collections::BTreeMap;
use std::io::Read;
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use serde::{Deserialize, Serialize};

use super::shm::{ObservedSegment, RankSnapshot, SharedMemory};
use super::tcp::{Dial, Dialled, Hello, Interfaces, JobKey, Network, Peer, Socket};
use crate::os::{Deadline, ParentOnly, await_events};
use crate::types::{Result, decode, encode};

const MAX_ANSWER_BYTES: u64 = 64 << 20;
const TIME_TO_ANSWER: Duration = Duration::from_secs(2);
/// After this long the next rank of a host is asked too, since a stopped rank does not answer.
const HEAD_START: Duration = Duration::from_millis(200);
const MOST_ASKED_ON_A_HOST: usize = 8;
const HOSTS_AT_A_TIME: usize = 64;

/// In a hello from an observer, the generation that also asks for all ranks' addresses.
const WITH_PEERS: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Answer {
    ranks: Vec<RankSnapshot>,
    peers: Vec<Peer>,
    is_tcp_only: bool,
}

/// The answers that a progress thread is still sending.
#[derive(Default)]
pub(super) struct Observers(Vec<(Socket, Instant)>);

impl Observers {
    pub fn answer(
        &mut self,
        hello: Hello,
        stream: ParentOnly<TcpStream>,
        shm: &SharedMemory,
        network: &Network,
    ) {
        let peers = if hello.generation == WITH_PEERS { network.peers.clone() } else { Vec::new() };
        let answer = Answer { ranks: shm.snapshots(), peers, is_tcp_only: network.is_tcp_only };
        let mut socket = Socket::default();
        socket.attach(stream);
        socket.write(&[], &encode(&answer));
        self.0.push((socket, Instant::now()));
    }

    pub fn events(&self) -> impl Iterator<Item = PollFd<'_>> {
        let streams = self.0.iter().filter_map(|(socket, _)| socket.stream());
        streams.map(|stream| PollFd::new(stream, PollFlags::OUT))
    }

    pub fn flush(&mut self) {
        self.0.retain_mut(|(socket, since)| !socket.flush() && since.elapsed() < TIME_TO_ANSWER);
    }
}

/// What an observer has found of one job.
pub struct JobSnapshot {
    /// As in the job's traces, and its number of ranks. `None` for ranks that are still starting.
    pub id_and_size: Option<(u64, usize)>,
    /// In rank order. Ranks that could not be reached are missing.
    pub ranks: Vec<RankSnapshot>,
    /// Whether all the missing ranks were looked for.
    pub is_complete: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// Only the given processes. It never waits.
    Processes,
    WholeJob,
}

/// The jobs of which these processes are ranks.
pub fn observe(pids: &[u32], reach: Reach) -> Result<Vec<JobSnapshot>> {
    let mut jobs = BTreeMap::<_, Vec<ObservedSegment>>::new();
    for (index, &pid) in pids.iter().enumerate() {
        // All but the first are its descendants, which come and go.
        let found = ObservedSegment::all_of(pid);
        let is_fatal =
            |error: &crate::Error| index == 0 || error.kind() == crate::ErrorKind::Mismatch;
        for segment in
            found.or_else(|error| if is_fatal(&error) { Err(error) } else { Ok(Vec::new()) })?
        {
            jobs.entry(segment.job()).or_default().push(segment);
        }
    }
    if reach == Reach::WholeJob && !jobs.is_empty() {
        let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let others = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let others = others.filter(|pid| !pids.contains(pid));
        for segment in others.filter_map(|pid| ObservedSegment::all_of(pid).ok()).flatten() {
            if let Some(job) = segment.job().and_then(|job| jobs.get_mut(&Some(job))) {
                job.push(segment);
            }
        }
    }
    let snapshot = |(id_and_size, segments): (Option<(u64, usize)>, Vec<ObservedSegment>)| {
        let local = segments.iter().map(ObservedSegment::snapshot);
        let mut ranks: BTreeMap<_, _> = local.map(|found| (found.rank, found)).collect();
        let size = id_and_size.map_or(0, |(_, size)| size);
        let is_complete = ranks.len() >= size
            || reach == Reach::WholeJob && ask_other_hosts(&segments, size, &mut ranks)?;
        Ok(JobSnapshot { id_and_size, ranks: ranks.into_values().collect(), is_complete })
    };
    jobs.into_iter().map(snapshot).collect()
}

/// Returns `false` if no rank on this host has given their addresses.
fn ask_other_hosts(
    local: &[ObservedSegment],
    size: usize,
    ranks: &mut BTreeMap<usize, RankSnapshot>,
) -> Result<bool> {
    let contact = |segment: &ObservedSegment| {
        let (key, addresses): (JobKey, Vec<SocketAddr>) = decode::<Option<_>>(&segment.contact())??;
        Some((key, (segment.snapshot().rank, addresses)))
    };
    let (keys, neighbours): (Vec<_>, Vec<_>) = local.iter().filter_map(contact).unzip();
    let Some(key) = keys.first() else { return Ok(true) };
    let Some(Answer { ranks: found, peers, is_tcp_only }) = ask(key, neighbours, WITH_PEERS) else {
        return Ok(false);
    };
    let mut add = |found: Vec<RankSnapshot>| {
        for snapshot in found.into_iter().filter(|snapshot| snapshot.rank < size) {
            ranks.entry(snapshot.rank).or_insert(snapshot);
        }
        ranks.keys().copied().collect::<Vec<_>>()
    };
    let (known, interfaces) = (add(found), Interfaces::list()?);
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    for (rank, peer) in
        peers.iter().enumerate().filter(|(rank, _)| known.binary_search(rank).is_err())
    {
        let node = nodes.entry(if is_tcp_only { rank } else { peer.host }).or_default();
        node.push((rank, interfaces.to_try(&peer.addresses, |_| false)));
    }
    let nodes: Vec<_> = nodes.into_values().collect();
    for batch in nodes.chunks(HOSTS_AT_A_TIME) {
        std::thread::scope(|scope| {
            let asking: Vec<_> =
                batch.iter().map(|node| scope.spawn(|| ask(key, node.clone(), 0))).collect();
            let answers = asking.into_iter().filter_map(|thread| thread.join().ok()?);
            add(answers.flat_map(|answer| answer.ranks).collect());
        });
    }
    Ok(true)
}

/// The answer of the first of a node's ranks that gives one.
fn ask(key: &JobKey, node: Vec<(usize, Vec<SocketAddr>)>, generation: u32) -> Option<Answer> {
    let dial = |(to, addresses)| {
        Dial::new(Hello { generation, ..Hello::first(Hello::NO_RANK, to) }, addresses)
    };
    let mut unasked = node.into_iter().take(MOST_ASKED_ON_A_HOST).map(dial);
    let (mut dials, mut last_start) = (Vec::<Dial>::new(), Instant::now());
    while last_start.elapsed() < TIME_TO_ANSWER {
        if dials.is_empty() || last_start.elapsed() >= HEAD_START {
            match unasked.next() {
                Some(next) => {
                    dials.push(next);
                    last_start = Instant::now();
                }
                None if dials.is_empty() => return None,
                None => {}
            }
        }
        for dial in &mut dials {
            if let Dialled::Connected(stream) = dial.advance(key) {
                return read_answer(&stream);
            }
        }
        dials.retain(|dial| !dial.is_exhausted());
        await_events(&mut dials.iter().flat_map(Dial::events).collect::<Vec<_>>(), Deadline::TICK);
    }
    None
}

fn read_answer(stream: &TcpStream) -> Option<Answer> {
    let mut bytes = Vec::new();
    stream
        .set_nonblocking(false)
        .and_then(|()| stream.set_read_timeout(Some(TIME_TO_ANSWER)))
        .ok()?;
    stream.take(MAX_ANSWER_BYTES).read_to_end(&mut bytes).ok()?;
    decode(&bytes)
}

#[test]
fn no_answer_makes_the_decoder_panic() {
    let ranks = SharedMemory::alone(3, 0).unwrap().snapshots();
    let peers =
        vec![Peer { host: 0, addresses: vec!["[fd00::1]:9".parse().unwrap()], preferred: 1 }];
    let sample = encode(&Answer { ranks, peers, is_tcp_only: false });
    assert!(crate::types::fuzz(&[sample], |bytes| decode::<Answer>(bytes).is_some()) > 5000);
}
