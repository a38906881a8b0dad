//! Finding out who called what, after the ranks have disagreed.

use crate::control::{MAX_CALL_RECORD_BYTES, call_record, mismatch_error};
use crate::op::{Call, Request};
use crate::team::{Session, Team};
use crate::types::{Error, Result};

/// The `Mismatch` from all members' call records. `None` if they cannot be read, and on a rank that is no
/// leader if the team spans nodes. The session is under `Call::MISMATCH_REPORT` from here on.
#[cold]
pub(super) fn compare_calls<'r>(
    team: &Team,
    session: &mut Session<'_>,
    call: Call,
    requests: &mut dyn Iterator<Item = &'r Request<'r>>,
) -> Result<Option<Error>> {
    session.set_call(Call::MISMATCH_REPORT);
    let records = team.allgather_bytes(
        session,
        &call_record(call, requests, team.size()),
        MAX_CALL_RECORD_BYTES,
    )?;
    Ok(records.and_then(|records| mismatch_error(&team.ranks, &records)))
}

/// Adds to a mismatch within one node the details that the signatures do not show.
#[cold]
pub(super) fn explain<'r>(
    team: &Team,
    session: &mut Session<'_>,
    mut requests: impl Iterator<Item = &'r Request<'r>>,
    error: Error,
) -> Error {
    if !(session.has_disagreed() && session.calls().any(|call| call.has_digests())) {
        return error;
    }
    compare_calls(team, session, session.call(), &mut requests).ok().flatten().unwrap_or(error)
}
