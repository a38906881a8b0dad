//! The membership agreement.
//!
//! Each rank has a list of the ranks that it would go on with, whose lowest is its *coordinator*. A
//! rank sends its view to its coordinator, and a coordinator to all on its list. Whoever gets a view
//! answers it, and drops from its list the ranks that the view lacks. Lists only shrink, so they
//! become equal, and the coordinator then decides. Nothing blocks on one peer, so the ranks need not
//! agree on the coordinator at first.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::contacts::Contacts;
use super::quorum::{Lineage, check_majority, next_number};
use crate::control::{Ballot, Endpoint, Membership, Stance, View};
use crate::op::Call;
use crate::os::{Deadline, DeadlineStatus, Timeout};
use crate::team::{Channel, Joining, Team};
use crate::transport::PeerStatus;
use crate::types::{
    Error, ErrorKind, Place, RankSet, Ranks, RemoteError, Result, digest, digest_of_text,
};

/// How long `recover` waits for a blamed rank.
const TIME_FOR_SUSPECTS: Duration = Duration::from_secs(5);

/// A rank that leaves tells this many of the lowest ranks, of which one will be the coordinator.
const MOST_TOLD: usize = 16;

/// What a rank brings to an agreement.
pub(crate) struct Proposal<'a> {
    /// Of the new context.
    pub key: &'a str,
    pub timeout: Timeout,
    /// The id and the members of the context that the rank comes from.
    pub parent: (u64, &'a RankSet),
    /// Those that it would go on with, itself included.
    pub ranks: RankSet,
    pub suspects: RankSet,
    /// With one, silent ranks are left out and the rest must be a majority. Without, they are an error.
    pub lineage: Option<&'a Lineage>,
}

/// Returns the survivors, of which this rank is one.
pub(crate) fn agree(endpoint: &Arc<Endpoint>, proposal: Proposal<'_>) -> Result<Membership> {
    let Proposal { key, mut timeout, parent: (parent, members), ranks, suspects, lineage } =
        proposal;
    if lineage.is_some() {
        timeout.duration = timeout.duration.max(TIME_FOR_SUSPECTS + Duration::from_secs(2));
    }
    // A team of one, in whose slot the other ranks can see whom this rank waits for.
    let name = format!("membership for {key:.48}");
    let (team, _) =
        Team::join(endpoint, Joining::new(&name, [endpoint.rank].into(), Place::Cpu, timeout))?;
    let scope = digest([digest_of_text(key), lineage.map_or(0, |lineage| lineage.id)]);
    let view = View {
        expected: ranks.clone(),
        ranks,
        suspects: suspects.without(endpoint.rank),
        gone: RankSet::default(),
        attested: RankSet::default(),
        history: lineage.map(Lineage::history),
    };
    let mut agreement = Agreement {
        channel: &team.channel,
        own: endpoint.rank,
        members,
        lineage,
        contacts: Contacts::new(endpoint, scope, parent, members.clone()),
        view,
        version: 0,
        heard: HashMap::new(),
        gone_on: RankSet::default(),
        deadline: Deadline::new(timeout),
        suspects_deadline: Deadline::new(TIME_FOR_SUSPECTS),
        rounds_waited: 0,
    };
    let outcome = agreement.run();
    agreement.contacts.record_outcome(
        outcome.as_ref().map_or_else(|_| RankSet::default(), |it| it.ranks.clone()),
    );
    team.channel.close();
    let membership = outcome?;
    lineage.map(|lineage| lineage.attempt(&endpoint.shm, &membership)).transpose()?;
    Ok(membership)
}

/// How an agreement ends for this rank.
enum End {
    /// This rank has decided, as the coordinator.
    Decided(Membership),
    Told(Membership),
    /// This rank is no member. The others may go on without it.
    Out(Error),
    /// The others on its list get the error too.
    Failed(Error),
}

struct Agreement<'a> {
    channel: &'a Channel,
    own: usize,
    /// Of the parent context.
    members: &'a RankSet,
    lineage: Option<&'a Lineage>,
    contacts: Contacts<'a>,
    view: View,
    /// Counts the changes of the view.
    version: u64,
    /// The views that are known to be for this agreement, by sender.
    heard: HashMap<usize, View>,
    /// Ranks that have made a context without this rank, which none of them expected to take part.
    gone_on: RankSet,
    deadline: Deadline,
    suspects_deadline: Deadline,
    /// How often the deadline has run out with no rank on the list to blame.
    rounds_waited: u32,
}

impl Agreement<'_> {
    fn run(&mut self) -> Result<Membership> {
        let end = loop {
            match self.step() {
                Ok(()) => self.contacts.await_ballots(&self.deadline),
                Err(end) => break end,
            }
        };
        let (contacts, list) = (&self.contacts, &self.view.ranks);
        let contacted = contacts.ranks().collect::<RankSet>().difference(&self.view.gone);
        match end {
            End::Decided(membership) => {
                let views = membership.ranks.ranks().filter_map(|rank| self.heard.get(&rank));
                let expected =
                    views.fold(self.view.expected.clone(), |all, view| all.union(&view.expected));
                let told = self.members.difference(&self.view.gone);
                contacts.finish(&told, list, |rank| match membership.clone() {
                    membership if membership.ranks.has(rank) => Stance::Decided(membership),
                    membership => Stance::Excluded { membership, is_expected: expected.has(rank) },
                });
                Ok(membership)
            }
            End::Told(membership) => {
                contacts.finish(&contacted, &RankSet::default(), |_| Stance::Done);
                Ok(membership)
            }
            End::Out(error) => {
                let lowest = list.difference(&self.gone_on).ranks().take(MOST_TOLD).collect();
                contacts.finish(&contacted.union(&lowest), &RankSet::default(), |_| Stance::Out);
                Err(error)
            }
            End::Failed(error) => {
                let report = RemoteError::of(&error, self.own, 0);
                contacts
                    .finish(&contacted, &RankSet::default(), |_| Stance::Failed(report.clone()));
                Err(error)
            }
        }
    }

    fn step(&mut self) -> Result<(), End> {
        let before = self.view.clone();
        // In this order: a rank's last ballot counts before its exit.
        let (gone, attested) = self.find_gone()?;
        let mut ballots = self.contacts.receive();
        // A view that has this rank in it may drop a rank whose view has not.
        ballots.sort_by_key(|(_, ballot)| match &ballot.stance {
            Stance::Decided(_) => 0,
            Stance::Open(view) if view.ranks.has(self.own) => 1,
            _ => 2,
        });
        let mut to_answer = Vec::new();
        for (sender, ballot) in ballots {
            self.take(sender, &ballot)?;
            if matches!(ballot.stance, Stance::Open(_)) && self.view.expected.has(sender) {
                to_answer.push(sender);
            }
        }
        self.note_gone(&gone, &attested);
        if self.view.ranks != before.ranks {
            self.deadline.restart();
            self.rounds_waited = 0;
        }
        let awaited = self.awaited();
        if awaited.is_empty() {
            return Err(self.decide());
        }
        self.check_deadlines(&awaited)?;

        self.version += u64::from(self.view != before);
        let recipients: RankSet =
            self.recipients().chain(to_answer).chain(self.contacts.ranks()).collect();
        for rank in recipients.without(self.own).difference(&self.view.gone).ranks() {
            self.contacts.update(rank, &self.view, self.version);
        }
        Ok(())
    }

    fn is_coordinator(&self) -> bool {
        self.view.ranks[0] == self.own
    }

    fn is_silent_suspect(&self, rank: usize) -> bool {
        self.view.suspects.has(rank) && !self.heard.contains_key(&rank)
    }

    /// Any suspect up to the first other rank may turn out to be the coordinator.
    fn recipients(&self) -> impl Iterator<Item = usize> {
        let suspects = self.view.ranks.ranks().take_while(|&rank| self.is_silent_suspect(rank));
        let count = if self.is_coordinator() { usize::MAX } else { suspects.count() + 1 };
        self.view.ranks.ranks().take(count)
    }

    fn awaited(&self) -> Vec<usize> {
        if !self.is_coordinator() {
            let suspects: Vec<_> =
                self.view.ranks.ranks().take_while(|&rank| self.is_silent_suspect(rank)).collect();
            return if suspects.is_empty() { vec![self.view.ranks[0]] } else { suspects };
        }
        let agrees = |rank| self.heard.get(&rank).is_some_and(|view| view.ranks == self.view.ranks);
        self.view.ranks.ranks().skip(1).filter(|&rank| !agrees(rank)).collect()
    }

    fn take(&mut self, sender: usize, ballot: &Ballot) -> Result<(), End> {
        let is_current = ballot.echo == self.contacts.attempt && self.view.ranks.has(sender);
        let is_related = self.lineage.is_some() || ballot.parent == self.contacts.parent;
        let is_fresh = !self.contacts.may_be_stale(sender, ballot);
        match &ballot.stance {
            Stance::Open(theirs) if is_current => return self.merge(sender, theirs),
            Stance::Decided(membership) if is_current && membership.ranks.has(self.own) => {
                return Err(End::Told(membership.clone()));
            }
            Stance::Failed(report) if is_current => return Err(End::Failed(report.to_error())),
            Stance::Out if is_related && is_fresh => {
                self.view.ranks = self.view.ranks.without(sender)
            }
            Stance::Excluded { membership, is_expected }
                if is_related && self.is_later(membership) =>
            {
                let needed = membership.ranks.intersection(&self.view.ranks);
                self.gone_on = self.gone_on.union(&needed);
                if !needed.is_empty() && (*is_expected && is_fresh || self.lineage.is_some()) {
                    return Err(self.excluded());
                }
            }
            _ => {}
        }
        // Whatever the sender has said before is outdated.
        self.heard.remove(&sender);
        Ok(())
    }

    fn is_later(&self, membership: &Membership) -> bool {
        self.view
            .history
            .as_ref()
            .is_none_or(|history| membership.number > history.confirmed.number)
    }

    fn merge(&mut self, sender: usize, theirs: &View) -> Result<(), End> {
        if self.gone_on.has(sender) {
            self.gone_on = RankSet::default();
        }
        if !theirs.ranks.has(self.own) {
            return Err(self.excluded());
        }
        if self.heard.insert(sender, theirs.clone()).is_none() {
            self.deadline.restart();
            self.suspects_deadline.restart();
        }
        self.view.ranks = self.view.ranks.intersection(&theirs.ranks);
        self.view.suspects = self.view.suspects.union(&theirs.suspects).without(self.own);
        self.note_gone(&theirs.gone, &theirs.attested);
        Ok(())
    }

    fn excluded(&self) -> End {
        let message = format!("other survivors have excluded this rank, {}", self.own);
        End::Out(Error::blaming(ErrorKind::Mismatch, vec![self.own], message))
    }

    /// The parent's members that seem to have exited, and those for which this rank can attest that.
    fn find_gone(&self) -> Result<(RankSet, RankSet), End> {
        let (endpoint, mut gone, mut attested) = (&self.channel.endpoint, Vec::new(), Vec::new());
        endpoint.shm.refresh_deaths();
        for rank in self.members.without(self.own).ranks() {
            if let Some(index) = endpoint.shm.index_of(rank) {
                if endpoint.shm.has_gone(index) {
                    gone.push(rank);
                    let can_attest = |lineage: &Lineage| lineage.can_attest(&endpoint.shm, index);
                    attested.extend(self.lineage.is_some_and(can_attest).then_some(rank));
                }
            } else if let Some(connection) = endpoint.connection_in_use(rank) {
                gone.extend(&connection.handler.dead_local_peers);
                match connection.status() {
                    // `recover` goes on without a rank at whose address something else answers.
                    PeerStatus::Unreachable(error)
                        if error.kind() != ErrorKind::PeerLost
                            && (self.lineage.is_none() || error.ranks() != [rank]) =>
                    {
                        if self.view.ranks.has(rank) {
                            return Err(End::Failed(error));
                        }
                    }
                    PeerStatus::Active => {}
                    _ => gone.push(rank),
                }
            }
        }
        Ok((gone.into_iter().collect(), attested.into_iter().collect()))
    }

    fn note_gone(&mut self, gone: &RankSet, attested: &RankSet) {
        self.view.gone = self.view.gone.union(gone).without(self.own);
        self.view.attested = self.view.attested.union(attested);
        self.view.ranks = self.view.ranks.difference(&self.view.gone);
    }

    fn decide(&self) -> End {
        if !self.gone_on.is_empty() {
            return self.excluded();
        }
        let ranks = self.view.ranks.clone();
        let views = ranks.ranks().filter_map(|rank| self.heard.get(&rank)).chain([&self.view]);
        let histories: Vec<_> = views.filter_map(|view| view.history.as_ref()).collect();
        match next_number(&ranks, &histories, &self.view.attested) {
            Ok(number) => End::Decided(Membership { number, ranks }),
            Err(error) => End::Failed(error),
        }
    }

    /// Whether there are unblamed ranks on other hosts, and none has been heard. The suspects may then
    /// be well, and this rank's own link down.
    fn may_be_cut_off(&self) -> bool {
        let mut remote = self
            .view
            .ranks
            .ranks()
            .filter(|&rank| self.channel.endpoint.shm.index_of(rank).is_none());
        remote.clone().any(|rank| !self.view.suspects.has(rank))
            && !remote.any(|rank| self.heard.contains_key(&rank))
    }

    fn check_deadlines(&mut self, awaited: &[usize]) -> Result<(), End> {
        if self.suspects_deadline.poll() == DeadlineStatus::GiveUp && !self.may_be_cut_off() {
            let silent: RankSet =
                awaited.iter().copied().filter(|&rank| self.is_silent_suspect(rank)).collect();
            if !silent.is_empty() {
                return self.drop_silent(&silent);
            }
        }
        let checked =
            self.channel.check_deadline(Call::CREATE, &mut self.deadline, awaited.iter().copied());
        let Err(error) = checked else { return Ok(()) };
        if !self.gone_on.is_empty() {
            return Err(self.excluded());
        } else if self.lineage.is_none() {
            return Err(End::Failed(error));
        }
        let is_absent = |rank: &usize| {
            *rank != self.own && (awaited.contains(rank) || !self.heard.contains_key(rank))
        };
        let blamed: RankSet = error.ranks().iter().copied().filter(is_absent).collect();
        let blamed = blamed.intersection(&self.view.ranks);
        // A rank that waits elsewhere gets the time to fail there. The coordinator gives up first.
        self.rounds_waited += 1;
        self.deadline.restart();
        if !blamed.is_empty() && !error.is_deadlock() {
            self.drop_silent(&blamed)
        } else if self.rounds_waited > if self.is_coordinator() { 1 } else { 3 } {
            self.drop_silent(&awaited.iter().copied().collect())
        } else {
            Ok(())
        }
    }

    /// A rank that is cut off must not pass its list on: if its link came back, that list would
    /// exclude the majority.
    fn drop_silent(&mut self, silent: &RankSet) -> Result<(), End> {
        let rest = self.view.ranks.difference(silent);
        if let Some(history) = &self.view.history {
            check_majority(&rest, &history.confirmed, &self.view.gone).map_err(|error| {
                End::Out(error.with_remark(format_args!("; {} did not answer", Ranks(silent))))
            })?;
        }
        self.view.ranks = rest;
        self.deadline.restart();
        self.rounds_waited = 0;
        Ok(())
    }
}
