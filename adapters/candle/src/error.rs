//! leancomm's errors within candle's.

use std::{fmt, io};

use candle_core::{Error, Result};
use leancomm::{CommContext, ErrorKind};

/// Shows the kind before the message.
#[derive(Debug)]
struct Cause(leancomm::Error);

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

impl std::error::Error for Cause {}

/// leancomm's error behind one of candle's, with its kind and the ranks at fault.
pub fn cause(error: &Error) -> Option<&leancomm::Error> {
    match error {
        Error::Io(error) => error.get_ref()?.downcast_ref().map(|Cause(error)| error),
        Error::WrappedContext { wrapped, .. } => {
            wrapped.downcast_ref().or_else(|| cause(wrapped.downcast_ref()?))
        }
        Error::Context { inner, .. }
        | Error::WithPath { inner, .. }
        | Error::WithBacktrace { inner, .. } => cause(inner),
        _ => None,
    }
}

/// This variant keeps an error's type, and adds nothing to its text.
pub(crate) fn wrap(error: leancomm::Error) -> Error {
    Error::Io(io::Error::other(Cause(error)))
}

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    wrap(leancomm::Error::new(ErrorKind::InvalidArgument, message))
}

/// Uses up the number of a collective that has failed before it reached leancomm. Otherwise the
/// peers could take this rank's next call for this one.
pub(crate) fn skip(comm: &CommContext) {
    let no_such_root = usize::MAX;
    let _ = comm.broadcast(&mut [0u8; 0], no_such_root);
}

/// For a series of calls that cannot be resumed. The peers wait for the rest of it, so a failure
/// aborts the context, which tells them.
pub(crate) fn or_abort<T>(comm: &CommContext, series: impl FnOnce() -> Result<T>) -> Result<T> {
    series().inspect_err(|_| comm.abort())
}
