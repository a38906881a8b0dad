//! Checking a GPU context's collectives against the other ranks'. They are numbered from 1.
//!
//! On one island every rank reads all the others' calls from the journal. Across islands only the
//! leaders do, for the `relay`, and they publish its findings.

use std::collections::VecDeque;
use std::time::Duration;

use super::Trouble;
use super::dispute::Dispute;
use super::relay::Relay;
use crate::backend::inquest;
use crate::link::shm::{Journal, Posting, Tally};
use crate::link::{Suspects, Team};
use crate::vocabulary::{Call, Error, ErrorKind, Request, Result};

pub(super) struct Collectives {
    /// Those that have no room in the journal yet, so that a caller never waits for a peer.
    unposted: VecDeque<Posting>,
    posted: u64,
    /// As of the last look at the journal.
    room: u64,
    /// The last whose calls are known to agree.
    pub checked: u64,
    /// On a leader.
    relay: Option<Box<Relay>>,
    /// This rank's calls after the first `forgotten`, with the statements of those that have lists.
    unchecked: VecDeque<(Call, Option<Vec<u8>>)>,
    forgotten: u64,
    dispute: Option<Box<Dispute>>,
}

/// A collective in which the ranks differ.
pub(super) struct Difference {
    pub trouble: Trouble,
    /// The signatures do not show how.
    pub needs_inquest: bool,
}

impl From<Trouble> for Difference {
    fn from(trouble: Trouble) -> Self {
        Self { trouble, needs_inquest: false }
    }
}

/// Compares the postings of all members, in order.
pub(super) fn compare(
    team: &Team,
    postings: impl Iterator<Item = Posting> + Clone,
) -> Result<(), Difference> {
    let calls = postings.clone().map(|posting| posting.call);
    let own = || calls.clone().nth(team.own).expect("this rank is a member");
    if !Call::agree(calls.clone()) {
        let calls: Vec<_> = team.ranks.iter().copied().zip(calls.clone()).collect();
        let trouble = (Call::mismatch(&calls, |index| calls[index].1.what()), own());
        return Err(Difference {
            trouble,
            needs_inquest: calls.iter().any(|(_, call)| call.has_lists()),
        });
    }
    if postings.fold(0u64, |sum, posting| sum.wrapping_add(posting.balance)) != 0 {
        let message = "ranks disagree: a message has its send on one side of this collective and its recv on the other, \
                       and NCCL would mix the two up";
        return Err((Error::new(ErrorKind::Mismatch, message), own()).into());
    }
    Ok(())
}

/// Fails if a rank has gone that `collective` needs, as far as this one can see.
pub(in crate::backend::nccl) fn check_peers(team: &Team, collective: u64) -> Result<()> {
    team.refresh_deaths();
    team.journal().check_peers(collective)?;
    team.check_standing(Relay::partners(team).into_iter())
}

/// Whom `collective` is waiting for. It is 0 during `create`. Members without a heartbeat for
/// this `silence` are stopped.
pub(in crate::backend::nccl) fn local_suspects(
    team: &Team,
    collective: u64,
    silence: Duration,
) -> Option<Suspects> {
    let (journal, seats) = (team.journal(), 0..team.channel.size());
    let member =
        |seat: usize| if team.spans_islands() { team.island().members[seat] } else { seat };
    let behind = |tally| {
        seats.clone().filter(|&seat| journal.read(seat, tally) < collective).map(member).collect()
    };
    let stopped = team.channel.peers().filter(|&peer| !journal.has_beaten(peer, silence));
    let all = [
        Suspects(behind(Tally::Posted), "to make this call"),
        Suspects(stopped.map(member).collect(), "(a stopped process)"),
        Suspects(behind(Tally::Started), "(held up by earlier work on the GPU)"),
    ];
    all.into_iter().find(|suspects| !suspects.0.is_empty())
}

impl Collectives {
    pub fn new(team: &Team) -> Self {
        let relay = (team.spans_islands() && team.is_leader()).then(|| Box::new(Relay::new(team)));
        Self {
            unposted: VecDeque::new(),
            posted: 0,
            room: Journal::RING,
            checked: 0,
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
            posting.call.has_lists().then(|| inquest::state(posting.call, requests, team.size()));
        self.unchecked.push_back((posting.call, statement));
        if self.unposted.is_empty() && self.posted < self.room {
            self.posted += 1;
            team.journal().post(self.posted, posting);
        } else {
            self.unposted.push_back(posting);
        }
    }

    /// Posts and compares what it can, given the last whose kernel has `ended` here. Returns the
    /// last that has ended well.
    pub fn advance(&mut self, team: &Team, ended: u64) -> Result<u64, Trouble> {
        let finding = match self.post_and_compare(team, ended) {
            Ok(()) => None,
            Err(Difference { trouble, needs_inquest: true }) => Some(trouble),
            Err(Difference { trouble, .. }) => return Err(trouble),
        };
        let journal = team.journal();
        let mut good = ended.min(self.checked);
        if team.spans_islands() {
            // In this order: the last that is cleared is final once the next is disputed.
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

    /// A dispute is over the collective after the last checked one.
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
            let statement = statement
                .take()
                .unwrap_or_else(|| inquest::state(*call, std::iter::empty(), team.size()));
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
            // A failure's notice can be slower than the wrong data of an aborted kernel. So here
            // nothing counts until all ranks have said that theirs has ended by itself.
            journal.publish(Tally::Ended, ended);
            return self.relay.iter_mut().try_for_each(|relay| relay.advance(team));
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
        // Leaders that have had the chief's word may leave while it is still telling others.
        if self.relay.as_ref().is_some_and(|relay| relay.is_confirmed(collective)) {
            Ok(())
        } else {
            check_peers(team, collective)
        }
    }

    pub fn suspects(&self, team: &Team, collective: u64, silence: Duration) -> Suspects {
        let abroad = || match &self.relay {
            Some(relay) => relay.awaited(team, collective),
            None => {
                team.islands.get(team.own_island).map(|island| island.leader).into_iter().collect()
            }
        };
        local_suspects(team, collective, silence).unwrap_or_else(|| Suspects(abroad(), ""))
    }

    pub fn heap_bytes(&self) -> usize {
        self.unposted.capacity() * size_of::<Posting>()
            + self.unchecked.capacity() * size_of::<(Call, Vec<u8>)>()
    }
}
