//! What the commands on a job's hosts settle among themselves: the ranks' numbers, and when to restart.
//!
//! They form a small leancomm job of their own, anew for each start. They meet at the port that
//! their ranks take afterwards.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{PipeWriter, Write};
use std::path::Path;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use leancomm::__launcher::meet_hosts;
use leancomm::{CommContext, ContextOptions, Place};

use super::nodes::{Nodes, Placement};
use super::options::Options;
use crate::console::report;
use crate::limits::MAX_WORLD_SIZE;
use crate::text::list;

const HEARTBEAT: Duration = Duration::from_millis(250);

/// What a host brings to the meeting.
pub struct Host {
    nodes: Nodes,
    node_rank: Option<usize>,
    /// Beyond the deadline: before a restart, other hosts may still be ending their ranks.
    extra_time: Duration,
    /// Its ranks, its restarts so far and at most, a hash of its program, and a random number.
    facts: [u64; 5],
}

impl Host {
    /// A host keeps the `node_rank` that it has got at an earlier meeting.
    pub fn new(options: &Options, node_rank: Option<usize>, restarts: u32) -> Self {
        let (words, mut hasher) = (&options.program.words, DefaultHasher::new());
        (Path::new(&words[0]).file_name(), &words[1..]).hash(&mut hasher);
        let facts = [
            options.ranks as u64,
            restarts.into(),
            options.max_restarts.into(),
            hasher.finish(),
            fastrand::u64(..),
        ];
        Self {
            nodes: options.nodes.clone(),
            node_rank: node_rank.or(options.nodes.node_rank()),
            facts,
            extra_time: Duration::from_secs(if restarts > 0 {
                u64::from(options.grace) + 5
            } else {
                0
            }),
        }
    }

    /// Returns the context of the hosts too, if they may have to restart.
    pub fn meet(self) -> Result<(Placement, Option<CommContext>)> {
        // In the commands' own job, each host is a rank.
        let failed = |error: leancomm::Error| {
            anyhow!("meeting the other hosts: {}", error.to_string().replace("rank", "host"))
        };
        let (host, port) = self.nodes.master()?;
        let manager = meet_hosts(
            (host, port, self.nodes.id()),
            self.node_rank,
            self.nodes.count(),
            self.extra_time,
        )
        .map_err(failed)?;
        let mut all = vec![0; self.facts.len() * manager.world_size()];
        manager
            .create("hosts", Place::Cpu)
            .and_then(|comm| comm.allgather(&self.facts, &mut all))
            .map_err(failed)?;
        let (all, node_rank) = (all.as_chunks::<5>().0, manager.rank());

        let ranks_on = |hosts: &[[u64; 5]]| hosts.iter().map(|[ranks, ..]| *ranks as usize).sum();
        let placement = Placement {
            node_rank,
            first_rank: ranks_on(&all[..node_rank]),
            world_size: ranks_on(all),
            restarts: all.iter().map(|[_, restarts, ..]| *restarts as u32).max().unwrap_or(0),
            max_restarts: all.iter().map(|[_, _, most, ..]| *most as u32).min().unwrap_or(0),
            job: Some(all[0][4]),
        };
        ensure!(
            placement.world_size <= MAX_WORLD_SIZE,
            "the hosts have more than a job's {MAX_WORLD_SIZE} ranks"
        );
        let others: Vec<_> =
            (0..all.len()).filter(|&host| all[host][3] != all[node_rank][3]).collect();
        if !others.is_empty() && self.nodes.id().is_none() && placement.restarts == 0 {
            report(&format!(
                "warning: this host and {} run different programs or arguments, and so may be of different jobs; \
                 give each job its own --rdzv-id, which also ends this warning",
                list(&others).replacen("rank", "host", 1)
            ));
        }
        let patient = ContextOptions::new(Place::Cpu).timeout(Duration::MAX);
        let comm = (placement.max_restarts > 0).then(|| manager.create_with("restarts", patient));
        Ok((placement, comm.transpose().map_err(failed)?))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HostState {
    Running,
    Succeeded,
    Failed,
    /// For good, as by a signal, so that the others must not restart.
    Ended,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    AllSucceeded,
    FailedOn(usize),
    EndedOn(usize),
    /// A host's command has ended, or the connection to it has broken.
    Lost,
}

/// A thread on which the hosts compare their states a few times a second.
pub struct Heartbeat {
    comm: CommContext,
    state: Arc<AtomicU8>,
    verdict: Arc<OnceLock<Verdict>>,
    thread: Option<JoinHandle<()>>,
}

impl Heartbeat {
    /// It writes to `waker` once there is a verdict.
    pub fn start(comm: CommContext, mut waker: PipeWriter) -> Result<Self> {
        let (state, verdict) =
            (Arc::new(AtomicU8::new(HostState::Running as u8)), Arc::new(OnceLock::new()));
        let (its_comm, its_state, its_verdict) = (comm.clone(), state.clone(), verdict.clone());
        let thread = std::thread::Builder::new().spawn(move || {
            its_verdict.get_or_init(|| await_verdict(&its_comm, &its_state));
            let _ = waker.write_all(&[0]);
        })?;
        Ok(Self { comm, state, verdict, thread: Some(thread) })
    }

    pub fn set(&self, state: HostState) {
        self.state.store(state as u8, Relaxed);
    }

    pub fn verdict(&self) -> Option<Verdict> {
        self.verdict.get().copied()
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        if self.verdict().is_none() {
            self.comm.abort();
        }
        self.thread.take().map(JoinHandle::join);
    }
}

fn await_verdict(comm: &CommContext, state: &AtomicU8) -> Verdict {
    let mut states = vec![0; comm.size()];
    while comm.allgather(&[state.load(Relaxed)], &mut states).is_ok() {
        let host_in = |wanted: HostState| states.iter().position(|&state| state == wanted as u8);
        if let Some(host) = host_in(HostState::Ended) {
            return Verdict::EndedOn(host);
        } else if let Some(host) = host_in(HostState::Failed) {
            return Verdict::FailedOn(host);
        } else if states.iter().all(|&state| state == HostState::Succeeded as u8) {
            return Verdict::AllSucceeded;
        }
        std::thread::sleep(HEARTBEAT);
    }
    Verdict::Lost
}
