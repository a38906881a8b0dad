//! What is known of a peer in one context.

use crate::types::{Error, Report};

/// A peer's status in one context.
pub(crate) enum Standing {
    Active,
    Failed(Report),
    /// It closed the context without an error.
    Left,
    Dead,
    /// There has never been a connection to it, and there can be none, for this reason.
    Unreachable(Error),
}
