//! The seam between the front and whatever carries operations out.

mod failure;
mod host;
#[cfg(feature = "cuda")]
mod nccl;

pub(crate) use host::HostBackend;
#[cfg(feature = "cuda")]
pub(crate) use nccl::{NcclBackend, Watchdog};

use crate::device::{Operands, Stream};
use crate::vocabulary::{Error, ErrorKind, Footprint, Result, Signature};

/// One call, with its arguments checked.
pub(crate) struct Operation<'a> {
    pub signature: Signature,
    pub operands: Operands<'a>,
}

/// One rank's communicator on one place. Dropping it abandons unfinished work, and neither
/// panics nor waits for peers.
pub(crate) trait Backend: Send + Sync {
    /// Gives the operation the next number, and runs or queues it on `stream`.
    fn issue(&self, operation: &mut Operation<'_>, stream: &Stream) -> Result<()>;

    /// Uses up a number for a call that the front has refused.
    fn skip(&self);

    /// Waits for the work on `stream`, and returns its failure or the communicator's.
    fn synchronize(&self, stream: &Stream) -> Result<()>;

    /// Refuses further operations, drains the queued ones within the deadline, and leaves.
    fn close(&self) -> Result<()>;

    /// Fails the communicator, frees those who wait on it, and tells the peers.
    fn abort(&self);

    fn footprint(&self) -> Footprint;
}

fn removed(key: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("context {key:?} was removed"))
}
