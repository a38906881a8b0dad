//! Copying and reducing the bytes in shared memory.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ptr;

use leancomm_kernels::{Kernel, Reduction, copy, copy_past_cache, prefetch, prefetch_for_copy};

use crate::types::LocalRank;

/// Some bytes of a segment: part of a staging buffer, a ring or an inline message. Or some of a
/// peer's registered buffer.
///
/// Accesses are checked against the bounds. Whose turn it is to write is the protocol's business:
/// no reference points at these bytes, and any value in them is valid data.
#[derive(Clone, Copy)]
pub(crate) struct Region<'a> {
    start: *mut u8,
    len: usize,
    segment: PhantomData<&'a ()>,
}

impl<'a> Region<'a> {
    /// # Safety
    ///
    /// `start` is valid for reading and writing `len` bytes during `'a`, and no reference points
    /// at them.
    #[inline]
    pub(super) unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len, segment: PhantomData }
    }

    #[inline]
    pub(super) fn of_cell<const BYTES: usize>(cell: &'a UnsafeCell<[u8; BYTES]>) -> Self {
        // SAFETY: the cell has that size, and the segments' cells are reached only through regions.
        unsafe { Self::new(cell.get().cast(), BYTES) }
    }

    /// The region from `offset` on.
    #[inline]
    pub fn at(self, offset: usize) -> Self {
        assert!(offset <= self.len);
        // SAFETY: a part of `self`.
        unsafe { Self::new(self.start.add(offset), self.len - offset) }
    }

    /// Copies `source` to the start of the region.
    #[inline]
    pub fn write(self, source: &[u8]) {
        assert!(source.len() <= self.len);
        // SAFETY: in bounds, and a reference cannot overlap a region.
        unsafe { copy(source.as_ptr(), self.start, source.len()) }
    }

    /// Starts to fetch the first of `bytes` bytes, as far as it takes for the processor's own
    /// prefetcher to catch on.
    #[inline]
    pub fn prefetch<const FOR_WRITING: bool>(self, bytes: usize) {
        prefetch::<FOR_WRITING>(self.start, bytes.min(2048));
    }

    /// As `prefetch`, for bytes that are about to be copied.
    #[inline]
    pub fn prepare<const FOR_WRITING: bool>(self, bytes: usize) {
        prefetch_for_copy::<FOR_WRITING>(self.start, bytes);
    }

    /// As `write`, but past the cache, to main memory.
    pub fn write_past_cache(self, source: &[u8]) {
        assert!(source.len() <= self.len);
        // SAFETY: in bounds, and a reference cannot overlap a region.
        unsafe { copy_past_cache(source.as_ptr(), self.start, source.len()) }
    }

    /// As `read`, but past the cache, to main memory.
    pub fn read_past_cache(self, target: &mut [u8]) {
        assert!(target.len() <= self.len);
        // SAFETY: in bounds, and a reference cannot overlap a region.
        unsafe { copy_past_cache(self.start, target.as_mut_ptr(), target.len()) }
    }

    /// The number with which the region starts.
    #[inline]
    pub fn number(self) -> usize {
        let mut number = [0; size_of::<usize>()];
        self.read(&mut number);
        usize::from_ne_bytes(number)
    }

    /// Fills `target` from the start of the region.
    #[inline]
    pub fn read(self, target: &mut [u8]) {
        assert!(target.len() <= self.len);
        // SAFETY: in bounds, and a reference cannot overlap a region.
        unsafe { copy(self.start, target.as_mut_ptr(), target.len()) }
    }
}

/// Reduces this rank's data with its peers' regions. It keeps the list of inputs between calls,
/// so that a call allocates nothing.
pub(crate) struct Reducer {
    inputs: Box<[*mut u8]>,
    own: LocalRank,
}

// SAFETY: the pointers are scratch. Each call sets all of them before it uses any.
unsafe impl Send for Reducer {}

impl Reducer {
    pub fn new(own: LocalRank, members: usize) -> Self {
        Self { inputs: vec![ptr::null_mut(); members].into(), own }
    }

    pub fn heap_bytes(members: usize) -> usize {
        members * size_of::<*mut u8>()
    }

    /// Reduces into `target`, and with `write_back` also into the peers' regions. This rank's
    /// input is `source`, or else `target` itself.
    #[inline]
    pub fn reduce<'a>(
        &mut self,
        kernel: Kernel,
        (source, target): (Option<&[u8]>, &mut [u8]),
        region_of: impl Fn(LocalRank) -> Region<'a>,
        write_back: bool,
    ) {
        let (bytes, output) = (target.len(), target.as_mut_ptr());
        assert!(source.is_none_or(|source| source.len() == bytes));
        for (member, input) in self.inputs.iter_mut().enumerate() {
            *input = if member == self.own.0 {
                source.map_or(output, |source| source.as_ptr().cast_mut())
            } else {
                let region = region_of(LocalRank(member));
                assert!(bytes <= region.len);
                region.start
            };
        }
        let write_back_except = write_back.then_some(self.own.0);
        // SAFETY: all lengths are checked above. The regions lie in different ranks' segments,
        // and `source` is spared from writing.
        unsafe { kernel.run(&Reduction { inputs: &self.inputs, output, bytes, write_back_except }) }
    }
}
