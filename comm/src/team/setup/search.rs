//! Creating a channel: the members on one node find each other's slots by the context's key.
//!
//! No rank is special, nothing is remembered about past keys, and several threads may be creating
//! different contexts in any order. Each member invites under the key and collects the others'
//! invitations. A first exchange says that all have done so, and they withdraw their invitations.
//! A second says that all have withdrawn, so the key's next context cannot find an old one.
//!
//! Two ranks that list each other with different init signatures are in *conflict*. Each then puts
//! its error in its invitation, and leaves that up until the others have seen it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use crate::control::{Link, Terms, check_standings, keep_vigil};
use crate::op::{Call, disagreement};
use crate::os::{Backoff, Patience, lock};
use crate::team::channel::Channel;
use crate::team::session::{Cursor, Session};
use crate::transport::Standing;
use crate::transport::shm::{Host, Phase, Seat};
use crate::types::{
    Error, ErrorKind, LocalRank, MAX_LOCAL_RANKS, Report, Result, SegmentIndex, Table, decode,
    encode,
};

/// How long a rank whose creation has failed stays, for others that are just arriving.
pub(crate) const TIME_TO_NOTICE: Duration = Duration::from_secs(1);

/// What a slot says while it invites.
struct Invitation {
    seat: Seat,
    terms: Terms,
    lists_us: bool,
    is_in_conflict: bool,
}

pub(crate) struct Search<'a> {
    link: &'a Arc<Link>,
    key: &'a str,
    terms: &'a Terms,
    timeout: Duration,
    /// The members' indices on the node.
    owners: Vec<SegmentIndex>,
    own: Seat,
    id: Option<u64>,
    seats: RefCell<Vec<Option<Seat>>>,
    /// Members that came, and gave up on somebody else. They may try again.
    gave_up: RefCell<BTreeSet<SegmentIndex>>,
}

impl<'a> Search<'a> {
    /// Invites the world `ranks`, which are all on this node.
    pub fn begin(
        link: &'a Arc<Link>,
        key: &'a str,
        ranks: &[usize],
        terms: &'a Terms,
        timeout: Duration,
    ) -> Result<Self> {
        let host = &link.host;
        let owners: Vec<_> = ranks.iter().filter_map(|&rank| host.index_of(rank)).collect();
        let mut listed = vec![0u8; MAX_LOCAL_RANKS / 8];
        owners.iter().for_each(|owner| listed[owner.0 / 8] |= 1 << (owner.0 % 8));
        host.reclaim();
        let own = host.slots.claim(host, key, &encode(&(listed, terms)))?;
        let seats = owners.iter().map(|&owner| (owner == host.index).then_some(own)).collect();
        Ok(Self {
            link,
            key,
            terms,
            timeout,
            owners,
            own,
            id: None,
            seats: RefCell::new(seats),
            gave_up: RefCell::default(),
        })
    }

    /// Opens the context's byte streams under an id that this rank chooses, and returns the id.
    pub fn open_pipes(&mut self) -> u64 {
        let id = *self.id.insert(self.own.id(self.host()));
        self.link.handler.shared.open(id);
        id
    }

    /// Waits for all members, for as long as `go_on` succeeds. If they are the `whole` context, it
    /// opens the byte streams too.
    pub fn finish(
        self,
        is_whole: bool,
        go_on: &dyn Fn() -> Result<()>,
    ) -> Result<(Channel, Cursor)> {
        let host = self.host();
        let mut first_absent =
            || Some(&host.segments[self.absent().next()?].header().invitation_bell);
        let found = host.await_bells(self.timeout, &mut first_absent, &mut |patience| {
            self.inspect(patience, go_on)
        });
        let found = found.map_err(|error| match error.kind() {
            ErrorKind::Mismatch => self.await_notice(error),
            _ => error,
        });

        let seats: Vec<Seat> = self.seats.borrow().iter().flatten().copied().collect();
        let own = seats.iter().take_while(|&&seat| seat != self.own).count();
        let first_id = seats[0].id(host);
        let channel = Channel::new(
            self.link.clone(),
            Table::new(seats),
            LocalRank(own),
            is_whole,
            self.timeout,
        );
        channel.end_vigil();
        self.id
            .or((is_whole && found.is_ok()).then_some(first_id))
            .inspect(|&id| channel.open_pipes(id));

        let mut cursor = Cursor::default();
        let mut exchange =
            || Session::run(&channel, &mut cursor, Call::CREATE, |session| session.exchange());
        let joined = found.inspect_err(|error| channel.fail(error, 0)).and_then(|()| {
            exchange()?;
            self.own.enter(host, Phase::Open);
            exchange()
        });
        joined.inspect_err(|_| channel.close())?;
        Ok((channel, cursor))
    }

    fn host(&self) -> &'a Host {
        &self.link.host
    }

    /// The indices of the members whose invitations are missing after another check.
    fn absent(&self) -> impl Iterator<Item = SegmentIndex> + Clone {
        self.owners.iter().enumerate().filter_map(|(member, &owner)| {
            let seat = &mut self.seats.borrow_mut()[member];
            if seat.take_if(|seat| seat.phase(self.host()) != Some(Phase::Inviting)).is_some() {
                self.gave_up.borrow_mut().insert(owner);
            }
            if seat.is_none() {
                let agrees = |found: &Invitation| {
                    found.terms.digest == self.terms.digest && !found.is_in_conflict
                };
                *seat = self.invitation_of(owner).filter(agrees).map(|found| found.seat);
            }
            seat.is_none().then_some(owner)
        })
    }

    fn invitation_of(&self, owner: SegmentIndex) -> Option<Invitation> {
        let host = self.host();
        let mut inviting = Seat::all_of(host, owner).filter(|(_, phase)| *phase == Phase::Inviting);
        let (seat, _) = inviting.find(|(seat, _)| seat.key(host) == self.key)?;
        let (bytes, is_in_conflict) = (seat.slot(host).invitation(), seat.slot(host).has_report());
        // What was read is valid only if the slot did not go to another context meanwhile.
        seat.phase(host).filter(|&phase| phase == Phase::Inviting)?;
        let (listed, terms): (&[u8], _) = decode(&bytes)?;
        let lists_us = listed.get(host.index.0 / 8)? >> (host.index.0 % 8) & 1 == 1;
        Some(Invitation { seat, terms, lists_us, is_in_conflict })
    }

    /// The members' invitations, without those over which an earlier try has failed.
    fn fresh_invitations(&self) -> impl Iterator<Item = Invitation> {
        let found = self.owners.iter().filter_map(|&owner| self.invitation_of(owner));
        found.filter(|found| !lock(&self.host().spent).contains(&found.seat))
    }

    fn inspect(&self, patience: &mut Patience, go_on: &dyn Fn() -> Result<()>) -> Result<()> {
        let host = self.host();
        let is_rival = |found: &Invitation| {
            found.lists_us && (found.is_in_conflict || found.terms != *self.terms)
        };
        if let Some(rival) = self.fresh_invitations().find(is_rival) {
            let sides = [(rival.seat.rank(host), &rival.terms), (host.rank(), self.terms)];
            let reported = rival.seat.slot(host).report().map(|report| report.to_error());
            return Err(reported
                .unwrap_or_else(|| disagreement(sides, |index| sides[index].1.text.clone())));
        }
        go_on()?;

        // In this order: a member may invite and depart between the two checks.
        let departed = |&owner: &SegmentIndex| host.segments[owner].header().departed.load(Acquire);
        let departed: Vec<_> = self.owners.iter().copied().filter(departed).collect();
        let mut absent: Vec<_> = self.absent().collect();
        let standing = |&owner: &SegmentIndex| match owner {
            _ if host.deaths.has_died(owner) => (host.ranks[owner], Standing::Dead),
            _ if departed.contains(&owner) && absent.contains(&owner) => {
                (host.ranks[owner], Standing::Left)
            }
            _ => (host.ranks[owner], Standing::Active),
        };
        check_standings(self.link, &mut self.owners.iter().map(standing), "dropped the manager")?;

        let never_came = |owner: &SegmentIndex| !self.gave_up.borrow().contains(owner);
        if absent.iter().any(never_came) {
            absent.retain(never_came);
        }
        keep_vigil(
            self.link,
            self.own,
            Call::CREATE,
            patience,
            &mut absent.iter().map(|&owner| host.ranks[owner]),
        )
    }

    /// Publishes a conflict until all members have done the same. Returns the error, with all their
    /// init signatures.
    fn await_notice(&self, error: Error) -> Error {
        let host = self.host();
        self.own.record(host, &Report::of(&error, host.rank(), 0));
        host.own.header().invitation_bell.ring();
        let mut seen = BTreeMap::new();
        Backoff::until(TIME_TO_NOTICE, || {
            for found in self.fresh_invitations() {
                if seen
                    .get(&found.seat.rank(host))
                    .is_none_or(|earlier: &Invitation| !earlier.is_in_conflict)
                {
                    seen.insert(found.seat.rank(host), found);
                }
            }
            seen.len() == self.owners.len()
                && seen.values().all(|found| found.is_in_conflict || !found.lists_us)
        });
        // The other members poll at least once per tick.
        std::thread::sleep(2 * Patience::TICK);

        let mut spent = lock(&host.spent);
        spent.retain(|seat| seat.phase(host) == Some(Phase::Inviting));
        spent.extend(seen.values().filter(|found| found.is_in_conflict).map(|found| found.seat));
        let sides: Vec<_> = seen.iter().map(|(&rank, found)| (rank, &found.terms)).collect();
        if sides.iter().all(|(_, terms)| *terms == self.terms) {
            return error;
        }
        disagreement(sides.iter().copied(), |index| sides[index].1.text.clone())
    }
}
