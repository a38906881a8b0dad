//! The back end for GPU buffers: NCCL moves the data, and the host links carry the checks.
//!
//! NCCL has no deadlines and compares nothing between ranks. So each operation is also entered in
//! a *ledger*, which checks its signature and watches it to its end, and aborts NCCL if that fails.

mod claims;
mod communicator;
mod ledger;
mod setup;
mod steps;
mod watchdog;

use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, Mutex};

pub(crate) use watchdog::Watchdog;

use super::{Backend, Bundle, Operation};
use crate::device::Stream;
use crate::device::cuda::{CudaStream, DeviceMemory, Gpu, Helper, Keeper, Mark, Outcomes};
use crate::link::shm::SLOT_BYTES;
use crate::os::lock;
use crate::vocabulary::{Error, Footprint, Result};
use claims::{Claims, buffers_of};
use ledger::Ledger;
use steps::Steps;

pub(crate) struct NcclBackend {
    gpu: &'static Gpu,
    /// This rank's number in the context, and the context's size.
    seat: (usize, usize),
    ledger: Arc<Ledger>,
    /// The ledger, as streams and buffers hold it.
    outcomes: Arc<dyn Outcomes>,
    /// A context of one rank does without NCCL, and so need not share the GPU's order.
    order_alone: Option<Mutex<Option<Mark>>>,
}

impl NcclBackend {
    #[inline]
    fn order(&self) -> &Mutex<Option<Mark>> {
        self.order_alone.as_ref().unwrap_or(&self.gpu.nccl_order)
    }

    /// Issues some collectives, or else some messages.
    #[inline]
    fn issue_alike(&self, operations: &[Operation<'_>], stream: &Stream) -> Result<()> {
        let stream = stream.cuda().inspect_err(|_| self.refuse(operations))?;
        let _entered = self.gpu.enter()?;
        if stream.is_capturing()? {
            return self.capture(operations, stream);
        }
        let (number, done) = self.ledger.failure.report(self.enqueue(operations, stream))?;
        if operations[0].request.signature.is_meeting() {
            done.wait()?; // edge: a barrier's own stream
            return self.ledger.failure.report(self.ledger.settle(number));
        }
        Ok(())
    }

    fn refuse(&self, operations: &[Operation<'_>]) {
        if !operations[0].request.signature.is_message() {
            self.skip();
        }
    }

    /// Returns the operations' number in the ledger, and the mark after them.
    #[inline]
    fn enqueue(&self, operations: &[Operation<'_>], stream: &CudaStream) -> Result<(u64, Mark)> {
        let mut order = lock(self.order());
        let mut claims = Claims::new(operations, stream);
        self.ledger.admit()?;
        claims.soundness().inspect_err(|_| self.refuse(operations))?;

        let mut queue = || {
            stream.follow(&*order)?; // edge: after the GPU's earlier NCCL work
            claims.begin()?;
            let number = self.ledger.enter(operations, stream, stream.mark()?)?;
            let launched = self.launch(operations, stream, Helper::Bridge);

            // Also after a failure, as a kernel may have been launched.
            let done = stream.mark()?;
            *order = Some(done.clone()); // edge: before the GPU's later NCCL work
            claims.end(&done, &self.outcomes, number)?;
            launched?;
            self.ledger.launched(number, done.clone());
            Ok((number, done))
        };
        queue().map_err(|error| self.ledger.fail_here(error))
    }

    /// Puts the operations in the graph that `stream` is capturing. The graph may run at any time,
    /// so they get no order beyond the stream's, no check and no deadline.
    #[cold]
    fn capture(&self, operations: &[Operation<'_>], stream: &CudaStream) -> Result<()> {
        if operations[0].request.signature.is_meeting() {
            return Err(Error::invalid(
                "a graph cannot capture a barrier or a split, which blocks its caller",
            ));
        }
        if operations
            .iter()
            .flat_map(buffers_of)
            .flatten()
            .any(|buffer| matches!(buffer.keeper, Keeper::Owned(_)))
        {
            return Err(DeviceMemory::not_in_graphs());
        }
        let _one_at_a_time = lock(self.order());
        self.ledger.admit()?;
        self.ledger.communicator.iter().for_each(|nccl| nccl.is_in_a_graph.store(true, Release));
        self.launch(operations, stream, Helper::CaptureBridge)
            .map_err(|error| self.ledger.fail_here(error))
    }

    /// Returns once the work is on `stream`, or never will be.
    #[inline]
    #[allow(unsafe_code)]
    fn launch(
        &self,
        operations: &[Operation<'_>],
        stream: &CudaStream,
        bridge: Helper,
    ) -> Result<()> {
        let addressed = operations.iter().map(|operation| {
            let [from, to] =
                buffers_of(operation).map(|buffer| buffer.map(|buffer| buffer.pointer));
            (&operation.request, from.or(to).unwrap_or(0), to.unwrap_or(0))
        });
        let steps = Steps::of(self.seat.0, self.seat.1, addressed);
        for &(from, to, bytes) in &steps.copies {
            // SAFETY: the front has checked the lengths, and the caller has ordered the stream.
            unsafe { stream.copy(from, to, bytes)? };
        }
        let Some(communicator) =
            self.ledger.communicator.as_ref().filter(|_| !steps.calls.is_empty())
        else {
            return Ok(());
        };
        // SAFETY: as above.
        let launch_on = |stream| unsafe {
            communicator.launch(&steps.calls, stream, || self.ledger.failure.check())
        };
        if !stream.is_per_thread() {
            return launch_on(stream);
        }
        // NCCL launches from a thread of its own, to which that handle means another stream.
        let bridge = self.gpu.helper(bridge)?;
        bridge.follow(&stream.mark()?)?; // edge: onto the bridge
        let launched = launch_on(bridge);
        stream.follow(&bridge.mark()?)?; // edge: off the bridge
        launched
    }
}

impl Backend for NcclBackend {
    fn issue(&self, operation: &mut Operation<'_>, stream: &Stream) -> Result<()> {
        self.issue_alike(std::slice::from_ref(operation), stream)
    }

    fn issue_group(
        &self,
        Bundle { held: operations, .. }: &mut Bundle<'_>,
        stream: &Stream,
    ) -> Result<()> {
        let is_message = |operation: &Operation<'_>| operation.request.signature.is_message();
        operations.sort_by_key(is_message);
        operations
            .chunk_by(|one, next| is_message(one) == is_message(next))
            .try_for_each(|alike| self.issue_alike(alike, stream))
    }

    fn skip(&self) {
        self.ledger.skip();
    }

    fn synchronize(&self, stream: &Stream) -> Result<()> {
        // The application may have wrapped one CUDA stream in several handles.
        let last = stream.cuda().map_or(0, |stream| self.ledger.last_on(stream));
        let synced = stream.synchronize().and_then(|()| self.ledger.settle(last));
        self.ledger.failure.report(synced.and_then(|()| self.ledger.catch_up()))
    }

    fn close(&self) -> Result<()> {
        self.ledger.drain_and_close()
    }

    fn abort(&self) {
        self.ledger.abort();
    }

    fn footprint(&self) -> Footprint {
        Footprint::on_host(SLOT_BYTES + size_of::<Self>() + self.ledger.heap_bytes())
    }
}

impl Drop for NcclBackend {
    fn drop(&mut self) {
        self.ledger.abandon();
    }
}
