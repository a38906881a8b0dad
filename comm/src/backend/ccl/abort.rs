//! A context's handles in the collective library, and the thread that aborts and frees them.
//!
//! NCCL must not free a communicator under a caller, and a blocking call can wait for a dead peer
//! for ever. So blocking calls go to a *child* that shares its abort flag with a *parent*, which no
//! caller uses. Aborting the parent unblocks the caller, and leaves the child intact.
//!
//! An abort is also the normal end, as `ncclCommDestroy` can wait for peers without a deadline.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::c_void;
use std::io::Write;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, Mutex, MutexGuard, Once, OnceLock, mpsc};
use std::time::Duration;

use super::windows::WindowList;
use crate::device::accel::{AbandonedKernels, Device, Kernel, SharedEvent, StreamEvent};
use crate::os::{Backoff, Deadline, DeadlineStatus, lock, try_lock, warn};
use crate::types::{Error, Result};
use crate::vendor::{Library, RawComm};

/// How long to wait for NCCL to free its memory, which it may never do.
const LINGER: Duration = Duration::from_secs(5);

/// A call that is still inside NCCL this long after the abort is stuck.
const TIME_TO_LEAVE: Duration = Duration::from_secs(5);

/// The code with which `timeout` and `leancomm run` report a hang.
const STUCK_EXIT_CODE: i32 = 124;

#[derive(Default)]
pub(crate) struct Handle {
    /// Null before its creation and after its abort. NCCL's own thread writes a child's.
    raw: AtomicPtr<c_void>,
    /// Keeps to NCCL's rule of one thread at a time.
    turn: Mutex<()>,
}

pub(crate) struct HandleGuard<'a> {
    raw: &'a AtomicPtr<c_void>,
    _turn: MutexGuard<'a, ()>,
}

impl Handle {
    /// Where the library is to put a new handle.
    pub fn destination(&self) -> &AtomicPtr<c_void> {
        &self.raw
    }

    #[inline]
    pub fn lock(&self) -> HandleGuard<'_> {
        HandleGuard { raw: &self.raw, _turn: lock(&self.turn) }
    }

    pub fn try_lock(&self) -> Option<HandleGuard<'_>> {
        Some(HandleGuard { raw: &self.raw, _turn: try_lock(&self.turn)? })
    }
}

impl HandleGuard<'_> {
    #[inline]
    pub fn get(&self) -> RawComm {
        self.raw.load(Acquire)
    }
}

pub(crate) struct Handles {
    pub library: &'static dyn Library,
    device: &'static Device,
    /// Non-blocking. Without a child, it takes the calls itself.
    pub parent: Handle,
    pub child: Handle,
    /// Those of the handle that takes the calls.
    pub windows: WindowList,
    exits_if_stuck: bool,
    /// The reason for the abort, once it is requested.
    reason: OnceLock<Error>,
    /// Set before `reason`, if the abort may leave kernels and some are open.
    abandoned: OnceLock<Arc<AbandonedKernels<SharedEvent>>>,
    /// The abort flag is set, and no thread of the parent's will launch a kernel.
    has_stopped: AtomicBool,
    /// A caller has given up on a launch that is still under way.
    may_launch_late: AtomicBool,
    /// The abort thread has done all that it can.
    is_freed: AtomicBool,
    reported_stuck: Once,
}

impl Handles {
    /// Starts the abort thread now: its setup needs the driver, and when the abort is due another
    /// thread may be holding the driver until the abort has ended a kernel.
    pub fn new(
        library: &'static dyn Library,
        device: &'static Device,
        exits_if_stuck: bool,
    ) -> Result<Arc<Self>> {
        let handles = Arc::new(Self {
            library,
            device,
            parent: Handle::default(),
            child: Handle::default(),
            windows: WindowList::default(),
            exits_if_stuck,
            reason: OnceLock::new(),
            abandoned: OnceLock::new(),
            has_stopped: AtomicBool::new(false),
            may_launch_late: AtomicBool::new(false),
            is_freed: AtomicBool::new(false),
            reported_stuck: Once::new(),
        });
        let (this, (ready, is_ready)) = (handles.clone(), mpsc::channel::<()>());
        let run = move || {
            let guards = (device.enter(), device.beside_captures());
            drop(ready);
            this.reason.wait();
            this.abort_and_free();
            this.windows.clear();
            drop(guards);
            this.is_freed.store(true, Release);
        };
        std::thread::Builder::new()
            .name("leancomm-abort".to_owned())
            .spawn(run)
            .map_err(|cause| Error::io("start a communicator's thread", cause))?;
        let _ = is_ready.recv();
        Ok(handles)
    }

    /// Takes note of the open `kernels` before an abort that may not end them. It never waits.
    pub fn abandon(
        &self,
        kernels: impl Iterator<Item = Kernel<SharedEvent>>,
        reason: &Error,
        timeout: Duration,
    ) {
        if !self.device.vendor.may_leave_kernels || self.abandoned.get().is_some() {
            return;
        }
        let kernels = VecDeque::from_iter(kernels);
        if !kernels.is_empty() {
            let (stuck, is_aborted) = (&self.device.stuck, self.library.can_abort());
            let _ = self.abandoned.set(stuck.abandon(kernels, reason, timeout, is_aborted));
        }
    }

    /// The launch that was under way in `abandon` has put all that it ever will before `done`.
    pub fn note_last_launch(&self, done: &StreamEvent) {
        if let Some(abandoned) =
            self.abandoned.get().filter(|_| !self.may_launch_late.load(Acquire))
        {
            abandoned.launched(&done.pooled);
        }
    }

    /// Never waits.
    pub fn abort(&self, reason: &Error) {
        let _ = self.reason.set(reason.clone());
    }

    /// Gives the aborts some time, so that they seldom run while the process is exiting. NCCL may
    /// wait for other communicators' kernels, or until the graphs that captured it are destroyed.
    pub fn linger(all: &[Arc<Self>]) {
        Backoff::until(LINGER, || all.iter().all(|handles| handles.is_freed()));
    }

    pub fn is_freed(&self) -> bool {
        self.is_freed.load(Acquire)
    }

    /// For a caller that has given up on a non-blocking call: waits until NCCL's thread can launch
    /// no kernel. If that thread is stuck, `leak` may make a late kernel harmless instead.
    pub fn await_last_launch(&self, leak: &mut dyn FnMut() -> bool) {
        let has_stopped = || self.has_stopped.load(Acquire);
        if self.leaves_in_time(|| has_stopped() || self.is_freed()) && has_stopped() {
            return;
        }
        self.reported_stuck.call_once(|| self.report_stuck(""));
        self.may_launch_late.store(true, Release);
        if !leak() {
            Backoff::until(Duration::MAX, has_stopped); // edge: no return under a late kernel
        }
    }

    /// Where the library cannot abort them, it waits for the kernels until they count as stuck.
    fn have_kernels_ended(&self) -> bool {
        match self.abandoned.get() {
            None => self.device.vendor.may_leave_kernels,
            Some(kernels) if self.library.can_abort() => kernels.have_ended(),
            Some(kernels) => self.device.stuck.await_end(kernels),
        }
    }

    fn abort_and_free(&self) {
        let mut child = ptr::null_mut();
        let stopped = &mut || {
            self.has_stopped.store(true, Release);
            // Only now, because any split that was under way has ended.
            child = self.take(&self.child);
            self.have_kernels_ended()
        };
        // SAFETY: each handle was alive or null, and no caller has it any longer.
        unsafe {
            self.library.abort(self.take(&self.parent), stopped);
            self.library.abort(child, &mut || false); // edge: the child's end
        }
        if let Some(kernels) = self.abandoned.get().filter(|_| !self.has_stopped.load(Acquire)) {
            kernels.note_missed_abort();
        }
    }

    /// Waits until no caller is using the handle.
    fn take(&self, handle: &Handle) -> RawComm {
        self.leaves_in_time(|| handle.try_lock().is_some());
        handle.lock().raw.swap(ptr::null_mut(), AcqRel)
    }

    fn leaves_in_time(&self, has_left: impl Fn() -> bool) -> bool {
        let (mut deadline, mut backoff) = (Deadline::new(TIME_TO_LEAVE), Backoff::default());
        while !has_left() {
            if deadline.poll() == DeadlineStatus::GiveUp {
                self.reported_stuck.call_once(|| self.report_stuck(&format!(" {TIME_TO_LEAVE:?}")));
                return false;
            }
            backoff.pause();
        }
        true
    }

    fn report_stuck(&self, how_long: &str) {
        let (reason, library) = (self.reason.wait(), self.device.vendor.library_name);
        let stuck = format!("a call is still inside {library}{how_long} after the abort");
        if !self.exits_if_stuck {
            let remedy = "LEANCOMM_EXIT_IF_STUCK=1 would end the process";
            return warn(&format!("{stuck} ({remedy}): {reason}"));
        }
        // Not through `tracing`, whose subscriber may not write in time.
        let _ = writeln!(
            std::io::stderr(),
            "leancomm: {stuck}, so LEANCOMM_EXIT_IF_STUCK ends the process: {reason}"
        );
        // SAFETY: `_exit` is safe at any time. `exit` would run CUDA's handlers, which can hang.
        unsafe { libc::_exit(STUCK_EXIT_CODE) }
    }
}
