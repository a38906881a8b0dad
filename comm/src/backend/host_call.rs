//! A call that takes several steps on host memory, and counts as one collective.

use crate::device::host::Memory;
use crate::op::{Collective, Counts, Data, Request, Signature};
use crate::team::{Cursor, Team};
use crate::types::{ElementType, Error, ErrorKind, ReduceOp, RemoteError, Result, decode, encode};

/// Runs one collective of known lengths, as a part of the call.
pub(crate) type RunStep<'a> = &'a mut dyn FnMut(&Collective, &Counts<'_>, Memory<'_>) -> Result<()>;

pub(crate) trait HostCall {
    fn signature(&self) -> Signature;

    /// What stands for the call in a trace.
    fn request(&self) -> Request<'static>;

    /// The inner error is a refusal, which all ranks get alike, and after which the context is still
    /// usable.
    fn run(&mut self, team: &Team, run: RunStep<'_>) -> Result<Result<()>>;

    /// After a `run` that has succeeded, and before the next collective.
    fn finish(&mut self, _cursor: &mut Cursor) {}
}

pub(super) fn words(count: usize) -> Data {
    Data { element: ElementType::U64, count }
}

/// Turns the first rank's error into a refusal by all. It is also a barrier.
pub(super) fn on_all_ranks<T>(team: &Team, run: RunStep<'_>, own: Result<T>) -> Result<Result<T>> {
    let (mut first, none) =
        ([if own.is_ok() { usize::MAX } else { team.own.0 }], &Counts::default());
    let least = Collective::Allreduce { data: words(1), op: ReduceOp::Min };
    run(&least, none, (None, bytemuck::cast_slice_mut(&mut first)))?;
    let [root] = first;
    let Some(&rank) = team.ranks.get(root) else { return Ok(own) };

    let mut report =
        own.err().map(|error| encode(&RemoteError::verbatim(&error))).unwrap_or_default();
    report.resize(RemoteError::MAX_BYTES, 0);
    let data = Data { element: ElementType::U8, count: report.len() };
    run(&Collective::Broadcast { data, root }, none, (None, &mut report))?;
    let error = decode::<RemoteError>(&report)
        .map_or(Error::new(ErrorKind::Io, "it failed"), |report| report.to_error());
    Ok(Err(error.within(format_args!("on rank {rank}")).with_ranks([rank])))
}
