//! `alloc_device`, and what the ranks must agree on in a collective on its memory.
//!
//! NCCL places each window in one address space that all ranks lay out alike. So they register and
//! deregister in one order: a dropped window waits for an `alloc_device` in which all have dropped it.

#![allow(unsafe_code)]

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex};

use super::communicator::Communicator;
use super::hazards::buffers_of;
use super::tracked_comm::TrackedComm;
use crate::backend::Operation;
use crate::backend::host_call::{HostCall, RunStep, on_all_ranks};
use crate::device::accel::{DeviceMemory, Window};
use crate::op::{Allocation, Collective, Counts, Data, Op, Request, Signature};
use crate::os::lock;
use crate::team::Team;
use crate::types::{ElementType, Footprint, ReduceOp, Result};
use crate::vendor::Windows;

/// A communicator's windows, oldest first. It is the same list on all ranks.
#[derive(Default)]
pub(crate) struct WindowList {
    windows: Mutex<Vec<Arc<Window>>>,
    has_any: AtomicBool,
}

impl WindowList {
    /// Once the communicator is gone.
    pub fn clear(&self) {
        drop(std::mem::take(&mut *lock(&self.windows)));
    }

    /// A digest of where the buffers of some collectives lie in the windows. It is 0 if none does.
    #[inline]
    pub fn placement(&self, operations: &[Operation<'_>]) -> u32 {
        if self.has_any.load(Relaxed) { self.digest(operations) } else { 0 }
    }

    #[inline(never)]
    fn digest(&self, operations: &[Operation<'_>]) -> u32 {
        let (windows, mut hasher, mut is_in_window) =
            (lock(&self.windows), DefaultHasher::new(), false);
        let locate = |pointer: u64| {
            let offset = |window: &Window| {
                pointer.checked_sub(window.pointer).filter(|&offset| offset <= window.bytes as u64)
            };
            let mut registered = windows
                .iter()
                .enumerate()
                .filter(|(_, window)| !window.handle.load(Acquire).is_null());
            // An empty slice may lie at the very end of one window, where the next starts.
            let inside = registered.clone().find(|(_, window)| window.pointer == pointer);
            let (index, window) =
                inside.or_else(|| registered.find(|(_, window)| offset(window).is_some()))?;
            Some((index, offset(window)?))
        };
        for operation in operations {
            let [from, to] =
                buffers_of(operation).map(|buffer| buffer.map(|buffer| buffer.pointer));
            let (from, to) = (from.or(to), to.or(from));
            // The buffers that all ranks have. Only the symmetric kernels need equal offsets.
            let (common, has_offsets) = match operation.request.op.collective() {
                Some(
                    Collective::Allreduce { .. }
                    | Collective::Allgather { .. }
                    | Collective::ReduceScatter { .. },
                ) => ([from, to], true),
                Some(Collective::Gather { .. }) => ([from, None], false),
                Some(Collective::Scatter { .. }) => ([None, to], false),
                Some(_) => ([from, to], false),
                None => return 0,
            };
            for place in common.map(|pointer| pointer.and_then(locate)) {
                is_in_window |= place.is_some();
                place
                    .map(|(index, offset)| (index, has_offsets.then_some(offset)))
                    .hash(&mut hasher);
            }
        }
        if is_in_window { (hasher.finish() as u32).max(1) } else { 0 }
    }
}

/// The steps on the host, up to the registration.
pub(super) struct DeviceAllocation<'a> {
    pub comm: &'a TrackedComm,
    pub data: Data,
    pub counted: Arc<Footprint>,
    pub memory: Option<DeviceMemory>,
}

impl TrackedComm {
    fn windows(&self) -> Option<(&Communicator, &'static dyn Windows)> {
        let communicator = self.tracker.communicator.as_ref()?;
        Some((communicator, communicator.handles.library.windows()?))
    }

    /// Deregisters the windows that all ranks have dropped.
    fn release_windows(&self, run: RunStep<'_>) -> Result<()> {
        let Some((communicator, library)) = self.windows() else { return Ok(()) };
        let list = &communicator.handles.windows;
        let windows = lock(&list.windows).clone();
        let mut dropped: Vec<u8> =
            windows.iter().map(|window| window.last_work.get().is_some().into()).collect();
        let data = Data { element: ElementType::U8, count: dropped.len() };
        run(
            &Collective::Allreduce { data, op: ReduceOp::Min },
            &Counts::default(),
            (None, &mut dropped),
        )?;
        for (window, _) in windows.iter().zip(dropped).filter(|(_, is_dropped)| *is_dropped == 1) {
            window.last_work.get().into_iter().try_for_each(|work| work.wait())?; // edge: before a window is deregistered
            self.in_turn(|_| {
                let handle = window.handle.load(Acquire);
                // SAFETY: the window is the communicator's, and no work uses it.
                let deregister = |comm| unsafe { library.deregister(comm, handle) };
                communicator.call(deregister, || self.tracker.failure.check())?;
                lock(&list.windows).retain(|other| !Arc::ptr_eq(other, window));
                list.has_any.store(!lock(&list.windows).is_empty(), Relaxed);
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Runs under the tracker's deadline, as NCCL waits for all ranks in it. The GPU must be current.
    pub(super) fn register(&self, window: &Arc<Window>, data: Data) -> Result<()> {
        let (Some((communicator, library)), tracker) = (self.windows(), &self.tracker) else {
            return Ok(());
        };
        let (list, signature) =
            (&communicator.handles.windows, Signature::Alloc(Allocation::Window, data));
        self.in_turn(|_| {
            tracker.admit()?;
            let (number, done) = tracker.enter_library_call(signature, &request_for(data))?;
            tracker.await_check(number)?;
            let register = |comm| {
                // Under the handle's lock, so that the abort finds it.
                lock(&list.windows).push(window.clone());
                // SAFETY: the memory is the library's, and the list keeps it until the abort has ended.
                unsafe { library.register(comm, window.pointer, window.bytes, &window.handle) }
            };
            communicator
                .call(register, || tracker.failure.check())
                .map_err(|error| tracker.fail_here(error))?;
            list.has_any.fetch_or(!window.handle.load(Acquire).is_null(), Relaxed);
            tracker.launched(number, &done);
            tracker.check_failure()
        })
    }
}

fn request_for(data: Data) -> Request<'static> {
    Request::of(Op::Collective(Collective::Broadcast { data, root: 0 }))
}

impl HostCall for DeviceAllocation<'_> {
    fn signature(&self) -> Signature {
        Signature::Alloc(Allocation::Device, self.data)
    }

    fn request(&self) -> Request<'static> {
        request_for(self.data)
    }

    fn run(&mut self, team: &Team, run: RunStep<'_>) -> Result<Result<()>> {
        self.comm.release_windows(run)?;
        let library = self.comm.windows().map(|(_, library)| library);
        let memory = DeviceMemory::registered(
            self.comm.device,
            library,
            self.data.bytes(),
            self.counted.clone(),
        );
        Ok(on_all_ranks(team, run, memory)?.map(|memory| self.memory = Some(memory)))
    }
}
