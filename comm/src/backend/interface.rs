//! What every back end offers, and what it is created from.

use std::sync::{Arc, OnceLock};

use super::host_call::HostCall;
use super::operation::{GroupOperations, Operation};
use crate::bootstrap::Job;
use crate::device::accel::DeviceMemory;
use crate::device::{Event, Stream};
use crate::op::{Algorithm, Data};
use crate::os::SharedTimeout;
use crate::team::{Cursor, Joining, Team};
use crate::trace::Trace;
use crate::types::{Footprint, MAX_KEY_BYTES, Place, Reductions, Result, truncate};

/// The init arguments of a new context, on the CPU or a GPU.
pub(crate) struct InitArgs<'a> {
    pub job: &'a Arc<Job>,
    pub key: &'a Arc<str>,
    /// The members' world ranks, of which this rank is one.
    pub ranks: Arc<[usize]>,
    pub timeout: SharedTimeout,
    /// The sequence number just before the first collective's.
    pub first_sequence: u64,
    pub follows_agreement: bool,
    pub forced_algorithm: Option<Algorithm>,
    pub trace: Trace,
    /// Set once the members have met: a number that all of them have, and no other context.
    pub id: OnceLock<u64>,
}

impl InitArgs<'_> {
    pub(super) fn join(&self, place: Place) -> Result<(Team, Cursor)> {
        let joining =
            Joining { follows_agreement: self.follows_agreement, ..self.joining(self.key, place) };
        Team::join(&self.job.endpoint, joining)
            .inspect(|(team, _)| self.trace.met(*self.id.get_or_init(|| team.id())))
            .inspect_err(|error| self.job.tell_launcher(error))
    }

    /// Joins a further team that serves a context. Its `name` must be unique in the job.
    pub(super) fn join_part(
        &self,
        name: &str,
        place: Place,
        check_parent: &dyn Fn() -> Result<()>,
    ) -> Result<(Team, Cursor)> {
        let (mut key, suffix) = (self.key.to_string(), format!(" ({name})"));
        truncate(&mut key, MAX_KEY_BYTES - suffix.len());
        key += &suffix;
        Team::join(
            &self.job.endpoint,
            Joining { check_parent: Some(check_parent), ..self.joining(&key, place) },
        )
    }

    fn joining<'k>(&self, key: &'k str, place: Place) -> Joining<'k> {
        Joining::new(key, self.ranks.clone(), place, self.timeout.clone())
    }
}

/// One rank's communicator on one place. Dropping it abandons unfinished work, and neither
/// panics nor waits for peers.
pub(crate) trait Backend: Send + Sync {
    /// Runs or queues the operation on `stream`. A collective gets the next sequence number.
    fn issue(&self, operation: &mut Operation<'_>, stream: &Stream) -> Result<()>;

    /// As `issue`. The collectives share one sequence number, and run before the messages.
    fn issue_group(&self, operations: &mut GroupOperations<'_>, stream: &Stream) -> Result<()>;

    /// Starts an `isend` or `irecv` behind the work on `stream`.
    fn post(&self, operation: &mut Operation<'_>, stream: &Stream) -> Result<Event>;

    /// Waits for a message that no receive has been issued for. Returns its sender and its contents.
    fn probe(&self, peer: Option<usize>, tag: u32) -> Result<(usize, Data)>;

    fn try_probe(&self, peer: Option<usize>, tag: u32) -> Result<Option<(usize, Data)>>;

    /// Runs the call on this thread, under the next sequence number.
    fn run_host_call(&self, call: &mut dyn HostCall, stream: &Stream) -> Result<()>;

    /// The memory holds `counted` until it is freed.
    fn alloc_device(
        &self,
        data: Data,
        counted: Arc<Footprint>,
        stream: &Stream,
    ) -> Result<DeviceMemory>;

    /// Returns the communicator's failure, or a loss that is known already. It never waits.
    fn check(&self) -> Result<()>;

    /// Uses up a sequence number for a collective that the API layer has refused.
    fn skip(&self);

    /// Waits for the work on `stream`, and returns its failure or the communicator's.
    fn synchronize(&self, stream: &Stream) -> Result<()>;

    /// Refuses further operations, drains the queued ones within the deadline, and leaves.
    fn close(&self) -> Result<()>;

    /// Fails the communicator, unblocks its waiting callers, and tells the peers.
    fn abort(&self);

    fn reductions(&self) -> Reductions;

    /// How many slots of shared memory `footprint` counts.
    fn slots(&self) -> usize;

    fn footprint(&self) -> Footprint;
}
