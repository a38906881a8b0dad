//! Registered memory.

use std::sync::Arc;

use super::CommContext;
use crate::backend::HostAllocation;
use crate::device::{DeviceBuffer, HostBuffer};
use crate::op::{Allocation, Data, Signature};
use crate::os::lock;
use crate::types::{Element, Error, Footprint, MAX_MEMORY_BYTES, Place, Result};

/// All ranks make these calls, with one length, and they block their caller. A buffer has up to
/// 1 TiB. If any rank cannot allocate, all get its error, and the context stays usable.
///
/// The memory is registered with this context only. To any other it is plain memory, and it outlives
/// the context as such. [`footprint`](Self::footprint) counts it.
impl CommContext {
    /// `len` zeros that the context's ranks on this host map, so that large collectives on them and on
    /// their slices need no staging. The context must be on the CPU.
    ///
    /// Ranks may mix such buffers with plain memory in a call, and the results have the same bits. An
    /// allreduce of a whole buffer gains the most. [`into_vec`](HostBuffer::into_vec) makes a copy,
    /// and a forked child does not have the memory.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, Place, ReduceOp};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// let mut gradients = comm.alloc_host::<f32>(1 << 20)?;
    /// gradients.write()?.fill(1.0);
    /// comm.allreduce(&mut gradients, ReduceOp::Avg)?;
    /// assert_eq!(gradients.read()?[7], 1.0);
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn alloc_host<T: Element>(&self, len: usize) -> Result<HostBuffer<T>> {
        let (data, counted) = self.check_allocation::<T>(Allocation::Host, len)?;
        let mut allocation = HostAllocation::new(data);
        self.backend()?.run_host_call(&mut allocation, self.stream())?;
        let Some(memory) = allocation.own else { return Ok(Vec::new().into()) };
        // SAFETY: the memory is zeroed and lives as long as `memory`. Peers write it only during an
        // operation that has all of it.
        #[allow(unsafe_code)]
        unsafe {
            HostBuffer::from_raw_parts(memory.start().cast(), len, (memory, counted))
        }
    }

    /// `len` zeros on the context's device. It may wait for the context's earlier work.
    ///
    /// With NCCL 2.29.7 or newer they are a symmetric window, which lets NCCL choose faster kernels.
    /// Where it cannot, as on an XPU, they are plain memory.
    ///
    /// In a collective, all ranks must pass the buffers of the same allocations, and in an allreduce,
    /// an allgather or a reduce-scatter at the same offsets. Otherwise they get `Mismatch`. Such a call
    /// waits until its peers have made theirs, as that is compared before the launch. Other threads' calls
    /// on that GPU wait with it.
    ///
    /// A window that a failure has poisoned stays unusable, because a late peer may write it. Its
    /// memory is freed in the first `alloc_device` after all ranks have dropped it, or with the context.
    ///
    /// ```no_run
    /// # use leancomm::{CommContextManager, ReduceOp};
    /// # let manager = CommContextManager::from_env()?;
    /// let comm = manager.create("world", manager.local_cuda_place()?)?;
    /// let mut gradients = comm.alloc_device::<f32>(1 << 20)?;
    /// comm.allreduce(&mut gradients, ReduceOp::Avg)?;
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn alloc_device<T: Element>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        let (data, counted) = self.check_allocation::<T>(Allocation::Device, len)?;
        self.backend()?.alloc_device(data, counted, self.stream()).map(DeviceBuffer::around)
    }

    /// Also returns what `footprint` counts for as long as it lives.
    fn check_allocation<T: Element>(
        &self,
        kind: Allocation,
        len: usize,
    ) -> Result<(Data, Arc<Footprint>)> {
        let (data, place) = (Data { element: T::LEANCOMM_TYPE, count: len }, self.place());
        let reason = if self.stream().place() != place {
            format!("the stream is on {}, but the context is on {place}", self.stream().place())
        } else if (kind == Allocation::Host) != (place == Place::Cpu) {
            let other = if place == Place::Cpu { "alloc_host" } else { "alloc_device" };
            format!("the context is on {place}; use {other}")
        } else if len > MAX_MEMORY_BYTES / size_of::<T>() {
            "registered memory cannot be larger than 1 TiB".to_owned()
        } else {
            let (counted, mut all) =
                (Arc::new(Footprint::on(place, data.bytes())), lock(&self.origin().registered));
            all.retain(|earlier| earlier.strong_count() > 0);
            all.push(Arc::downgrade(&counted));
            return Ok((data, counted));
        };
        self.backend()?.skip();
        Err(Error::invalid(format!(
            "context {:?}, {}: {reason}",
            self.key(),
            Signature::Alloc(kind, data)
        )))
    }
}
