//! Memory from the collective library, which a communicator may register as a symmetric *window*.

use std::ffi::c_void;
use std::sync::atomic::AtomicPtr;
use std::sync::{Arc, OnceLock};

use super::{Device, LatestEvents};
use crate::types::{Footprint, Result};
use crate::vendor::Windows;

/// Its buffer and its communicator both hold it, so it is freed only once it is deregistered.
pub(crate) struct Window {
    library: &'static dyn Windows,
    device: &'static Device,
    pub pointer: u64,
    pub bytes: usize,
    /// The library writes it, perhaps from its own thread. It stays null if it has no windows here.
    pub handle: AtomicPtr<c_void>,
    /// Set when its buffer is dropped: the work on that. It is never freed without.
    pub last_work: OnceLock<LatestEvents>,
    _counted: Arc<Footprint>,
}

impl Window {
    /// The GPU must be current.
    pub fn allocate(
        library: &'static dyn Windows,
        device: &'static Device,
        bytes: usize,
        counted: Arc<Footprint>,
    ) -> Result<Self> {
        let (pointer, handle, last_work) =
            (library.allocate(bytes)?, AtomicPtr::default(), OnceLock::new());
        Ok(Self { library, device, pointer, bytes, handle, last_work, _counted: counted })
    }

    /// Any failure here leaks the memory.
    fn free(&self) -> Result<()> {
        let Some(last_work) = self.last_work.get() else { return Ok(()) };
        let _guards = (self.device.enter()?, self.device.beside_captures()?);
        last_work.wait()?; // edge: before a window is freed
        // SAFETY: no communicator has the memory, and all work on it is done.
        unsafe { self.library.free(self.pointer) }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let _ = self.free();
    }
}
