//! An NCCL communicator that can always be aborted.
//!
//! It is non-blocking, because only then does NCCL allow an abort while a call is stuck, as when
//! it connects to a peer that has died. A call then returns `ncclInProgress` and is polled.

#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use leancomm_sys::{
    Nccl, ncclComm_t, ncclConfig_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId,
};

use super::steps::{Function, Step};
use crate::device::cuda::{CudaStream, Gpu};
use crate::os::{Backoff, lock};
use crate::vocabulary::{ElementType, Error, ErrorKind, ReduceOp, Result};

pub(super) type UniqueId = [u8; size_of::<ncclUniqueId>()];

/// How long to wait for an abort that may never end.
const LINGER: Duration = Duration::from_secs(5);

/// How long an abort may take to stop NCCL's launching thread, which it does before all else.
const TIME_TO_STOP_LAUNCHING: Duration = Duration::from_secs(60);

pub(super) struct Communicator {
    nccl: &'static Nccl,
    gpu: &'static Gpu,
    /// Null once aborted. The lock keeps to NCCL's rule of one thread at a time.
    handle: Mutex<ncclComm_t>,
    aborting: Once,
    aborted: AtomicBool,
    /// NCCL's abort then waits until the graphs are destroyed.
    pub is_in_a_graph: AtomicBool,
}

// SAFETY: any thread may use the handle, one at a time.
unsafe impl Send for Communicator {}
// SAFETY: as above.
unsafe impl Sync for Communicator {}

fn failure(nccl: &Nccl, result: ncclResult_t) -> Error {
    Error::new(
        ErrorKind::Backend,
        format!("NCCL {} failed: {}", nccl.version, nccl.describe(result)),
    )
}

pub(super) fn unique_id(nccl: &Nccl) -> Result<UniqueId> {
    let mut id = ncclUniqueId { internal: [0; _] };
    // SAFETY: it writes one id.
    match unsafe { nccl.api.ncclGetUniqueId(&mut id) } {
        ncclResult_t::ncclSuccess => Ok(bytemuck::cast(id.internal)),
        result => Err(failure(nccl, result)),
    }
}

impl Communicator {
    pub fn new(nccl: &'static Nccl, gpu: &'static Gpu) -> Self {
        Self {
            nccl,
            gpu,
            handle: Mutex::new(ptr::null_mut()),
            aborting: Once::new(),
            aborted: AtomicBool::new(false),
            is_in_a_graph: AtomicBool::new(false),
        }
    }

    /// Connects, for as long as `go_on` succeeds. After a failure the caller aborts.
    pub fn connect(
        &self,
        id: UniqueId,
        (rank, size): (usize, usize),
        max_ctas: Option<u32>,
        go_on: impl FnMut() -> Result<()> + Send,
    ) -> Result<()> {
        let connect = || {
            let _entered = self.gpu.enter()?;
            let mut config = ncclConfig_t { blocking: 0, ..Default::default() };
            config.maxCTAs = max_ctas.map_or(config.maxCTAs, |max_ctas| max_ctas as i32);
            let (id, mut handle) =
                (ncclUniqueId { internal: bytemuck::cast(id) }, lock(&self.handle));
            // SAFETY: it writes one handle, and has copied the config when it returns.
            let result = unsafe {
                self.nccl.api.ncclCommInitRankConfig(
                    &mut *handle,
                    size as i32,
                    id,
                    rank as i32,
                    &mut config,
                )
            };
            self.complete(*handle, result, go_on)
        };
        // On a thread of its own, because a failure can leave one of NCCL's groups open on it.
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new()
                .name("leancomm-connect".to_owned())
                .spawn_scoped(scope, connect);
            let thread = thread.map_err(|cause| Error::io("start a thread for NCCL", cause))?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// Returns once the steps are on `stream`, or `go_on` has failed and they never will be.
    ///
    /// # Safety
    ///
    /// Their addresses are of as much device memory as they need, which the stream has the
    /// right to read and write.
    #[inline]
    pub unsafe fn launch(
        self: &Arc<Self>,
        steps: &[Step],
        stream: &CudaStream,
        go_on: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let handle = lock(&self.handle);
        if handle.is_null() {
            return go_on().and(Err(Error::new(ErrorKind::Aborted, "the context was closed")));
        }
        // SAFETY: the caller's promise, and the handle is alive. A group is ended whatever happens
        // in it, so that none stays open on this thread.
        let (refusal, result) = unsafe {
            if let [step] = steps {
                (None, self.call(step, *handle, stream))
            } else {
                let is_failure = |result: &ncclResult_t| {
                    ![ncclResult_t::ncclSuccess, ncclResult_t::ncclInProgress].contains(result)
                };
                let started = std::iter::once(self.nccl.api.ncclGroupStart());
                let calls = steps.iter().map(|step| self.call(step, *handle, stream));
                (started.chain(calls).find(is_failure), self.nccl.api.ncclGroupEnd())
            }
        };
        // Even after a refusal, NCCL may be launching the calls before it.
        let completed = self.complete(*handle, result, &go_on);
        if let Err(error) = refusal.map_or(completed, |result| Err(failure(self.nccl, result))) {
            drop(handle);
            if go_on().is_err() {
                // Only the abort makes sure that NCCL's thread launches no kernel later. Its
                // end may never come: it can wait for a stopped peer, or for this caller's graph.
                let limit =
                    if self.is_in_a_graph.load(Acquire) { LINGER } else { TIME_TO_STOP_LAUNCHING };
                self.abort_within(limit); // edge: no launch after giving up
            }
            return Err(error);
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As `launch`, and the caller holds the lock on a live handle.
    #[inline]
    unsafe fn call(
        &self,
        &Step { function, from, to, data }: &Step,
        handle: ncclComm_t,
        stream: &CudaStream,
    ) -> ncclResult_t {
        let (api, from, to, stream) =
            (&self.nccl.api, from as *const _, to as *mut _, stream.raw().cast());
        let (count, kind) = (data.count, data_type(data.element));
        // SAFETY: the caller's promise.
        unsafe {
            match function {
                Function::AllReduce(op) => {
                    api.ncclAllReduce(from, to, count, kind, reduction(op), handle, stream)
                }
                Function::Broadcast { root } => {
                    api.ncclBroadcast(from, to, count, kind, root as i32, handle, stream)
                }
                Function::Reduce(op, root) => api.ncclReduce(
                    from,
                    to,
                    count,
                    kind,
                    reduction(op),
                    root as i32,
                    handle,
                    stream,
                ),
                Function::AllGather => api.ncclAllGather(from, to, count, kind, handle, stream),
                Function::ReduceScatter(op) => {
                    api.ncclReduceScatter(from, to, count, kind, reduction(op), handle, stream)
                }
                Function::Send { peer } => {
                    api.ncclSend(from, count, kind, peer as i32, handle, stream)
                }
                Function::Recv { peer } => {
                    api.ncclRecv(to, count, kind, peer as i32, handle, stream)
                }
            }
        }
    }

    #[inline]
    fn complete(
        &self,
        handle: ncclComm_t,
        mut result: ncclResult_t,
        mut go_on: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let mut backoff = Backoff::default();
        while result == ncclResult_t::ncclInProgress {
            go_on()?;
            backoff.pause();
            result = self.state(handle);
        }
        if result == ncclResult_t::ncclSuccess { Ok(()) } else { Err(failure(self.nccl, result)) }
    }

    fn state(&self, handle: ncclComm_t) -> ncclResult_t {
        let mut state = ncclResult_t::ncclSuccess;
        // SAFETY: the caller holds the lock on a live handle.
        match unsafe { self.nccl.api.ncclCommGetAsyncError(handle, &mut state) } {
            ncclResult_t::ncclSuccess => state,
            result => result,
        }
    }

    /// A failure that NCCL has met in the background. It does not wait for a caller who is in NCCL:
    /// that one polls for itself.
    pub fn health(&self) -> Result<()> {
        match self
            .handle
            .try_lock()
            .ok()
            .filter(|handle| !handle.is_null())
            .map(|handle| self.state(*handle))
        {
            None | Some(ncclResult_t::ncclSuccess | ncclResult_t::ncclInProgress) => Ok(()),
            Some(result) => Err(failure(self.nccl, result)),
        }
    }

    /// Ends the kernels and frees the communicator, on another thread: NCCL may block there until
    /// other communicators' kernels have ended, or until graphs that have captured it are destroyed.
    ///
    /// It is also the ordinary end, since `ncclCommDestroy` can wait for peers without a deadline.
    pub fn abort(self: &Arc<Self>) {
        self.aborting.call_once(|| {
            let this = self.clone();
            if std::thread::Builder::new()
                .name("leancomm-abort".to_owned())
                .spawn(move || this.abort_now())
                .is_err()
            {
                self.abort_now();
            }
        });
    }

    /// Gives the abort some time, so that it seldom runs while the process is exiting.
    pub fn abort_and_linger(self: &Arc<Self>) {
        self.abort_within(LINGER);
    }

    fn abort_within(self: &Arc<Self>, limit: Duration) {
        self.abort();
        Backoff::until(limit, || self.aborted.load(Acquire));
    }

    fn abort_now(&self) {
        let handle = std::mem::replace(&mut *lock(&self.handle), ptr::null_mut());
        if !handle.is_null() {
            let _guards = (self.gpu.enter(), self.gpu.beside_captures());
            // SAFETY: the handle was alive, and is forgotten now.
            unsafe { self.nccl.api.ncclCommAbort(handle) };
        }
        self.aborted.store(true, Release);
    }
}

#[inline]
fn data_type(element: ElementType) -> ncclDataType_t {
    match element {
        ElementType::F16 => ncclDataType_t::ncclFloat16,
        ElementType::Bf16 => ncclDataType_t::ncclBfloat16,
        ElementType::F32 => ncclDataType_t::ncclFloat32,
        ElementType::F64 => ncclDataType_t::ncclFloat64,
        ElementType::I8 => ncclDataType_t::ncclInt8,
        ElementType::U8 => ncclDataType_t::ncclUint8,
        ElementType::I32 => ncclDataType_t::ncclInt32,
        ElementType::U32 => ncclDataType_t::ncclUint32,
        ElementType::I64 => ncclDataType_t::ncclInt64,
        ElementType::U64 => ncclDataType_t::ncclUint64,
    }
}

#[inline]
fn reduction(op: ReduceOp) -> ncclRedOp_t {
    match op {
        ReduceOp::Sum => ncclRedOp_t::ncclSum,
        ReduceOp::Prod => ncclRedOp_t::ncclProd,
        ReduceOp::Min => ncclRedOp_t::ncclMin,
        ReduceOp::Max => ncclRedOp_t::ncclMax,
        ReduceOp::Avg => ncclRedOp_t::ncclAvg,
    }
}
