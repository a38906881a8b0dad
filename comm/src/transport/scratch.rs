//! Private staging for operations that cross the network.

use std::sync::Mutex;

use crate::os::lock;
use crate::types::{Error, Result};

/// Keeps buffers between operations, up to the cap. An operation that finds none allocates its own.
pub(crate) struct ScratchPool {
    /// The same on all ranks.
    pub piece_bytes: usize,
    pub cap: usize,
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
        Self { piece_bytes, cap, free: Mutex::default() }
    }

    /// At least `bytes` bytes, and at least a piece.
    pub fn borrow(&self, bytes: usize) -> Result<Scratch<'_>> {
        let (len, mut free) = (bytes.max(self.piece_bytes).div_ceil(8), lock(&self.free));
        let fit = |index: &usize| (free[*index].len() < len, free[*index].len().abs_diff(len));
        let closest = (0..free.len()).rev().min_by_key(fit);
        let mut words = closest.map(|index| free.remove(index)).unwrap_or_default();
        drop(free);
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
    pub fn at(&mut self, bytes: std::ops::Range<usize>) -> &mut [u8] {
        &mut self.first(bytes.end)[bytes.start..]
    }

    pub fn first(&mut self, bytes: usize) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..bytes]
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        let mut free = lock(&self.pool.free);
        let kept: usize =
            free.iter().chain([&self.words]).map(|words| size_of_val(&words[..])).sum();
        if kept <= self.pool.cap {
            free.push(std::mem::take(&mut self.words));
        }
    }
}
