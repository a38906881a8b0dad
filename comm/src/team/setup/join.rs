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
    Control, Invitation, Link, Terms, check_standings, close_context, forget_context, standing_in,
};
use crate::op::{Call, disagreement};
use crate::os::{Backoff, Patience, lock};
use crate::team::channel::Channel;
use crate::team::members::{Island, Team, chief_of, islands_of};
use crate::team::session::{Cursor, Session};
use crate::team::traffic::{Head, Transfer};
use crate::transport::Standing;
use crate::transport::mux::Purpose;
use crate::types::{
    ContextRank, Error, ErrorKind, NodeIndex, Place, Report, Result, Table, encode,
};

const TIME_TO_KNOCK: Duration = Duration::from_millis(50);
const READY: u8 = 1;

impl Team {
    /// Joins the world `ranks`, which include this rank, under `key`. If the first of them has
    /// chosen the others in a membership agreement (`summoned`), its death ends every wait, since
    /// some may then never have heard that they are to join.
    pub fn join(
        link: &Arc<Link>,
        key: &str,
        ranks: Arc<[usize]>,
        place: Place,
        timeout: Duration,
        summoned: bool,
    ) -> Result<(Self, Cursor)> {
        let listed = ranks;
        let ranks = Table::new(listed.clone());
        let own = ranks
            .iter()
            .position(|&rank| rank == link.rank)
            .map(ContextRank)
            .expect("the API layer has checked the list");
        let (islands, terms) = (islands_of(link, &ranks), Terms::new(place, &ranks));
        let Some(own_island) =
            islands.iter().position(|island| island.members.contains(&own)).map(NodeIndex)
        else {
            let (channel, cursor) =
                Search::begin(link, key, &ranks, &terms, timeout)?.finish(true, &|| Ok(()))?;
            return Ok((Self { channel, ranks, own, islands, own_island: NodeIndex(0) }, cursor));
        };

        let neighbours: Vec<_> =
            islands[own_island].members.iter().map(|&member| ranks[member]).collect();
        let mut search = Search::begin(link, key, &neighbours, &terms, timeout)?;
        let errand = Errand {
            link,
            key,
            ranks: &ranks,
            terms: &terms,
            chief: ranks[chief_of(&islands, &ranks)],
            cause: Cell::new(None),
            summoned,
        };
        let others = || {
            islands
                .iter()
                .filter(|island| island.leader != own)
                .map(|island: &Island| ranks[island.leader])
        };
        let found = if errand.chief == link.rank {
            let context = search.open_pipes();
            others()
                .for_each(|rank| link.connection(rank).tell(&encode(&errand.invitation(context))));
            let standings =
                || others().map(|rank| (rank, standing_in(&link.connection(rank), Some(context))));
            search.finish(false, &|| {
                errand.check_rivals().and_then(|()| errand.check_summoner()).and_then(|()| {
                    check_standings(link, &mut standings(), "gave up on the context")
                })
            })
        } else {
            search.finish(false, &|| errand.check_rivals().and_then(|()| errand.check_summoner()))
        };
        let is_awaited = islands[own_island].leader == own && errand.chief != link.rank;
        let (channel, mut cursor) = found.inspect_err(|error| errand.decline(error, is_awaited))?;

        let team = Self { channel, ranks: Table::new(listed), own, islands, own_island };
        if let Err(error) = Session::run(&team.channel, &mut cursor, Call::CREATE, |session| {
            team.link_islands(session, &errand)
        }) {
            errand.decline(&error, is_awaited && team.channel.id.get().is_none());
            team.channel.close();
            return Err(error);
        }
        Ok((team, cursor))
    }

    fn link_islands(&self, session: &mut Session<'_>, errand: &Errand<'_>) -> Result<()> {
        let (channel, chief) = (&self.channel, self.chief());
        if !self.is_leader() {
            self.poll(|| {
                // In this order: once the leader has its id, the key's next context may invite.
                let rivals = errand.check_rivals();
                if session.has_next_letter_from(self.leaders_seat()) {
                    Ok(Vec::new())
                } else {
                    rivals.map(|()| vec![self.island().leader])
                }
            })?;
        } else if self.own != chief {
            self.await_invitation(errand)?;
        }
        session.enclose(&channel.id.get().unwrap_or(&0).to_ne_bytes());
        session.exchange()?;
        channel.open_pipes(session.incoming(self.leaders_seat()).number() as u64);
        session.exchange()?;

        let token = Head::of([0]);
        let run = |transfers: &mut [Transfer<'_>]| {
            self.transfer(Call::CREATE, Purpose::Asides, transfers, true)
        };
        if self.own == chief {
            let leaders = self.other_islands().map(|(_, island)| island.leader);
            self.await_answers(errand, leaders.clone().collect())?;
            run(&mut leaders.map(|leader| Transfer::to(leader, token, &[])).collect::<Vec<_>>())?;
        } else if self.is_leader() {
            run(&mut [
                Transfer::to(chief, Head::default(), &[READY]),
                Transfer::from(chief, token, &mut []),
            ])?;
        }
        session.exchange()
    }

    fn await_invitation(&self, errand: &Errand<'_>) -> Result<()> {
        let (link, start, mut knock) = (errand.link, Instant::now(), None);
        let outcome = self.poll(|| {
            // Held, so that a refusal is seen before the invitation to the coordinator's next try.
            let mut connection = link.connection(errand.chief);
            connection.drain();
            if let Standing::Failed(report) = standing_in(&connection, knock) {
                errand.cause.set(knock);
                return Err(report.to_error());
            }
            errand.check_rivals()?;
            if errand.take_invitation(&self.channel) {
                return Ok(Vec::new());
            }
            drop(connection);
            errand.check_summoner()?;
            if knock.is_none() && start.elapsed() >= TIME_TO_KNOCK {
                // Under an id of its own, for the coordinator's refusal.
                let context = *knock.insert(self.channel.spare_id());
                link.handler.shared.open(context);
                link.connection(errand.chief).tell(&encode(&errand.invitation(context)));
            }
            let standing = link.connection(errand.chief).standing();
            self.channel
                .check_standings([(errand.chief, standing)].into_iter())
                .map(|()| vec![self.chief()])
        });
        if let Some(context) = knock {
            close_context(link, context);
            link.connection(errand.chief).tell(&encode(&Control::Notice { context, report: None }));
        }
        outcome
    }

    fn await_answers(&self, errand: &Errand<'_>, mut silent: Vec<ContextRank>) -> Result<()> {
        let (link, key) = (errand.link, self.key(Purpose::Asides));
        self.poll(|| {
            silent.retain(|&leader| {
                !matches!(link.connection(self.ranks[leader]).receive(key, &mut [0]), Ok(1))
            });
            errand.check_rivals().and_then(|()| errand.check_summoner())?;
            self.check_standing(self.other_islands().map(|(_, island)| island.leader))
                .map(|()| silent.clone())
        })
    }

    /// Waits until no member is `awaited` any longer, with all of this node still needed.
    fn poll(&self, mut awaited: impl FnMut() -> Result<Vec<ContextRank>>) -> Result<()> {
        let (mut backoff, mut patience) = (Backoff::default(), Patience::new(self.channel.timeout));
        while let members @ [_, ..] = &awaited()?[..] {
            self.channel.link.host.refresh_deaths();
            self.channel.check_standing(self.channel.peers())?;
            self.channel.keep_vigil(
                Call::CREATE,
                &mut patience,
                members.iter().map(|&member| self.ranks[member]),
            )?;
            backoff.pause();
        }
        self.channel.end_vigil();
        Ok(())
    }
}

/// This rank's side of the inter-node handshake: it handles invitations from the network.
struct Errand<'a> {
    link: &'a Link,
    key: &'a str,
    ranks: &'a [usize],
    terms: &'a Terms,
    /// A world rank.
    chief: usize,
    /// The id of the invitation or the join request over which this try has failed.
    cause: Cell<Option<u64>>,
    summoned: bool,
}

impl Errand<'_> {
    /// An invitation from a rank that is not on our list may be for the key's next context.
    fn concerns_us(&self, (sender, invitation): &(usize, Invitation)) -> bool {
        invitation.key == self.key && self.ranks.contains(sender)
    }

    fn invitation(&self, context: u64) -> Control {
        Control::Invite(Invitation {
            key: self.key.to_owned(),
            terms: self.terms.clone(),
            context,
            withdrawn: None,
        })
    }

    /// Takes the invitation if it has come. The byte streams open before it is seen to be gone.
    fn take_invitation(&self, channel: &Channel) -> bool {
        let mut filed = lock(&self.link.handler.shared.invitations);
        let is_ours = |entry: &(usize, Invitation)| {
            self.concerns_us(entry) && entry.1.terms == *self.terms && entry.1.withdrawn.is_none()
        };
        filed
            .iter()
            .position(is_ours)
            .map(|index| channel.open_pipes(filed.remove(index).1.context))
            .is_some()
    }

    /// Fails if the rank that chose the members is gone. On its own node its death is seen anyway.
    fn check_summoner(&self) -> Result<()> {
        let elsewhere = self.ranks[..1]
            .iter()
            .filter(|&&rank| self.summoned && self.link.host.index_of(rank).is_none());
        check_standings(
            self.link,
            &mut elsewhere.map(|&rank| (rank, self.link.connection(rank).standing())),
            "left",
        )
    }

    /// Fails if a member invites with another init signature, or the coordinator has withdrawn.
    fn check_rivals(&self) -> Result<()> {
        for (sender, filed) in lock(&self.link.handler.shared.invitations)
            .iter()
            .filter(|entry| self.concerns_us(entry))
        {
            let sides = [(*sender, &filed.terms), (self.link.rank, self.terms)];
            let error = match (&filed.withdrawn, filed.terms == *self.terms) {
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
        let report = Some(Report::of(error, self.link.rank, 0));
        // Any other open invitation from a sender that has failed this try is for its next try.
        let cause = self.cause.get().filter(|_| self.chief != self.link.rank);
        let is_stale = |filed: &Invitation| {
            cause.is_none_or(|cause| cause == filed.context || filed.withdrawn.is_some())
        };
        let is_chief_gone =
            error.ranks().contains(&self.chief) && error.kind() != ErrorKind::Mismatch;
        Backoff::until(
            if is_awaited && !is_chief_gone && cause.is_none() {
                TIME_TO_NOTICE
            } else {
                Duration::ZERO
            },
            || {
                let ours: Vec<_> = lock(&self.link.handler.shared.invitations)
                    .extract_if(.., |entry| self.concerns_us(entry) && is_stale(&entry.1))
                    .collect();
                for (sender, Invitation { context, .. }) in &ours {
                    let mut connection = self.link.connection(*sender);
                    forget_context(&mut connection, *context);
                    connection.tell(&encode(&Control::Notice {
                        context: *context,
                        report: report.clone(),
                    }));
                }
                !ours.is_empty()
            },
        );
    }
}
