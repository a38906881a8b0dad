//! Comparing the ranks' log entries for one collective.

use super::watch::Trouble;
use crate::op::Call;
use crate::team::{Posting, Team};
use crate::types::{Error, ErrorKind, Result};

/// A collective in which the ranks differ.
pub(super) struct Difference {
    pub trouble: Trouble,
    /// The signatures do not show how, so a mismatch report is needed.
    pub needs_inquest: bool,
}

impl From<Trouble> for Difference {
    fn from(trouble: Trouble) -> Self {
        Self { trouble, needs_inquest: false }
    }
}

/// Compares the log entries of all members, given in order.
pub(super) fn compare(
    team: &Team,
    postings: impl Iterator<Item = Posting> + Clone,
) -> Result<(), Difference> {
    let calls = postings.clone().map(|posting| posting.call);
    let own = || calls.clone().nth(team.own.0).expect("this rank is a member");
    if !Call::agree(calls.clone()) {
        let calls: Vec<_> = team.ranks.iter().copied().zip(calls.clone()).collect();
        let trouble = (Call::mismatch(&calls, |index| calls[index].1.what()), own());
        return Err(Difference {
            trouble,
            needs_inquest: calls.iter().any(|(_, call)| call.has_lists()),
        });
    }
    if postings.fold(0u64, |sum, posting| sum.wrapping_add(posting.balance)) != 0 {
        let message = "ranks disagree: a message has its send on one side of this collective and its recv on the other, \
                       and NCCL would mix the two up";
        return Err((Error::new(ErrorKind::Mismatch, message), own()).into());
    }
    Ok(())
}
