//! The reusable workspace of a device context.

use std::fmt;
use std::sync::{Arc, Mutex};

use rustix::io::Errno;

use super::accel::DeviceMemory;
use super::host::{Storage, ViewMut, launch_on};
use super::{HostBuffer, Stream};
use crate::os::{ProcessLocal, lock};
use crate::types::{Element, Error, MAX_MEMORY_BYTES, Place, Result};

/// The workspace's memory. It has as many blocks as the most leases that were ever in use at once.
pub(super) struct WorkspacePool {
    least_block_bytes: usize,
    free_list: Mutex<FreeList>,
}

#[derive(Default)]
struct FreeList {
    free: Vec<WorkspaceBlock>,
    /// The size of all blocks, free or leased.
    bytes: usize,
}

impl WorkspacePool {
    pub fn new(least_block_bytes: usize) -> Self {
        Self { least_block_bytes, free_list: Mutex::default() }
    }

    pub fn bytes(&self) -> usize {
        lock(&self.free_list).bytes
    }

    pub fn lease(self: &Arc<Self>, bytes: usize, stream: &Stream) -> Result<Workspace> {
        if bytes > MAX_MEMORY_BYTES {
            return Err(Error::invalid(format!(
                "a workspace of {bytes} bytes is past the limit of 1 TiB"
            )));
        }
        let mut free_list = lock(&self.free_list);
        let closest = (free_list.free.iter().enumerate())
            .filter(|(_, block)| block.is_free_for(stream))
            .min_by_key(|(_, block)| (block.len() < bytes, block.len().abs_diff(bytes)))
            .map(|(index, block)| (index, block.len()));

        let block = match closest {
            Some((index, len)) if len >= bytes => free_list.free.swap_remove(index),
            too_small => {
                // Grow by at least half, so that rising sizes don't allocate on every call.
                let grown = too_small.map_or(0, |(_, len)| len + len / 2);
                let block =
                    WorkspaceBlock::allocate(bytes.max(grown).max(self.least_block_bytes), stream)?;
                free_list.bytes += block.len();
                if let Some((index, len)) = too_small {
                    free_list.free.swap_remove(index);
                    free_list.bytes -= len;
                }
                block
            }
        };
        let lease = Lease { block: Some(block), home: self.clone() };
        Ok(Workspace { lease: ProcessLocal::new(lease), bytes, stream: stream.clone() })
    }
}

enum WorkspaceBlock {
    Host(Storage),
    Device(Box<DeviceMemory>),
}

impl WorkspaceBlock {
    fn allocate(bytes: usize, stream: &Stream) -> Result<Self> {
        if stream.place() != Place::Cpu {
            return DeviceMemory::zeroed(stream.device()?.device, bytes)
                .map(Box::new)
                .map(Self::Device);
        }
        match bytemuck::allocation::try_zeroed_vec::<u64>(bytes.div_ceil(8)) {
            Ok(words) => Ok(Self::Host(Storage::new(words))),
            Err(()) => {
                Err(Error::io(&format!("allocate a workspace of {bytes} bytes"), Errno::NOMEM))
            }
        }
    }

    fn len(&self) -> usize {
        match self {
            Self::Host(storage) => storage.len(),
            Self::Device(memory) => memory.bytes,
        }
    }

    /// A block that is busy on another stream is not free: `stream` would wait for that stream.
    fn is_free_for(&self, stream: &Stream) -> bool {
        match self {
            Self::Host(storage) => storage
                .view()
                .pending(true)
                .iter()
                .all(|work| stream.cpu().is_ok_and(|own| own.has(work))),
            Self::Device(memory) => stream.device().is_ok_and(|stream| memory.is_free_for(stream)),
        }
    }
}

struct Lease {
    /// `None` only while dropping.
    block: Option<WorkspaceBlock>,
    home: Arc<WorkspacePool>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.home.free_list).free.extend(self.block.take());
    }
}

/// Scratch memory, leased from a [`DeviceContext`](crate::DeviceContext) for one stream.
///
/// On the CPU it is viewed as a slice of any [`Element`] type, with as many elements as fit. It
/// holds whatever its last user left. Drop the lease once its work is queued: the queued work keeps
/// the memory alive.
///
/// ```
/// # use leancomm::{CommContextManager, HostBuffer, Place};
/// let device = CommContextManager::from_env()?.pool().get(Place::Cpu)?;
/// let mut data = HostBuffer::from(vec![3u32, 1, 2]);
/// device.workspace(12, device.stream())?.launch_with(&mut data, |data, sorted: &mut [u32]| {
///     sorted.copy_from_slice(data);
///     sorted.sort();
///     data.fill(sorted[1]);
/// })?;
/// assert_eq!(data.read()?, [2; 3]);
/// # Ok::<(), leancomm::Error>(())
/// ```
pub struct Workspace {
    lease: ProcessLocal<Lease>,
    bytes: usize,
    stream: Stream,
}

impl Workspace {
    /// The size that was asked for.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Waits for the queued work on this memory, and lends it to the caller's thread.
    pub fn write<S: Element>(&mut self) -> Result<&mut [S]> {
        let bytes = self.bytes;
        Ok(view(block_of(&mut self.lease)?.write()?, bytes))
    }

    /// Queues a task on the scratch, on the lease's stream.
    pub fn launch<S: Element>(
        &mut self,
        task: impl FnOnce(&mut [S]) + Send + 'static,
    ) -> Result<()> {
        let (bytes, block) = (self.bytes, block_of(&mut self.lease)?);
        launch_on(self.stream.cpu()?, None, Some(block), move |_, scratch| {
            task(view(scratch, bytes))
        })
    }

    /// Queues a task on the elements of `buf` and the scratch, on the lease's stream.
    pub fn launch_with<T: Element, S: Element>(
        &mut self,
        buf: &mut HostBuffer<T>,
        task: impl FnOnce(&mut [T], &mut [S]) + Send + 'static,
    ) -> Result<()> {
        let (bytes, block) = (self.bytes, block_of(&mut self.lease)?);
        launch_on(self.stream.cpu()?, Some(buf.view_mut()?), Some(block), move |data, scratch| {
            task(bytemuck::cast_slice_mut(data), view(scratch, bytes))
        })
    }

    /// On a GPU or an XPU: calls `queue` at once with the scratch's device pointer. What `queue` puts on the
    /// lease's stream runs in order with all other work on the memory. A stream that is capturing a
    /// graph is refused.
    pub fn lend<R>(&mut self, queue: impl FnOnce(u64) -> R) -> Result<R> {
        match &mut self.lease.get_mut()?.block {
            Some(WorkspaceBlock::Device(memory)) => {
                memory.view_mut().lend(self.stream.device()?, queue)
            }
            _ => Err(Error::invalid("this workspace is on the CPU; use launch or write")),
        }
    }
}

fn block_of(lease: &mut ProcessLocal<Lease>) -> Result<ViewMut<'_>> {
    match &mut lease.get_mut()?.block {
        Some(WorkspaceBlock::Host(storage)) => Ok(storage.view_mut()),
        _ => Err(Error::invalid("this workspace is on a device; use lend")),
    }
}

/// The whole elements within the first `bytes` of a block, which is aligned for every element type.
fn view<S: Element>(block: &mut [u8], bytes: usize) -> &mut [S] {
    bytemuck::cast_slice_mut(&mut block[..bytes - bytes % size_of::<S>()])
}

impl fmt::Debug for Workspace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workspace").field("bytes", &self.bytes).finish_non_exhaustive()
    }
}
