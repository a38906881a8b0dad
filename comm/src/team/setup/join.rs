//! Creating a team.
//!
//! The members on each node first find each other. Between nodes, the coordinator invites the other
//! leaders under the key, with the init signature and the id for the context's byte streams. Each
//! leader answers once its node has opened the streams, and the coordinator then tells all to go. A
//! leader that is not invited soon sends a *join request* with its own init signature, since the
//! coordinator's rank list may not include it.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::search::{Search, TIME_TO_NOTICE};
use crate::control::{
    Control, Endpoint, InitSignature, Invitation, check_statuses, close_context, forget_context,
    status_in,
};
use crate::op::{Call, disagreement};
use crate::os::{Backoff, Deadline, SharedTimeout, lock};
use crate::team::channel::Channel;
use crate::team::members::{Node, Team, coordinator_of, nodes_of};
use crate::team::session::{Cursor, Session};
use crate::team::transfer::{Transfer, TransferHeader};
use crate::transport::PeerStatus;
use crate::transport::mux::StreamKind;
use crate::types::{
    ContextRank, Error, ErrorKind, NodeIndex, Place, RemoteError, Result, Table, encode,
};

const TIME_TO_REQUEST_JOIN: Duration = Duration::from_millis(50);
const READY: u8 = 1;

/// What a rank brings to a new team.
pub(crate) struct Joining<'a> {
    pub key: &'a str,
    /// The members' world ranks, of which this rank is one.
    pub ranks: Arc<[usize]>,
    pub place: Place,
    pub timeout: SharedTimeout,
    /// The lowest member has chosen the others in a membership agreement. Its death ends every wait,
    /// since some may then never have heard that they are to join.
    pub follows_agreement: bool,
    /// For a team that serves another context: fails once that has. Such a team needs no manager.
    pub check_parent: Option<&'a dyn Fn() -> Result<()>>,
}

impl<'a> Joining<'a> {
    pub fn new(
        key: &'a str,
        ranks: Arc<[usize]>,
        place: Place,
        timeout: impl Into<SharedTimeout>,
    ) -> Self {
        let timeout = timeout.into();
        Self { key, ranks, place, timeout, follows_agreement: false, check_parent: None }
    }
}

impl Team {
    pub fn join(endpoint: &Arc<Endpoint>, joining: Joining<'_>) -> Result<(Self, Cursor)> {
        let Joining { key, ranks: listed, place, timeout, follows_agreement, check_parent } =
            joining;
        let ranks = Table::new(listed.clone());
        let own = ranks
            .iter()
            .position(|&rank| rank == endpoint.rank)
            .map(ContextRank)
            .expect("the API layer has checked the list");
        let (nodes, signature) = (nodes_of(endpoint, &ranks), InitSignature::new(place, &ranks));
        let Some(own_node) =
            nodes.iter().position(|node| node.members.contains(&own)).map(NodeIndex)
        else {
            let (channel, cursor) =
                Search::begin(endpoint, key, &ranks, &signature, &timeout, check_parent)?
                    .finish(true, &|| Ok(()))?;
            return Ok((Self { channel, ranks, own, nodes, own_node: NodeIndex(0) }, cursor));
        };

        let local_peers: Vec<_> =
            nodes[own_node].members.iter().map(|&member| ranks[member]).collect();
        let mut search =
            Search::begin(endpoint, key, &local_peers, &signature, &timeout, check_parent)?;
        let handshake = JoinHandshake {
            endpoint,
            key,
            ranks: &ranks,
            signature: &signature,
            coordinator: ranks[coordinator_of(&nodes, &ranks)],
            cause: Cell::new(None),
            follows_agreement,
            check_parent,
        };
        let others =
            || nodes.iter().filter(|node| node.leader != own).map(|node: &Node| ranks[node.leader]);
        let found = if handshake.coordinator == endpoint.rank {
            let context = search.open_streams();
            others().for_each(|rank| {
                endpoint.connection(rank).send_control(&encode(&handshake.invitation(context)))
            });
            let statuses = || {
                others().map(|rank| (rank, status_in(&endpoint.connection(rank), Some(context))))
            };
            search.finish(false, &|| {
                handshake
                    .check_conflicts()
                    .and_then(|()| handshake.check_origin())
                    .and_then(|()| check_statuses(endpoint, statuses(), "gave up on the context"))
            })
        } else {
            search.finish(false, &|| {
                handshake.check_conflicts().and_then(|()| handshake.check_origin())
            })
        };
        let is_awaited = nodes[own_node].leader == own && handshake.coordinator != endpoint.rank;
        let (channel, mut cursor) =
            found.inspect_err(|error| handshake.decline(error, is_awaited))?;

        let team = Self { channel, ranks: Table::new(listed), own, nodes, own_node };
        if let Err(error) = Session::run(&team.channel, &mut cursor, Call::CREATE, |session| {
            team.connect_nodes(session, &handshake)
        }) {
            handshake.decline(&error, is_awaited && team.channel.id.get().is_none());
            team.channel.close();
            return Err(error);
        }
        Ok((team, cursor))
    }

    fn connect_nodes(
        &self,
        session: &mut Session<'_>,
        handshake: &JoinHandshake<'_>,
    ) -> Result<()> {
        let (channel, coordinator) = (&self.channel, self.coordinator());
        if !self.is_leader() {
            self.poll(|| {
                // In this order: once the leader has its id, the key's next context may invite.
                let conflicts = handshake.check_conflicts();
                if session.has_next_message_from(self.local_leader()) {
                    Ok(Vec::new())
                } else {
                    conflicts.map(|()| vec![self.node().leader])
                }
            })?;
        } else if self.own != coordinator {
            self.await_invitation(handshake)?;
        }
        session.write_inline(&channel.id.get().unwrap_or(&0).to_ne_bytes());
        session.exchange()?;
        channel.open_streams(session.incoming(self.local_leader()).number() as u64);
        session.exchange()?;

        let token = TransferHeader::of([0]);
        let run = |transfers: &mut [Transfer<'_>]| {
            self.transfer(Call::CREATE, StreamKind::SideChannel, transfers, true)
        };
        if self.own == coordinator {
            let leaders = self.other_nodes().map(|(_, node)| node.leader);
            self.await_answers(handshake, leaders.clone().collect())?;
            run(&mut leaders.map(|leader| Transfer::to(leader, token, &[])).collect::<Vec<_>>())?;
        } else if self.is_leader() {
            run(&mut [
                Transfer::to(coordinator, TransferHeader::default(), &[READY]),
                Transfer::from(coordinator, token, &mut []),
            ])?;
        }
        session.exchange()
    }

    fn await_invitation(&self, handshake: &JoinHandshake<'_>) -> Result<()> {
        let (endpoint, start, mut join_request) = (handshake.endpoint, Instant::now(), None);
        let outcome = self.poll(|| {
            // Held, so that a refusal is seen before the invitation to the coordinator's next try.
            let mut connection = endpoint.connection(handshake.coordinator);
            connection.drain();
            match status_in(&connection, join_request) {
                PeerStatus::Failed(report) => {
                    handshake.cause.set(join_request);
                    return Err(report.to_error());
                }
                // The invitation may have been lost with the connection.
                PeerStatus::Unreachable(error) if error.ranks().is_empty() => return Err(error),
                _ => {}
            }
            handshake.check_conflicts()?;
            if handshake.take_invitation(&self.channel) {
                return Ok(Vec::new());
            }
            drop(connection);
            handshake.check_origin()?;
            if join_request.is_none() && start.elapsed() >= TIME_TO_REQUEST_JOIN {
                // Under an id of its own, for the coordinator's refusal.
                let context = *join_request.insert(self.channel.spare_id());
                endpoint.handler.shared.open(context);
                endpoint
                    .connection(handshake.coordinator)
                    .send_control(&encode(&handshake.invitation(context)));
            }
            let status = endpoint.connection(handshake.coordinator).status();
            self.channel
                .check_statuses([(handshake.coordinator, status)].into_iter())
                .map(|()| vec![self.coordinator()])
        });
        if let Some(context) = join_request {
            close_context(endpoint, context, self.channel.timeout.get());
            endpoint
                .connection(handshake.coordinator)
                .send_control(&encode(&Control::Notice { context, report: None }));
        }
        outcome
    }

    fn await_answers(
        &self,
        handshake: &JoinHandshake<'_>,
        mut silent: Vec<ContextRank>,
    ) -> Result<()> {
        let (endpoint, key) = (handshake.endpoint, self.key(StreamKind::SideChannel));
        self.poll(|| {
            silent.retain(|&leader| {
                !matches!(endpoint.connection(self.ranks[leader]).receive(key, &mut [0]), Ok(1))
            });
            handshake.check_conflicts().and_then(|()| handshake.check_origin())?;
            self.check_status(self.other_nodes().map(|(_, node)| node.leader))
                .map(|()| silent.clone())
        })
    }

    /// Waits until no member is `awaited` any longer, with all of this node still needed.
    fn poll(&self, mut awaited: impl FnMut() -> Result<Vec<ContextRank>>) -> Result<()> {
        let (mut backoff, mut deadline) =
            (Backoff::default(), Deadline::new(&self.channel.timeout));
        while let members @ [_, ..] = &awaited()?[..] {
            self.channel.endpoint.shm.refresh_deaths();
            self.channel.check_status(self.channel.peers())?;
            self.channel.check_deadline(
                Call::CREATE,
                &mut deadline,
                members.iter().map(|&member| self.ranks[member]),
            )?;
            backoff.pause();
        }
        self.channel.clear_wait_record();
        Ok(())
    }
}

/// This rank's side of the inter-node handshake: it handles invitations from the network.
struct JoinHandshake<'a> {
    endpoint: &'a Endpoint,
    key: &'a str,
    ranks: &'a [usize],
    signature: &'a InitSignature,
    /// A world rank.
    coordinator: usize,
    /// The id of the invitation or the join request over which this try has failed.
    cause: Cell<Option<u64>>,
    follows_agreement: bool,
    check_parent: Option<&'a dyn Fn() -> Result<()>>,
}

impl JoinHandshake<'_> {
    /// An invitation from a rank that is not on our list may be for the key's next context.
    fn concerns_us(&self, (sender, invitation): &(usize, Invitation)) -> bool {
        invitation.key == self.key && self.ranks.contains(sender)
    }

    fn invitation(&self, context: u64) -> Control {
        Control::Invite(Invitation {
            key: self.key.to_owned(),
            signature: self.signature.clone(),
            context,
            withdrawn: None,
        })
    }

    /// Takes the invitation if it has come. The byte streams open before it is seen to be gone.
    fn take_invitation(&self, channel: &Channel) -> bool {
        let mut filed = lock(&self.endpoint.handler.shared.invitations);
        let is_ours = |entry: &(usize, Invitation)| {
            self.concerns_us(entry)
                && entry.1.signature == *self.signature
                && entry.1.withdrawn.is_none()
        };
        filed
            .iter()
            .position(is_ours)
            .map(|index| channel.open_streams(filed.remove(index).1.context))
            .is_some()
    }

    /// Fails if what the team came from is gone: its parent context, or the rank that chose the
    /// members. On that rank's own node its death is seen anyway.
    fn check_origin(&self) -> Result<()> {
        self.check_parent.map_or(Ok(()), |check| check())?;
        let lowest = self.ranks.iter().min().into_iter();
        let elsewhere = lowest
            .filter(|&&rank| self.follows_agreement && self.endpoint.shm.index_of(rank).is_none());
        check_statuses(
            self.endpoint,
            elsewhere.map(|&rank| (rank, self.endpoint.connection(rank).status())),
            "left",
        )
    }

    /// Fails if a member invites with another init signature, or the coordinator has withdrawn.
    fn check_conflicts(&self) -> Result<()> {
        for (sender, filed) in lock(&self.endpoint.handler.shared.invitations)
            .iter()
            .filter(|entry| self.concerns_us(entry))
        {
            let sides = [(*sender, &filed.signature), (self.endpoint.rank, self.signature)];
            let error = match (&filed.withdrawn, filed.signature == *self.signature) {
                (Some(report), true) => report.to_error(),
                (None, false) => disagreement(sides, |index| sides[index].1.text.clone()),
                _ => continue,
            };
            self.cause.set(Some(filed.context));
            return Err(error);
        }
        Ok(())
    }

    /// Tells the ranks that have invited this rank why it will not join. If it `is_awaited`, the
    /// invitation may still be on its way. A timeout is not reported, as this rank may yet join.
    fn decline(&self, error: &Error, is_awaited: bool) {
        if error.kind() == ErrorKind::Timeout {
            return;
        }
        let report = Some(RemoteError::of(error, self.endpoint.rank, 0));
        // Any other open invitation from a sender that has failed this try is for its next try.
        let cause = self.cause.get().filter(|_| self.coordinator != self.endpoint.rank);
        let is_stale = |filed: &Invitation| {
            cause.is_none_or(|cause| cause == filed.context || filed.withdrawn.is_some())
        };
        let is_coordinator_gone =
            error.ranks().contains(&self.coordinator) && error.kind() != ErrorKind::Mismatch;
        Backoff::until(
            if is_awaited && !is_coordinator_gone && cause.is_none() {
                TIME_TO_NOTICE
            } else {
                Duration::ZERO
            },
            || {
                let ours: Vec<_> = lock(&self.endpoint.handler.shared.invitations)
                    .extract_if(.., |entry| self.concerns_us(entry) && is_stale(&entry.1))
                    .collect();
                for (sender, Invitation { context, .. }) in &ours {
                    let mut connection = self.endpoint.connection(*sender);
                    forget_context(&mut connection, *context);
                    connection.send_control(&encode(&Control::Notice {
                        context: *context,
                        report: report.clone(),
                    }));
                }
                !ours.is_empty()
            },
        );
    }
}
