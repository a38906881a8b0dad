//! Finding the ranks at fault, and not those that only waited for them or left because of them.
//!
//! A rank that waits for long says in its slot for whom. Whoever shares its memory can read that,
//! and ranks elsewhere can ask. Such a *testimony* leads on to the next rank, up to one that is
//! waiting for nobody.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Link;
use super::pipe::Control;
use super::shm::Seat;
use crate::os::{Backoff, Patience, Verdict, lock, warn};
use crate::vocabulary::{Call, Error, ErrorKind, Ranks, Report, Result};

/// How long a rank on another host may take to answer.
const TIME_TO_ANSWER: Duration = Duration::from_secs(1);

/// The most ranks that one answer covers.
const LONGEST_ANSWER: usize = 32;

/// Where a rank stands in one context.
pub(super) enum Standing {
    Active,
    Failed(Report),
    /// It closed the context with nothing to report.
    Left,
    Dead,
    /// There has never been a connection to it, and there can be none, for this reason.
    Unreachable(Error),
}

/// What a rank is doing, as seen from the context with one key.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Testimony {
    pub rank: usize,
    /// Whom it waits for in that context, or has given up on there.
    pub here: Vec<usize>,
    /// Whom it waits for in others.
    pub elsewhere: Vec<usize>,
    pub doing: String,
}

impl Link {
    /// Fails if any of these needed ranks is gone or has failed. `left_how` completes "rank 2 ...".
    ///
    /// Those that went without a word are at fault. One that failed was itself let down, so its
    /// report is passed on in place of its name.
    pub(super) fn check_standings(
        &self,
        standings: impl Iterator<Item = (usize, Standing)>,
        left_how: &str,
    ) -> Result<()> {
        let (mut dead, mut left, mut reported, mut unreachable) =
            (Vec::new(), Vec::new(), None, None);
        for (rank, standing) in standings {
            match standing {
                Standing::Active => {}
                Standing::Dead => dead.push(rank),
                Standing::Left => left.push(rank),
                Standing::Failed(report) => _ = reported.get_or_insert(report.to_error()),
                Standing::Unreachable(error) => _ = unreachable.get_or_insert(error),
            }
        }
        if dead.is_empty() && left.is_empty() {
            return reported.or(unreachable).map_or(Ok(()), Err);
        }
        // Those that went because they had lost another of them, in any context, are not to blame.
        let gone = [&dead[..], &left[..]].concat();
        let is_cause =
            |&rank: &usize| self.first_loss_of(rank).is_none_or(|lost| !gone.contains(&lost));
        if gone.iter().any(is_cause) {
            dead.retain(is_cause);
            left.retain(is_cause);
        }
        dead.sort_unstable();
        left.sort_unstable();
        let fates = [(&dead, "exited or died"), (&left, left_how)];
        let fates = fates.iter().filter(|(ranks, _)| !ranks.is_empty());
        let fates: Vec<_> = fates.map(|(ranks, fate)| format!("{} {fate}", Ranks(ranks))).collect();
        let message = format!("{} while still needed", fates.join(", and "));
        Err(Error::blaming(ErrorKind::PeerLost, [dead, left].concat(), message))
    }

    /// One look at the deadline of a wait for the `awaited` world ranks. It publishes the wait, and
    /// warns or fails with `Timeout` when it is time.
    pub(super) fn keep_vigil(
        &self,
        seat: Seat,
        call: Call,
        patience: &mut Patience,
        awaited: impl Iterator<Item = usize> + Clone,
    ) -> Result<()> {
        seat.slot(&self.host).vigil.publish(awaited.clone());
        let verdict = patience.look();
        if verdict == Verdict::Wait || awaited.clone().next().is_none() {
            return Ok(());
        }
        let mut inquiry = Inquiry::new(self, seat, patience.timeout());
        let awaited: BTreeSet<_> = awaited.collect();
        let found = inquiry.follow(&awaited).unwrap_or_else(|| inquiry.circle(&awaited));
        self.conclude(seat, call, patience, verdict, found)
    }

    pub(super) fn conclude(
        &self,
        seat: Seat,
        call: Call,
        patience: &Patience,
        verdict: Verdict,
        (ranks, whom): (Vec<usize>, String),
    ) -> Result<()> {
        if verdict == Verdict::GiveUp {
            return Err(Error::blaming(ErrorKind::Timeout, ranks, patience.complaint(&whom)));
        }
        warn(&format!("{}: {}", call.scope(&seat.key(&self.host)), patience.warning(&whom)));
        Ok(())
    }

    /// The testimonies of `rank` and of those on this island to whom it leads.
    pub(super) fn testimonies_from(
        &self,
        rank: usize,
        key: &str,
        freshness: Duration,
    ) -> Vec<Testimony> {
        let (mut ranks, mut found) = (vec![rank], Vec::new());
        while let Some(&rank) = ranks.get(found.len()).filter(|_| found.len() < LONGEST_ANSWER) {
            let testimony = self.host.testimony(rank, key, freshness);
            for &next in testimony.here.iter().chain(&testimony.elsewhere) {
                if self.host.index_of(next).is_some() && !ranks.contains(&next) {
                    ranks.push(next);
                }
            }
            found.push(testimony);
        }
        found
    }
}

pub(super) struct Inquiry<'a> {
    link: &'a Link,
    seat: Seat,
    key: String,
    /// A wait that was last confirmed longer ago than this is that of a stopped process.
    freshness: Duration,
    heard: BTreeMap<usize, Testimony>,
}

impl<'a> Inquiry<'a> {
    pub fn new(link: &'a Link, seat: Seat, timeout: Duration) -> Self {
        let freshness = (timeout / 3).clamp(5 * Patience::TICK, Duration::from_secs(2));
        Self { link, seat, key: seat.key(&link.host), freshness, heard: BTreeMap::new() }
    }

    /// The ranks that hold the `awaited` up, and a text about them. `None` if all of them are
    /// waiting for each other in this context.
    pub fn follow(&mut self, awaited: &BTreeSet<usize>) -> Option<(Vec<usize>, String)> {
        let absent = self.ends(awaited, |testimony| testimony.here.clone());
        let first = *absent.first()?;
        let idle =
            self.ends(&absent, |testimony| [&testimony.here[..], &testimony.elsewhere].concat());
        // One that waits for this very rank cannot come, whoever else it waits for.
        let waits_for_us = |rank: &usize| self.heard[rank].elsewhere.contains(&self.link.rank);
        if idle.is_empty() || idle == absent || absent.iter().all(waits_for_us) {
            return Some(self.describe(&absent));
        }
        let (ranks, mut whom) = self.describe(&idle);
        let go_between = absent.difference(&idle).next().copied().unwrap_or(first);
        if !idle.contains(&go_between) {
            whom += &format!(", and so for rank {go_between} ({})", self.heard[&go_between].doing);
        }
        Some((ranks, whom))
    }

    fn circle(&self, awaited: &BTreeSet<usize>) -> (Vec<usize>, String) {
        let (ranks, whom) = self.describe(awaited);
        (
            ranks,
            format!(
                "{whom}; the ranks are waiting for each other, and a group can send and receive at once"
            ),
        )
    }

    fn describe(&self, ranks: &BTreeSet<usize>) -> (Vec<usize>, String) {
        let ranks: Vec<_> = ranks.iter().copied().collect();
        let doing =
            ranks.first().and_then(|first| self.heard.get(first)).map_or("", |heard| &heard.doing);
        let whom = match ranks[..] {
            _ if doing.is_empty() => Ranks(&ranks).to_string(),
            [first, _, ..] => format!("{} (rank {first}: {doing})", Ranks(&ranks)),
            _ => format!("{} ({doing})", Ranks(&ranks)),
        };
        (ranks, whom)
    }

    /// Where the ways from `start` end.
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
        let Self { link, key, freshness, .. } = self;
        let unheard = ranks.iter().filter(|rank| !self.heard.contains_key(rank));
        let (near, mut asked): (Vec<_>, Vec<_>) =
            unheard.partition(|&&rank| link.host.index_of(rank).is_some());
        self.heard.extend(
            near.into_iter().map(|rank| (rank, link.host.testimony(rank, key, *freshness))),
        );
        if asked.is_empty() {
            return;
        }
        let question = link.pipes.open_question();
        let ask = Control::Ask { question, key: key.clone(), freshness: *freshness };
        asked.iter().for_each(|&rank| link.connection(rank).tell(link, &ask));
        Backoff::until(TIME_TO_ANSWER, || {
            self.seat.slot(&link.host).vigil.confirm();
            asked.iter().for_each(|&rank| link.connection(rank).drain(link));
            for testimony in
                lock(&link.pipes.answers).get_mut(&question).into_iter().flat_map(std::mem::take)
            {
                self.heard.entry(testimony.rank).or_insert(testimony);
            }
            asked.retain(|rank| !self.heard.contains_key(rank));
            asked.is_empty()
        });
        lock(&link.pipes.answers).remove(&question);
        for rank in asked {
            let doing = format!(
                "stopped or cut off: no answer from {}",
                link.connection(rank).address(link)
            );
            self.heard.insert(rank, Testimony { rank, doing, ..Testimony::default() });
        }
    }
}
