//! Comparing the ranks' log entries for one collective.

use crate::backend::failure::CallError;
use crate::op::Call;
use crate::team::{LogEntry, Team};
use crate::types::{Error, ErrorKind, Result};

/// A collective in which the ranks differ.
pub(super) struct Difference {
    pub failure: CallError,
    /// The signatures do not show how, so a mismatch report is needed.
    pub needs_call_records: bool,
}

impl From<CallError> for Difference {
    fn from(failure: CallError) -> Self {
        Self { failure, needs_call_records: false }
    }
}

/// Compares the log entries of all members, given in order.
pub(super) fn compare(
    team: &Team,
    entries: impl Iterator<Item = LogEntry> + Clone,
) -> Result<(), Difference> {
    let calls = entries.clone().map(|entry| entry.call);
    let own = || calls.clone().nth(team.own.0).expect("this rank is a member");
    if !Call::agree(calls.clone()) {
        let calls: Vec<_> = team.ranks.iter().copied().zip(calls.clone()).collect();
        let failure = (Call::mismatch(&calls, |index| calls[index].1.in_full()), own());
        return Err(Difference {
            failure,
            needs_call_records: calls.iter().any(|(_, call)| call.has_digests()),
        });
    }
    if entries.fold(0u64, |sum, entry| sum.wrapping_add(entry.balance)) != 0 {
        let message = "ranks disagree: a message has its send on one side of this collective and its recv on the other, \
                       and the library would mix the two up";
        return Err((Error::new(ErrorKind::Mismatch, message), own()).into());
    }
    Ok(())
}
