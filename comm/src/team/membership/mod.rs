//! How the survivors of a failure agree on who they are, for `shrink` and `recover`.

mod agreement;
mod contacts;
mod quorum;

pub(crate) use agreement::{Proposal, agree};
pub(crate) use quorum::Lineage;
