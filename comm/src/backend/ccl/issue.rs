//! Issuing operations to a collective library, in order with their streams and buffers.

use std::sync::{Arc, Mutex};

use super::hazards::{HazardGuards, buffers_of};
use super::steps::Steps;
use super::tracker::{OperationEvents, Tracker};
use super::watchdog::Watchdog;
use crate::backend::GroupOperations;
use crate::backend::interface::Backend;
use crate::backend::operation::Operation;
use crate::device::Stream;
use crate::device::accel::{
    Device, DeviceMemory, DeviceStream, HazardTracking, Helper, LastLaunch, Outcomes, StreamEvent,
};
use crate::os::lock;
use crate::transport::shm::SLOT_BYTES;
use crate::types::{Error, Footprint, Result};

pub(crate) struct CclBackend {
    pub device: &'static Device,
    /// This rank's number in the context, and the context's size.
    pub rank_and_size: (usize, usize),
    pub tracker: Arc<Tracker>,
    /// The tracker, as streams and buffers hold it.
    pub outcomes: Arc<dyn Outcomes>,
    pub device_order: &'static Mutex<Option<LastLaunch>>,
    /// The context's own launch order, in place of the GPU's: for a concurrent context, and for a
    /// single-rank context, which has no NCCL.
    pub own_order: Option<Mutex<Option<LastLaunch>>>,
    pub checks_before_launch: bool,
    pub watchdog: Arc<Watchdog>,
}

impl CclBackend {
    /// Runs `issue` with this context's launch order locked. Whichever order it uses, NCCL takes
    /// the launches on a GPU from one thread at a time.
    #[inline]
    fn in_turn<T>(&self, issue: impl FnOnce(&mut Option<LastLaunch>) -> T) -> T {
        let Some(own_order) = &self.own_order else {
            return issue(&mut lock(self.device_order));
        };
        let _turn = self.tracker.communicator.is_some().then(|| lock(self.device_order)); // edge: one launch at a time
        issue(&mut lock(own_order))
    }

    /// Issues operations that are either all collectives or all messages.
    #[inline]
    fn issue_alike(&self, operations: &[Operation<'_>], stream: &Stream) -> Result<()> {
        let stream = stream.device().inspect_err(|_| self.refuse(operations))?;
        let _entered = self.device.enter()?;
        if stream.is_capturing()? {
            return self.tracker.failure.report(self.capture(operations, stream));
        }
        let queued = self.in_turn(|order| self.enqueue(operations, stream, order));
        let (number, done) = self.tracker.failure.report(queued)?;
        if operations[0].request.op.is_barrier() {
            done.wait()?; // edge: a barrier's own stream
            return self.tracker.failure.report(self.tracker.settle(number));
        }
        Ok(())
    }

    fn refuse(&self, operations: &[Operation<'_>]) {
        if !operations[0].request.op.is_message() {
            self.skip();
        }
    }

    /// Returns the operations' number in the tracker, and the event after them.
    #[inline]
    fn enqueue(
        &self,
        operations: &[Operation<'_>],
        stream: &DeviceStream,
        order: &mut Option<LastLaunch>,
    ) -> Result<(u64, StreamEvent)> {
        let mut guards = HazardGuards::new(operations, stream);
        self.tracker.admit()?;
        guards.check_poison().inspect_err(|_| self.refuse(operations))?;

        let context = Arc::as_ptr(&self.tracker).addr();
        let mut queue = || {
            guards.begin(order.as_ref().map(|last| &last.done))?;
            let other_context = order
                .as_ref()
                .filter(|last| last.context != context && !stream.has(&last.done))
                .map(|last| last.done.clone());
            let events = OperationEvents { other_context, reached: stream.event()?, done: None };
            let number = self.tracker.enter(operations, stream, events)?;
            if self.checks_before_launch {
                self.tracker.await_check()?; // edge: the check before the launch
            }
            let launched =
                self.launch(operations, stream, Helper::Bridge, &mut |error| guards.leak(error));

            // Also after a failure, as a kernel may have been launched.
            guards.depend_on(&self.outcomes, number);
            let done = stream.event_or_drain()?;
            *order = Some(LastLaunch { done: done.clone(), context }); // edge: before later NCCL work
            guards.end(&done)?;
            launched?;
            self.tracker.launched(number, done.clone());
            Ok((number, done))
        };
        queue().map_err(|error| self.tracker.fail_here(error))
    }

    /// Puts the operations in the graph that `stream` is capturing. The graph may run at any time,
    /// so they get no order beyond the stream's and no check, and only this call has a deadline.
    #[cold]
    fn capture(&self, operations: &[Operation<'_>], stream: &DeviceStream) -> Result<()> {
        if operations[0].request.op.is_barrier() {
            return Err(Error::invalid(
                "a graph cannot capture a barrier or a split, which blocks its caller",
            ));
        }
        if operations
            .iter()
            .flat_map(buffers_of)
            .flatten()
            .any(|buffer| matches!(buffer.tracking, HazardTracking::Owned(_)))
        {
            return Err(DeviceMemory::not_in_graphs());
        }
        self.in_turn(|_| {
            self.tracker.admit()?;
            self.tracker.while_capturing(operations, || {
                self.launch(operations, stream, Helper::CaptureBridge, &mut |_| false)
            })
        })
    }

    /// Returns once the work is on `stream`, or never will be, or `leak` has let it come later.
    #[inline]
    #[allow(unsafe_code)]
    fn launch(
        &self,
        operations: &[Operation<'_>],
        stream: &DeviceStream,
        bridge: Helper,
        leak: &mut dyn FnMut(&Error) -> bool,
    ) -> Result<()> {
        let addressed = operations.iter().map(|operation| {
            let [from, to] =
                buffers_of(operation).map(|buffer| buffer.map(|buffer| buffer.pointer));
            (&operation.request, from.or(to).unwrap_or(0), to.unwrap_or(0))
        });
        let steps = Steps::of(self.rank_and_size.0, self.rank_and_size.1, addressed);
        for &(from, to, bytes) in &steps.copies {
            // SAFETY: the API layer has checked the lengths, and the caller ordered the stream.
            unsafe { stream.copy(from, to, bytes)? };
        }
        let Some(communicator) =
            self.tracker.communicator.as_ref().filter(|_| !steps.calls.is_empty())
        else {
            return Ok(());
        };
        // SAFETY: as above.
        let mut launch_on = |stream| unsafe {
            communicator.launch(&steps.calls, stream, || self.tracker.failure.check(), leak)
        };
        if communicator.is_blocking || !stream.is_per_thread() {
            return launch_on(stream);
        }
        // Non-blocking NCCL launches from its own thread, whose per-thread stream is another one.
        let bridge = self.device.helper(bridge)?;
        bridge.follow(&stream.event()?)?; // edge: onto the bridge
        let launched = launch_on(bridge);
        stream.follow_or_wait(&bridge.event_or_drain()?)?; // edge: off the bridge
        launched
    }
}

impl Backend for CclBackend {
    fn issue(&self, operation: &mut Operation<'_>, stream: &Stream) -> Result<()> {
        self.issue_alike(std::slice::from_ref(operation), stream)
    }

    fn issue_group(
        &self,
        GroupOperations { held: operations, .. }: &mut GroupOperations<'_>,
        stream: &Stream,
    ) -> Result<()> {
        let is_message = |operation: &Operation<'_>| operation.request.op.is_message();
        operations.sort_by_key(is_message);
        operations
            .chunk_by(|one, next| is_message(one) == is_message(next))
            .try_for_each(|alike| self.issue_alike(alike, stream))
    }

    fn skip(&self) {
        self.tracker.skip();
    }

    fn synchronize(&self, stream: &Stream) -> Result<()> {
        // The application may have wrapped one CUDA stream in several handles.
        let last = stream.device().map_or(0, |stream| self.tracker.last_on(stream));
        let synced = stream.synchronize().and_then(|()| self.tracker.settle(last));
        self.tracker.failure.report(synced.and_then(|()| self.tracker.catch_up()))
    }

    fn close(&self) -> Result<()> {
        self.tracker.drain_and_close()
    }

    fn abort(&self) {
        self.tracker.abort();
    }

    fn footprint(&self) -> Footprint {
        Footprint::on_host(SLOT_BYTES + size_of::<Self>() + self.tracker.heap_bytes())
    }
}

impl Drop for CclBackend {
    fn drop(&mut self) {
        self.watchdog.release(self.tracker.abandon());
    }
}
