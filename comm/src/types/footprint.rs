//! How much memory leancomm holds.

use super::Place;

/// The memory that a manager or a context holds on this rank, without NCCL's or BKCL's own.
///
/// ```
/// # use leancomm::{CommContextManager, Place};
/// let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
/// assert!(comm.footprint().host_bytes() < 8192 && comm.footprint().device_bytes() == 0);
/// # Ok::<(), leancomm::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    host_bytes: usize,
    device_bytes: usize,
}

impl Footprint {
    /// Bytes of host memory, shared or private.
    pub fn host_bytes(&self) -> usize {
        self.host_bytes
    }

    /// Bytes of memory on GPUs and XPUs.
    pub fn device_bytes(&self) -> usize {
        self.device_bytes
    }

    pub(crate) fn on_host(host_bytes: usize) -> Self {
        Self { host_bytes, device_bytes: 0 }
    }

    pub(crate) fn on(place: Place, bytes: usize) -> Self {
        if place == Place::Cpu {
            Self::on_host(bytes)
        } else {
            Self { host_bytes: 0, device_bytes: bytes }
        }
    }

    pub(crate) fn without_host_bytes(self, bytes: usize) -> Self {
        Self { host_bytes: self.host_bytes.saturating_sub(bytes), ..self }
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            host_bytes: self.host_bytes + other.host_bytes,
            device_bytes: self.device_bytes + other.device_bytes,
        }
    }
}
