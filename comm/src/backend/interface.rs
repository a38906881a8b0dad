//! What every back end offers, and what it is created from.

use std::sync::Arc;
use std::time::Duration;

use super::operation::{GroupOperations, Operation};
use crate::bootstrap::Job;
use crate::device::Stream;
use crate::op::Algorithm;
use crate::team::{Cursor, Team};
use crate::trace::Trace;
use crate::types::{Footprint, Place, Result};

/// The init arguments of a new context, on the CPU or a GPU.
pub(crate) struct InitArgs<'a> {
    pub job: &'a Arc<Job>,
    pub key: &'a Arc<str>,
    /// The members' world ranks, of which this rank is one.
    pub ranks: Arc<[usize]>,
    pub timeout: Duration,
    /// The sequence number just before the first collective's.
    pub first_sequence: u64,
    pub follows_agreement: bool,
    pub forced_algorithm: Option<Algorithm>,
    pub trace: Trace,
}

impl InitArgs<'_> {
    pub(super) fn join(&self, place: Place) -> Result<(Team, Cursor)> {
        Team::join(
            &self.job.endpoint,
            self.key,
            self.ranks.clone(),
            place,
            self.timeout,
            self.follows_agreement,
        )
        .inspect(|(team, _)| self.trace.met(team.id()))
        .inspect_err(|error| self.job.tell_launcher(error))
    }
}

/// One rank's communicator on one place. Dropping it abandons unfinished work, and neither
/// panics nor waits for peers.
pub(crate) trait Backend: Send + Sync {
    /// Runs or queues the operation on `stream`. A collective gets the next sequence number.
    fn issue(&self, operation: &mut Operation<'_>, stream: &Stream) -> Result<()>;

    /// As `issue`. The collectives share one sequence number, and run before the messages.
    fn issue_group(&self, operations: &mut GroupOperations<'_>, stream: &Stream) -> Result<()>;

    /// Uses up a sequence number for a collective that the API layer has refused.
    fn skip(&self);

    /// Waits for the work on `stream`, and returns its failure or the communicator's.
    fn synchronize(&self, stream: &Stream) -> Result<()>;

    /// Refuses further operations, drains the queued ones within the deadline, and leaves.
    fn close(&self) -> Result<()>;

    /// Fails the communicator, unblocks its waiting callers, and tells the peers.
    fn abort(&self);

    fn footprint(&self) -> Footprint;
}
