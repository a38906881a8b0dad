//! The wait-for graph: following a long wait from rank to rank, to the ranks that block all others.
//!
//! A rank in a long wait records in its slot whom it waits for. Its local peers can read that, and
//! ranks on other nodes can ask. Each rank's *wait state* leads on to the next rank, up to one that
//! is waiting for nobody.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use super::handler::Endpoint;
use super::messages::Control;
use super::wait_state::WaitState;
use crate::op::Call;
use crate::os::{Backoff, Deadline, DeadlineStatus, lock};
use crate::transport::shm::{Movement, SharedMemory, SlotHandle};
use crate::transport::{NETWORK_SETTINGS, PeerStatus};
use crate::types::{ErrorKind, Ranks, encode};

/// How long a rank on another host may take to answer, and after how long its local peers are
/// asked.
const TIME_TO_ANSWER: Duration = Duration::from_secs(1);
const TIME_TO_ASK_AROUND: Duration = Duration::from_millis(200);

const MOST_LOCAL_PEERS_ASKED: usize = 15;

/// More than the queries, which a stopped rank's kernel acknowledges too.
const SIGN_OF_LIFE_BYTES: u64 = 4 << 10;

pub(crate) struct WaitForGraph<'a> {
    endpoint: &'a Endpoint,
    handle: SlotHandle,
    call: Call,
    key: String,
    /// A rank without a heartbeat for this long is stopped, and so waits for nobody.
    freshness: Duration,
    heard: BTreeMap<usize, WaitState>,
    /// The ranks on whose whole node nobody has answered.
    cut_off: BTreeSet<usize>,
    /// `follow` has found only ranks that wait for each other.
    pub has_found_cycle: bool,
}

impl<'a> WaitForGraph<'a> {
    pub fn new(endpoint: &'a Endpoint, handle: SlotHandle, call: Call, timeout: Duration) -> Self {
        let freshness = (timeout / 3).clamp(5 * Deadline::TICK, Duration::from_secs(2));
        Self {
            endpoint,
            handle,
            call,
            key: handle.key(&endpoint.shm),
            freshness,
            heard: BTreeMap::new(),
            cut_off: BTreeSet::new(),
            has_found_cycle: false,
        }
    }

    /// If the `awaited` ranks are only held up by a slow transfer, how long ago its bytes last moved.
    ///
    /// A rank could go on with other transfers for ever. So unless a transfer is part of this
    /// context's collectives, it counts only if it began before the deadline first ran out.
    pub fn latest_movement(
        &mut self,
        awaited: &BTreeSet<usize>,
        deadline: &Deadline,
    ) -> Option<Duration> {
        let next = |state: &WaitState| {
            if state.here.is_empty() { &state.elsewhere } else { &state.here }.clone()
        };
        // While this context is being created, a collective under its key is another context's.
        let is_creating = self.call == Call::CREATE;
        let counts = |movement: &Movement| {
            movement.idle < deadline.waited() / 2
                && movement.age >= deadline.overtime()
                && !(is_creating && movement.age == Duration::MAX)
        };
        let idle_of =
            |state: &WaitState| state.movement.filter(counts).map(|movement| movement.idle);
        let ends = self.ends(awaited, next);
        let are_ends_moving = ends.iter().all(|rank| idle_of(&self.heard[rank]).is_some());
        self.heard.values().filter_map(idle_of).min().filter(|_| are_ends_moving)
    }

    /// The ranks that block the `awaited` ranks, and a text about them. `None` if all of them are
    /// waiting for each other in this context.
    pub fn follow(&mut self, awaited: &BTreeSet<usize>) -> Option<(Vec<usize>, String)> {
        let absent = self.ends(awaited, |state| state.here.clone());
        self.has_found_cycle = absent.is_empty() && !awaited.is_empty();
        let first = *absent.first()?;
        // A rank that waits for this rank in another context cannot arrive, whoever else it waits
        // for. But this rank may have joined that operation, and be waiting there in turn.
        let start = match absent
            .iter()
            .all(|rank| self.heard[rank].elsewhere.contains(&self.endpoint.rank))
        {
            true => {
                WaitState::of(&self.endpoint.shm, self.endpoint.rank, &self.key, self.freshness)
                    .elsewhere
                    .into_iter()
                    .collect()
            }
            false => absent.clone(),
        };
        let idle = self.ends(&start, |state| [&state.here[..], &state.elsewhere].concat());
        self.has_found_cycle = idle.is_empty();
        if idle.is_empty() || idle == absent {
            return Some(self.describe(&absent));
        }
        let (ranks, mut whom) = self.describe(&idle);
        let intermediary = absent.difference(&idle).next().copied().unwrap_or(first);
        if !idle.contains(&intermediary) {
            whom +=
                &format!(", and so for rank {intermediary} ({})", self.heard[&intermediary].doing);
        }
        Some((ranks, whom))
    }

    /// After `follow`: an awaited rank in the graph that is held up by its GPU's issue order.
    pub fn find_gpu_order_wait(&self, awaited: &BTreeSet<usize>) -> Option<usize> {
        let own = WaitState::of(&self.endpoint.shm, self.endpoint.rank, &self.key, self.freshness);
        let is_awaited = |rank: &usize| {
            let waits_for_it =
                |by: &WaitState| by.here.contains(rank) || by.elsewhere.contains(rank);
            awaited.contains(rank) || self.heard.values().any(waits_for_it)
        };
        let held_up = self.heard.values().chain([&own]).filter(|heard| heard.has_gpu_order_wait);
        held_up.map(|heard| heard.rank).find(is_awaited)
    }

    pub fn circle(&self, awaited: &BTreeSet<usize>) -> (Vec<usize>, String) {
        let (ranks, whom) = self.describe(awaited);
        // A rank that is still in its library's start waits for the other nodes' leaders, whatever they do.
        let hint = match self.call {
            Call::CREATE => " or, on devices, for NCCL or BKCL to start",
            _ => ", and a group can send and receive at once",
        };
        (ranks, format!("{whom}; the ranks are waiting for each other{hint}"))
    }

    fn describe(&self, found: &BTreeSet<usize>) -> (Vec<usize>, String) {
        let beside =
            found.intersection(&self.cut_off).flat_map(|&rank| local_peers_of(self.endpoint, rank));
        let ranks: Vec<_> =
            beside.chain(found.iter().copied()).collect::<BTreeSet<_>>().into_iter().collect();
        let whom = match found
            .first()
            .and_then(|first| self.heard.get(first))
            .filter(|heard| !heard.doing.is_empty())
        {
            None => Ranks(&ranks).to_string(),
            Some(WaitState { rank, doing, .. }) if ranks.len() > 1 => {
                format!("{} (rank {rank}: {doing})", Ranks(&ranks))
            }
            Some(WaitState { doing, .. }) => format!("{} ({doing})", Ranks(&ranks)),
        };
        (ranks, whom)
    }

    /// The ranks at which the paths from `start` end.
    fn ends(
        &mut self,
        start: &BTreeSet<usize>,
        next: impl Fn(&WaitState) -> Vec<usize>,
    ) -> BTreeSet<usize> {
        let (mut seen, mut ends) = (BTreeSet::from([self.endpoint.rank]), BTreeSet::new());
        let mut front: Vec<_> = start.iter().copied().collect();
        loop {
            front.retain(|&rank| rank < self.endpoint.world_size && seen.insert(rank));
            if front.is_empty() {
                return ends;
            }
            self.hear(&front);
            ends.extend(front.iter().filter(|rank| next(&self.heard[rank]).is_empty()));
            front = front.iter().flat_map(|rank| next(&self.heard[rank])).collect();
        }
    }

    fn hear(&mut self, ranks: &[usize]) {
        let endpoint = self.endpoint;
        let unheard = ranks.iter().filter(|rank| !self.heard.contains_key(rank));
        let (near, far): (Vec<_>, Vec<_>) =
            unheard.partition(|&&rank| endpoint.shm.index_of(rank).is_some());
        self.heard.extend(
            near.into_iter()
                .map(|rank| (rank, WaitState::of(&endpoint.shm, rank, &self.key, self.freshness))),
        );
        if far.is_empty() {
            return;
        }
        let question = endpoint.handler.shared.open_question();
        let mut asked: Vec<_> = far.into_iter().map(|rank| (rank, rank)).collect();
        self.ask(question, &mut asked, 0, TIME_TO_ASK_AROUND);
        // A stopped rank cannot answer, but its local peers can read its slots.
        let silent: Vec<_> = asked.iter().map(|&(_, about)| about).collect();
        let around = |&about: &usize| {
            local_peers_of(endpoint, about)
                .take(MOST_LOCAL_PEERS_ASKED)
                .map(move |reporter| (reporter, about))
        };
        asked.extend(silent.iter().flat_map(around));
        self.ask(question, &mut asked, silent.len(), TIME_TO_ANSWER - TIME_TO_ASK_AROUND);
        lock(&endpoint.handler.shared.answers).remove(&question);

        for rank in silent {
            if self.heard.contains_key(&rank) {
                continue;
            }
            // A local peer of it that is known to be dead shows that the host can be reached.
            let is_silent =
                |&(reporter, _): &(usize, usize)| match endpoint.connection(reporter).status() {
                    PeerStatus::Unreachable(error) => error.kind() != ErrorKind::PeerLost,
                    status => matches!(status, PeerStatus::Active),
                };
            if asked.iter().filter(|&&(_, about)| about == rank).all(is_silent) {
                self.cut_off.insert(rank);
            }
            let mut connection = endpoint.connection(rank);
            let mut doing = match connection.dial_account.clone() {
                Some(account) => format!("stopped or cut off: {account}; {NETWORK_SETTINGS}"),
                None => format!("stopped or cut off: no answer from {}", connection.address()),
            };
            drop(connection);
            if let Some(call) = collective_before(self.handle, &endpoint.shm, self.call) {
                doing += &format!("; it got at least as far as {}", call.numbered());
            }
            self.heard.insert(rank, WaitState { rank, doing, ..WaitState::default() });
        }
    }

    /// Sends a query for each pair (rank to ask, rank in question) after the first `earlier`.
    /// Leaves in `asked` the pairs that get no answer within `limit`. On a slow link the query and its
    /// answer wait behind other data, so the time counts only while that does not move.
    fn ask(
        &mut self,
        question: u64,
        asked: &mut Vec<(usize, usize)>,
        earlier: usize,
        limit: Duration,
    ) {
        let endpoint = self.endpoint;
        for &(reporter, about) in &asked[earlier..] {
            let ask =
                Control::Ask { question, about, key: self.key.clone(), freshness: self.freshness };
            endpoint.connection(reporter).send_control(&encode(&ask));
        }
        let mut traffic = HashMap::new();
        let (mut backoff, mut deadline) = (Backoff::default(), Deadline::new(limit));
        while !asked.is_empty() && deadline.poll() != DeadlineStatus::GiveUp {
            backoff.pause();
            endpoint.shm.heartbeat();
            for &(reporter, _) in asked.iter() {
                let mut connection = endpoint.connection(reporter);
                connection.drain();
                let now = connection.socket().map_or(0, |socket| socket.traffic());
                let before = *traffic.entry(reporter).or_insert(now);
                if now >= before + SIGN_OF_LIFE_BYTES {
                    traffic.insert(reporter, now);
                    deadline.restart();
                }
            }
            for state in lock(&endpoint.handler.shared.answers)
                .get_mut(&question)
                .into_iter()
                .flat_map(std::mem::take)
            {
                self.heard.entry(state.rank).or_insert(state);
            }
            asked.retain(|(_, about)| !self.heard.contains_key(about));
        }
    }
}

/// The local peers of a rank on another node.
fn local_peers_of(endpoint: &Endpoint, rank: usize) -> impl Iterator<Item = usize> {
    let peers = endpoint
        .network
        .iter()
        .filter(|network| !network.is_tcp_only)
        .map(|network| &network.peers);
    peers.flat_map(move |peers| {
        (0..peers.len())
            .filter(move |&other| other != rank && peers[other].host == peers[rank].host)
    })
}

/// This rank's collective before `call`, which all members have begun, if it is still on
/// record.
fn collective_before(handle: SlotHandle, shm: &SharedMemory, call: Call) -> Option<Call> {
    let is_it =
        |earlier: &Call| !earlier.is_message() && earlier.sequence.wrapping_add(1) == call.sequence;
    handle.slot(shm).recorder.calls().into_iter().find(is_it)
}
