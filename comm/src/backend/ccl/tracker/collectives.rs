//! Checking a GPU context's collectives against the other ranks'. They are numbered from 1.
//!
//! On a single node every rank reads all the others' calls from the operation log. With several
//! nodes only the leaders do, for the `relay`, and they publish its results.

use std::collections::VecDeque;
use std::time::Duration;

use super::compare::{Difference, compare};
use super::dispute::Dispute;
use super::relay::Relay;
use super::watch::Trouble;
use crate::control::state;
use crate::op::{Call, Request};
use crate::team::{Journal, Posting, Suspects, Tally, Team};
use crate::types::Result;

pub(super) struct Collectives {
    /// Log entries that do not fit in the log yet, queued so that a caller never waits for a peer.
    unposted: VecDeque<Posting>,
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
    dispute: Option<Box<Dispute>>,
}

/// Fails if `collective` needs a rank that has gone, as far as this rank can see.
pub(in crate::backend::ccl) fn check_peers(team: &Team, collective: u64) -> Result<()> {
    team.refresh_deaths();
    team.journal().check_peers(collective)?;
    team.check_standing(Relay::partners(team).into_iter())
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

/// Finds the first of `stages` that some members on this node have not reached in `collective`, and
/// returns those members. A member without a heartbeat for `silence` counts as stopped.
pub(in crate::backend::ccl) fn local_suspects(
    team: &Team,
    stages: &[Stage],
    collective: u64,
    silence: Duration,
) -> Option<Suspects> {
    let journal = team.journal();
    let is_behind = |seat, tally| journal.read(seat, tally) < collective;
    let is_blocked = |seat| journal.read(seat, Tally::DriverBlocked) > 0;
    let is_late = |seat, stage| match stage {
        Stage::Posted => is_behind(seat, Tally::Posted),
        Stage::Captured => is_behind(seat, Tally::Captured),
        Stage::Running => seat != team.channel.own() && !journal.has_beaten(seat, silence),
        Stage::Started => is_behind(seat, Tally::Started) && !is_blocked(seat),
        Stage::Answering => is_behind(seat, Tally::Started) && is_blocked(seat),
    };

    let suspects = stages.iter().map(|&stage| {
        let late = team.channel.members().filter(|&seat| is_late(seat, stage));
        let why = match stage {
            Stage::Posted => "to make this call",
            Stage::Captured => "to capture this call",
            Stage::Running => "(a stopped process)",
            Stage::Started => "(held up by earlier work on the GPU)",
            Stage::Answering => {
                "(not known to have started it, as a free, a module load or a copy blocks the driver there)"
            }
        };
        Suspects(late.map(|seat| team.context_rank_of(seat)).collect(), why)
    });
    suspects.into_iter().find(|suspects| !suspects.0.is_empty())
}

impl Collectives {
    pub fn new(team: &Team) -> Self {
        let relay = (team.spans_islands() && team.is_leader()).then(|| Box::new(Relay::new(team)));
        Self {
            unposted: VecDeque::new(),
            posted: 0,
            room: Journal::RING,
            checked: 0,
            announced: [0; 2],
            relay,
            unchecked: VecDeque::new(),
            forgotten: 0,
            dispute: None,
        }
    }

    #[inline]
    pub fn enter<'r>(
        &mut self,
        team: &Team,
        posting: Posting,
        requests: impl Iterator<Item = &'r Request<'r>>,
    ) {
        let statement =
            posting.call.has_lists().then(|| state(posting.call, requests, team.size()));
        self.unchecked.push_back((posting.call, statement));
        if self.unposted.is_empty() && self.posted < self.room {
            self.posted += 1;
            team.journal().post(self.posted, posting);
        } else {
            self.unposted.push_back(posting);
        }
    }

    /// Posts and compares what it can, given the last collective whose kernel has `ended` here.
    /// Returns the last collective that has succeeded.
    pub fn advance(&mut self, team: &Team, ended: u64) -> Result<u64, Trouble> {
        let finding = match self.post_and_compare(team, ended) {
            Ok(()) => None,
            Err(Difference { trouble, needs_inquest: true }) => Some(trouble),
            Err(Difference { trouble, .. }) => return Err(trouble),
        };
        let journal = team.journal();
        let mut good = ended.min(self.checked);
        if team.spans_islands() {
            // The order matters: `Cleared` is final once the next collective is `Disputed`.
            let is_disputed = journal.read(team.leaders_seat(), Tally::Disputed) > 0;
            self.checked = journal.read(team.leaders_seat(), Tally::Cleared);
            good = journal.read(team.leaders_seat(), Tally::Confirmed);
            self.attend_dispute(team, is_disputed, finding)?;
        } else {
            journal.publish(Tally::Checked, self.checked);
            self.attend_dispute(team, finding.is_some(), finding)?;
            good = good.min(journal.unbroken()); // edge: no result from an aborted peer
        }
        Ok(good)
    }

    /// Starts or advances the mismatch report, which is on the collective after the last checked.
    fn attend_dispute(
        &mut self,
        team: &Team,
        is_disputed: bool,
        finding: Option<Trouble>,
    ) -> Result<(), Trouble> {
        self.unchecked.drain(
            ..(self.checked - std::mem::replace(&mut self.forgotten, self.checked)) as usize,
        );
        if let Some((call, statement)) =
            self.unchecked.front_mut().filter(|_| is_disputed && self.dispute.is_none())
        {
            let statement =
                statement.take().unwrap_or_else(|| state(*call, std::iter::empty(), team.size()));
            self.dispute = Some(Box::new(Dispute::open(team, finding, &statement)));
        }
        self.dispute.iter_mut().try_for_each(|dispute| dispute.advance(team))
    }

    fn post_and_compare(&mut self, team: &Team, ended: u64) -> Result<(), Difference> {
        let journal = team.journal();
        let read = if team.spans_islands() {
            journal.read(team.leaders_seat(), Tally::Checked)
        } else {
            journal.of_all(Tally::Checked)
        };
        self.room = read + Journal::RING;
        while self.posted < self.room
            && let Some(posting) = self.unposted.pop_front()
        {
            self.posted += 1;
            journal.post(self.posted, posting);
        }
        if team.spans_islands() {
            // A remote error can arrive later than the wrong data of an aborted kernel. So nothing
            // counts here until all ranks have said that their kernel ended without an abort.
            journal.publish(Tally::Ended, ended);
            if let Some(relay) = &mut self.relay {
                return relay.advance(team);
            }
            if [self.posted, ended] != std::mem::replace(&mut self.announced, [self.posted, ended])
            {
                journal.wake(team.leaders_seat());
            }
            return Ok(());
        }
        for collective in self.checked + 1..=journal.of_all(Tally::Posted) {
            compare(team, journal.postings(collective))?;
            self.checked = collective;
        }
        Ok(())
    }

    /// What the signatures show, while the lists are still being compared.
    pub fn finding(&self) -> Option<Trouble> {
        self.dispute.as_ref()?.finding.clone()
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
        let abroad = || match &self.relay {
            Some(relay) => relay.awaited(team, collective),
            None => Relay::next_hops(team),
        };
        local(&[Stage::Posted, Stage::Running, Stage::Started])
            .or_else(|| Some(Suspects(abroad(), "")).filter(|abroad| !abroad.0.is_empty()))
            .or_else(|| local(&[Stage::Answering]))
            .unwrap_or(Suspects(Vec::new(), ""))
    }

    pub fn heap_bytes(&self) -> usize {
        self.unposted.capacity() * size_of::<Posting>()
            + self.unchecked.capacity() * size_of::<(Call, Vec<u8>)>()
    }
}
