//! Points in a CUDA stream: events that are reused, so that a warm call creates none.

use std::ptr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cudarc::driver::sys::{self, CUevent, CUevent_flags, CUresult};

use super::driver::{check, driver};
use super::{CudaStream, Gpu};
use crate::os::{Backoff, lock};
use crate::vocabulary::Result;

pub(super) type SpareEvents = Mutex<Vec<Arc<RawEvent>>>;

pub(super) struct RawEvent(CUevent, &'static Gpu);

// SAFETY: an event may be used from any thread.
unsafe impl Send for RawEvent {}
// SAFETY: as above.
unsafe impl Sync for RawEvent {}

impl Drop for RawEvent {
    fn drop(&mut self) {
        // SAFETY: no mark is left. The driver keeps the event for work that still waits for it.
        let _ = self.1.enter().and_then(|_entered| unsafe { driver!(cuEventDestroy_v2(self.0)) });
    }
}

/// All the work that a stream had at one time.
#[derive(Clone)]
pub(crate) struct Mark {
    event: Arc<RawEvent>,
    /// The id of that stream.
    pub(super) stream: Option<u64>,
}

impl Mark {
    #[inline]
    pub(super) fn record(stream: &CudaStream) -> Result<Self> {
        let spare = lock(&stream.gpu.spare_events).pop();
        let event = spare.map_or_else(|| create_event(stream.gpu), Ok)?;
        // SAFETY: both handles are alive. Waits for the event's last recording are not affected.
        unsafe { driver!(cuEventRecord(event.0, stream.raw()))? };
        Ok(Self { event, stream: stream.id })
    }

    #[inline]
    pub(super) fn raw(&self) -> CUevent {
        self.event.0
    }

    pub fn gpu(&self) -> &'static Gpu {
        self.event.1
    }

    /// The thread must be [beside captures](Gpu::beside_captures).
    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        match unsafe { sys::cuEventQuery(self.raw()) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("cuEventQuery", result).map(|()| true),
        }
    }

    /// As `is_done`, on a thread that is not prepared. A failed GPU has nothing left to do.
    pub fn has_ended(&self) -> bool {
        let query = || {
            let _guards = (self.gpu().enter()?, self.gpu().beside_captures()?);
            self.is_done()
        };
        query().unwrap_or(true)
    }

    /// Polls, because the driver's own wait spins for as long as a peer stays away.
    pub fn wait(&self) -> Result<()> {
        let _beside = self.gpu().beside_captures()?;
        Backoff::until(Duration::MAX, || self.is_done().unwrap_or(true));
        // SAFETY: the event is alive. The call returns at once, with any failure of the GPU.
        unsafe { driver!(cuEventSynchronize(self.raw())) }
    }
}

#[cold]
fn create_event(gpu: &'static Gpu) -> Result<Arc<RawEvent>> {
    let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
    let mut event = ptr::null_mut();
    // SAFETY: it writes one handle.
    unsafe { driver!(cuEventCreate(&mut event, flags))? };
    Ok(Arc::new(RawEvent(event, gpu)))
}

impl Drop for Mark {
    #[inline]
    fn drop(&mut self) {
        // If the last two marks go at the same moment, the event is destroyed instead.
        if Arc::get_mut(&mut self.event).is_some() {
            lock(&self.gpu().spare_events).push(self.event.clone());
        }
    }
}
