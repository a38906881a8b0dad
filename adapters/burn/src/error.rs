//! The errors that the adapter finds itself.

use std::fmt::Display;

use leancomm::{CommContext, Error, ErrorKind};

pub fn invalid(comm: &CommContext, reason: impl Display) -> Error {
    Error::new(ErrorKind::InvalidArgument, format!("context {:?}: {reason}", comm.key()))
}

/// The peers cannot go on without what burn has failed to `do_this`, so the context is aborted.
pub fn burn_failed(comm: &CommContext, do_this: &str, cause: impl Display) -> Error {
    comm.abort();
    Error::new(ErrorKind::Backend, format!("burn could not {do_this}: {cause}"))
}
