//! What is known of a peer in one context.

use crate::types::{Error, RemoteError};

/// A peer's status in one context.
pub(crate) enum PeerStatus {
    Active,
    Failed(RemoteError),
    /// It closed the context without an error.
    Left,
    Dead,
    /// There has never been a connection to it, and there can be none, for this reason.
    Unreachable(Error),
}
