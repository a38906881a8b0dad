//! What a rank is doing, as read from its segment by a local peer or by `leancomm status`.
//!
//! The rank takes no part, so it may be stopped. The kernel lets only the rank's own user open the
//! segment, through `/proc`.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::layout::{Owner, Phase, Slot, State};
use super::segment::{SEGMENT_NAME, Segment};
use super::segments::Segments;
use crate::types::{Error, ErrorKind, PROTOCOL, Result, SegmentIndex};

/// Longer than any waiter's tick, and than the diagnosis of a wait.
const LONGEST_SILENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProcessState {
    /// In `from_env`.
    Starting,
    Running,
    Stopped,
    Exited,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankSnapshot {
    pub rank: usize,
    /// As the rank itself knows it.
    pub pid: u32,
    pub state: ProcessState,
    /// The one with the rank's latest call comes first.
    pub contexts: Vec<ContextSnapshot>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ContextSnapshot {
    pub key: String,
    pub last_call: Option<String>,
    pub open: Option<OpenCall>,
    pub failure: Option<String>,
}

/// A call that waits for other ranks, or whose bytes are moving.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenCall {
    pub call: String,
    pub age: Duration,
    pub awaited: Vec<usize>,
    pub is_moving: bool,
}

fn pid_namespace() -> u64 {
    fs::metadata("/proc/self/ns/pid").map_or(0, |file| file.ino())
}

impl Owner {
    pub(super) fn publish(&self, rank: usize) {
        self.pid.store(std::process::id(), Relaxed);
        self.pid_namespace.store(pid_namespace(), Relaxed);
        self.rank.store(rank, Relaxed);
        self.protocol.store(PROTOCOL, Release);
    }

    /// Says that the rank's start-up is over.
    pub fn publish_job(&self, job: u64, world_size: usize, contact: &[u8]) {
        self.contact.write(contact);
        self.job.store(job, Relaxed);
        self.world_size.store(world_size, Release);
    }

    /// The pid, if it means the same to this process.
    fn visible_pid(&self) -> Option<u32> {
        (self.pid_namespace.load(Relaxed) == pid_namespace()).then(|| self.pid.load(Relaxed))
    }
}

fn is_stopped(pid: u32) -> bool {
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    String::from_utf8_lossy(&stat)
        .rsplit_once(") ")
        .is_some_and(|(_, rest)| rest.starts_with(['T', 't']))
}

fn context_in(slot: &Slot, phase: Phase) -> ContextSnapshot {
    let last_call = slot.recorder.calls().pop().map(|call| call.numbered());
    let movement = slot.movement().filter(|movement| movement.idle < Duration::from_secs(1));
    let waiting = slot.wait_record.age().filter(|_| phase != Phase::Failed).map(|_| {
        let (call, age) = slot.waiting_call();
        let awaited = slot.wait_record.read(Duration::MAX);
        OpenCall { call: call.numbered(), age, awaited, is_moving: movement.is_some() }
    });
    let moving = movement.zip(last_call.clone()).map(|(movement, call)| OpenCall {
        call,
        age: movement.age,
        awaited: Vec::new(),
        is_moving: true,
    });
    ContextSnapshot {
        key: String::from_utf8_lossy(&slot.key.read()).into_owned(),
        last_call,
        open: waiting.or(moving),
        failure: slot.report().map(|report| report.to_error().to_string()),
    }
}

impl Segment {
    /// `pid` is the owner's as this process sees it.
    fn snapshot(&self, pid: Option<u32>, has_died: bool) -> RankSnapshot {
        let header = self.header();
        let phases = header.directory.iter().take(header.slots_end.load(Acquire));
        let mut slots: Vec<_> = phases
            .map(|state| State(state.load(Acquire)).phase())
            .enumerate()
            .filter(|(_, phase)| *phase != Phase::Closed)
            .collect();
        let latest = header.latest_slot.0.load(Relaxed);
        slots.sort_by_key(|&(index, _)| index != latest);
        // A frozen container shows only in a wait that is no longer kept up.
        let waits = slots.iter().filter(|(_, phase)| *phase != Phase::Failed);
        let silence = waits.filter_map(|&(index, _)| self.slot(index).wait_record.age()).min();
        let state = if has_died {
            ProcessState::Exited
        } else if pid.is_some_and(is_stopped) || silence > Some(LONGEST_SILENCE) {
            ProcessState::Stopped
        } else if header.owner.world_size.load(Acquire) == 0 {
            ProcessState::Starting
        } else {
            ProcessState::Running
        };
        RankSnapshot {
            rank: header.owner.rank.load(Relaxed),
            pid: header.owner.pid.load(Relaxed),
            state,
            contexts: slots
                .iter()
                .map(|&(index, phase)| context_in(self.slot(index), phase))
                .collect(),
        }
    }
}

impl Segments {
    /// Of all ranks of this node.
    pub fn snapshots(&self) -> Vec<RankSnapshot> {
        self.refresh_deaths();
        let snapshot = |index| {
            let segment = &self.segments[SegmentIndex(index)];
            let has_died = self.deaths.has_died(SegmentIndex(index));
            segment.snapshot(segment.header().owner.visible_pid(), has_died)
        };
        (0..self.ranks.len()).map(snapshot).collect()
    }
}

/// The segment of a rank in another process.
pub(crate) struct ObservedSegment {
    segment: Segment,
    pid: u32,
}

impl ObservedSegment {
    /// Those that the process owns: one for each of its managers.
    pub fn all_of(pid: u32) -> Result<Vec<Self>> {
        let descriptors =
            fs::read_dir(format!("/proc/{pid}/fd")).map_err(|cause| match cause.kind() {
                io::ErrorKind::NotFound => {
                    Error::new(ErrorKind::NotFound, format!("there is no process {pid}"))
                }
                _ => Error::io(&format!("look into process {pid}"), cause)
                    .with_remark("; run this as the job's user"),
            })?;
        let (name, mut found) = (format!("/memfd:{SEGMENT_NAME} (deleted)"), Vec::new());
        for path in descriptors.flatten().map(|entry| entry.path()) {
            if !fs::read_link(&path).is_ok_and(|target| target.as_os_str() == name.as_str()) {
                continue;
            }
            // The process may have closed it since, or be about to set its size.
            let opened = fs::File::options().read(true).write(true).open(&path).ok();
            let Some(segment) = opened.and_then(|file| Segment::map(&file.into()).ok()) else {
                continue;
            };
            let owner = &segment.header().owner;
            match owner.protocol.load(Acquire) {
                0 => {}
                // A forked child, or a rank in its rendezvous, also holds segments of others.
                PROTOCOL if !is_known_as(pid, owner.pid.load(Relaxed)) => {}
                PROTOCOL => found.push(Self { segment, pid }),
                _ => {
                    let message = format!(
                        "process {pid} has another version of leancomm; use that version's command"
                    );
                    return Err(Error::new(ErrorKind::Mismatch, message));
                }
            }
        }
        Ok(found)
    }

    /// The job's id and its number of ranks, once it has started.
    pub fn job(&self) -> Option<(u64, usize)> {
        let owner = &self.segment.header().owner;
        let world_size = owner.world_size.load(Acquire);
        (world_size > 0).then(|| (owner.job.load(Relaxed), world_size))
    }

    pub fn contact(&self) -> Vec<u8> {
        self.segment.header().owner.contact.read()
    }

    pub fn snapshot(&self) -> RankSnapshot {
        self.segment.snapshot(Some(self.pid), false)
    }
}

/// Whether the process has the pid `own` in its innermost namespace.
fn is_known_as(pid: u32, own: u32) -> bool {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let pids = status.lines().find_map(|line| line.strip_prefix("NSpid:"));
    pids.and_then(|pids| pids.split_whitespace().last()?.parse().ok()).unwrap_or(pid) == own
}
