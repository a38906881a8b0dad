//! The wait-for graph: following a long wait from rank to rank, to the ranks that block all others.
//!
//! A rank in a long wait records in its slot whom it waits for. Its local peers can read that, and
//! ranks on other nodes can ask. Each rank's *wait state* leads on to the next rank, up to one that
//! is waiting for nobody.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::handler::Link;
use super::messages::Control;
use super::testimony::Testimony;
use crate::op::Call;
use crate::os::{Backoff, Patience, lock};
use crate::transport::Standing;
use crate::transport::shm::{Host, Seat};
use crate::types::{ErrorKind, Ranks, encode};

/// How long a rank on another host may take to answer, and after how long its local peers are
/// asked.
const TIME_TO_ANSWER: Duration = Duration::from_secs(1);
const TIME_TO_ASK_AROUND: Duration = Duration::from_millis(200);

const MOST_NEIGHBOURS_ASKED: usize = 15;

pub(crate) struct Inquiry<'a> {
    link: &'a Link,
    seat: Seat,
    call: Call,
    key: String,
    /// A rank without a heartbeat for this long is stopped, and so waits for nobody.
    freshness: Duration,
    heard: BTreeMap<usize, Testimony>,
    /// The ranks on whose whole node nobody has answered.
    cut_off: BTreeSet<usize>,
}

impl<'a> Inquiry<'a> {
    pub fn new(link: &'a Link, seat: Seat, call: Call, timeout: Duration) -> Self {
        let freshness = (timeout / 3).clamp(5 * Patience::TICK, Duration::from_secs(2));
        Self {
            link,
            seat,
            call,
            key: seat.key(&link.host),
            freshness,
            heard: BTreeMap::new(),
            cut_off: BTreeSet::new(),
        }
    }

    /// The ranks that block the `awaited` ranks, and a text about them. `None` if all of them are
    /// waiting for each other in this context.
    pub fn follow(&mut self, awaited: &BTreeSet<usize>) -> Option<(Vec<usize>, String)> {
        let absent = self.ends(awaited, |testimony| testimony.here.clone());
        let first = *absent.first()?;
        // A rank that waits for this rank in another context cannot arrive, whoever else it waits
        // for. But this rank may have joined that operation, and be waiting there in turn.
        let start =
            match absent.iter().all(|rank| self.heard[rank].elsewhere.contains(&self.link.rank)) {
                true => Testimony::of(&self.link.host, self.link.rank, &self.key, self.freshness)
                    .elsewhere
                    .into_iter()
                    .collect(),
                false => absent.clone(),
            };
        let idle =
            self.ends(&start, |testimony| [&testimony.here[..], &testimony.elsewhere].concat());
        if idle.is_empty() || idle == absent {
            return Some(self.describe(&absent));
        }
        let (ranks, mut whom) = self.describe(&idle);
        let go_between = absent.difference(&idle).next().copied().unwrap_or(first);
        if !idle.contains(&go_between) {
            whom += &format!(", and so for rank {go_between} ({})", self.heard[&go_between].doing);
        }
        Some((ranks, whom))
    }

    /// After `follow`: an awaited rank in the graph that is held up by its GPU's issue order.
    pub fn find_gpu_order_wait(&self, awaited: &BTreeSet<usize>) -> Option<usize> {
        let own = Testimony::of(&self.link.host, self.link.rank, &self.key, self.freshness);
        let is_awaited = |rank: &usize| {
            let waits_for_it =
                |by: &Testimony| by.here.contains(rank) || by.elsewhere.contains(rank);
            awaited.contains(rank) || self.heard.values().any(waits_for_it)
        };
        let held_up = self.heard.values().chain([&own]).filter(|heard| heard.has_gpu_order_wait);
        held_up.map(|heard| heard.rank).find(is_awaited)
    }

    pub fn circle(&self, awaited: &BTreeSet<usize>) -> (Vec<usize>, String) {
        let (ranks, whom) = self.describe(awaited);
        (
            ranks,
            format!(
                "{whom}; the ranks are waiting for each other, and a group can send and receive at once"
            ),
        )
    }

    fn describe(&self, found: &BTreeSet<usize>) -> (Vec<usize>, String) {
        let beside =
            found.intersection(&self.cut_off).flat_map(|&rank| neighbours_of(self.link, rank));
        let ranks: Vec<_> =
            beside.chain(found.iter().copied()).collect::<BTreeSet<_>>().into_iter().collect();
        let whom = match found
            .first()
            .and_then(|first| self.heard.get(first))
            .filter(|heard| !heard.doing.is_empty())
        {
            None => Ranks(&ranks).to_string(),
            Some(Testimony { rank, doing, .. }) if ranks.len() > 1 => {
                format!("{} (rank {rank}: {doing})", Ranks(&ranks))
            }
            Some(Testimony { doing, .. }) => format!("{} ({doing})", Ranks(&ranks)),
        };
        (ranks, whom)
    }

    /// The ranks at which the paths from `start` end.
    fn ends(
        &mut self,
        start: &BTreeSet<usize>,
        next: impl Fn(&Testimony) -> Vec<usize>,
    ) -> BTreeSet<usize> {
        let (mut seen, mut ends) = (BTreeSet::from([self.link.rank]), BTreeSet::new());
        let mut front: Vec<_> = start.iter().copied().collect();
        loop {
            front.retain(|&rank| rank < self.link.world_size && seen.insert(rank));
            if front.is_empty() {
                return ends;
            }
            self.hear(&front);
            ends.extend(front.iter().filter(|rank| next(&self.heard[rank]).is_empty()));
            front = front.iter().flat_map(|rank| next(&self.heard[rank])).collect();
        }
    }

    fn hear(&mut self, ranks: &[usize]) {
        let link = self.link;
        let unheard = ranks.iter().filter(|rank| !self.heard.contains_key(rank));
        let (near, far): (Vec<_>, Vec<_>) =
            unheard.partition(|&&rank| link.host.index_of(rank).is_some());
        self.heard.extend(
            near.into_iter()
                .map(|rank| (rank, Testimony::of(&link.host, rank, &self.key, self.freshness))),
        );
        if far.is_empty() {
            return;
        }
        let question = link.handler.shared.open_question();
        let mut asked: Vec<_> = far.into_iter().map(|rank| (rank, rank)).collect();
        self.ask(question, &mut asked, 0, TIME_TO_ASK_AROUND);
        // A stopped rank cannot answer, but its local peers can read its slots.
        let silent: Vec<_> = asked.iter().map(|&(_, about)| about).collect();
        let around = |&about: &usize| {
            neighbours_of(link, about)
                .take(MOST_NEIGHBOURS_ASKED)
                .map(move |witness| (witness, about))
        };
        asked.extend(silent.iter().flat_map(around));
        self.ask(question, &mut asked, silent.len(), TIME_TO_ANSWER - TIME_TO_ASK_AROUND);
        lock(&link.handler.shared.answers).remove(&question);

        for rank in silent {
            if self.heard.contains_key(&rank) {
                continue;
            }
            // A local peer of it that is known to be dead shows that the host can be reached.
            let is_silent =
                |&(witness, _): &(usize, usize)| match link.connection(witness).standing() {
                    Standing::Unreachable(error) => error.kind() != ErrorKind::PeerLost,
                    standing => matches!(standing, Standing::Active),
                };
            if asked.iter().filter(|&&(_, about)| about == rank).all(is_silent) {
                self.cut_off.insert(rank);
            }
            let mut doing =
                format!("stopped or cut off: no answer from {}", link.connection(rank).address());
            if let Some(call) = collective_before(self.seat, &link.host, self.call) {
                doing += &format!("; it got at least as far as {}", call.numbered());
            }
            self.heard.insert(rank, Testimony { rank, doing, ..Testimony::default() });
        }
    }

    /// Sends a query for each pair (rank to ask, rank in question) after the first `earlier`.
    /// Leaves in `asked` the pairs that get no answer within `limit`.
    fn ask(
        &mut self,
        question: u64,
        asked: &mut Vec<(usize, usize)>,
        earlier: usize,
        limit: Duration,
    ) {
        let link = self.link;
        for &(witness, about) in &asked[earlier..] {
            let ask =
                Control::Ask { question, about, key: self.key.clone(), freshness: self.freshness };
            link.connection(witness).tell(&encode(&ask));
        }
        Backoff::until(limit, || {
            link.host.beat();
            asked.iter().for_each(|&(witness, _)| link.connection(witness).drain());
            for testimony in lock(&link.handler.shared.answers)
                .get_mut(&question)
                .into_iter()
                .flat_map(std::mem::take)
            {
                self.heard.entry(testimony.rank).or_insert(testimony);
            }
            asked.retain(|(_, about)| !self.heard.contains_key(about));
            asked.is_empty()
        });
    }
}

/// The local peers of a rank on another node.
fn neighbours_of(link: &Link, rank: usize) -> impl Iterator<Item = usize> {
    let peers =
        link.network.iter().filter(|network| !network.keeps_apart).map(|network| &network.peers);
    peers.flat_map(move |peers| {
        (0..peers.len())
            .filter(move |&other| other != rank && peers[other].host == peers[rank].host)
    })
}

/// This rank's collective before `call`, which all members have begun, if it is still on
/// record.
fn collective_before(seat: Seat, host: &Host, call: Call) -> Option<Call> {
    let is_it =
        |earlier: &Call| !earlier.is_message() && earlier.sequence.wrapping_add(1) == call.sequence;
    seat.slot(host).recorder.calls().into_iter().find(is_it)
}
