//! One accelerator, as the whole process sees it.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::os::lock;
use crate::types::{Place, Result};
use crate::vendor::{CaptureMode, Driver, EventKind, RawContext, RawEvent, Vendor};

/// One accelerator. Once opened, it lives as long as the process.
pub(crate) struct Device {
    pub vendor: &'static Vendor,
    pub(super) driver: &'static dyn Driver,
    pub(super) ordinal: usize,
    place: Place,
    pub uuid: u128,
    pub generation: u8,
    pub context: RawContext,
    pub(super) has_memory_pools: bool,
    pub(super) spare_events: SpareEvents,
}

impl Device {
    pub(super) fn open(vendor: &'static Vendor, ordinal: usize) -> Result<Self> {
        let (driver, info) = (vendor.driver, vendor.driver.open(ordinal)?);
        Ok(Self {
            vendor,
            driver,
            ordinal,
            place: driver.place(ordinal),
            uuid: info.uuid,
            generation: info.generation,
            context: info.context,
            has_memory_pools: info.has_memory_pools,
            spare_events: SpareEvents::default(),
        })
    }

    #[inline]
    pub fn place(&self) -> Place {
        self.place
    }

    /// Makes this GPU the thread's current device until the guard is dropped. Unless they say
    /// otherwise, this module's other functions expect their callers to have done so.
    #[inline]
    pub fn enter(&self) -> Result<Entered> {
        let previous = Some(self.driver.current_context()?).filter(|&other| other != self.context);
        if previous.is_some() {
            // SAFETY: the context is this device's, which is never destroyed.
            unsafe { self.driver.set_context(self.context)? };
        }
        Ok(Entered(self.driver, previous))
    }

    /// Lets this thread query events, allocate and free until the guard is dropped. Otherwise those
    /// calls would invalidate a graph that another stream is capturing.
    pub fn beside_captures(&self) -> Result<BesideCaptures> {
        Ok(BesideCaptures(self.driver, self.driver.relax_capture_mode()?, PhantomData))
    }
}

/// A guard that restores the thread's previous driver context, if that was a different one.
pub(crate) struct Entered(&'static dyn Driver, Option<RawContext>);

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        if let Some(previous) = self.1 {
            // SAFETY: `previous` was this thread's current context, or null.
            let _ = unsafe { self.0.set_context(previous) }; // edge: the caller's device
        }
    }
}

/// A guard that restores this thread's previous capture mode.
pub(crate) struct BesideCaptures(&'static dyn Driver, CaptureMode, PhantomData<*const ()>);

impl Drop for BesideCaptures {
    fn drop(&mut self) {
        self.0.restore_capture_mode(self.1);
    }
}

/// The unused driver events, by `EventKind`.
pub(super) type SpareEvents = [Mutex<Vec<Arc<PooledEvent>>>; 2];

/// A driver event. It is never destroyed, so that dropping a `StreamEvent` never calls the driver, which
/// may block.
pub(super) struct PooledEvent {
    pub raw: RawEvent,
    pub device: &'static Device,
    pub kind: EventKind,
    /// A thread or a stream waits for this recording, or has waited.
    pub is_followed: AtomicBool,
    /// `Event::is_done` has asked for it since this was last cleared.
    pub was_polled: AtomicBool,
    /// How many futures are pending on it.
    pub futures: AtomicUsize,
}

impl PooledEvent {
    #[cold]
    pub fn create(device: &'static Device, kind: EventKind) -> Result<Arc<Self>> {
        Ok(Self::around(device.driver.create_event(kind)?, device, kind))
    }

    fn around(raw: RawEvent, device: &'static Device, kind: EventKind) -> Arc<Self> {
        let (is_followed, was_polled, futures) = Default::default();
        Arc::new(Self { raw, device, kind, is_followed, was_polled, futures })
    }

    #[inline]
    pub fn keep_as_spare(self: Arc<Self>) {
        lock(&self.device.spare_events[self.kind as usize]).push(self);
    }
}

/// Reached only if the last two clones of a `StreamEvent` are dropped at once, or recording has failed.
impl Drop for PooledEvent {
    fn drop(&mut self) {
        Self::around(self.raw, self.device, self.kind).keep_as_spare();
    }
}
