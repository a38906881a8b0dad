//! The reusable workspace of a device context.

use std::fmt;
use std::sync::{Arc, Mutex};

use super::cpu::{Storage, launch_on};
use super::{HostBuffer, Stream};
use crate::os::{ProcessLocal, lock};
use crate::vocabulary::{Element, Error, MAX_MEMORY_BYTES, Result};

/// The workspace's memory. There is one block for each lease that was ever in use at one time.
pub(super) struct Blocks {
    least_block_bytes: usize,
    shelf: Mutex<Shelf>,
}

#[derive(Default)]
struct Shelf {
    free: Vec<Storage>,
    /// Of all blocks, free or leased.
    bytes: usize,
}

impl Blocks {
    pub fn new(least_block_bytes: usize) -> Self {
        Self { least_block_bytes, shelf: Mutex::default() }
    }

    pub fn bytes(&self) -> usize {
        lock(&self.shelf).bytes
    }

    pub fn lease(self: &Arc<Self>, bytes: usize, stream: &Stream) -> Result<Workspace> {
        if bytes > MAX_MEMORY_BYTES {
            return Err(Error::invalid(format!(
                "a workspace of {bytes} bytes is past the limit of 1 TiB"
            )));
        }
        let queue = stream.cpu()?;
        let mut shelf = lock(&self.shelf);
        // A block that is busy on another stream would tie this stream to that one.
        let usable = |block: &Storage| block.pending().is_none_or(|work| queue.has(&work));
        let closest = (shelf.free.iter().enumerate())
            .filter(|(_, block)| usable(block))
            .min_by_key(|(_, block)| (block.len() < bytes, block.len().abs_diff(bytes)))
            .map(|(index, block)| (index, block.len()));

        let block = match closest {
            Some((index, len)) if len >= bytes => shelf.free.swap_remove(index),
            too_small => {
                // Growing by half at least, so that rising sizes don't allocate on every call.
                let grown = too_small.map_or(0, |(_, len)| len + len / 2);
                let block = allocate(bytes.max(grown).max(self.least_block_bytes))?;
                shelf.bytes += block.len();
                if let Some((index, len)) = too_small {
                    shelf.free.swap_remove(index);
                    shelf.bytes -= len;
                }
                block
            }
        };
        let lease = Lease { block: Some(block), home: self.clone() };
        Ok(Workspace { lease: ProcessLocal::new(lease), bytes, stream: stream.clone() })
    }
}

fn allocate(bytes: usize) -> Result<Storage> {
    bytemuck::allocation::try_zeroed_vec::<u64>(bytes.div_ceil(8)).map(Storage::new).map_err(|()| {
        Error::io(&format!("allocate a workspace of {bytes} bytes"), rustix::io::Errno::NOMEM)
    })
}

struct Lease {
    /// `None` only while dropping.
    block: Option<Storage>,
    home: Arc<Blocks>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.home.shelf).free.extend(self.block.take());
    }
}

/// Scratch memory, leased from a [`DeviceContext`](crate::DeviceContext) for one stream.
///
/// It is seen as a slice of any [`Element`] type, with as many elements as fit. It holds whatever
/// its last user left. Drop the lease as soon as its work is queued: that work keeps the memory.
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
        launch_on(self.stream.cpu()?, Some(buf.storage()?), Some(block), move |data, scratch| {
            task(bytemuck::cast_slice_mut(data), view(scratch, bytes))
        })
    }
}

fn block_of(lease: &mut ProcessLocal<Lease>) -> Result<&mut Storage> {
    Ok(lease.get_mut()?.block.as_mut().expect("a lease has its block until it is dropped"))
}

/// The whole elements within the first `bytes` of a block, which is aligned for all of them.
fn view<S: Element>(block: &mut [u8], bytes: usize) -> &mut [S] {
    bytemuck::cast_slice_mut(&mut block[..bytes - bytes % size_of::<S>()])
}

impl fmt::Debug for Workspace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workspace").field("bytes", &self.bytes).finish_non_exhaustive()
    }
}
