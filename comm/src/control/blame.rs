//! Finding the ranks at fault, and not those that only waited for them or left because of them.

use std::collections::BTreeSet;

use smallvec::SmallVec;

use super::handler::Endpoint;
use super::wait_graph::WaitForGraph;
use crate::op::Call;
use crate::os::{Deadline, DeadlineStatus};
use crate::transport::PeerStatus;
use crate::transport::shm::SlotHandle;
use crate::types::{Error, ErrorKind, Ranks, Result};

/// Fails if any of these needed ranks is gone or has failed. `left_how` completes "rank 2 ...".
///
/// Those that went without a word are at fault. One that failed was itself let down, so its
/// report is passed on in place of its name.
pub(crate) fn check_statuses(
    endpoint: &Endpoint,
    mut statuses: impl Iterator<Item = (usize, PeerStatus)>,
    left_how: &str,
) -> Result<()> {
    check_each_status(endpoint, &mut || statuses.next(), left_how)
}

/// This is compiled once. A `dyn Iterator` would add several methods for every caller.
fn check_each_status(
    endpoint: &Endpoint,
    next_status: &mut dyn FnMut() -> Option<(usize, PeerStatus)>,
    left_how: &str,
) -> Result<()> {
    let (mut dead, mut left, mut reported, mut unreachable) = (Vec::new(), Vec::new(), None, None);
    while let Some((rank, status)) = next_status() {
        match status {
            PeerStatus::Active => {}
            PeerStatus::Dead => dead.push(rank),
            PeerStatus::Left => left.push(rank),
            PeerStatus::Failed(report) => _ = reported.get_or_insert(report.to_error()),
            PeerStatus::Unreachable(error) => _ = unreachable.get_or_insert(error),
        }
    }
    if dead.is_empty() && left.is_empty() {
        return reported.or(unreachable).map_or(Ok(()), Err);
    }
    // A rank that went because it had lost another of these, in any context, is not to blame.
    let gone = [&dead[..], &left[..]].concat();
    let is_cause =
        |&rank: &usize| first_loss_of(endpoint, rank).is_none_or(|lost| !gone.contains(&lost));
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
pub(crate) fn check_deadline(
    endpoint: &Endpoint,
    handle: SlotHandle,
    call: Call,
    deadline: &mut Deadline,
    mut awaited: impl Iterator<Item = usize>,
) -> Result<()> {
    check_wait(endpoint, handle, call, deadline, &mut || awaited.next())
}

fn check_wait(
    endpoint: &Endpoint,
    handle: SlotHandle,
    call: Call,
    deadline: &mut Deadline,
    next_awaited: &mut dyn FnMut() -> Option<usize>,
) -> Result<()> {
    let awaited: SmallVec<[usize; 32]> = std::iter::from_fn(next_awaited).collect();
    handle.slot(&endpoint.shm).publish_wait(call, deadline.waited(), awaited.iter().copied());
    endpoint.shm.heartbeat();
    let status = deadline.poll();
    if status == DeadlineStatus::Wait || awaited.is_empty() {
        return Ok(());
    }
    let mut graph = WaitForGraph::new(endpoint, handle, call, deadline.timeout());
    let awaited = BTreeSet::from_iter(awaited);
    if graph.latest_movement(&awaited, deadline).is_some_and(|idle| deadline.rewind_to(idle)) {
        return Ok(());
    }
    let found = graph.follow(&awaited).unwrap_or_else(|| graph.circle(&awaited));
    deadline
        .conclude_diagnosis(status, &call.scope(&handle.key(&endpoint.shm)), found)
        .map_err(|error| error.marked_as_deadlock(graph.has_found_cycle))
}

/// The first rank that `rank` has lost, as far as this rank knows.
fn first_loss_of(endpoint: &Endpoint, rank: usize) -> Option<usize> {
    match endpoint.shm.index_of(rank) {
        Some(index) => endpoint.shm.first_loss_of(index),
        None => endpoint.connection(rank).handler.first_loss,
    }
}
