//! Sending and receiving one agreement's ballots.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use crate::control::{Ballot, Control, Endpoint, Stance, View};
use crate::os::{Backoff, Deadline, lock};
use crate::types::{RankSet, encode};

/// For a local peer's ring to take a last ballot.
const TIME_TO_FLUSH: Duration = Duration::from_secs(2);

/// What an open ballot has depended on.
#[derive(PartialEq, Eq)]
struct Sent {
    version: u64,
    echo: u64,
    /// A ballot may be lost when a connection breaks.
    generation: u32,
}

pub(super) struct Contacts<'a> {
    endpoint: &'a Endpoint,
    scope: u64,
    pub parent: u64,
    pub attempt: u64,
    /// The ranks whose ballots count.
    candidates: RankSet,
    /// How many ballots had arrived at the last `receive`.
    received: u64,
    /// The survivors of this rank's last agreement from the same parent, if it has had one.
    last_outcome: Option<RankSet>,
    /// The attempt of each rank whose ballot is open.
    echoes: HashMap<usize, u64>,
    sent: BTreeMap<usize, Sent>,
}

impl<'a> Contacts<'a> {
    pub fn new(endpoint: &'a Endpoint, scope: u64, parent: u64, candidates: RankSet) -> Self {
        let mut ballots = lock(&endpoint.handler.shared.ballots);
        let (attempt, last_outcome) =
            (ballots.next_attempt(), ballots.last_outcome([scope, parent]));
        let (echoes, sent) = Default::default();
        Self {
            endpoint,
            scope,
            parent,
            attempt,
            candidates,
            received: 0,
            last_outcome,
            echoes,
            sent,
        }
    }

    /// The ranks that this rank has sent its view to.
    pub fn ranks(&self) -> impl Iterator<Item = usize> {
        self.sent.keys().copied()
    }

    /// Returns whether a ballot has arrived since the last `receive`.
    fn read_connections(&self) -> bool {
        let others = self.candidates.ranks().filter(|&rank| rank != self.endpoint.rank);
        others
            .filter_map(|rank| self.endpoint.connection_in_use(rank))
            .for_each(|mut it| it.drain());
        lock(&self.endpoint.handler.shared.ballots).arrived != self.received
    }

    /// The ballots that are new since the last call, with their senders.
    pub fn receive(&mut self) -> Vec<(usize, Arc<Ballot>)> {
        self.read_connections();
        let ballots = lock(&self.endpoint.handler.shared.ballots);
        let new = ballots.since(self.scope, std::mem::replace(&mut self.received, ballots.arrived));
        for (sender, ballot) in &new {
            let is_open = matches!(ballot.stance, Stance::Open(_));
            self.echoes.insert(*sender, if is_open { ballot.attempt } else { 0 });
        }
        new
    }

    /// Whether a sender's last ballot may be left over from this rank's previous agreement. Those
    /// that went on with this rank had said all by then.
    pub fn may_be_stale(&self, sender: usize, ballot: &Ballot) -> bool {
        match ballot.echo {
            0 => self.last_outcome.as_ref().is_some_and(|survivors| !survivors.has(sender)),
            echo => echo != self.attempt,
        }
    }

    pub fn record_outcome(&self, survivors: RankSet) {
        lock(&self.endpoint.handler.shared.ballots)
            .record_outcome([self.scope, self.parent], survivors);
    }

    pub fn await_ballots(&self, deadline: &Deadline) {
        self.endpoint.await_news(|| self.read_connections(), self.endpoint.shm.tick(deadline));
    }

    /// Sends the view, unless `rank` has this `version` of it.
    pub fn update(&mut self, rank: usize, view: &View, version: u64) {
        let generation = self.endpoint.connection(rank).generation().max(1);
        let sent = Sent { version, echo: self.echo(rank), generation };
        if self.sent.get(&rank) != Some(&sent) {
            self.send(rank, Stance::Open(Box::new(view.clone())));
            self.sent.insert(rank, sent);
        }
    }

    fn echo(&self, rank: usize) -> u64 {
        self.echoes.get(&rank).copied().unwrap_or(0)
    }

    fn send(&self, rank: usize, stance: Stance) {
        let Self { scope, parent, attempt, .. } = *self;
        let ballot = Ballot { scope, parent, attempt, echo: self.echo(rank), stance };
        self.endpoint
            .connection(rank)
            .send_long_control(&encode(&Control::Ballot(Box::new(ballot))));
    }

    /// Ends the agreement with a last ballot for each of `ranks`. It waits a little for those that
    /// are `needed` to get theirs.
    pub fn finish(&self, ranks: &RankSet, needed: &RankSet, stance_for: impl Fn(usize) -> Stance) {
        let own = self.endpoint.rank;
        ranks.without(own).ranks().for_each(|rank| self.send(rank, stance_for(rank)));
        let needed = needed.intersection(ranks).without(own);
        Backoff::until(TIME_TO_FLUSH, || {
            needed.ranks().all(|rank| self.endpoint.connection(rank).flush_long_control())
        });
        lock(&self.endpoint.handler.shared.ballots).clear(self.scope, self.received);
    }
}
