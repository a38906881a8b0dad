//! Finding the ranks at fault, and not those that only waited for them or left because of them.

use std::collections::BTreeSet;

use smallvec::SmallVec;

use super::handler::Link;
use super::inquiry::Inquiry;
use crate::op::Call;
use crate::os::{Patience, Verdict};
use crate::transport::Standing;
use crate::transport::shm::Seat;
use crate::types::{Error, ErrorKind, Ranks, Result};

/// Fails if any of these needed ranks is gone or has failed. `left_how` completes "rank 2 ...".
///
/// Those that went without a word are at fault. One that failed was itlink let down, so its
/// report is passed on in place of its name.
pub(crate) fn check_standings(
    link: &Link,
    standings: &mut dyn Iterator<Item = (usize, Standing)>,
    left_how: &str,
) -> Result<()> {
    let (mut dead, mut left, mut reported, mut unreachable) = (Vec::new(), Vec::new(), None, None);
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
    // A rank that went because it had lost another of these, in any context, is not to blame.
    let gone = [&dead[..], &left[..]].concat();
    let is_cause =
        |&rank: &usize| first_loss_of(link, rank).is_none_or(|lost| !gone.contains(&lost));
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

/// Checks the deadline of a wait for the `awaited` world ranks. It publishes the wait record,
/// and warns or fails with `Timeout` when it is time.
pub(crate) fn keep_vigil(
    link: &Link,
    seat: Seat,
    call: Call,
    patience: &mut Patience,
    awaited: &mut dyn Iterator<Item = usize>,
) -> Result<()> {
    let awaited: SmallVec<[usize; 32]> = awaited.collect();
    seat.slot(&link.host).vigil.publish(awaited.iter().copied());
    link.host.beat();
    let verdict = patience.look();
    if verdict == Verdict::Wait || awaited.is_empty() {
        return Ok(());
    }
    let mut inquiry = Inquiry::new(link, seat, call, patience.timeout());
    let awaited = BTreeSet::from_iter(awaited);
    let found = inquiry.follow(&awaited).unwrap_or_else(|| inquiry.circle(&awaited));
    patience.conclude_inquiry(verdict, &call.scope(&seat.key(&link.host)), found)
}

/// The first rank that `rank` has lost, as far as this rank knows.
fn first_loss_of(link: &Link, rank: usize) -> Option<usize> {
    match link.host.index_of(rank) {
        Some(index) => link.host.first_loss_of(index),
        None => link.connection(rank).handler.first_loss,
    }
}
