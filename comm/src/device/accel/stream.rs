//! An accelerator's stream, ours or the application's.

use std::any::Any;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::position::Position;
use super::{Causes, Device, SharedEvent, StreamEvent};
use crate::os::lock;
use crate::types::{Error, Result};
use crate::vendor::{Copying, EventKind, RawStream};

pub(crate) struct DeviceStream {
    pub device: &'static Device,
    raw: RawStream,
    /// Unlike a handle, it is never reused. `None` where we cannot tell one stream from another.
    id: Option<u64>,
    /// How many events have been recorded on this stream.
    events: AtomicU64,
    /// The operations whose outcome no sync has reported yet.
    pub causes: Mutex<Causes>,
    is_ours: bool,
    /// What keeps the application's stream alive.
    owner: Option<Box<dyn Any + Send + Sync>>,
    is_leaked: AtomicBool,
}

fn new_id(device: &Device, raw: RawStream) -> Option<u64> {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    (!device.driver.is_per_thread(raw)).then(|| NEXT.fetch_add(1, Relaxed))
}

impl DeviceStream {
    fn foreign(device: &'static Device, raw: RawStream, id: Option<u64>) -> Self {
        Self {
            device,
            raw,
            id,
            events: AtomicU64::new(0),
            causes: Mutex::default(),
            is_ours: false,
            owner: None,
            is_leaked: AtomicBool::new(false),
        }
    }

    /// Creates a stream that does not synchronize with the legacy default stream. It makes the GPU
    /// current itself.
    pub fn create(device: &'static Device, high_priority: bool) -> Result<Self> {
        let _entered = device.enter()?;
        let raw = device.driver.create_stream(high_priority)?;
        let mut stream = Self::foreign(device, raw, new_id(device, raw));
        stream.is_ours = true;
        Ok(stream)
    }

    /// Wraps the application's stream. It makes the GPU current itself.
    ///
    /// # Safety
    ///
    /// `raw` is a valid stream for as long as the result, which holds `owner`, lives.
    pub unsafe fn wrap(
        device: &'static Device,
        raw: RawStream,
        owner: Option<Box<dyn Any + Send + Sync>>,
    ) -> Result<Self> {
        let mut stream = Self::foreign(device, raw, new_id(device, raw));
        stream.owner = owner;
        let _entered = device.enter()?;
        // SAFETY: the caller's promise.
        if unsafe { device.driver.context_of(raw)? } != device.context {
            return Err(Error::invalid(format!(
                "the stream is not in the primary context of {}",
                device.place()
            )));
        }
        Ok(stream)
    }

    /// A buffer's own stream, for the length of one call.
    ///
    /// # Safety
    ///
    /// `raw` is a stream of `device` for as long as the result lives.
    pub unsafe fn borrow(device: &'static Device, raw: RawStream) -> Self {
        Self::foreign(device, raw, None)
    }

    #[inline]
    pub fn raw(&self) -> RawStream {
        self.raw
    }

    #[inline]
    pub fn is_per_thread(&self) -> bool {
        self.device.driver.is_per_thread(self.raw)
    }

    #[inline]
    pub fn is_capturing(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        unsafe { self.device.driver.is_capturing(self.raw) }
    }

    #[inline]
    fn record_event(&self, kind: EventKind) -> Result<StreamEvent> {
        let pooled = SharedEvent::unused(self.device, kind)?;
        let earlier = self.events.load(Acquire);
        // SAFETY: both handles are alive.
        unsafe { self.device.driver.record(pooled.raw, self.raw())? };
        let number = self.events.fetch_add(1, AcqRel) + 1;
        if self.device.is_tracking_events() {
            pooled.track(self.raw)?;
        }
        Ok(StreamEvent { pooled, stream: self.id, earlier, number })
    }

    #[inline]
    pub fn event(&self) -> Result<StreamEvent> {
        self.record_event(EventKind::Polled)
    }

    /// Records an event after work that has just been queued. If recording fails, it waits for that
    /// work, because nothing else would keep the work's memory alive.
    #[inline]
    pub fn event_or_drain(&self) -> Result<StreamEvent> {
        self.event().inspect_err(|_| {
            let _beside = self.device.beside_captures();
            // SAFETY: the stream is alive. If this call fails too, the GPU has failed and runs
            // nothing more.
            let _ = unsafe { self.device.driver.synchronize_stream(self.raw) }; // edge: work without an event
        })
    }

    /// As `follow`, for a stream that may go on to free the work's memory. If the stream cannot be
    /// made to wait, the calling thread waits instead.
    #[inline]
    pub fn follow_or_wait(&self, event: &StreamEvent) -> Result<()> {
        self.follow(event).inspect_err(|_| {
            let _ = event.wait(); // edge: a stream that cannot follow
        })
    }

    /// Whether `leak` would keep the stream alive.
    pub fn can_be_leaked(&self) -> bool {
        self.is_ours || self.owner.is_some() || self.device.driver.is_default_stream(self.raw)
    }

    /// Never destroys the stream, because another thread may still put work on it at any time.
    pub fn leak(&self) {
        self.is_leaked.store(true, Relaxed);
    }

    /// Whether `event` is known to be on this stream.
    #[inline]
    pub fn has(&self, event: &StreamEvent) -> bool {
        self.id.is_some() && self.id == event.stream
    }

    /// Makes later work wait for the event `event`, if there is one.
    #[inline]
    pub fn follow<'m>(&self, event: impl Into<Option<&'m StreamEvent>>) -> Result<()> {
        match event.into() {
            Some(event) if !self.has(event) => {
                event.pooled.is_followed.store(true, Relaxed); // edge: a message's deadline under queued work
                if self.device.vendor.may_leave_kernels {
                    self.device.stuck.note_wait(self.raw, &event.pooled)?;
                }
                // SAFETY: both handles are alive.
                unsafe { self.device.driver.wait_event(self.raw, event.raw()) }
            }
            _ => Ok(()),
        }
    }

    /// Returns the failure of a stuck kernel that new work on this stream would be behind.
    pub fn check_stuck(&self) -> Result<()> {
        self.device.stuck.check(Position { stream: self.raw, tick: u64::MAX })
    }

    /// Where the driver cannot queue a copy, the caller waits for the stream.
    ///
    /// # Safety
    ///
    /// Both ranges are device memory, and the stream has the right to read and write them.
    pub unsafe fn copy(&self, from: u64, to: u64, bytes: usize) -> Result<()> {
        if !self.device.has_queued_copies {
            self.event()?.wait()?; // edge: before a copy that is not queued
        }
        // SAFETY: the caller's promise.
        unsafe { self.device.driver.copy(Copying::Within { from, to, bytes }, self.raw) }
    }

    // The methods below serve the public handles, and make the GPU current themselves.

    pub fn may_be_capturing(&self) -> bool {
        self.device.enter().and_then(|_entered| self.is_capturing()).unwrap_or(true)
    }

    pub fn record(&self) -> Result<DeviceEvent> {
        let _entered = self.device.enter()?;
        let causes = lock(&self.causes).clone();
        Ok(DeviceEvent { recorded: self.record_event(EventKind::BlockingSync)?, causes })
    }

    pub fn wait_event(&self, event: &DeviceEvent) -> Result<()> {
        let (own, other) = (self.device, event.recorded.device());
        let may_cross = own.vendor.waits_across_devices && std::ptr::eq(own.vendor, other.vendor);
        if !may_cross && !std::ptr::eq(own, other) {
            let (own, other) = (own.place(), other.place());
            return Err(Error::invalid(format!(
                "a stream on {own} cannot wait for one on {other}"
            )));
        }
        let _entered = self.device.enter()?;
        self.follow(&event.recorded)?; // edge: wait_event
        lock(&self.causes).merge(&event.causes);
        Ok(())
    }

    pub fn synchronize(&self) -> Result<()> {
        let _entered = self.device.enter()?;
        let causes = lock(&self.causes).clone();
        if self.is_capturing()? {
            return Err(Error::invalid("a stream cannot be synced while it captures a graph"));
        }
        self.record_event(EventKind::BlockingSync)?.wait()?; // edge: a stream's sync
        causes.settle().inspect_err(|_| lock(&self.causes).forget_failures())
    }
}

impl Drop for DeviceStream {
    fn drop(&mut self) {
        if *self.is_leaked.get_mut() {
            return std::mem::forget(self.owner.take());
        }
        if !self.is_ours && self.owner.is_none() {
            return;
        }
        // cudarc leaves its context current when it drops a stream.
        let entered = self.device.enter();
        self.owner = None;
        if self.is_ours && entered.is_ok() {
            // SAFETY: this was the last handle. The driver lets queued work finish.
            let _ = unsafe { self.device.driver.destroy_stream(self.raw) };
        }
    }
}

/// The GPU side of a public `Event`: all the work that a stream had when it was recorded, or one
/// message.
#[derive(Clone)]
pub(crate) struct DeviceEvent {
    pub recorded: StreamEvent,
    pub causes: Causes,
}

impl DeviceEvent {
    /// Whether it is done, for a user, who may ask again and again and never wait.
    pub fn poll(&self) -> bool {
        self.recorded.pooled.was_polled.store(true, Relaxed); // edge: a polled message's peer
        self.recorded.is_over()
    }

    pub fn await_end(&self) -> Result<()> {
        let _entered = self.recorded.device().enter()?;
        self.recorded.wait()?; // edge: an event's sync
        Ok(())
    }

    pub fn synchronize(&self) -> Result<()> {
        self.await_end().and_then(|()| self.causes.settle())
    }

    /// Whether `synchronize` would return at once.
    pub fn has_outcome(&self) -> bool {
        self.recorded.is_over() && self.causes.are_known()
    }
}
