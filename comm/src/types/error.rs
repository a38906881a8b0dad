//! The one error type.

use std::sync::Arc;
use std::time::Duration;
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
    /// The place or the transport cannot be used here.
    Unavailable,
    /// The ranks disagree on what they are doing.
    Mismatch,
    /// A rank died, exited or removed the context while others still needed it, or a connection
    /// between two ranks broke.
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

/// A failure: what happened, and which ranks are at fault.
///
/// Its text is for people, and may change between releases.
///
/// ```
/// use leancomm::{CommContextManager, ErrorKind, Place};
///
/// let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
/// let error = comm.broadcast(&mut [0u8; 4], comm.size()).unwrap_err(); // there is no such root
/// assert_eq!((error.kind(), error.ranks()), (ErrorKind::InvalidArgument, &[][..]));
/// # Ok::<(), leancomm::Error>(())
/// ```
#[derive(Clone, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Arc<Details>);

struct Details {
    kind: ErrorKind,
    ranks: Vec<usize>,
    message: String,
    wording: Wording,
    /// A timeout of ranks that were waiting for each other.
    is_deadlock: bool,
}

/// How the message is to be passed on to other ranks.
#[derive(Clone)]
pub(super) enum Wording {
    Own,
    /// It tells of a wait that was given up. This is what follows "waiting for".
    WaitFor(String),
    /// A remote error, which another rank has already worded for passing on.
    Remote,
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

    /// The same failure, with these world ranks at fault.
    #[must_use]
    pub fn with_ranks(self, ranks: impl IntoIterator<Item = usize>) -> Self {
        Self::blaming(self.kind(), ranks.into_iter().collect(), self.to_string())
    }

    pub(crate) fn blaming(kind: ErrorKind, ranks: Vec<usize>, message: impl Into<String>) -> Self {
        Self::worded(kind, ranks, message.into(), Wording::Own)
    }

    /// Giving up on `whom`, which describes the `ranks`. `setting` is what has set the deadline.
    pub(crate) fn timeout(ranks: Vec<usize>, waited: Duration, whom: &str, setting: &str) -> Self {
        let whom = format!("{whom}; {setting} sets this deadline");
        Self::worded(
            ErrorKind::Timeout,
            ranks,
            format!("waited {waited:?} for {whom}"),
            Wording::WaitFor(whom),
        )
    }

    pub(super) fn worded(
        kind: ErrorKind,
        mut ranks: Vec<usize>,
        message: String,
        wording: Wording,
    ) -> Self {
        ranks.sort_unstable();
        ranks.dedup();
        Self(Arc::new(Details { kind, ranks, message, wording, is_deadlock: false }))
    }

    pub(crate) fn is_deadlock(&self) -> bool {
        self.0.is_deadlock
    }

    pub(crate) fn marked_as_deadlock(self, is_deadlock: bool) -> Self {
        let Details { kind, ranks, message, wording, .. } = &*self.0;
        let (ranks, message, wording) = (ranks.clone(), message.clone(), wording.clone());
        Self(Arc::new(Details { kind: *kind, ranks, message, wording, is_deadlock }))
    }

    pub(super) fn wording(&self) -> &Wording {
        &self.0.wording
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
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
        self.reworded(format!("{self}{remark}"))
    }

    /// The same failure, with where it happened in front.
    pub(crate) fn within(&self, scope: impl fmt::Display) -> Self {
        self.reworded(format!("{scope}: {self}"))
    }

    fn reworded(&self, message: String) -> Self {
        let wording = match self.wording() {
            Wording::Remote => Wording::Own,
            wording => wording.clone(),
        };
        Self::worded(self.kind(), self.ranks().to_vec(), message, wording)
            .marked_as_deadlock(self.is_deadlock())
    }
}

// `main` and `unwrap` print errors with `Debug`, so it has to read as well as `Display`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}
