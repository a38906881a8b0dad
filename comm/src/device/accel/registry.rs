//! The devices that this process has opened, and the streams that all its users of one share.

use std::sync::{Mutex, OnceLock};
use std::task::Waker;

use super::device::Device;
use super::event::StreamEvent;
use super::pending::{PendingEvent, PendingEvents};
use super::stream::{DeviceEvent, DeviceStream};
use crate::os::lock;
use crate::types::{Place, Result};
use crate::vendor::{self, Vendor};

/// A GPU's helper streams, for leancomm's own use. Each is created on first use.
#[derive(Clone, Copy)]
pub(crate) enum Helper {
    /// For copies to and from the host. It never waits for another stream.
    Copies,
    /// The driver may make this stream wait for a free, in order to reuse that memory.
    Allocations,
    Frees,
    /// Stands in for a per-thread default stream.
    Bridge,
    /// As `Bridge`, during a graph capture, which takes over any stream that joins it.
    CaptureBridge,
    /// It has no work, so its events are done at once.
    Idle,
}

pub(crate) struct LastLaunch {
    pub done: StreamEvent,
    /// Identifies the communicator context that made the launch.
    pub context: usize,
}

struct OpenDevice {
    device: Device,
    /// Locked while a collective library's work is issued. It holds the last launch that was not
    /// concurrent. NCCL can deadlock unless the work of all communicators on a device has one
    /// order.
    launch_order: Mutex<Option<LastLaunch>>,
    helpers: [OnceLock<DeviceStream>; 6],
    pending_events: PendingEvents,
    /// The device that was opened after this one.
    next: OnceLock<Box<OpenDevice>>,
}

impl OpenDevice {
    /// Only the first call for a device takes a lock.
    fn of(vendor: &'static Vendor, ordinal: usize) -> Result<&'static Self> {
        static FIRST: OnceLock<Box<OpenDevice>> = OnceLock::new();
        static OPENING: Mutex<()> = Mutex::new(());
        let find = || {
            let mut entry = &FIRST;
            while let Some(open) = entry.get() {
                if open.device.ordinal == ordinal && std::ptr::eq(open.device.vendor, vendor) {
                    return Ok(&**open);
                }
                entry = &open.next;
            }
            Err(entry)
        };
        find().or_else(|_| {
            let _one_at_a_time = lock(&OPENING);
            find().or_else(|end| {
                let device = Device::open(vendor, ordinal)?;
                let open = Self {
                    device,
                    launch_order: Mutex::default(),
                    helpers: Default::default(),
                    pending_events: PendingEvents::default(),
                    next: OnceLock::new(),
                };
                Ok(end.get_or_init(|| Box::new(open)))
            })
        })
    }
}

impl Device {
    #[inline]
    pub fn at(place: Place) -> Result<&'static Self> {
        let (vendor, ordinal) = vendor::of(place)?;
        Self::of(vendor, ordinal)
    }

    pub fn of(vendor: &'static Vendor, ordinal: usize) -> Result<&'static Self> {
        Ok(&OpenDevice::of(vendor, ordinal)?.device)
    }

    pub fn launch_order(&self) -> &'static Mutex<Option<LastLaunch>> {
        &self.entry().launch_order
    }

    fn entry(&self) -> &'static OpenDevice {
        OpenDevice::of(self.vendor, self.ordinal).expect("the device is open")
    }

    pub fn helper(&'static self, helper: Helper) -> Result<&'static DeviceStream> {
        let entry = &self.entry().helpers[helper as usize];
        if let Some(stream) = entry.get() {
            return Ok(stream);
        }
        let stream = DeviceStream::create(self, true)?;
        Ok(entry.get_or_init(|| stream))
    }
}

impl DeviceEvent {
    /// Has `waker` woken once the event has its outcome.
    pub fn add_waker(&self, waker: Waker) -> Result<PendingEvent> {
        PendingEvent::new(self, waker, &self.recorded.device().entry().pending_events)
    }
}
