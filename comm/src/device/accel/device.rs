//! One accelerator, as the whole process sees it.

use std::marker::PhantomData;
use std::sync::{Mutex, OnceLock};

use super::mark::SpareEvents;
use super::{DeviceStream, Mark};
use crate::os::lock;
use crate::types::{Place, Result};
use crate::vendor::{self, CaptureMode, Driver, RawContext, Vendor};

/// The streams that a GPU makes for our own use, each on first need.
#[derive(Clone, Copy)]
pub(crate) enum Helper {
    /// For copies to and from the host. It never waits for another stream.
    Copies,
    /// The driver may make it wait for a free, in order to reuse that memory.
    Allocations,
    Frees,
    /// Stands in for a per-thread default stream.
    Bridge,
    /// The same in a graph's capture, which takes over any stream that joins it.
    CaptureBridge,
}

pub(crate) struct LastLaunch {
    pub done: Mark,
    /// Tells the contexts apart.
    pub context: usize,
}

/// It is kept for good.
pub(crate) struct Device {
    pub vendor: &'static Vendor,
    pub(super) driver: &'static dyn Driver,
    ordinal: usize,
    place: Place,
    pub uuid: u128,
    pub context: RawContext,
    pub(super) has_memory_pools: bool,
    pub(super) spare_events: SpareEvents,
    /// Held while a collective library's work is issued, with the last that is not concurrent. NCCL
    /// can deadlock unless the work of all communicators on a device has one order.
    pub launch_order: Mutex<Option<LastLaunch>>,
    helpers: [OnceLock<DeviceStream>; 5],
    /// The device that was opened after this one.
    next: OnceLock<Box<Device>>,
}

impl Device {
    #[inline]
    pub fn at(place: Place) -> Result<&'static Self> {
        let (vendor, ordinal) = vendor::of(place)?;
        Self::of(vendor, ordinal)
    }

    /// Only the first call for a device takes a lock.
    pub fn of(vendor: &'static Vendor, ordinal: usize) -> Result<&'static Self> {
        static FIRST: OnceLock<Box<Device>> = OnceLock::new();
        static OPENING: Mutex<()> = Mutex::new(());
        let find = || {
            let mut entry = &FIRST;
            while let Some(device) = entry.get() {
                if device.ordinal == ordinal && std::ptr::eq(device.vendor, vendor) {
                    return Ok(&**device);
                }
                entry = &device.next;
            }
            Err(entry)
        };
        find().or_else(|_| {
            let _one_at_a_time = lock(&OPENING);
            find().or_else(|end| {
                let device = Box::new(Self::open(vendor, ordinal)?);
                Ok(end.get_or_init(|| device))
            })
        })
    }

    fn open(vendor: &'static Vendor, ordinal: usize) -> Result<Self> {
        let (driver, info) = (vendor.driver, vendor.driver.open(ordinal)?);
        Ok(Self {
            vendor,
            driver,
            ordinal,
            place: driver.place(ordinal),
            uuid: info.uuid,
            context: info.context,
            has_memory_pools: info.has_memory_pools,
            spare_events: SpareEvents::default(),
            launch_order: Mutex::default(),
            helpers: Default::default(),
            next: OnceLock::new(),
        })
    }

    #[inline]
    pub fn place(&self) -> Place {
        self.place
    }

    /// Makes this GPU the thread's current one until the guard is dropped. Unless they say
    /// otherwise, this module's other functions expect that of their callers.
    #[inline]
    pub fn enter(&self) -> Result<Entered> {
        let previous = Some(self.driver.current_context()?).filter(|&other| other != self.context);
        if previous.is_some() {
            // SAFETY: it is ours, which is never destroyed.
            unsafe { self.driver.set_context(self.context)? };
        }
        Ok(Entered(self.driver, previous))
    }

    /// Lets this thread query events, allocate and free until the guard is dropped. Otherwise those
    /// would spoil a graph that another stream is capturing.
    pub fn beside_captures(&self) -> Result<BesideCaptures> {
        Ok(BesideCaptures(self.driver, self.driver.relax_capture_mode()?, PhantomData))
    }

    pub fn helper(&'static self, helper: Helper) -> Result<&'static DeviceStream> {
        let entry = &self.helpers[helper as usize];
        if let Some(stream) = entry.get() {
            return Ok(stream);
        }
        let stream = DeviceStream::create(self, true)?;
        Ok(entry.get_or_init(|| stream))
    }
}

/// The context to go back to, if it is another.
pub(crate) struct Entered(&'static dyn Driver, Option<RawContext>);

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        if let Some(previous) = self.1 {
            // SAFETY: it was this thread's current context, or null.
            let _ = unsafe { self.0.set_context(previous) }; // edge: the caller's device
        }
    }
}

/// The capture mode to go back to, on this thread.
pub(crate) struct BesideCaptures(&'static dyn Driver, CaptureMode, PhantomData<*const ()>);

impl Drop for BesideCaptures {
    fn drop(&mut self) {
        self.0.restore_capture_mode(self.1);
    }
}
