//! One GPU, as the whole process sees it.

use std::marker::PhantomData;
use std::ptr;
use std::sync::{Mutex, OnceLock};

use cudarc::driver::sys::{CUcontext, CUdevice_attribute, CUstreamCaptureMode, CUuuid};

use super::driver::{device_count, driver, unavailable};
use super::mark::SpareEvents;
use super::{DeviceStream, Mark};
use crate::os::lock;
use crate::vocabulary::{Place, Result};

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

/// A GPU's primary context, which the CUDA runtime, and so NCCL, uses too. It is kept for good.
pub(crate) struct Device {
    pub ordinal: usize,
    pub uuid: u128,
    pub(super) context: CUcontext,
    pub(super) has_memory_pools: bool,
    pub(super) spare_events: SpareEvents,
    /// Held while NCCL work is issued, with the last that is not concurrent. NCCL can deadlock
    /// unless the work of all communicators on a device has one order.
    pub launch_order: Mutex<Option<LastLaunch>>,
    helpers: [OnceLock<DeviceStream>; 5],
}

// SAFETY: a context may be used from any thread.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    pub fn count() -> Result<usize> {
        device_count()
    }

    /// Only the first call for an ordinal takes a lock.
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static GPUS: OnceLock<Box<[OnceLock<Device>]>> = OnceLock::new();
        static OPENING: Mutex<()> = Mutex::new(());
        let count = device_count()?;
        let gpus = GPUS.get_or_init(|| (0..count).map(|_| OnceLock::new()).collect());
        let Some(entry) = gpus.get(ordinal) else {
            return Err(unavailable(format_args!(
                "there is no cuda:{ordinal}, as libcuda.so.1 shows this process {count} GPUs; see CUDA_VISIBLE_DEVICES"
            )));
        };
        if let Some(device) = entry.get() {
            return Ok(device);
        }
        let _one_at_a_time = lock(&OPENING);
        if let Some(device) = entry.get() {
            return Ok(device);
        }
        let device = Self::open(ordinal)
            .map_err(|error| unavailable(format_args!("cannot open cuda:{ordinal}: {error}")))?;
        Ok(entry.get_or_init(|| device))
    }

    fn open(ordinal: usize) -> Result<Self> {
        let (mut device, mut context, mut pools, mut uuid) =
            (0, ptr::null_mut(), 0, CUuuid { bytes: [0; 16] });
        // SAFETY: each call writes one value of the type that it is given.
        unsafe {
            driver!(cuDeviceGet(&mut device, ordinal as i32))?;
            driver!(cuDeviceGetUuid_v2(&mut uuid, device))?;
            let attribute = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
            driver!(cuDeviceGetAttribute(&mut pools, attribute, device))?;
            driver!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        Ok(Self {
            ordinal,
            uuid: u128::from_be_bytes(bytemuck::cast(uuid.bytes)),
            context,
            has_memory_pools: pools != 0,
            spare_events: SpareEvents::default(),
            launch_order: Mutex::default(),
            helpers: Default::default(),
        })
    }

    pub fn place(&self) -> Place {
        Place::Cuda(self.ordinal)
    }

    #[cfg(feature = "cudarc-0_19")]
    pub fn has_context(&self, context: CUcontext) -> bool {
        self.context == context
    }

    /// Makes this GPU the thread's current one until the guard is dropped. Unless they say
    /// otherwise, this module's other functions expect that of their callers.
    #[inline]
    pub fn enter(&self) -> Result<Entered> {
        let mut previous = ptr::null_mut();
        // SAFETY: it writes one handle, and our context is never destroyed.
        unsafe {
            driver!(cuCtxGetCurrent(&mut previous))?;
            if previous != self.context {
                driver!(cuCtxSetCurrent(self.context))?;
            }
        }
        Ok(Entered((previous != self.context).then_some(previous)))
    }

    /// Lets this thread query events, allocate and free until the guard is dropped. Otherwise those
    /// would spoil a graph that another stream is capturing.
    pub fn beside_captures(&self) -> Result<BesideCaptures> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it swaps one value.
        unsafe { driver!(cuThreadExchangeStreamCaptureMode(&mut mode))? };
        Ok(BesideCaptures(mode, PhantomData))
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
pub(crate) struct Entered(Option<CUcontext>);

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        if let Some(previous) = self.0 {
            // SAFETY: it was this thread's current context, or null.
            let _ = unsafe { driver!(cuCtxSetCurrent(previous)) }; // edge: the caller's device
        }
    }
}

/// The capture mode to go back to, on this thread.
pub(crate) struct BesideCaptures(CUstreamCaptureMode, PhantomData<*const ()>);

impl Drop for BesideCaptures {
    fn drop(&mut self) {
        // SAFETY: it swaps one value.
        let _ = unsafe { driver!(cuThreadExchangeStreamCaptureMode(&mut self.0)) };
    }
}
