//! Checking a GPU context's collectives against the other ranks'. They are numbered from 1.
//!
//! On a single node every rank reads all the others' calls from the operation log. With several
//! nodes only the leaders do, for the `relay`, and they publish its results.

use std::collections::VecDeque;
use std::time::Duration;

use super::compare::{Difference, compare};
use super::mismatch::MismatchReport;
use super::relay::Relay;
use crate::backend::failure::CallError;
use crate::control::call_record;
use crate::op::{Call, Request};
use crate::team::{LogCounter, LogEntry, OperationLog, Suspects, Team};
use crate::types::Result;

pub(super) struct Collectives {
    /// Log entries that do not fit in the log yet, queued so that a caller never waits for a peer.
    unposted: VecDeque<LogEntry>,
    posted: u64,
    /// The last collective that fits in the operation log, as of the last poll.
    room: u64,
    /// The last collective whose calls are known to agree.
    pub checked: u64,
    /// How far this rank had come when it last woke its leader.
    announced: [u64; 2],
    /// On a leader.
    relay: Option<Box<Relay>>,
    /// This rank's calls after the first `forgotten`, with call records for those that have lists.
    unchecked: VecDeque<(Call, Option<Vec<u8>>)>,
    forgotten: u64,
    report: Option<Box<MismatchReport>>,
}

/// Fails if `collective` needs a rank that has gone, as far as this rank can see.
pub(in crate::backend::ccl) fn check_peers(team: &Team, collective: u64) -> Result<()> {
    team.refresh_deaths();
    team.log().check_peers(collective)?;
    team.check_status(Relay::partners(team).into_iter())
}

/// What a member may be keeping the others waiting for.
#[derive(Clone, Copy)]
pub(in crate::backend::ccl) enum Stage {
    Posted,
    Captured,
    /// Its process is not stopped.
    Running,
    Started,
    /// Its driver answers whether the operation has started.
    Answering,
}

/// For a wait inside NCCL that the relay knows nothing of. With no suspect on this node, the
/// wait-for graph goes on through the leaders, to find a rank on another.
pub(in crate::backend::ccl) fn suspects_on_any_node(
    team: &Team,
    stages: &[Stage],
    collective: u64,
    silence: Duration,
) -> Suspects {
    local_suspects(team, stages, collective, silence)
        .unwrap_or_else(|| Suspects(Relay::next_hops(team), ""))
}

/// Finds the first of `stages` that some members on this node have not reached in `collective`, and
/// returns those members. A member without a heartbeat for `silence` counts as stopped.
fn local_suspects(
    team: &Team,
    stages: &[Stage],
    collective: u64,
    silence: Duration,
) -> Option<Suspects> {
    let log = team.log();
    let is_behind = |local, counter| log.read(local, counter) < collective;
    let is_blocked = |local| log.read(local, LogCounter::DriverBlocked) > 0;
    let is_late = |local, stage| match stage {
        Stage::Posted => is_behind(local, LogCounter::Posted),
        Stage::Captured => is_behind(local, LogCounter::Captured),
        Stage::Running => local != team.channel.own() && !log.has_heartbeat(local, silence),
        Stage::Started => is_behind(local, LogCounter::Started) && !is_blocked(local),
        Stage::Answering => is_behind(local, LogCounter::Started) && is_blocked(local),
    };

    let suspects = stages.iter().map(|&stage| {
        let late = team.channel.members().filter(|&local| is_late(local, stage));
        let why = match stage {
            Stage::Posted => "to make this call",
            Stage::Captured => "to capture this call",
            Stage::Running => "(a stopped process)",
            Stage::Started => "(held up by earlier work on its device)",
            Stage::Answering => {
                "(not known to have started it, as a free, a module load or a copy blocks the driver there)"
            }
        };
        Suspects(late.map(|local| team.context_rank_of(local)).collect(), why)
    });
    suspects.into_iter().find(|suspects| !suspects.0.is_empty())
}

impl Collectives {
    pub fn new(team: &Team) -> Self {
        let relay = (team.spans_nodes() && team.is_leader()).then(|| Box::new(Relay::new(team)));
        Self {
            unposted: VecDeque::new(),
            posted: 0,
            room: OperationLog::RING,
            checked: 0,
            announced: [0; 2],
            relay,
            unchecked: VecDeque::new(),
            forgotten: 0,
            report: None,
        }
    }

    #[inline]
    pub fn enter<'r>(
        &mut self,
        team: &Team,
        entry: LogEntry,
        requests: impl Iterator<Item = &'r Request<'r>>,
    ) {
        let record =
            entry.call.has_digests().then(|| call_record(entry.call, requests, team.size()));
        self.unchecked.push_back((entry.call, record));
        if self.unposted.is_empty() && self.posted < self.room {
            self.posted += 1;
            team.log().post(self.posted, entry);
        } else {
            self.unposted.push_back(entry);
        }
    }

    /// Posts and compares what it can, given the last collective whose kernel has `ended` here.
    /// Returns the last collective that has succeeded.
    pub fn advance(&mut self, team: &Team, ended: u64) -> Result<u64, CallError> {
        let finding = match self.post_and_compare(team, ended) {
            Ok(()) => None,
            Err(Difference { failure, needs_call_records: true }) => Some(failure),
            Err(Difference { failure, .. }) => return Err(failure),
        };
        let log = team.log();
        let mut good = ended.min(self.checked);
        if team.spans_nodes() {
            // The order matters: `Cleared` is final once the next collective is `Mismatched`.
            let is_mismatched = log.read(team.local_leader(), LogCounter::Mismatched) > 0;
            self.checked = log.read(team.local_leader(), LogCounter::Cleared);
            good = log.read(team.local_leader(), LogCounter::Confirmed);
            self.advance_report(team, is_mismatched, finding)?;
        } else {
            log.publish(LogCounter::Checked, self.checked);
            self.advance_report(team, finding.is_some(), finding)?;
            good = good.min(log.last_not_aborted()); // edge: no result from an aborted peer
        }
        Ok(good)
    }

    /// Starts or advances the mismatch report, which is on the collective after the last checked.
    fn advance_report(
        &mut self,
        team: &Team,
        is_mismatched: bool,
        finding: Option<CallError>,
    ) -> Result<(), CallError> {
        self.unchecked.drain(
            ..(self.checked - std::mem::replace(&mut self.forgotten, self.checked)) as usize,
        );
        if let Some((call, record)) =
            self.unchecked.front_mut().filter(|_| is_mismatched && self.report.is_none())
        {
            let record = record
                .take()
                .unwrap_or_else(|| call_record(*call, std::iter::empty(), team.size()));
            self.report = Some(Box::new(MismatchReport::open(team, finding, &record)));
        }
        self.report.iter_mut().try_for_each(|report| report.advance(team))
    }

    fn post_and_compare(&mut self, team: &Team, ended: u64) -> Result<(), Difference> {
        let log = team.log();
        let read = if team.spans_nodes() {
            log.read(team.local_leader(), LogCounter::Checked)
        } else {
            log.of_all(LogCounter::Checked)
        };
        self.room = read + OperationLog::RING;
        while self.posted < self.room
            && let Some(entry) = self.unposted.pop_front()
        {
            self.posted += 1;
            log.post(self.posted, entry);
        }
        if team.spans_nodes() {
            // A remote error can arrive later than the wrong data of an aborted kernel. So nothing
            // counts here until all ranks have said that their kernel ended without an abort.
            log.publish(LogCounter::Ended, ended);
            if let Some(relay) = &mut self.relay {
                return relay.advance(team);
            }
            if [self.posted, ended] != std::mem::replace(&mut self.announced, [self.posted, ended])
            {
                log.wake(team.local_leader());
            }
            return Ok(());
        }
        for collective in self.checked + 1..=log.of_all(LogCounter::Posted) {
            compare(team, log.entries(collective))?;
            self.checked = collective;
        }
        Ok(())
    }

    /// What the signatures show, while the lists are still being compared.
    pub fn finding(&self) -> Option<CallError> {
        self.report.as_ref()?.finding.clone()
    }

    pub fn check_peers(&self, team: &Team, collective: u64) -> Result<()> {
        // Leaders that have the coordinator's result may leave while it is still telling others.
        if self.relay.as_ref().is_some_and(|relay| relay.is_confirmed(collective)) {
            Ok(())
        } else {
            check_peers(team, collective)
        }
    }

    pub fn suspects(&self, team: &Team, collective: u64, silence: Duration) -> Suspects {
        let local = |stages: &[Stage]| local_suspects(team, stages, collective, silence);
        let remote = || match &self.relay {
            Some(relay) => relay.awaited(team, collective),
            None => Relay::next_hops(team),
        };
        local(&[Stage::Posted, Stage::Running, Stage::Started])
            .or_else(|| Some(Suspects(remote(), "")).filter(|remote| !remote.0.is_empty()))
            .or_else(|| local(&[Stage::Answering]))
            .unwrap_or(Suspects(Vec::new(), ""))
    }

    pub fn heap_bytes(&self) -> usize {
        self.unposted.capacity() * size_of::<LogEntry>()
            + self.unchecked.capacity() * size_of::<(Call, Vec<u8>)>()
    }
}
