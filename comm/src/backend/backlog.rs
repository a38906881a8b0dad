//! Calls that pile up behind a slow peer: the warning, and the limit that a user may set.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Once};

use super::host_call::HostCall;
use super::interface::Backend;
use super::operation::{GroupOperations, Operation};
use crate::device::accel::DeviceMemory;
use crate::device::{Event, Stream};
use crate::op::{Data, Direction};
use crate::os::{lock, warn};
use crate::types::{Footprint, Reductions, Result};

/// A few hundred thousand calls take this much.
const WARN_AT_BYTES: usize = 64 << 20;

pub(super) struct BacklogWarning(Once);

impl BacklogWarning {
    pub const fn new() -> Self {
        Self(Once::new())
    }

    /// Warns, once, if the context's queued calls take too many `bytes`.
    #[inline]
    pub fn check(&self, key: &str, bytes: usize) {
        if bytes >= WARN_AT_BYTES {
            self.0.call_once(|| {
                warn(&format!(
                    "context {key:?}: its queued calls take {} MiB, as they are issued faster than they \
                     end; sync more often, or set ContextOptions::max_queued",
                    bytes >> 20
                ))
            });
        }
    }
}

/// A back end whose calls return only once at most `limit` of them are unfinished.
pub(crate) struct Limited {
    backend: Arc<dyn Backend>,
    limit: usize,
    /// The events of the calls that may be unfinished, oldest first.
    queued: Mutex<VecDeque<Event>>,
}

impl Limited {
    pub fn new(backend: Arc<dyn Backend>, limit: usize) -> Self {
        Self { backend, limit, queued: Mutex::default() }
    }

    fn note_call_on(&self, stream: &Stream) {
        // What goes into a graph is not queued.
        if !stream.device().is_ok_and(|stream| stream.may_be_capturing()) {
            stream.record().into_iter().for_each(|event| self.note(event));
        }
    }

    fn note(&self, event: Event) {
        let mut queued = lock(&self.queued);
        queued.push_back(event);
        while queued.front().is_some_and(Event::has_ended) {
            queued.pop_front();
        }
        if queued.len() > self.limit {
            // Messages end in any order.
            queued.retain(|event| !event.has_ended());
        }
        let excess = queued.len().saturating_sub(self.limit);
        let oldest: Vec<_> = queued.range(..excess).cloned().collect();
        drop(queued);
        oldest.iter().for_each(Event::await_end);
    }
}

impl Backend for Limited {
    fn issue(&self, operation: &mut Operation<'_>, stream: &Stream) -> Result<()> {
        let is_queued = !operation.operands.has_borrowed();
        self.backend.issue(operation, stream)?;
        is_queued.then(|| self.note_call_on(stream));
        Ok(())
    }

    fn issue_group(&self, operations: &mut GroupOperations<'_>, stream: &Stream) -> Result<()> {
        let is_queued = !operations.has_borrowed();
        self.backend.issue_group(operations, stream)?;
        is_queued.then(|| self.note_call_on(stream));
        Ok(())
    }

    /// A receive does not count, since it is meant to be posted ahead.
    fn post(&self, operation: &mut Operation<'_>, stream: &Stream) -> Result<Event> {
        let is_send =
            operation.request.op.message().is_some_and(|it| it.direction == Direction::Send);
        let event = self.backend.post(operation, stream)?;
        is_send.then(|| self.note(event.clone()));
        Ok(event)
    }

    fn probe(&self, peer: Option<usize>, tag: u32) -> Result<(usize, Data)> {
        self.backend.probe(peer, tag)
    }

    fn try_probe(&self, peer: Option<usize>, tag: u32) -> Result<Option<(usize, Data)>> {
        self.backend.try_probe(peer, tag)
    }

    fn run_host_call(&self, call: &mut dyn HostCall, stream: &Stream) -> Result<()> {
        self.backend.run_host_call(call, stream)
    }

    fn alloc_device(
        &self,
        data: Data,
        counted: Arc<Footprint>,
        stream: &Stream,
    ) -> Result<DeviceMemory> {
        self.backend.alloc_device(data, counted, stream)
    }

    fn skip(&self) {
        self.backend.skip();
    }

    fn check(&self) -> Result<()> {
        self.backend.check()
    }

    fn synchronize(&self, stream: &Stream) -> Result<()> {
        self.backend.synchronize(stream)
    }

    fn close(&self) -> Result<()> {
        self.backend.close()
    }

    fn abort(&self) {
        self.backend.abort();
    }

    fn reductions(&self) -> Reductions {
        self.backend.reductions()
    }

    fn slots(&self) -> usize {
        self.backend.slots()
    }

    fn footprint(&self) -> Footprint {
        let events = lock(&self.queued).capacity() * size_of::<Event>();
        self.backend.footprint().plus(Footprint::on_host(events))
    }
}
