//! Owned GPU memory, whose work stays in order and which is freed only after that work.

use std::mem::ManuallyDrop;
use std::sync::Mutex;

use super::registry::Helper;
use super::{Causes, Device, DeviceStream, StreamEvent};
use crate::os::lock;
use crate::types::{Error, MAX_MEMORY_BYTES, Result};
use crate::vendor::Copying;

/// Memory that another library has allocated. Dropping the owner frees it.
pub(crate) trait Owner: Send + Sync {
    /// The stream in whose order the memory is freed.
    fn stream(&self) -> &DeviceStream;
}

/// A buffer's hazard tracking: the work that has been issued on it.
#[derive(Default)]
pub(crate) struct Hazards {
    pub last: Option<StreamEvent>,
    /// The operations that the contents come from.
    pub causes: Causes,
    /// A kernel that no event covers may still use the memory, so the memory is never freed.
    pub is_leaked: bool,
    /// That kernel's failure, if the kernel may write here. The buffer is then permanently
    /// unusable.
    pub late_write: Option<Error>,
}

impl Hazards {
    #[inline]
    pub fn check_usable(&self) -> Result<()> {
        self.late_write.clone().map_or(Ok(()), Err)
    }
}

/// Owned GPU memory. Its public functions make the GPU current themselves.
pub struct DeviceMemory {
    pub(crate) device: &'static Device,
    /// 0 if there are no bytes.
    pub(crate) pointer: u64,
    pub(crate) bytes: usize,
    pub(crate) hazards: Mutex<Hazards>,
    owner: Option<Box<dyn Owner>>,
}

impl DeviceMemory {
    pub(crate) fn zeroed(device: &'static Device, bytes: usize) -> Result<Self> {
        if bytes > MAX_MEMORY_BYTES {
            return Err(Error::invalid("a device buffer cannot be larger than 1 TiB"));
        }
        let mut memory = Self { device, pointer: 0, bytes, hazards: Mutex::default(), owner: None };
        if bytes == 0 {
            return Ok(memory);
        }
        let _guards = (device.enter()?, device.beside_captures()?);
        let (driver, stream) = (device.driver, device.helper(Helper::Allocations)?);
        // SAFETY: the stream is alive.
        let allocated =
            unsafe { driver.allocate(bytes, device.has_memory_pools.then(|| stream.raw())) };
        memory.pointer = allocated.map_err(|error| {
            error.within(format_args!("allocating {bytes} bytes on {}", device.place()))
        })?;
        // SAFETY: the memory was just allocated, in this stream's order.
        unsafe { driver.zero(memory.pointer, bytes, stream.raw())? };
        lock(&memory.hazards).last = Some(stream.event_or_drain()?); // edge: a new buffer's zeros
        Ok(memory)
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
        let (device, hazards) = (owner.stream().device, Mutex::<Hazards>::default());
        lock(&hazards).last = Some(owner.stream().event()?); // edge: a slice that is taken over
        Ok(Self { device, pointer, bytes, hazards, owner: Some(owner) })
    }

    /// Whether work on `stream` would not have to wait for another stream.
    pub(crate) fn is_free_for(&self, stream: &DeviceStream) -> bool {
        // One per-thread stream cannot be told from another, so they all count as one here.
        let is_own = |last: &StreamEvent| {
            stream.has(last) || stream.is_per_thread() && last.stream.is_none()
        };
        lock(&self.hazards).last.as_ref().is_none_or(|last| is_own(last) || last.has_ended())
    }

    /// Waits for the queued work, and returns the operations that its outcome depends on.
    fn await_work(&self) -> Result<Causes> {
        let hazards = lock(&self.hazards);
        hazards.check_usable()?;
        let (last, causes) = (hazards.last.clone(), hazards.causes.clone());
        drop(hazards);
        last.as_ref().map_or(Ok(()), StreamEvent::wait)?; // edge: access from the host
        Ok(causes)
    }

    /// Waits for the queued work and copies the bytes out, or returns that work's failure.
    pub(crate) fn read(&self, target: &mut [u8]) -> Result<()> {
        assert_eq!(target.len(), self.bytes);
        let _entered = self.device.enter()?;
        self.await_work()?.settle()?;
        // SAFETY: the lengths are equal, and no work that writes can be issued during the borrow.
        unsafe { self.copy(Copying::Download { from: self.pointer, to: target }) }
    }

    /// Waits for the queued work and overwrites the bytes, which clears any failure of that work.
    pub(crate) fn write(&mut self, source: &[u8]) -> Result<()> {
        assert_eq!(source.len(), self.bytes);
        let _entered = self.device.enter()?;
        self.await_work()?;
        lock(&self.hazards).causes.clear();
        // SAFETY: the lengths are equal, and no work can be issued during the borrow.
        unsafe { self.copy(Copying::Upload { from: source, to: self.pointer }) }
    }

    /// Runs a copy to completion, so that the host memory is no longer needed.
    ///
    /// # Safety
    ///
    /// The copy is of this memory's bytes, and no work that conflicts with it is queued meanwhile.
    unsafe fn copy(&self, copying: Copying<'_>) -> Result<()> {
        if self.bytes > 0 {
            let stream = self.device.helper(Helper::Copies)?;
            // SAFETY: the caller's promise.
            unsafe { self.device.driver.copy(copying, stream.raw())? };
            stream.event_or_drain()?.wait()?; // edge: a copy to or from the host
        }
        Ok(())
    }

    /// Lets `queue` put work that uses the memory on `stream`, in order with the memory's other
    /// work.
    pub(crate) fn lend<R>(
        &mut self,
        stream: &DeviceStream,
        queue: impl FnOnce(u64) -> R,
    ) -> Result<R> {
        if !std::ptr::eq(stream.device, self.device) {
            let (memory, stream) = (self.device.place(), stream.device.place());
            return Err(Error::invalid(format!(
                "memory on {memory} cannot be lent to a stream on {stream}"
            )));
        }
        let _entered = self.device.enter()?;
        if stream.is_capturing()? {
            return Err(Self::not_in_graphs());
        }
        let hazards = self.hazards.get_mut().unwrap_or_else(std::sync::PoisonError::into_inner);
        hazards.check_usable().and(hazards.causes.so_far())?;
        stream.follow(&hazards.last)?; // edge: before lent work
        lock(&stream.causes).merge(&hazards.causes);

        // Work that was queued before a panic still needs the memory.
        let outcome =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| queue(self.pointer)));
        let _entered_again = self.device.enter()?;
        hazards.last = Some(stream.event_or_drain()?); // edge: after lent work
        Ok(outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    }

    /// A graph is replayed at times that we do not see, so we could not order the memory's work.
    pub(crate) fn not_in_graphs() -> Error {
        Error::invalid(
            "a graph cannot capture work on a DeviceBuffer or a workspace; use a raw buffer or a slice",
        )
    }

    /// Any failure here leaks the memory.
    fn free(&mut self) -> Result<()> {
        let owner = self.owner.take().map(ManuallyDrop::new);
        let Hazards { last, is_leaked: false, .. } = std::mem::take(&mut *lock(&self.hazards))
        else {
            return Ok(());
        };
        let _guards = (self.device.enter()?, self.device.beside_captures()?);
        if let Some(owner) = owner {
            owner.stream().follow(&last)?; // edge: before the owner frees
            drop(ManuallyDrop::into_inner(owner));
        } else if self.pointer != 0 && self.device.has_memory_pools {
            let stream = self.device.helper(Helper::Frees)?;
            stream.follow(&last)?; // edge: before a free in stream order
            // SAFETY: the memory is ours, and the stream waits for all work on it.
            unsafe { self.device.driver.free(self.pointer, Some(stream.raw()))? };
        } else if self.pointer != 0 {
            last.as_ref().map_or(Ok(()), StreamEvent::wait)?; // edge: before a plain free
            // SAFETY: the memory is ours, and all work on it is done.
            unsafe { self.device.driver.free(self.pointer, None)? };
        }
        Ok(())
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let _ = self.free();
    }
}
