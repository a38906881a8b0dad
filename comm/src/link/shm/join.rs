//! Creating a channel: the members find each other's slots by the context's key.
//!
//! No rank is special, nothing is remembered about past keys, and several threads may be creating
//! different contexts in any order. Each member invites under the key and collects the others'
//! invitations. A first exchange says that all have done so, and they withdraw their invitations.
//! A second says that all have withdrawn, so the key's next context cannot find an old one.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use super::channel::{check_deadline, check_lost};
use super::layout::{Phase, State};
use super::seat::Seat;
use super::{Channel, Cursor, Link, Session};
use crate::os::Patience;
use crate::vocabulary::{Call, Ranks, Result};

impl Channel {
    /// Meets the other `ranks`, among which this rank is member number `own`, and checks that they
    /// agree on the `call`.
    pub fn join(
        link: &Arc<Link>,
        key: &str,
        ranks: &[usize],
        own: usize,
        call: Call,
        timeout: Duration,
    ) -> Result<(Self, Cursor)> {
        link.reclaim();
        let own_seat = link.slots.claim(link, key)?;
        let search = Search {
            link,
            key,
            ranks,
            timeout,
            seats: vec![None; ranks.len()].into(),
            gave_up: RefCell::default(),
        };
        search.seats.borrow_mut()[own] = Some(own_seat);

        let found = search.run();
        let channel = search.channel_so_far();
        let mut cursor = Cursor::default();
        let mut exchange =
            || Session::run(&channel, &mut cursor, call, |session| session.exchange());
        let joined = found.inspect_err(|error| channel.fail(error, 0)).and_then(|()| {
            exchange()?;
            own_seat.enter(link, Phase::Open);
            exchange()
        });
        joined.inspect_err(|_| channel.close())?;
        Ok((channel, cursor))
    }
}

/// The search for the members' invitations.
struct Search<'a> {
    link: &'a Arc<Link>,
    key: &'a str,
    ranks: &'a [usize],
    timeout: Duration,
    seats: RefCell<Vec<Option<Seat>>>,
    /// Ranks that came, and gave up on somebody else. They may try again.
    gave_up: RefCell<BTreeSet<usize>>,
}

impl Search<'_> {
    fn run(&self) -> Result<()> {
        let mut first_absent = || {
            let rank = self.absent().next()?;
            Some(&self.link.segments[rank].header().invitation_bell)
        };
        self.link.wait(self.timeout, &mut first_absent, &mut |patience| self.inspect(patience))
    }

    /// The ranks whose invitations are missing after another look.
    fn absent(&self) -> impl Iterator<Item = usize> {
        self.ranks.iter().enumerate().filter_map(|(member, &rank)| {
            let seat = &mut self.seats.borrow_mut()[member];
            if seat.take_if(|seat| seat.phase(self.link) != Some(Phase::Inviting)).is_some() {
                self.gave_up.borrow_mut().insert(rank);
            }
            if seat.is_none() {
                *seat =
                    self.invitations(rank).find(|(key, _)| key == self.key).map(|found| found.1);
            }
            seat.is_none().then_some(rank)
        })
    }

    /// The contexts that `rank` is creating.
    fn invitations(&self, rank: usize) -> impl Iterator<Item = (String, Seat)> {
        let header = self.link.segments[rank].header();
        let directory = header.directory.iter().take(header.slots_end.load(Acquire));
        directory.enumerate().filter_map(move |(index, state)| {
            let state = Some(State(state.load(Acquire)))
                .filter(|state| state.phase() == Phase::Inviting)?;
            let seat = Seat::new(rank, index, state);
            let key = seat.slot(self.link).key.read();
            // The key counts only if the slot did not change hands while it was read.
            (seat.phase(self.link) == Some(Phase::Inviting)).then_some((key, seat))
        })
    }

    fn lacks(&self, rank: usize) -> bool {
        self.absent().any(|absent| absent == rank)
    }

    /// A channel of the members found so far.
    fn channel_so_far(&self) -> Channel {
        let seats: Box<[Seat]> = self.seats.borrow().iter().flatten().copied().collect();
        let own = seats.iter().take_while(|seat| seat.rank() != self.link.rank).count();
        Channel::new(self.link.clone(), seats, own, self.timeout)
    }

    fn inspect(&self, patience: &mut Patience) -> Result<()> {
        let mut absent: Vec<usize> = self.absent().collect();
        let never_came = |rank: &usize| !self.gave_up.borrow().contains(rank);
        if absent.iter().any(never_came) {
            absent.retain(never_came);
        }

        let (dead, alive): (Vec<_>, Vec<_>) =
            self.ranks.iter().partition(|&&rank| self.link.deaths.has_died(rank));
        let departed = |&rank: &usize| self.link.segments[rank].header().departed.load(Acquire);
        check_lost(
            self.link,
            dead,
            alive.into_iter().filter(departed).filter(|rank| self.lacks(*rank)).collect(),
            "dropped the manager",
        )?;

        let scope = || Call::create(false).scope(self.key);
        check_deadline(patience, scope, || {
            let mut whom = Ranks(&absent).to_string();
            let other_key = |&rank: &usize| Some((rank, self.invitations(rank).next()?.0));
            if let Some((rank, key)) = absent.iter().find_map(other_key) {
                whom += &format!(" (rank {rank} is creating {key:?})");
            }
            (absent, whom)
        })
    }
}
