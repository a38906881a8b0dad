//! One accelerator, as the whole process sees it.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use super::position::{Position, TrackedEvent};
use super::stuck::StuckWork;
use super::waiters::{self, Waiters};
use crate::os::lock;
use crate::types::{Place, Result};
use crate::vendor::{
    CaptureMode, Driver, EventKind, EventQuery, RawContext, RawEvent, RawStream, Vendor,
};

/// A query that is silent on failures is trusted for this many milliseconds. Then a waiter looks for
/// a failure.
const TIME_TO_TRUST_QUERIES: u64 = 1000;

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
    pub(super) has_queued_copies: bool,
    pub(super) event_query: EventQuery,
    spare_events: SpareEvents,
    pub(super) waiters: Waiters<SharedEvent>,
    pub stuck: StuckWork<SharedEvent>,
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
            has_queued_copies: info.has_queued_copies,
            event_query: info.event_query,
            spare_events: SpareEvents::default(),
            waiters: Waiters::new(),
            stuck: StuckWork::new(),
        })
    }

    #[inline]
    pub fn place(&self) -> Place {
        self.place
    }

    /// Whether its events need a `Position`.
    #[inline]
    pub(super) fn is_tracking_events(&self) -> bool {
        self.vendor.may_leave_kernels || self.event_query != EventQuery::Full
    }

    /// How long after an event's end a repeated query may still miss it.
    pub fn query_lag(&self) -> Duration {
        if self.event_query == EventQuery::Missing { waiters::LAG } else { Duration::ZERO }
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
type SpareEvents = [Mutex<Vec<Arc<PooledEvent>>>; 2];

/// A driver event. It is never destroyed, so that dropping a `StreamEvent` never calls the driver, which
/// may block.
pub(crate) struct PooledEvent {
    pub raw: RawEvent,
    pub device: &'static Device,
    pub kind: EventKind,
    /// A thread or a stream waits for this recording, or has waited.
    pub is_followed: AtomicBool,
    /// `Event::is_done` has asked for it since this was last cleared.
    pub was_polled: AtomicBool,
    /// How many futures are pending on it.
    pub futures: AtomicUsize,
    /// The stream and the tick of its `Position`, if the device `is_tracking_events`.
    position: (AtomicUsize, AtomicU64),
    has_been_waited_for: AtomicBool,
    /// When a silent query first found it not done. 0 before that, and the maximum once it has a waiter.
    first_missed: AtomicU64,
}

impl PooledEvent {
    #[cold]
    fn create(device: &'static Device, kind: EventKind) -> Result<Arc<Self>> {
        Ok(Self::around(device.driver.create_event(kind)?, device, kind))
    }

    fn around(raw: RawEvent, device: &'static Device, kind: EventKind) -> Arc<Self> {
        Arc::new(Self {
            raw,
            device,
            kind,
            is_followed: false.into(),
            was_polled: false.into(),
            futures: 0.into(),
            position: Default::default(),
            has_been_waited_for: false.into(),
            first_missed: 0.into(),
        })
    }

    #[inline]
    fn keep_as_spare(self: Arc<Self>) {
        lock(&self.device.spare_events[self.kind as usize]).push(self);
    }
}

/// Reached only if the last two clones of a `SharedEvent` are dropped at once.
impl Drop for PooledEvent {
    fn drop(&mut self) {
        Self::around(self.raw, self.device, self.kind).keep_as_spare();
    }
}

/// A driver event that is in use. The last clone returns it to the pool.
#[derive(Clone)]
pub(crate) struct SharedEvent(ManuallyDrop<Arc<PooledEvent>>);

impl SharedEvent {
    #[inline]
    pub(super) fn unused(device: &'static Device, kind: EventKind) -> Result<Self> {
        let spare = lock(&device.spare_events[kind as usize]).pop();
        let pooled = spare.map_or_else(|| PooledEvent::create(device, kind), Ok)?;
        pooled.is_followed.store(false, Relaxed);
        Ok(Self(ManuallyDrop::new(pooled)))
    }

    /// For a new recording on `stream`, if the device `is_tracking_events`.
    pub(super) fn track(&self, stream: RawStream) -> Result<()> {
        let PooledEvent { device, position, has_been_waited_for, first_missed, .. } = &**self;
        has_been_waited_for.store(false, Relaxed);
        first_missed.store(0, Relaxed);
        position.0.store(stream.0, Relaxed);
        let take_tick = || position.1.store(device.stuck.next_position(stream).tick, Relaxed);
        match device.event_query {
            // In the waiter's order, or an event could be behind a stuck one there and not look it.
            EventQuery::Missing => device.waiters.add(self, take_tick)?,
            EventQuery::Full | EventQuery::Silent => take_tick(),
        }
        Ok(())
    }

    /// After a silent query has found the event not done.
    fn is_done_for_its_waiter(&self) -> Result<bool> {
        static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
        let now = EPOCH.elapsed().as_millis() as u64 + 1;
        let since = self.first_missed.compare_exchange(0, now, Relaxed, Relaxed).err();
        if now.saturating_sub(since.unwrap_or(now)) > TIME_TO_TRUST_QUERIES {
            self.first_missed.store(u64::MAX, Relaxed);
            self.device.waiters.add(self, || ())?; // edge: a failure that no query shows
        }
        self.device.waiters.is_done(self)
    }
}

impl TrackedEvent for SharedEvent {
    fn position(&self) -> Position {
        let (stream, tick) = &self.position;
        Position { stream: RawStream(stream.load(Relaxed)), tick: tick.load(Relaxed) }
    }

    fn has_been_waited_for(&self) -> &AtomicBool {
        &self.has_been_waited_for
    }

    fn bind_thread(&self) -> Result<()> {
        self.device.enter().map(std::mem::forget)
    }

    fn is_done(&self) -> Result<bool> {
        let Device { driver, event_query, waiters, .. } = self.device;
        // SAFETY: the event is alive.
        let query = || unsafe { driver.is_done(self.raw) };
        match event_query {
            EventQuery::Full => query(),
            EventQuery::Silent => Ok(query()? || self.is_done_for_its_waiter()?),
            EventQuery::Missing => waiters.is_done(self),
        }
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { self.device.driver.synchronize_event(self.raw) }
    }
}

impl Deref for SharedEvent {
    type Target = PooledEvent;

    #[inline]
    fn deref(&self) -> &PooledEvent {
        &self.0
    }
}

impl Drop for SharedEvent {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let pooled = unsafe { ManuallyDrop::take(&mut self.0) };
        // Cheaper than `Arc::get_mut`, and as good, since there are no weak references.
        if Arc::strong_count(&pooled) == 1 {
            fence(Acquire);
            pooled.keep_as_spare();
        }
    }
}
