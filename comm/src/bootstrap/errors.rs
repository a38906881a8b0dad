//! The start-up errors and the deadline that all ways to find the peers share.

use crate::os::{Deadline, DeadlineStatus};
use crate::types::{Error, ErrorKind, Ranks, Result};

/// Warns about the ranks that have not started, or gives up on them, when it is time. `absent`
/// gives their numbers, if known, and the text that follows "waiting for them to start".
pub(crate) fn check_deadline(
    deadline: &mut Deadline,
    (rank, size): (usize, usize),
    absent: impl FnOnce() -> (Vec<usize>, String),
) -> Result<()> {
    let status = deadline.poll();
    if status == DeadlineStatus::Wait {
        return Ok(());
    }
    let (absent, remark) = absent();
    let whom =
        if absent.is_empty() { "the other ranks".to_owned() } else { Ranks(&absent).to_string() };
    deadline.conclude(
        status,
        &format!("starting rank {rank} of {size}"),
        (absent, format!("{whom} to start{remark}")),
    )
}

pub(super) fn lost(rank: usize) -> Error {
    Error::blaming(
        ErrorKind::PeerLost,
        vec![rank],
        format!("rank {rank} exited or died during start-up"),
    )
}

pub(super) fn claimed_twice(rank: usize) -> Error {
    conflict(rank, &format!("two processes claim to be rank {rank}"))
}

pub(super) fn other_size((rank, size): (usize, usize), (own, own_size): (usize, usize)) -> Error {
    conflict(
        rank,
        &format!("rank {rank} has a world size of {size}, but rank {own} has {own_size}"),
    )
}

/// The error for a process whose claimed `rank` or world size conflicts with the others'.
fn conflict(rank: usize, how: &str) -> Error {
    let message =
        format!("{how}; if they belong to different jobs, give each job its own MASTER_PORT");
    Error::blaming(ErrorKind::Mismatch, vec![rank], message)
}
