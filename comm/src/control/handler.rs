//! Acting on control messages, and telling other nodes of a context's failure or end.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::ballot::BallotBox;
use super::messages::{Control, Invitation};
use super::wait_state::WaitState;
use crate::os::{Timeout, lock};
use crate::transport::mux::{Action, Connection, ControlHandler};
use crate::transport::shm::{SharedMemory, SlotHandle};
use crate::transport::tcp::Network;
use crate::transport::{PeerStatus, Transport};
use crate::types::{ErrorKind, RemoteError, encode};

const FAILURES_KEPT: usize = 16;
/// The most invitations that are kept, from all ranks together.
const MAX_INVITATIONS: usize = 16_384;

/// A rank's transport, with the control plane's handler on each connection.
pub(crate) type Endpoint = Transport<Handler>;

pub(crate) fn new_endpoint(shm: SharedMemory, network: Option<Network>) -> Arc<Endpoint> {
    let shm = Arc::new(shm);
    let handler = Handler {
        shm: shm.clone(),
        shared: Arc::default(),
        endings: HashMap::new(),
        first_loss: None,
        dead_local_peers: Vec::new(),
    };
    Arc::new(Endpoint::with_handler(shm, network, handler))
}

/// What one peer has said.
#[derive(Clone)]
pub(crate) struct Handler {
    shm: Arc<SharedMemory>,
    pub shared: Arc<ControlState>,
    /// The open contexts that the peer has left, with its error if it has failed there.
    endings: HashMap<u64, Option<RemoteError>>,
    pub first_loss: Option<usize>,
    /// The peer's local peers whose death it has reported.
    pub dead_local_peers: Vec<usize>,
}

/// What the handlers of a rank's connections share.
#[derive(Default)]
pub(crate) struct ControlState {
    /// The open contexts by id, with the failure of those that have failed.
    contexts: Mutex<HashMap<u64, Option<RemoteError>>>,
    /// The failures of the last few closed contexts, for peers that ask only now.
    last_failures: Mutex<VecDeque<(u64, RemoteError)>>,
    /// With the rank that sent each.
    pub invitations: Mutex<Vec<(usize, Invitation)>>,
    pub(super) answers: Mutex<HashMap<u64, Vec<WaitState>>>,
    questions: AtomicU64,
    pub ballots: Mutex<BallotBox>,
}

impl ControlState {
    /// Must come before any member can send in the context. Frames for other ids are dropped.
    pub fn open(&self, context: u64) {
        lock(&self.contexts).insert(context, None);
    }

    /// The number of a new question, whose answers are kept until it is removed from `answers`.
    pub(super) fn open_question(&self) -> u64 {
        let question = self.questions.fetch_add(1, Relaxed);
        lock(&self.answers).insert(question, Vec::new());
        question
    }

    fn has_invitation(&self, context: u64) -> bool {
        lock(&self.invitations).iter().any(|(_, filed)| filed.context == context)
    }

    fn file_invitation(&self, sender: usize, invitation: Invitation) {
        let mut invitations = lock(&self.invitations);
        invitations.retain(|(other, filed)| (*other, &filed.key) != (sender, &invitation.key));
        if invitations.len() == MAX_INVITATIONS {
            invitations.remove(0);
        }
        invitations.push((sender, invitation));
    }

    /// A rank that comes late still learns of a mismatch or a loss. After a timeout the sender may
    /// try again, so then the invitation is simply gone.
    fn withdraw_invitation(&self, sender: usize, context: u64, report: &Option<RemoteError>) {
        lock(&self.invitations).retain_mut(|(other, filed)| {
            if (*other, filed.context) != (sender, context) {
                return true;
            }
            filed.withdrawn = report.clone().or(filed.withdrawn.take());
            filed.withdrawn.as_ref().is_some_and(|report| report.kind != ErrorKind::Timeout)
        });
    }
}

impl ControlHandler for Handler {
    fn on_frame(&mut self, peer: usize, frame: &[u8]) -> Action {
        let Some(message) = Control::decode(frame) else { return Action::Disconnect };
        match message {
            Control::Invite(invitation) => self.shared.file_invitation(peer, invitation),
            Control::Notice { context, report } => {
                self.shared.withdraw_invitation(peer, context, &report);
                if let Some(RemoteError { kind: ErrorKind::PeerLost, culprits, .. }) = &report {
                    self.first_loss =
                        self.first_loss.or(culprits.first().copied().filter(|&lost| lost != peer));
                }
                if !lock(&self.shared.contexts).contains_key(&context) {
                    self.endings.remove(&context);
                    return Action::CloseStreams(context);
                }
                self.endings.entry(context).or_insert(report);
            }
            Control::Death { rank } if self.dead_local_peers.contains(&rank) => {}
            Control::Death { rank } => self.dead_local_peers.push(rank),
            Control::Ballot(ballot) => lock(&self.shared.ballots).file(peer, *ballot),
            Control::Ask { question, about, key, freshness } => {
                let mut found =
                    WaitState::starting_at(&self.shm, about, &key, freshness).into_iter();
                let states = Box::new(std::array::from_fn(|_| found.next()));
                return Action::Reply(encode(&Control::Answer { question, states }));
            }
            Control::Answer { question, states } => {
                if let Some(answers) = lock(&self.shared.answers).get_mut(&question) {
                    answers.extend(states.into_iter().flatten());
                }
            }
        }
        Action::Nothing
    }

    /// A peer that sends in a context that has failed or is closed is told so.
    fn on_new_stream(&self, context: u64) -> (bool, Option<Vec<u8>>) {
        // In this order: an invitation goes only once its context is open.
        let is_invited = self.shared.has_invitation(context);
        let state =
            lock(&self.shared.contexts).get(&context).cloned().or(is_invited.then_some(None));
        let is_open = state.is_some();
        let report = match state {
            Some(None) => return (true, None),
            Some(failure) => failure,
            None => lock(&self.shared.last_failures)
                .iter()
                .find(|(id, _)| *id == context)
                .map(|(_, report)| report.clone()),
        };
        (is_open, Some(encode(&Control::Notice { context, report })))
    }

    fn open_contexts(&self) -> Vec<u64> {
        lock(&self.shared.contexts).keys().copied().collect()
    }

    /// A rank that had failed may only have been waiting for its leader, so it is not blamed.
    fn death_notice(&self, rank: usize) -> Option<Vec<u8>> {
        let mut handles = SlotHandle::all_of(&self.shm, self.shm.index_of(rank)?);
        let had_failed = handles.any(|(handle, _)| handle.slot(&self.shm).has_report());
        (!had_failed).then(|| encode(&Control::Death { rank }))
    }
}

/// The status in `context` of a rank on another node, as of the last read.
pub(crate) fn status_in(connection: &Connection<Handler>, context: Option<u64>) -> PeerStatus {
    match context.and_then(|context| connection.handler.endings.get(&context)) {
        Some(Some(report)) => PeerStatus::Failed(report.clone()),
        Some(None) => PeerStatus::Left,
        None => {
            context.map_or_else(|| connection.status(), |context| connection.status_in(context))
        }
    }
}

/// Drops all that the connection has of a context. Returns whether the peer may be waiting in it.
pub(crate) fn forget_context(connection: &mut Connection<Handler>, context: u64) -> bool {
    let had_streams = connection.close_streams(context);
    connection.handler.endings.remove(&context).is_none() && had_streams
}

/// Tells all connected ranks on other nodes. The rest hear of it when they send.
pub(crate) fn fail_context(endpoint: &Endpoint, context: u64, report: &RemoteError) {
    lock(&endpoint.handler.shared.contexts).insert(context, Some(report.clone()));
    let notice = encode(&Control::Notice { context, report: Some(report.clone()) });
    endpoint.connections().for_each(|mut connection| connection.send_control_if_connected(&notice));
    if report.kind == ErrorKind::Timeout {
        let culprits = report.culprits.iter().filter(|&&rank| rank < endpoint.world_size);
        let remote = culprits.filter(|&&rank| endpoint.shm.index_of(rank).is_none());
        for mut connection in remote.filter_map(|&rank| endpoint.connection_in_use(rank)) {
            connection.waive_owed();
        }
    }
}

/// Unless the context has failed, its data is still owed to the peers, for as long as `timeout`.
pub(crate) fn close_context(endpoint: &Endpoint, context: u64, timeout: Timeout) {
    let shared = &endpoint.handler.shared;
    let mut contexts = lock(&shared.contexts);
    let failure = contexts.remove(&context).flatten();
    let has_failed = failure.is_some();
    if let Some(report) = failure.filter(|_| endpoint.network.is_some()) {
        let mut last = lock(&shared.last_failures);
        last.truncate(FAILURES_KEPT - 1);
        last.push_front((context, report));
    }
    drop(contexts);
    for mut connection in endpoint.connections() {
        if !has_failed {
            connection.owe(context, timeout);
        }
        if forget_context(&mut connection, context) && !has_failed {
            connection
                .send_control_if_connected(&encode(&Control::Notice { context, report: None }));
        }
    }
}
