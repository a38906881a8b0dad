//! Private staging for operations that cross the network.

use std::sync::Mutex;

use crate::os::lock;
use crate::types::{Error, Result};

/// Keeps buffers between operations, up to the cap. An operation that finds none allocates its own.
pub(crate) struct ScratchPool {
    /// The same on all ranks.
    pub piece_bytes: usize,
    most_kept: usize,
    free: Mutex<Vec<Vec<u64>>>,
}

/// A borrowed buffer, aligned for any element.
pub(crate) struct Scratch<'a> {
    words: Vec<u64>,
    pool: &'a ScratchPool,
}

impl ScratchPool {
    pub fn new(cap: usize) -> Self {
        let piece_bytes = (cap / 8).clamp(4 << 10, 512 << 10) / 64 * 64;
        Self { piece_bytes, most_kept: cap / piece_bytes, free: Mutex::default() }
    }

    /// At least `bytes` bytes, which is seldom more than `piece_bytes`.
    pub fn borrow(&self, bytes: usize) -> Result<Scratch<'_>> {
        let mut words = lock(&self.free).pop().unwrap_or_default();
        let len = bytes.max(self.piece_bytes).div_ceil(8);
        if words.len() < len {
            words.try_reserve_exact(len - words.len()).map_err(|_| {
                Error::io("allocate staging for the network", rustix::io::Errno::NOMEM)
            })?;
            words.resize(len, 0);
        }
        Ok(Scratch { words, pool: self })
    }

    pub fn bytes(&self) -> usize {
        lock(&self.free).iter().map(|words| size_of_val(&words[..])).sum()
    }
}

impl Scratch<'_> {
    pub fn first(&mut self, bytes: usize) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..bytes]
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        let mut free = lock(&self.pool.free);
        if free.len() < self.pool.most_kept && size_of_val(&self.words[..]) == self.pool.piece_bytes
        {
            free.push(std::mem::take(&mut self.words));
        }
    }
}
