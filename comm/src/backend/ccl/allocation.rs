//! `alloc_device`.
//!
//! NCCL places each window in one address space that all ranks lay out alike. So they register and
//! deregister in one order: a dropped window waits for an `alloc_device` in which all have dropped it.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::communicator::Communicator;
use super::tracked_comm::TrackedComm;
use crate::backend::host_call::{HostCall, RunStep, on_all_ranks};
use crate::device::accel::{DeviceMemory, Outcomes, Window};
use crate::op::{Allocation, Collective, Counts, Data, Op, Request, Signature};
use crate::os::lock;
use crate::team::Team;
use crate::types::{ElementType, Footprint, ReduceOp, Result};
use crate::vendor::Windows;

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
        let number = self.in_turn(|_| -> Result<u64> {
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
            Ok(number)
        })?;
        // A peer that has given up may still have let the library's call end.
        tracker.settle(number)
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
