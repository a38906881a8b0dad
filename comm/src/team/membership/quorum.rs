//! Which survivors may go on, so that two groups never both do. This is dynamic voting.
//!
//! A group needs a strict majority of the latest membership that one of its ranks has confirmed. A
//! context's creation can succeed on some ranks and fail on others, so it also needs one of every later
//! membership that one of its ranks has agreed to. A rank that has exited can be in no group and does
//! not count, unless it had gone on with ranks that this group knows nothing of.

use std::sync::Mutex;

use crate::control::{History, Membership};
use crate::os::lock;
use crate::transport::shm::Segments;
use crate::types::{Error, ErrorKind, RankSet, Ranks, Result, SegmentIndex, digest};

/// A context and all that `recover` makes of it.
pub(crate) struct Lineage {
    /// Made from the first context's id.
    pub id: u64,
    history: Mutex<History>,
}

fn digest_of(membership: &Membership) -> u64 {
    digest(membership.ranks.ranks().map(|rank| rank as u64).chain([membership.number]))
}

fn memberships_in(history: &History) -> impl Iterator<Item = &Membership> {
    history.attempted.iter().flatten().chain([&history.confirmed])
}

impl Lineage {
    pub fn new(context: u64, ranks: &[usize]) -> Self {
        let confirmed = Membership { number: 0, ranks: ranks.iter().copied().collect() };
        let history = History { confirmed, attempted: Default::default() };
        Self { id: digest([context]), history: Mutex::new(history) }
    }

    pub(super) fn history(&self) -> History {
        lock(&self.history).clone()
    }

    /// Must come before the membership's context is created.
    pub(super) fn attempt(&self, shm: &Segments, membership: &Membership) -> Result<()> {
        let mut history = lock(&self.history);
        let tries = history.attempted.len();
        let Some(free) = history.attempted.iter_mut().find(|entry| entry.is_none()) else {
            let message =
                format!("the survivors have failed {tries} times to create their context");
            return Err(Error::new(ErrorKind::Unavailable, message));
        };
        *free = Some(membership.clone());
        shm.own.header().votes.record(self.id, digest_of(membership));
        Ok(())
    }

    pub fn confirm(&self, confirmed: Membership) {
        *lock(&self.history) = History { confirmed, attempted: Default::default() };
    }

    /// Whether a local peer that has gone had agreed to no membership that this rank has not.
    pub(super) fn can_attest(&self, shm: &Segments, peer: SegmentIndex) -> bool {
        let vote = shm.segments[peer].header().votes.last_in(self.id);
        vote.is_none_or(|vote| {
            memberships_in(&lock(&self.history)).any(|known| digest_of(known) == vote)
        })
    }
}

/// Fails unless `group` is a strict majority of `membership` without the `exited`.
pub(super) fn check_majority(
    group: &RankSet,
    membership: &Membership,
    exited: &RankSet,
) -> Result<()> {
    let voters = membership.ranks.difference(exited);
    if 2 * voters.intersection(group).len() > voters.len() {
        return Ok(());
    }
    let missing = voters.difference(group);
    let message = format!(
        "there is no majority to go on with: only {} of {} are here, and nobody has seen {} exit",
        voters.len() - missing.len(),
        voters.len(),
        Ranks(&missing)
    );
    Err(Error::blaming(ErrorKind::Unavailable, missing.to_vec(), message))
}

/// The number of the membership that `group` may form, whose ranks have these `histories`.
pub(super) fn next_number(
    group: &RankSet,
    histories: &[&History],
    exited: &RankSet,
) -> Result<u64> {
    let confirmed = histories.iter().map(|history| history.confirmed.number).max().unwrap_or(0);
    let all = histories.iter().flat_map(|history| memberships_in(history));
    let mut binding: Vec<_> = all.filter(|membership| membership.number >= confirmed).collect();
    binding.dedup();
    binding.iter().try_for_each(|membership| check_majority(group, membership, exited))?;
    Ok(binding.iter().map(|membership| membership.number).max().unwrap_or(0).saturating_add(1))
}

#[test]
fn a_group_needs_a_majority_of_every_membership_that_may_have_gone_on() {
    let set = |ranks: &[usize]| ranks.iter().copied().collect::<RankSet>();
    let membership = |number, ranks: &[usize]| Membership { number, ranks: set(ranks) };
    let first =
        History { confirmed: membership(0, &[0, 1, 2, 3, 4]), attempted: Default::default() };
    let next = |group: &[usize], histories: &[&History], exited: &[usize]| {
        next_number(&set(group), histories, &set(exited)).ok()
    };
    assert_eq!(next(&[2, 3, 4], &[&first], &[]), Some(1));
    assert_eq!(next(&[3, 4], &[&first], &[]), None);
    assert_eq!(next(&[3, 4], &[&first], &[0]), None);
    assert_eq!(next(&[3, 4], &[&first], &[0, 1]), Some(1));

    // Ranks 0 and 1 have created the context of 0, 1 and 2, and rank 2 has failed to.
    let mut failed = first.clone();
    failed.attempted[0] = Some(membership(1, &[0, 1, 2]));
    let created = History { confirmed: membership(1, &[0, 1, 2]), ..first.clone() };
    assert_eq!(next(&[0, 1], &[&created], &[]), Some(2));
    assert_eq!(next(&[2, 3, 4], &[&failed, &first], &[]), None);
    assert_eq!(next(&[1, 2], &[&created, &failed], &[]), Some(2));
}
