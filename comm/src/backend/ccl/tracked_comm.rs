//! Issuing operations to one communicator of a collective library, in order with their streams and
//! buffers.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::hazards::{HazardGuards, buffers_of};
use super::steps::Steps;
use super::tracker::{OperationEvents, Tracker};
use super::watchdog::Watchdog;
use super::windows::WindowList;
use crate::backend::operation::Operation;
use crate::device::accel::{
    Causes, Device, DeviceMemory, DeviceStream, HazardTracking, Helper, LastLaunch, Outcomes,
    StreamEvent,
};
use crate::os::lock;
use crate::types::{Error, Result};

/// A communicator and its tracker: a context's main one, or one that carries its messages in one
/// direction between two members.
pub(super) struct TrackedComm {
    pub device: &'static Device,
    /// This rank's number in the context, and the context's size.
    pub rank_and_size: (usize, usize),
    /// If it is for one direction: the number that the other member has in this communicator.
    pub only_peer: Option<usize>,
    pub tracker: Arc<Tracker>,
    /// The tracker, as streams and buffers hold it.
    pub outcomes: Arc<dyn Outcomes>,
    pub device_order: &'static Mutex<Option<LastLaunch>>,
    /// Its own launch order, in place of the GPU's: in a concurrent context, and in a single-rank
    /// context, which has no NCCL.
    pub own_order: Option<Mutex<Option<LastLaunch>>>,
    pub checks_before_launch: bool,
    pub watchdog: Arc<Watchdog>,
}

/// Operations that have been entered in the tracker.
pub(super) struct Submitted {
    pub number: u64,
    /// The event after them. Even after a failure, a kernel may have been launched.
    pub done: Result<StreamEvent>,
    pub launched: Result<()>,
}

impl TrackedComm {
    /// Runs `issue` with this context's launch order locked. Whichever order it uses, NCCL takes
    /// the launches on a GPU from one thread at a time.
    #[inline]
    pub fn in_turn<T>(&self, issue: impl FnOnce(&mut Option<LastLaunch>) -> T) -> T {
        let Some(own_order) = &self.own_order else {
            return issue(&mut lock(self.device_order));
        };
        let _turn = self.tracker.communicator.is_some().then(|| lock(self.device_order)); // edge: one launch at a time
        issue(&mut lock(own_order))
    }

    /// Issues operations that are either all collectives or all messages. The GPU must be current.
    #[inline]
    pub fn issue(&self, operations: &[Operation<'_>], stream: &DeviceStream) -> Result<()> {
        let queued = self.in_turn(|order| self.enqueue(operations, stream, order));
        let (number, done) = self.tracker.failure.report(queued)?;
        if operations[0].request.op.is_barrier() {
            done.wait()?; // edge: a barrier's own stream
            return self.tracker.failure.report(self.tracker.settle(number));
        }
        Ok(())
    }

    pub fn refuse(&self, operations: &[Operation<'_>]) {
        if !operations[0].request.op.is_message() {
            self.tracker.skip();
        }
    }

    /// Returns the operations' number in the tracker, and the event after them.
    #[inline]
    pub fn enqueue(
        &self,
        operations: &[Operation<'_>],
        stream: &DeviceStream,
        order: &mut Option<LastLaunch>,
    ) -> Result<(u64, StreamEvent)> {
        let mut guards = HazardGuards::new(stream);
        guards.lock(operations);
        self.tracker.admit()?;
        guards.check_poison().inspect_err(|_| self.refuse(operations))?;
        if self.device.stuck.has_abandoned_kernels() {
            self.avoid_stuck_work(operations, stream, &guards, order)?;
        }

        let context = Arc::as_ptr(&self.tracker).addr();
        let mut queue = || {
            guards.begin(order.as_ref().map(|last| &last.done))?;
            let other_context = order
                .as_ref()
                .filter(|last| last.context != context && !stream.has(&last.done))
                .map(|last| last.done.clone());
            let Submitted { number, done, launched } =
                self.submit(operations, stream, other_context, &mut |error| guards.leak(error))?;
            guards.depend_on(&self.causes(number));
            if let Some(windows) = self.windows_in_use() {
                guards.note_remote_writes(operations, &self.causes(number), |it| windows.has(it));
            }
            let done = done?;
            *order = Some(LastLaunch { done: done.clone(), context }); // edge: before later NCCL work
            guards.end(&done)?;
            launched.map(|()| (number, done))
        };
        queue().map_err(|error| self.tracker.fail_here(error))
    }

    /// Refuses operations whose stream or buffers are stuck. The launch order goes on without a
    /// stuck launch, as the survivors' new context must.
    #[cold]
    fn avoid_stuck_work(
        &self,
        operations: &[Operation<'_>],
        stream: &DeviceStream,
        guards: &HazardGuards<'_>,
        order: &mut Option<LastLaunch>,
    ) -> Result<()> {
        self.device.stuck.await_abandoned_kernels(); // edge: no launch behind a kernel that may be stuck
        // Its new kernel would overtake its stuck one, and meet the peers' earlier kernel.
        let own_last = self.tracker.last_event()?;
        if let Some(Err(error)) = own_last.as_ref().map(StreamEvent::check_stuck) {
            return Err(self.tracker.fail_here(error)); // edge: no overtaking of a stuck operation
        }
        guards.check_stuck().inspect_err(|_| self.refuse(operations))?; // edge: no work behind a stuck kernel
        order.take_if(|last| last.done.check_stuck().is_err()); // edge: an order without the stuck launch
        // The order may no longer lead through this context's last launch.
        stream.follow(&own_last).map_err(|error| self.tracker.fail_here(error))?; // edge: a context's own order beside a stuck launch
        Ok(())
    }

    #[inline]
    fn windows_in_use(&self) -> Option<&WindowList> {
        let windows = &self.tracker.communicator.as_ref()?.handles.windows;
        windows.has_any.load(Relaxed).then_some(windows)
    }

    #[inline]
    pub fn causes(&self, number: u64) -> Causes {
        Causes::of(&self.outcomes, number)
    }

    /// Enters and launches operations whose stream is in order already. After an error nothing has
    /// been launched. The caller must fail the tracker on any error.
    #[inline]
    pub fn submit(
        &self,
        operations: &[Operation<'_>],
        stream: &DeviceStream,
        other_context: Option<StreamEvent>,
        leak: &mut dyn FnMut(&Error) -> bool,
    ) -> Result<Submitted> {
        let events = OperationEvents { other_context, reached: stream.event()?, done: None };
        let placement = self.windows_in_use().map_or(0, |windows| windows.placement(operations));
        let number = self.tracker.enter(operations, placement, stream, events)?;
        let only_queues = operations[0].request.op.message().is_some_and(|it| it.is_nonblocking);
        if self.checks_before_launch && !only_queues {
            self.await_check(number, stream)?; // edge: the check before the launch
        }
        // Symmetric kernels with other arguments would write anywhere in their peers' windows.
        if placement != 0 {
            self.await_check(number, stream)?; // edge: the check before a launch on a window
        }
        let launched = self.launch(operations, stream, Helper::Bridge, leak);
        let done = stream.event_or_drain();
        match (&launched, &done) {
            (Ok(()), Ok(done)) => self.tracker.launched(number, done),
            (Err(error), Ok(done)) => {
                self.tracker.fail_here(error.clone());
                self.tracker.note_last_launch(done); // edge: a failed launch is not stuck
            }
            (_, Err(_)) => {}
        }
        Ok(Submitted { number, done, launched })
    }

    #[cold]
    fn await_check(&self, number: u64, stream: &DeviceStream) -> Result<()> {
        self.tracker.await_check(number).inspect_err(|_| {
            let _ = stream.event().map(|done| self.tracker.note_last_launch(&done)); // edge: a refused launch is not stuck
        })
    }

    /// Puts the operations in the graph that `stream` is capturing. The graph may run at any time,
    /// so they get no order beyond the stream's and no check, and only this call has a deadline.
    #[cold]
    pub fn capture(&self, operations: &[Operation<'_>], stream: &DeviceStream) -> Result<()> {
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
        let mut steps = Steps::of(self.rank_and_size.0, self.rank_and_size.1, addressed);
        self.only_peer.inspect(|&peer| steps.readdress(peer));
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

impl Drop for TrackedComm {
    fn drop(&mut self) {
        self.watchdog.release(self.tracker.end());
    }
}
