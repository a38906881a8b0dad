//! Owned GPU memory, whose work stays in order and which is freed only after that work.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};

use super::registry::Helper;
use super::{Causes, Device, DeviceStream, LatestEvents, StreamEvent, Window};
use crate::device::hazards::{Hazards, Usage};
use crate::device::span::Span;
use crate::os::lock;
use crate::types::{Error, Footprint, MAX_MEMORY_BYTES, RangeMap, Result};
use crate::vendor::Windows;

/// Memory that another library has allocated. Dropping the owner frees it.
pub(crate) trait Owner: Send + Sync {
    /// The stream in whose order the memory is freed.
    fn stream(&self) -> &DeviceStream;
}

/// What is known of the work that has been issued on a buffer.
#[derive(Default)]
pub(crate) struct MemoryState {
    pub hazards: Hazards<StreamEvent>,
    /// The operations that the contents come from.
    pub causes: RangeMap<Causes>,
    /// A kernel that no event covers may still use the memory, so the memory is never freed.
    pub is_leaked: bool,
    /// That kernel's failure, if the kernel may write here. The buffer is then permanently
    /// unusable.
    pub late_write: Option<Error>,
    /// The operations in which the peers' kernels write this window. After a failure a late one still may.
    pub remote_writes: Causes,
}

impl MemoryState {
    #[inline]
    pub fn check_usable(&self) -> Result<()> {
        self.remote_writes.so_far()?; // edge: no use under a late peer
        self.late_write.clone().map_or(Ok(()), Err)
    }

    /// Returns the failure, if one is known to have poisoned the contents of `span`.
    #[inline]
    pub fn check_poison(&self, span: Span) -> Result<()> {
        let mut outcome = Ok(());
        self.causes.visit(span.to_read(), |causes| {
            if outcome.is_ok() {
                outcome = causes.so_far();
            }
        });
        outcome
    }

    /// Adds the operations that the contents of `span` come from.
    #[inline]
    pub fn add_causes(&self, span: Span, to: &mut Causes) {
        self.causes.visit(span.to_read(), |causes| to.merge(causes));
    }

    /// The events that an access has to wait for.
    pub(super) fn earlier(&self, usage: Usage) -> LatestEvents {
        let mut latest = LatestEvents::default();
        self.hazards.earlier(usage, |event| latest.add(event));
        latest
    }
}

/// Owned GPU memory. Its public functions, and its views', make the GPU current themselves.
pub struct DeviceMemory {
    pub(crate) device: &'static Device,
    /// 0 if there are no bytes.
    pub(crate) pointer: u64,
    pub(crate) bytes: usize,
    pub(crate) state: Mutex<MemoryState>,
    source: Source,
}

/// Where memory has come from.
enum Source {
    /// With what a context's footprint counts.
    Driver(
        #[expect(dead_code, reason = "it is counted until it is dropped")] Option<Arc<Footprint>>,
    ),
    Foreign(Box<dyn Owner>),
    Window(Arc<Window>),
}

impl DeviceMemory {
    pub(crate) fn zeroed(device: &'static Device, bytes: usize) -> Result<Self> {
        if bytes > MAX_MEMORY_BYTES {
            return Err(Error::invalid("a device buffer cannot be larger than 1 TiB"));
        }
        let mut memory = Self {
            device,
            pointer: 0,
            bytes,
            state: Mutex::default(),
            source: Source::Driver(None),
        };
        if bytes == 0 {
            return Ok(memory);
        }
        let _guards = (device.enter()?, device.beside_captures()?);
        let stream = device.helper(Helper::Allocations)?;
        // SAFETY: the stream is alive.
        let allocated =
            unsafe { device.driver.allocate(bytes, device.has_memory_pools.then(|| stream.raw())) };
        memory.pointer = allocated.map_err(|error| allocating(error, device, bytes))?;
        memory.zero(stream)
    }

    /// Zeros for `alloc_device`, from the `library` if that has windows.
    pub(crate) fn registered(
        device: &'static Device,
        library: Option<&'static dyn Windows>,
        bytes: usize,
        counted: Arc<Footprint>,
    ) -> Result<Self> {
        let Some(library) = library.filter(|_| bytes > 0) else {
            let mut memory = Self::zeroed(device, bytes)?;
            memory.source = Source::Driver(Some(counted));
            return Ok(memory);
        };
        let _guards = (device.enter()?, device.beside_captures()?);
        let stream = device.helper(Helper::Allocations)?;
        let window = Window::allocate(library, device, bytes, counted)
            .map_err(|error| allocating(error, device, bytes))?;
        let state = Mutex::default();
        Self {
            device,
            pointer: window.pointer,
            bytes,
            state,
            source: Source::Window(Arc::new(window)),
        }
        .zero(stream)
    }

    fn zero(self, stream: &DeviceStream) -> Result<Self> {
        // SAFETY: the memory was just allocated, at the latest in this stream's order.
        unsafe { self.device.driver.zero(self.pointer, self.bytes, stream.raw())? };
        self.start_after(&stream.event_or_drain()?); // edge: a new buffer's zeros
        Ok(self)
    }

    pub(crate) fn window(&self) -> Option<&Arc<Window>> {
        if let Source::Window(window) = &self.source { Some(window) } else { None }
    }

    /// Takes memory over, behind the work on its owner's stream. The GPU must be current.
    ///
    /// # Safety
    ///
    /// The memory belongs to `owner`, and all work on it is ordered before whatever the owner's
    /// stream does next.
    pub(crate) unsafe fn adopt(pointer: u64, bytes: usize, owner: Box<dyn Owner>) -> Result<Self> {
        if owner.stream().is_capturing()? {
            return Err(Self::not_in_graphs());
        }
        let (device, so_far) = (owner.stream().device, owner.stream().event()?);
        let memory = Self {
            device,
            pointer,
            bytes,
            state: Mutex::default(),
            source: Source::Foreign(owner),
        };
        memory.start_after(&so_far); // edge: a slice that is taken over
        Ok(memory)
    }

    /// Puts all later work behind `event`.
    fn start_after(&self, event: &StreamEvent) {
        lock(&self.state).hazards.record(self.whole_write(), event);
    }

    fn whole_write(&self) -> Usage {
        Usage::of(Span::whole(self.bytes), true)
    }

    /// Whether work on `stream` would not have to wait for another stream.
    pub(crate) fn is_free_for(&self, stream: &DeviceStream) -> bool {
        // One per-thread stream cannot be told from another, so they all count as one here.
        let is_own = |last: &StreamEvent| {
            stream.has(last) || stream.is_per_thread() && last.stream.is_none()
        };
        let earlier = lock(&self.state).earlier(self.whole_write());
        earlier.0.iter().all(|last| is_own(last) || last.query())
    }

    /// A graph is replayed at times that we do not see, so we could not order the memory's work.
    pub(crate) fn not_in_graphs() -> Error {
        Error::invalid(
            "a graph cannot capture work on a DeviceBuffer or a workspace; use a raw buffer or a slice",
        )
    }

    /// Any failure here leaks the memory.
    fn free(&mut self) -> Result<()> {
        let (owner, window) = match std::mem::replace(&mut self.source, Source::Driver(None)) {
            Source::Driver(_) => (None, None),
            Source::Foreign(owner) => (Some(ManuallyDrop::new(owner)), None),
            Source::Window(window) => (None, Some(window)),
        };
        let state = std::mem::take(&mut *lock(&self.state));
        if state.is_leaked {
            return Ok(());
        }
        let earlier = state.earlier(self.whole_write());
        if let Some(window) = window {
            let _ = window.last_work.set(earlier);
            return Ok(());
        }
        let _guards = (self.device.enter()?, self.device.beside_captures()?);
        if let Some(owner) = owner {
            earlier.precede(owner.stream())?; // edge: before the owner frees
            drop(ManuallyDrop::into_inner(owner));
        } else if self.pointer != 0 && self.device.has_memory_pools {
            let stream = self.device.helper(Helper::Frees)?;
            earlier.precede(stream)?; // edge: before a free in stream order
            // SAFETY: the memory is ours, and the stream waits for all work on it.
            unsafe { self.device.driver.free(self.pointer, Some(stream.raw()))? };
        } else if self.pointer != 0 {
            earlier.wait()?; // edge: before a plain free
            // SAFETY: the memory is ours, and all work on it is done.
            unsafe { self.device.driver.free(self.pointer, None)? };
        }
        Ok(())
    }
}

fn allocating(error: Error, device: &Device, bytes: usize) -> Error {
    error.within(format_args!("allocating {bytes} bytes on {}", device.place()))
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let _ = self.free();
    }
}
