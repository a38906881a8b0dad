//! Lending this rank's staging buffers to operations.
//!
//! A buffer is borrowed if one is free, and never waited for. After a failed operation a stopped
//! peer may wake up and use the buffer, so it is *set aside*, outside the cap, until no member can.
//! A spare takes its place meanwhile.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};

use super::layout::{SPARE_STAGING_BUFFERS, StagingLayout};
use super::segment::{OwnSegment, Segment};
use super::segments::Segments;
use super::slot_handle::SlotHandle;
use crate::os::lock;

/// A borrowed staging buffer.
pub(crate) struct StagingBuffer(u32);

pub(crate) struct StagingPool {
    staging_layout: StagingLayout,
    /// The part of a buffer that operations use: the least of all ranks' buffer sizes.
    pub usable_bytes: usize,
    /// A bit for each buffer that is committed and free.
    free: AtomicU64,
    used: Mutex<StagingUse>,
}

#[derive(Default)]
struct StagingUse {
    /// A bit for each buffer that has memory, free or not.
    committed: u64,
    set_aside: Vec<(StagingBuffer, Box<[SlotHandle]>)>,
}

impl StagingPool {
    pub fn new(own: &OwnSegment, segments: &[Arc<Segment>]) -> Self {
        let sizes = segments.iter().map(|segment| segment.header().staging_bytes.load(Relaxed));
        let usable_bytes = sizes.min().unwrap_or(0);
        Self {
            staging_layout: own.staging_layout,
            usable_bytes,
            free: AtomicU64::new(0),
            used: Mutex::default(),
        }
    }

    /// The lowest free buffer, which is the likeliest to be in the cache.
    #[inline]
    pub fn borrow(&self, own: &OwnSegment) -> Option<StagingBuffer> {
        let without_lowest = |free: u64| (free != 0).then(|| free & (free - 1));
        match self.free.fetch_update(Acquire, Relaxed, without_lowest) {
            Ok(free) => Some(StagingBuffer(free.trailing_zeros())),
            Err(_) => self.commit_another(own),
        }
    }

    #[cold]
    fn commit_another(&self, own: &OwnSegment) -> Option<StagingBuffer> {
        let mut used = lock(&self.used);
        let in_service = used.committed.count_ones() as usize - used.set_aside.len();
        let index = used.committed.trailing_ones();
        if in_service == self.staging_layout.buffers
            || index as usize == self.staging_layout.buffers + SPARE_STAGING_BUFFERS
        {
            return None;
        }
        own.commit(self.staging_layout.range(index)).ok()?;
        used.committed |= 1 << index;
        Some(StagingBuffer(index))
    }

    /// Where the buffer starts in this rank's segment.
    #[inline]
    pub fn offset(&self, buffer: &StagingBuffer) -> usize {
        self.staging_layout.range(buffer.0).start
    }

    #[inline]
    pub fn give_back(&self, buffer: StagingBuffer) {
        self.free.fetch_or(1 << buffer.0, Release);
    }

    pub fn set_aside(&self, buffer: StagingBuffer, members: &[SlotHandle]) {
        lock(&self.used).set_aside.push((buffer, members.into()));
    }

    pub fn reclaim(&self, shm: &Segments) {
        let StagingUse { committed, set_aside } = &mut *lock(&self.used);
        let safe = |(_, members): &mut (StagingBuffer, Box<[SlotHandle]>)| {
            members.iter().all(|handle| handle.has_stopped(shm))
        };
        for (StagingBuffer(index), _) in set_aside.extract_if(.., safe) {
            shm.own.release(self.staging_layout.range(index));
            *committed &= !(1 << index);
        }
    }

    pub fn bytes(&self) -> usize {
        lock(&self.used).committed.count_ones() as usize * self.staging_layout.staging_bytes
    }
}
