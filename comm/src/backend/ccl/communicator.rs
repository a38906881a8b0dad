//! Creating a communicator in the collective library, and calling it.
//!
//! The communicator starts non-blocking, so that its creation can be given up. A non-blocking call
//! is polled, and in NCCL costs a thread. So by default the calls go to a blocking child
//! communicator, which the [abort](super::abort) can still unblock.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::sync::Arc;

use super::abort::Handles;
use crate::bootstrap::{GpuSettings, NcclMode};
use crate::device::accel::{Device, DeviceStream};
use crate::os::Backoff;
use crate::types::{Error, ErrorKind, Result};
use crate::vendor::{CallState, Config, Launch, Library, RawComm, Step};

#[derive(Clone, Copy)]
pub(crate) struct CclOptions {
    pub max_ctas: Option<u32>,
    pub is_concurrent: bool,
    pub settings: GpuSettings,
}

/// Polled during a wait for the library. An error ends the wait.
pub(super) type KeepWaiting<'a> = &'a mut (dyn FnMut() -> Result<()> + Send);

pub(crate) struct Communicator {
    pub handles: Arc<Handles>,
    pub device: &'static Device,
    config: Config,
    /// The calls go to the child, and launch on the caller's thread.
    pub is_blocking: bool,
}

impl Communicator {
    /// The owner must abort the communicator in the end.
    pub fn new(
        library: &'static dyn Library,
        device: &'static Device,
        key: &str,
        CclOptions { max_ctas, is_concurrent, settings }: CclOptions,
    ) -> Result<Self> {
        let handles = Handles::new(library, device, settings.exits_if_stuck)?;
        // Leaked: with several ranks in a process, NCCL keeps its pointer even after the abort.
        let name = CString::new(key.replace('\0', "\\0")).unwrap_or_default();
        let (name, may_block) = (Box::leak(name.into()), settings.mode == NcclMode::Blocking);
        let config = Config { name, max_ctas, is_concurrent, may_block, is_to_split: may_block };
        Ok(Self { handles, device, config, is_blocking: false })
    }

    /// Creates the parent communicator.
    pub fn connect(
        &self,
        id: &[u8],
        rank_and_size: (usize, usize),
        keep_waiting: KeepWaiting<'_>,
    ) -> Result<()> {
        let Handles { library, parent, .. } = &*self.handles;
        // SAFETY: the handles live until their abort has ended.
        self.initialize(keep_waiting, |_| unsafe {
            library.init(id, rank_and_size, &self.config, parent.destination())
        })
    }

    /// Valid after `connect`.
    pub fn can_be_blocking(&self) -> bool {
        self.config.is_to_split && self.handles.library.can_split()
    }

    /// Splits the child off, which all ranks must do.
    pub fn make_blocking(&mut self, rank: usize, keep_waiting: KeepWaiting<'_>) -> Result<()> {
        let Handles { library, child, .. } = &*self.handles;
        let config = Config { is_to_split: false, ..self.config };
        // SAFETY: the parent is alive and locked, and the handles live until their abort has ended.
        self.initialize(keep_waiting, |parent| unsafe {
            library.split(parent, rank, &config, child.destination())
        })?;
        self.is_blocking = true;
        Ok(())
    }

    /// Runs `start` on its own thread, because a failure can leave an NCCL group open there.
    fn initialize(
        &self,
        keep_waiting: KeepWaiting<'_>,
        start: impl FnOnce(RawComm) -> Result<CallState> + Send,
    ) -> Result<()> {
        let initialize = || {
            // A peer's first message starts this at any time, even during the application's capture.
            let _guards = (self.device.enter()?, self.device.beside_captures()?);
            let parent = self.handles.parent.lock();
            let state = start(parent.get());
            self.complete(parent.get(), state, keep_waiting)
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new()
                .name("leancomm-connect".to_owned())
                .spawn_scoped(scope, initialize);
            let thread =
                thread.map_err(|cause| Error::io("start a communicator's thread", cause))?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// Returns once the steps are on `stream`, or never will be, or `leak` has said that they may
    /// come at any time. `keep_waiting` fails once the communicator is being aborted.
    ///
    /// # Safety
    ///
    /// The steps' addresses point to as much device memory as the steps need, which the stream has
    /// the right to read and write.
    #[inline]
    pub unsafe fn launch(
        &self,
        steps: &[Step],
        stream: &DeviceStream,
        keep_waiting: impl Fn() -> Result<()>,
        leak: &mut dyn FnMut(&Error) -> bool,
    ) -> Result<()> {
        let Handles { library, parent, child, .. } = &*self.handles;
        let guard = if self.is_blocking { child.lock() } else { parent.lock() };
        let comm = guard.get();
        if comm.is_null() {
            return keep_waiting().and(Err(closed()));
        }
        // SAFETY: the caller's promise, and the handle is alive and locked.
        let Launch { accepted, state } = unsafe { library.launch(comm, steps, stream.raw()) };
        if self.is_blocking {
            return accepted.and(self.complete_blocking(comm, state));
        }
        let completed = self.complete(comm, state, &keep_waiting);
        drop(guard);
        if let Err(error) = &completed
            && keep_waiting().is_err()
        {
            self.handles.await_last_launch(&mut || leak(error)); // edge: no launch after giving up
        }
        accepted.and(completed)
    }

    /// Makes a call that launches nothing. `keep_waiting` fails once the communicator is being aborted.
    pub fn call(
        &self,
        start: impl FnOnce(RawComm) -> Result<CallState>,
        keep_waiting: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let Handles { parent, child, .. } = &*self.handles;
        let guard = if self.is_blocking { child.lock() } else { parent.lock() };
        if guard.get().is_null() {
            return keep_waiting().and(Err(closed()));
        }
        self.complete(guard.get(), start(guard.get()), keep_waiting)
    }

    #[inline]
    fn complete_blocking(&self, comm: RawComm, state: Result<CallState>) -> Result<()> {
        if state? == CallState::Complete {
            return Ok(());
        }
        // A plug-in can silently override the config, and the per-thread stream would be wrong.
        self.complete(comm, Ok(CallState::Pending), || Ok(()))?;
        let message = "NCCL does not block as it was told to; set LEANCOMM_NCCL_MODE=nonblocking";
        Err(Error::new(ErrorKind::Backend, message))
    }

    /// The caller holds the lock on the handle.
    #[inline]
    fn complete(
        &self,
        comm: RawComm,
        mut state: Result<CallState>,
        mut keep_waiting: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let mut backoff = Backoff::default();
        while state? == CallState::Pending {
            keep_waiting()?;
            backoff.pause();
            // SAFETY: a communicator with a pending call is alive, and it is locked.
            state = unsafe { self.handles.library.poll(comm) };
        }
        Ok(())
    }

    /// Returns any asynchronous error of the library. Waits neither for the driver nor for a
    /// caller: a non-blocking caller polls for itself, and the parent sees a busy child's errors.
    pub fn health(&self) -> Result<()> {
        let Handles { library, parent, child, .. } = &*self.handles;
        let mut free = [child, parent].into_iter().filter_map(|handle| handle.try_lock());
        let Some(guard) = free.find(|guard| !guard.get().is_null()) else { return Ok(()) };
        // SAFETY: the communicator is alive and locked.
        unsafe { library.poll(guard.get()) }.map(drop)
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Aborted, "the context was closed")
}
