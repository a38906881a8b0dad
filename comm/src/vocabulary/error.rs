//! The one error type.

use std::sync::Arc;
use std::{fmt, io};

/// The result of a leancomm call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs. People read the [`Error`]'s text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting was refused. No buffer has changed.
    InvalidArgument,
    /// The key or the place is taken.
    AlreadyExists,
    /// No context has this key, or the context was removed.
    NotFound,
    /// The place or the link cannot be used here.
    Unavailable,
    /// The ranks disagree on what they are doing.
    Mismatch,
    /// A rank died, exited or removed the context while others still needed it.
    PeerLost,
    /// A rank stayed silent past the deadline.
    Timeout,
    /// The work was abandoned, or a task panicked.
    Aborted,
    /// A vendor library failed.
    Backend,
    /// The operating system refused something.
    Io,
}

impl ErrorKind {
    const ALL: [Self; 10] = [
        Self::InvalidArgument,
        Self::AlreadyExists,
        Self::NotFound,
        Self::Unavailable,
        Self::Mismatch,
        Self::PeerLost,
        Self::Timeout,
        Self::Aborted,
        Self::Backend,
        Self::Io,
    ];

    /// The number under which the kind travels between ranks. It is never 0.
    pub(crate) fn code(self) -> u8 {
        self as u8 + 1
    }

    pub(crate) fn from_code(code: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.code() == code)
    }
}

/// A failure: what happened, and which ranks are at fault.
#[derive(Clone, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Arc<Details>);

struct Details {
    kind: ErrorKind,
    ranks: Vec<usize>,
    message: String,
    /// Another rank has worded the message for passing on.
    is_hearsay: bool,
}

impl Error {
    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The world ranks at fault, in ascending order. Empty if no rank is to blame.
    pub fn ranks(&self) -> &[usize] {
        &self.0.ranks
    }

    /// A failure that blames no rank, for a library that is built on this one.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::blaming(kind, Vec::new(), message)
    }

    /// As [`new`](Self::new), with the world ranks at fault.
    pub fn blaming(kind: ErrorKind, mut ranks: Vec<usize>, message: impl Into<String>) -> Self {
        ranks.sort_unstable();
        ranks.dedup();
        Self(Arc::new(Details { kind, ranks, message: message.into(), is_hearsay: false }))
    }

    pub(super) fn hearsay(kind: ErrorKind, ranks: Vec<usize>, message: &str) -> Self {
        Self(Arc::new(Details { kind, ranks, message: message.to_owned(), is_hearsay: true }))
    }

    pub(super) fn is_hearsay(&self) -> bool {
        self.0.is_hearsay
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    #[cfg(not(feature = "cuda"))]
    pub(crate) fn without_cuda() -> Self {
        Self::new(
            ErrorKind::Unavailable,
            "CUDA is unavailable: build leancomm with its feature `cuda`",
        )
    }

    /// `attempt` completes "could not ...".
    pub(crate) fn io(attempt: &str, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let remedy = match cause.raw_os_error() {
            Some(libc::EMFILE | libc::ETOOMANYREFS) => "; raise `ulimit -n`",
            Some(libc::ENOMEM) => "; free some memory, or raise `ulimit -v`",
            Some(libc::EFBIG) => "; raise `ulimit -f`",
            _ => "",
        };
        Self::new(ErrorKind::Io, format!("could not {attempt}: {cause}{remedy}"))
    }

    pub(crate) fn with_remark(&self, remark: impl fmt::Display) -> Self {
        Self::blaming(self.kind(), self.ranks().to_vec(), format!("{self}{remark}"))
    }

    /// The same failure, with where it happened in front.
    pub(crate) fn within(&self, scope: impl fmt::Display) -> Self {
        Self::blaming(self.kind(), self.ranks().to_vec(), format!("{scope}: {self}"))
    }
}

// `main` and `unwrap` print errors with `Debug`, so it has to read as well as `Display`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}
