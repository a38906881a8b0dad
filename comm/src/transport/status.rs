//! What is known of a peer in one context.

use crate::types::{Error, Report};

/// Where a rank stands in one context.
pub(crate) enum Standing {
    Active,
    Failed(Report),
    /// It closed the context with nothing to report.
    Left,
    Dead,
    /// There has never been a connection to it, and there can be none, for this reason.
    Unreachable(Error),
}
