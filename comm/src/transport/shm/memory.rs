//! One rank's end of the shared memory: the mappings, and its allocators of slots and staging buffers.

use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use leancomm_kernels::{Caches, Chunks};

use super::deaths::Deaths;
use super::layout::{RING_HEAD_BYTES, RINGS_BYTES};
use super::segment::{OwnSegment, Segment};
use super::segments::Segments;
use super::slot_handle::SlotHandle;
use super::slots::Slots;
use super::staging::StagingPool;
use super::{deaths, layout};
use crate::types::{Result, SegmentIndex, Table};

/// What a rank hands to the others on its host: its segment, and the notice of its death.
pub(crate) type Credentials = [OwnedFd; 2];

pub(crate) struct SharedMemory {
    mapped: Segments,
    pub slots: Slots,
    pub staging: StagingPool,
    pub chunks: Chunks,
    /// Another rank was last seen on this rank's core, so spinning would keep it from running.
    pub(super) is_crowded: AtomicBool,
    /// Invitations over which a creation has failed already.
    pub spent: Mutex<Vec<SlotHandle>>,
    pub(super) single_copy: OnceLock<SingleCopy>,
}

/// What a rank that reads its local peers' buffers keeps for that.
pub(super) struct SingleCopy {
    /// Random, and in private memory. A pid means another process in another namespace, so a peer
    /// first reads this to see that it has the right one.
    pub token: Box<u64>,
    /// For each rank of the node, whether its token has been found.
    pub is_verified: Box<[AtomicBool]>,
}

impl SharedMemory {
    /// Connects this process to its peers. `swap` turns this rank's credentials into those of all
    /// `ranks`.
    pub fn between_processes(
        rank: usize,
        ranks: &[usize],
        staging_cap: usize,
        swap: impl FnOnce(Credentials) -> Result<Vec<Credentials>>,
    ) -> Result<Self> {
        let own = OwnSegment::create(rank, staging_cap)?;
        let (exit_watch, notice) = deaths::exit_watch()?;
        let index = ranks.partition_point(|&other| other < rank);
        let mut segments = Vec::new();
        let mut notices = Vec::new();
        for (peer, [memory, notice]) in swap([own.share()?, notice])?.into_iter().enumerate() {
            segments.push(if peer == index {
                own.mapping()
            } else {
                Arc::new(Segment::map(&memory)?)
            });
            notices.push(notice);
        }
        Ok(Self::new(
            ranks.into(),
            index,
            own,
            segments.into(),
            Deaths::watch(notices, exit_watch)?,
        ))
    }

    /// A node with a single rank.
    pub fn alone(rank: usize, staging_cap: usize) -> Result<Self> {
        let own = OwnSegment::create(rank, staging_cap)?;
        let segments = [own.mapping()].into();
        Ok(Self::new([rank].into(), 0, own, segments, Deaths::default()))
    }

    /// Connects `ranks` ranks that all live in this process.
    pub fn within_process(ranks: usize, staging_cap: usize) -> Result<Vec<Self>> {
        let owned: Vec<_> =
            (0..ranks).map(|rank| OwnSegment::create(rank, staging_cap)).collect::<Result<_>>()?;
        let segments: Arc<[_]> = owned.iter().map(OwnSegment::mapping).collect();
        let ranks: Arc<[_]> = (0..ranks).collect();
        let shm = |(index, own)| {
            Self::new(ranks.clone(), index, own, segments.clone(), Deaths::default())
        };
        Ok(owned.into_iter().enumerate().map(shm).collect())
    }

    fn new(
        ranks: Arc<[usize]>,
        index: usize,
        own: OwnSegment,
        segments: Arc<[Arc<Segment>]>,
        deaths: Deaths,
    ) -> Self {
        let (staging, mut caches) = (StagingPool::new(&own, &segments), Caches::here());
        for header in segments.iter().map(|segment| segment.header()) {
            caches.own_bytes = caches.own_bytes.min(header.cache_bytes.load(Relaxed));
            caches.smallest_piece = caches.smallest_piece.max(header.smallest_piece.load(Relaxed));
        }
        let chunks = Chunks::new(caches, ranks.len());
        Self {
            mapped: Segments {
                ranks: Table::new(ranks),
                index: SegmentIndex(index),
                own,
                segments: Table::new(segments),
                deaths,
            },
            slots: Slots::default(),
            staging,
            chunks,
            is_crowded: AtomicBool::new(false),
            spent: Mutex::default(),
            single_copy: OnceLock::new(),
        }
    }

    /// Frees the slots and staging buffers that were kept only until the peers let go of them.
    pub fn reclaim(&self) {
        self.deaths.refresh();
        self.slots.reclaim(self);
        self.staging.reclaim(self);
    }

    /// The shared memory that this rank owns.
    pub fn bytes(&self) -> usize {
        self.reclaim();
        size_of::<layout::SegmentHeader>()
            + self.slots.bytes()
            + self.staging.bytes()
            + self.open_rings() * (RING_HEAD_BYTES + 2 * self.ring_bytes())
    }

    fn open_rings(&self) -> usize {
        self.own
            .header()
            .open_rings
            .iter()
            .map(|word| word.load(Relaxed).count_ones() as usize)
            .sum()
    }

    /// The size of a ring's bulk area, and of a ping-pong buffer. It is the same on all ranks of a node. All
    /// of a rank's rings together have at most 8 MiB.
    pub(super) fn ring_bytes(&self) -> usize {
        const SMALLEST: usize = 2 << 10;
        let share = 2 * self.staging.usable_bytes / self.ranks.len().saturating_sub(1).max(1);
        let share = share.min(self.chunks.ring_bytes).max(SMALLEST);
        debug_assert!(self.ranks.len() * (RING_HEAD_BYTES + 2 * share) <= RINGS_BYTES);
        1 << share.ilog2()
    }
}

impl Deref for SharedMemory {
    type Target = Segments;

    #[inline]
    fn deref(&self) -> &Segments {
        &self.mapped
    }
}
