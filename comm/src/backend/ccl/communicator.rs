//! Creating an NCCL communicator, and calling it.
//!
//! It starts non-blocking, so that its creation can be given up. A non-blocking call returns
//! `ncclInProgress` and is polled, and costs a thread. So by default the calls go to a blocking
//! child, which the [abort](super::abort) can free all the same.

#![allow(unsafe_code)]

use std::sync::Arc;

use leancomm_sys::{
    Nccl, ncclComm_t, ncclConfig_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId,
};

use super::CclOptions;
use super::abort::{HandleGuard, Handles};
use super::steps::{Function, Step};
use crate::bootstrap::NcclMode;
use crate::device::accel::{Device, DeviceStream};
use crate::os::Backoff;
use crate::vocabulary::{ElementType, Error, ErrorKind, ReduceOp, Result};

pub(super) type UniqueId = [u8; size_of::<ncclUniqueId>()];

/// Ends a wait for NCCL by failing.
pub(super) type GoOn<'a> = &'a mut (dyn FnMut() -> Result<()> + Send);

pub(super) struct Communicator {
    pub handles: Arc<Handles>,
    device: &'static Device,
    options: CclOptions,
    /// The calls go to the child, and launch on the caller's thread.
    pub is_blocking: bool,
}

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
    /// Whoever has one must abort it in the end.
    pub fn new(
        nccl: &'static Nccl,
        device: &'static Device,
        key: &str,
        options: CclOptions,
    ) -> Result<Self> {
        let handles = Handles::new(nccl, device, key, options.settings.exits_if_stuck)?;
        Ok(Self { handles, device, options, is_blocking: false })
    }

    /// An NCCL ignores the fields that are newer than it is.
    fn config(&self, mode: NcclMode) -> ncclConfig_t {
        let mut config = ncclConfig_t {
            blocking: (mode == NcclMode::Blocking).into(),
            commName: self.handles.name.as_ptr(),
            ..Default::default()
        };
        if let Some(max_ctas) = self.options.max_ctas {
            config.maxCTAs = max_ctas as i32;
        }
        if self.options.is_concurrent {
            config.launchOrderImplicit = 1; // edge: NCCL's own order of launches
        }
        config
    }

    /// Creates the parent.
    pub fn connect(
        &self,
        id: UniqueId,
        (rank, size): (usize, usize),
        go_on: GoOn<'_>,
    ) -> Result<()> {
        self.initialize(go_on, |parent| {
            let mut config = self.config(NcclMode::NonBlocking);
            if self.options.settings.mode == NcclMode::Blocking {
                config.splitShare = 1; // edge: one abort flag for parent and child
            }
            let id = ncclUniqueId { internal: bytemuck::cast(id) };
            let api = &self.handles.nccl.api;
            // SAFETY: it writes one handle, and has copied the config when it returns.
            unsafe {
                api.ncclCommInitRankConfig(
                    parent.destination(),
                    size as i32,
                    id,
                    rank as i32,
                    &mut config,
                )
            }
        })
    }

    /// Splits the child off, which all ranks must do.
    pub fn make_blocking(&mut self, rank: usize, go_on: GoOn<'_>) -> Result<()> {
        self.initialize(go_on, |parent| {
            let mut config = self.config(NcclMode::Blocking);
            let (api, child) = (&self.handles.nccl.api, self.handles.child.lock().destination());
            // SAFETY: the parent is alive, and the child's handle is written before its abort returns.
            match unsafe { api.ncclCommSplit(parent.get(), 0, rank as i32, child, &mut config) } {
                // It says so while the split is still under way.
                ncclResult_t::ncclSuccess => ncclResult_t::ncclInProgress,
                result => result,
            }
        })?;
        self.is_blocking = true;
        Ok(())
    }

    /// On a thread of its own, because a failure can leave one of NCCL's groups open on it.
    fn initialize(
        &self,
        go_on: GoOn<'_>,
        start: impl FnOnce(&HandleGuard<'_>) -> ncclResult_t + Send,
    ) -> Result<()> {
        let initialize = || {
            let (_entered, parent) = (self.device.enter()?, self.handles.parent.lock());
            let result = start(&parent);
            self.complete(parent.get(), result, go_on)
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new()
                .name("leancomm-connect".to_owned())
                .spawn_scoped(scope, initialize);
            let thread = thread.map_err(|cause| Error::io("start a thread for NCCL", cause))?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// Returns once the steps are on `stream`, or never will be, or `leak` has said that they may
    /// come at any time. `go_on` fails once the communicator is being aborted.
    ///
    /// # Safety
    ///
    /// Their addresses are of as much device memory as they need, which the stream has the
    /// right to read and write.
    #[inline]
    pub unsafe fn launch(
        &self,
        steps: &[Step],
        stream: &DeviceStream,
        go_on: impl Fn() -> Result<()>,
        leak: &mut dyn FnMut(&Error) -> bool,
    ) -> Result<()> {
        let Handles { nccl, parent, child, .. } = &*self.handles;
        let guard = if self.is_blocking { child.lock() } else { parent.lock() };
        let handle = guard.get();
        if handle.is_null() {
            return go_on().and(Err(Error::new(ErrorKind::Aborted, "the context was closed")));
        }
        // SAFETY: the caller's promise, and the handle is alive. A group is ended whatever happens
        // in it, so that none stays open on this thread.
        let (refusal, result) = unsafe {
            if let [step] = steps {
                (None, self.call(step, handle, stream))
            } else {
                let is_failure = |result: &ncclResult_t| {
                    ![ncclResult_t::ncclSuccess, ncclResult_t::ncclInProgress].contains(result)
                };
                let started = std::iter::once(nccl.api.ncclGroupStart());
                let calls = steps.iter().map(|step| self.call(step, handle, stream));
                (started.chain(calls).find(is_failure), nccl.api.ncclGroupEnd())
            }
        };
        // Even after a refusal, NCCL may be launching the calls before it.
        let completed = if self.is_blocking {
            self.complete_blocking(handle, result)
        } else {
            self.complete(handle, result, &go_on)
        };
        drop(guard);
        if let (Err(error), false) = (&completed, self.is_blocking)
            && go_on().is_err()
        {
            self.handles.await_last_launch(&mut || leak(error)); // edge: no launch after giving up
        }
        refusal.map_or(completed, |result| Err(failure(nccl, result)))
    }

    #[inline]
    fn complete_blocking(&self, handle: ncclComm_t, result: ncclResult_t) -> Result<()> {
        self.complete(handle, result, || Ok(()))?;
        // A plug-in can override the config unseen, and the per-thread stream would then be another's.
        if result == ncclResult_t::ncclInProgress {
            let message =
                "NCCL does not block as it was told to; set LEANCOMM_NCCL_MODE=nonblocking";
            return Err(Error::new(ErrorKind::Backend, message));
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
        stream: &DeviceStream,
    ) -> ncclResult_t {
        let (api, from, to, stream) =
            (&self.handles.nccl.api, from as *const _, to as *mut _, stream.raw().cast());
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
        match result {
            ncclResult_t::ncclSuccess => Ok(()),
            result => Err(failure(self.handles.nccl, result)),
        }
    }

    fn state(&self, handle: ncclComm_t) -> ncclResult_t {
        let mut state = ncclResult_t::ncclSuccess;
        // SAFETY: the caller holds the lock on a live handle.
        match unsafe { self.handles.nccl.api.ncclCommGetAsyncError(handle, &mut state) } {
            ncclResult_t::ncclSuccess => state,
            result => result,
        }
    }

    /// A failure that NCCL has met in the background. It waits neither for the driver nor for a
    /// caller: a non-blocking one polls for itself, and the parent has a busy child's failures too.
    pub fn health(&self) -> Result<()> {
        let Handles { nccl, parent, child, .. } = &*self.handles;
        let mut free = [child, parent].into_iter().filter_map(|handle| handle.try_lock());
        match free.find(|guard| !guard.get().is_null()).map(|guard| self.state(guard.get())) {
            None | Some(ncclResult_t::ncclSuccess | ncclResult_t::ncclInProgress) => Ok(()),
            Some(result) => Err(failure(nccl, result)),
        }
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
