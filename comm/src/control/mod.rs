//! The control plane: invitations to a new context, peers' failures, mismatch reports and hang diagnosis.

mod blame;
mod handler;
mod inquest;
mod inquiry;
mod messages;
mod terms;
mod testimony;
#[cfg(test)]
mod tests;

pub(crate) use blame::{check_standings, keep_vigil};
pub(crate) use handler::{
    Handler, Link, close_context, fail_context, forget_context, new_link, standing_in,
};
pub(crate) use inquest::{MAX_INQUEST_BYTES, state, verdict};
pub(crate) use inquiry::Inquiry;
pub(crate) use messages::{Control, Invitation};
pub(crate) use terms::Terms;
