//! The control plane: invitations to a new context, peers' failures, mismatch reports, hang diagnosis,
//! and the ballots of a membership agreement.

mod ballot;
mod blame;
mod handler;
mod init_signature;
mod messages;
mod mismatch;
#[cfg(test)]
mod tests;
mod wait_graph;
mod wait_state;

pub(crate) use ballot::{Ballot, History, Membership, Stance, View};
pub(crate) use blame::{check_deadline, check_statuses};
pub(crate) use handler::{
    Endpoint, Handler, close_context, fail_context, forget_context, new_endpoint, status_in,
};
pub(crate) use init_signature::InitSignature;
pub(crate) use messages::{Control, Invitation};
pub(crate) use mismatch::{MAX_CALL_RECORD_BYTES, call_record, mismatch_error};
pub(crate) use wait_graph::WaitForGraph;
