//! Creating and mapping segments.
//!
//! A segment is a sealed `memfd`: it has no name to leave behind, does not count against
//! `/dev/shm`, and cannot shrink under a peer. Its owner commits pages before their first use, so
//! that a lack of memory is an error and not a SIGBUS.

#![allow(unsafe_code)]

use std::ops::{Deref, Range};
use std::os::fd::OwnedFd;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use leancomm_kernels::Caches;
use leancomm_kernels::padding;
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use super::layout::{
    MAX_CONTEXTS, RING_HEAD_BYTES, RINGS_OFFSET, RingHead, SLOT_BYTES, SLOTS_OFFSET,
    STAGING_OFFSET, SegmentHeader, Slot, StagingLayout,
};
use super::region::Region;
use crate::os::random;
use crate::types::{Error, Result, SegmentIndex};

pub(super) const SEGMENT_NAME: &str = "leancomm";

/// A mapping of some rank's segment.
pub(crate) struct Segment {
    base: *mut u8,
    len: usize,
}

// SAFETY: the mapping belongs to no thread, and is reached only as atomics and `Region`s.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Segment {
    pub fn map(memory: &OwnedFd) -> Result<Self> {
        let failed = |errno| Error::io("map a rank's shared memory", errno);
        let len = fs::fstat(memory).map_err(failed)?.st_size as usize;
        if len < STAGING_OFFSET {
            return Err(failed(Errno::INVAL));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, at an address that the kernel chooses.
        let base = unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, memory, 0) }
            .map_err(failed)?;
        // SAFETY: a forked child never reaches the mapping, as all handles are `ProcessLocal`.
        let _ = unsafe { mm::madvise(base, len, Advice::LinuxDontFork) };
        // SAFETY: it changes no contents. A core dump would fill every page of every rank's segment.
        let _ = unsafe { mm::madvise(base, len, Advice::LinuxDontDump) };
        Ok(Self { base: base.cast(), len })
    }

    #[inline]
    pub fn header(&self) -> &SegmentHeader {
        // SAFETY: the mapping starts with a header, which consists of atomics.
        unsafe { &*self.base.cast() }
    }

    #[inline]
    pub fn slot(&self, index: usize) -> &Slot {
        assert!(index < MAX_CONTEXTS);
        // SAFETY: the slot is aligned and within the mapping, and consists of atomics and cells.
        unsafe { &*self.base.add(slot_range(index).start).cast() }
    }

    /// The ring to the rank with this index, and its bulk area.
    #[inline]
    pub fn ring(&self, reader: SegmentIndex, bulk_bytes: usize) -> (&RingHead, Region<'_>) {
        let start = ring_range(reader, bulk_bytes).start;
        // SAFETY: the ring is aligned and within the mapping, its header consists of atomics and
        // cells, and no reference ever points into a bulk area, whose size all ranks agree on.
        unsafe {
            (
                &*self.base.add(start).cast(),
                Region::new(self.base.add(start + RING_HEAD_BYTES), bulk_bytes),
            )
        }
    }

    /// The staging buffer that starts at `offset`, without its padding, if it lies in the staging area.
    #[inline]
    pub fn stage(&self, offset: usize, bytes: usize) -> Option<Region<'_>> {
        let inside = offset >= STAGING_OFFSET && offset.checked_add(bytes)? <= self.len;
        // SAFETY: the range is within the mapping, and no reference ever points into a staging
        // buffer.
        inside.then(|| unsafe { Region::new(self.base.add(offset), bytes) }.at(padding(bytes)))
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: everything that points into the mapping borrows `self`.
        let _ = unsafe { mm::munmap(self.base.cast(), self.len) };
    }
}

#[inline]
pub(super) fn slot_range(index: usize) -> Range<usize> {
    let start = SLOTS_OFFSET + index * SLOT_BYTES;
    start..start + SLOT_BYTES
}

#[inline]
fn ring_range(reader: SegmentIndex, bulk_bytes: usize) -> Range<usize> {
    let bytes = RING_HEAD_BYTES + bulk_bytes;
    let start = RINGS_OFFSET + reader.0 * bytes;
    assert!(start + bytes <= STAGING_OFFSET && bulk_bytes.is_multiple_of(RING_HEAD_BYTES));
    start..start + bytes
}

/// This rank's segment.
pub(crate) struct OwnSegment {
    mapping: Arc<Segment>,
    memory: OwnedFd,
    pub staging_layout: StagingLayout,
}

impl OwnSegment {
    pub fn create(rank: usize, staging_cap: usize) -> Result<Self> {
        let staging_layout = StagingLayout::within(staging_cap);
        let memory = sealed_memory(SEGMENT_NAME, staging_layout.segment_bytes())?;
        commit(&memory, 0..size_of::<SegmentHeader>())?;

        let mapping = Arc::new(Segment::map(&memory)?);
        mapping.header().staging_bytes.store(staging_layout.staging_bytes, Relaxed);
        mapping.header().cache_bytes.store(Caches::here().own_bytes, Relaxed);
        mapping.header().smallest_piece.store(Caches::here().smallest_piece, Relaxed);
        mapping.header().nonce.store(u64::from_ne_bytes(random()?), Relaxed);
        mapping.header().owner.publish(rank);
        Ok(Self { mapping, memory, staging_layout })
    }

    pub fn mapping(&self) -> Arc<Segment> {
        self.mapping.clone()
    }

    /// A descriptor through which a peer can map the segment.
    pub fn share(&self) -> Result<OwnedFd> {
        self.memory.try_clone().map_err(|cause| Error::io("share memory with the peers", cause))
    }

    pub fn commit(&self, range: Range<usize>) -> Result<()> {
        commit(&self.memory, range)
    }

    pub fn commit_ring(&self, reader: SegmentIndex, bulk_bytes: usize) -> Result<()> {
        self.commit(ring_range(reader, bulk_bytes))
    }

    /// Gives whole pages back to the system. They read as zeros afterwards.
    pub fn release(&self, range: Range<usize>) {
        let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // If this fails, the pages stay until their next use.
        let _ = fs::fallocate(&self.memory, mode, range.start as u64, range.len() as u64);
    }

    pub fn depart(&self) {
        self.header().departed.store(true, Release);
        self.header().invitation_doorbell.ring();
    }
}

pub(super) fn sealed_memory(name: &str, len: usize) -> Result<OwnedFd> {
    let failed = |errno| Error::io("create shared memory", errno);
    // Past this limit the kernel would send SIGXFSZ.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len as u64) {
        return Err(failed(Errno::FBIG));
    }
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let memory = fs::memfd_create(name, flags).map_err(failed)?;
    fs::ftruncate(&memory, len as u64).map_err(failed)?;
    let seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
    fs::fcntl_add_seals(&memory, seals).map_err(failed)?;
    Ok(memory)
}

pub(super) fn commit(memory: &OwnedFd, range: Range<usize>) -> Result<()> {
    let (start, len) = (range.start as u64, range.len() as u64);
    retry_on_intr(|| fs::fallocate(memory, FallocateFlags::empty(), start, len))
        .map_err(|errno| Error::io("allocate shared memory", errno))
}

impl Deref for OwnSegment {
    type Target = Segment;

    fn deref(&self) -> &Segment {
        &self.mapping
    }
}

// Some peers may already have the segment when the rest of the start-up fails here.
impl Drop for OwnSegment {
    fn drop(&mut self) {
        self.depart();
    }
}
