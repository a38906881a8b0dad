//! leancomm's errors within candle's.

use candle_core::Error;
use leancomm::{CommContext, ErrorKind};

/// leancomm's error behind one of candle's, with its kind and the ranks at fault.
pub fn cause(error: &Error) -> Option<&leancomm::Error> {
    match error {
        Error::WrappedContext { wrapped, .. } => wrapped.downcast_ref(),
        Error::Context { inner, .. }
        | Error::WithPath { inner, .. }
        | Error::WithBacktrace { inner, .. } => cause(inner),
        _ => None,
    }
}

/// The one variant that keeps an error's type.
pub(crate) fn wrap(error: leancomm::Error) -> Error {
    Error::WrappedContext { wrapped: Box::new(error), context: "leancomm".to_owned() }
}

pub(crate) fn invalid(message: String) -> Error {
    wrap(leancomm::Error::new(ErrorKind::InvalidArgument, message))
}

/// Uses up the number of a collective that has failed before it reached leancomm. Otherwise the
/// peers could take this rank's next call for this one.
pub(crate) fn skip(comm: &CommContext) {
    let no_such_root = usize::MAX;
    let _ = comm.broadcast(&mut [0u8; 0], no_such_root);
}
