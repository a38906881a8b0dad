//! The back end for GPU buffers: NCCL moves the data, and the host links carry the checks.
//!
//! NCCL has no deadlines and compares nothing between ranks. So each operation is also entered in
//! a *ledger*, which checks its signature and watches it to its end, and aborts NCCL if that fails.

mod communicator;
mod ledger;
mod setup;
mod watchdog;

use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, Mutex};

pub(crate) use watchdog::Watchdog;

use super::{Backend, Operation};
use crate::device::cuda::{
    CudaStream, DeviceMemory, DeviceOperand, Gpu, Helper, Keeper, Mark, Outcomes,
};
use crate::device::{Operands, Source, Stream, Target};
use crate::link::shm::SLOT_BYTES;
use crate::os::lock;
use crate::vocabulary::{Error, Footprint, Result, Signature};
use ledger::Ledger;

pub(crate) struct NcclBackend {
    gpu: &'static Gpu,
    ledger: Arc<Ledger>,
    /// The ledger, as streams and buffers hold it.
    outcomes: Arc<dyn Outcomes>,
    /// A context of one rank does without NCCL, and so need not share the GPU's order.
    order_alone: Option<Mutex<Option<Mark>>>,
}

/// An operation's source, unless it works in place, and its target, unless it is a barrier.
type Buffers<'a> = [Option<&'a DeviceOperand<'a>>; 2];

fn buffers_of<'a>(operands: &'a Operands<'a>) -> Buffers<'a> {
    let source =
        if let Some(Source::Cuda(source)) = &operands.source { Some(source) } else { None };
    [source, if let Target::Cuda(target) = &operands.target { Some(target) } else { None }]
}

impl NcclBackend {
    #[inline]
    fn order(&self) -> &Mutex<Option<Mark>> {
        self.order_alone.as_ref().unwrap_or(&self.gpu.nccl_order)
    }

    /// Queues an operation. Returns its number in the ledger, and the mark after it.
    #[inline]
    fn enqueue(
        &self,
        signature: Signature,
        operands: &Operands<'_>,
        stream: &CudaStream,
    ) -> Result<(u64, Mark)> {
        let buffers = buffers_of(operands);
        let mut order = lock(self.order());
        let [mut source, mut target] =
            buffers.map(|buffer| buffer.map(|buffer| buffer.claim(stream)));
        self.ledger.admit()?;
        let inputs = [source.as_ref(), target.as_ref().filter(|_| operands.reads_target)];
        inputs
            .into_iter()
            .flatten()
            .try_for_each(|input| input.soundness())
            .inspect_err(|_| self.skip())?;

        let mut queue = || {
            stream.follow(&*order)?; // edge: after the GPU's earlier NCCL work
            source.iter().chain(&target).try_for_each(|claim| claim.begin())?;
            let number = self.ledger.enter(signature, stream, stream.mark()?)?;
            let launched = self.launch(signature, buffers, stream, Helper::Bridge);

            // Also after a failure, as a kernel may have been launched.
            let done = stream.mark()?;
            *order = Some(done.clone()); // edge: before the GPU's later NCCL work
            source.iter_mut().chain(&mut target).try_for_each(|claim| claim.end(&done))?;
            if let Some(target) = &mut target {
                target.written(&self.outcomes, number, source.as_ref(), operands.reads_target);
            }
            launched?;
            self.ledger.launched(number, done.clone());
            Ok((number, done))
        };
        queue().map_err(|error| self.ledger.fail_here(error))
    }

    /// Puts the operation in the graph that `stream` is capturing. The graph may run at any time,
    /// so the operation gets no order beyond the stream's, no check and no deadline.
    #[cold]
    fn capture(
        &self,
        signature: Signature,
        operands: &Operands<'_>,
        stream: &CudaStream,
    ) -> Result<()> {
        let buffers = buffers_of(operands);
        if signature == Signature::Barrier {
            return Err(Error::invalid(
                "a graph cannot capture a barrier, which blocks its caller",
            ));
        }
        if buffers.iter().flatten().any(|buffer| matches!(buffer.keeper, Keeper::Owned(_))) {
            return Err(DeviceMemory::not_in_graphs());
        }
        let _one_at_a_time = lock(self.order());
        self.ledger.admit()?;
        self.ledger.communicator.iter().for_each(|nccl| nccl.is_in_a_graph.store(true, Release));
        self.launch(signature, buffers, stream, Helper::CaptureBridge)
            .map_err(|error| self.ledger.fail_here(error))
    }

    /// Returns once the work is on `stream`, or never will be.
    #[inline]
    #[allow(unsafe_code)]
    fn launch(
        &self,
        signature: Signature,
        [source, target]: Buffers<'_>,
        stream: &CudaStream,
        bridge: Helper,
    ) -> Result<()> {
        let Some(target) = target.filter(|target| target.bytes > 0) else { return Ok(()) };
        let (from, to) = (source.unwrap_or(target).pointer, target.pointer);
        let Some(communicator) = &self.ledger.communicator else {
            if from == to {
                return Ok(());
            }
            // SAFETY: the front has checked the lengths, and the caller has ordered the stream.
            return unsafe { stream.copy(from, to, target.bytes) };
        };
        // SAFETY: as above.
        let launch_on = |stream| unsafe {
            communicator.launch(signature, from, to, stream, || self.ledger.failure.check())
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
    fn issue(
        &self,
        Operation { signature, operands }: &mut Operation<'_>,
        stream: &Stream,
    ) -> Result<()> {
        let stream = stream.cuda().inspect_err(|_| self.skip())?;
        let _entered = self.gpu.enter()?;
        if stream.is_capturing()? {
            return self.capture(*signature, operands, stream);
        }
        let (number, done) =
            self.ledger.failure.report(self.enqueue(*signature, operands, stream))?;
        if *signature == Signature::Barrier {
            done.wait()?; // edge: a barrier's own stream
            return self.ledger.failure.report(self.ledger.settle(number));
        }
        Ok(())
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
