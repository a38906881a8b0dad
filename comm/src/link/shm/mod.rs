//! The link between the ranks of one island: shared memory.
//!
//! Each rank owns one *segment*, which all the others map. In it lie a *slot* for each of the
//! rank's contexts, a *ring* to each peer, and a few *lanes* of staging, which one operation at a
//! time may borrow. The slots of one context's members form a [`Channel`], and an operation on it
//! is a [`Session`].

mod channel;
mod journal;
mod layout;
mod life;
mod recorder;
mod region;
mod ring;
mod search;
mod seat;
mod segment;
mod session;
mod shuttle;
mod slots;
mod staging;
mod status;
mod testimony;
mod waiter;

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

pub(crate) use channel::{Channel, Interrupt};
pub(crate) use journal::{Journal, Posting, Tally};
pub(crate) use layout::{PAYLOAD_BYTES, SLOT_BYTES};
pub(crate) use region::{Reducer, Region};
pub(super) use ring::Ring;
pub(super) use search::{Search, TIME_TO_NOTICE};
pub(super) use seat::Seat;
pub(crate) use session::{Cursor, Session};
pub(super) use waiter::SPIN;

use crate::kernel::{Caches, Chunks};
use crate::os::Bell;
use crate::types::Result;
use life::Deaths;
use segment::{OwnSegment, Segment};
use slots::Slots;
use staging::Staging;
use waiter::Waiter;

/// What a rank hands to the others on its host: its segment, and the notice of its death.
pub(crate) type Credentials = [OwnedFd; 2];

/// One rank's view of its island. A rank's *index* is its place in `ranks`.
pub(crate) struct Host {
    /// The world ranks, in ascending order.
    pub(super) ranks: Arc<[usize]>,
    index: usize,
    own: OwnSegment,
    /// By index, this rank's included.
    segments: Arc<[Arc<Segment>]>,
    deaths: Deaths,
    slots: Slots,
    staging: Staging,
    chunks: Chunks,
    waiter: Waiter,
    /// Invitations over which a creation has failed already.
    spent: Mutex<Vec<Seat>>,
}

impl Host {
    /// Links this process to others. `swap` turns this rank's credentials into those of all `ranks`.
    pub fn between_processes(
        rank: usize,
        ranks: &[usize],
        staging_cap: usize,
        swap: impl FnOnce(Credentials) -> Result<Vec<Credentials>>,
    ) -> Result<Self> {
        let own = OwnSegment::create(staging_cap)?;
        let (lifeline, notice) = life::lifeline()?;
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
        Ok(Self::new(ranks.into(), index, own, segments.into(), Deaths::watch(notices, lifeline)?))
    }

    /// An island of one.
    pub fn alone(rank: usize, staging_cap: usize) -> Result<Self> {
        let own = OwnSegment::create(staging_cap)?;
        let segments = [own.mapping()].into();
        Ok(Self::new([rank].into(), 0, own, segments, Deaths::default()))
    }

    /// Links `ranks` ranks that all live in this process.
    pub fn within_process(ranks: usize, staging_cap: usize) -> Result<Vec<Self>> {
        let owned: Vec<_> =
            (0..ranks).map(|_| OwnSegment::create(staging_cap)).collect::<Result<_>>()?;
        let segments: Arc<[_]> = owned.iter().map(OwnSegment::mapping).collect();
        let ranks: Arc<[_]> = (0..ranks).collect();
        let host = |(index, own)| {
            Self::new(ranks.clone(), index, own, segments.clone(), Deaths::default())
        };
        Ok(owned.into_iter().enumerate().map(host).collect())
    }

    fn new(
        ranks: Arc<[usize]>,
        index: usize,
        own: OwnSegment,
        segments: Arc<[Arc<Segment>]>,
        deaths: Deaths,
    ) -> Self {
        let (staging, mut caches) = (Staging::new(&own, &segments), Caches::here());
        for header in segments.iter().map(|segment| segment.header()) {
            caches.own_bytes = caches.own_bytes.min(header.cache_bytes.load(Relaxed));
            caches.smallest_piece = caches.smallest_piece.max(header.smallest_piece.load(Relaxed));
        }
        let chunks = Chunks::new(caches, ranks.len());
        Self {
            ranks,
            index,
            own,
            segments,
            deaths,
            slots: Slots::default(),
            staging,
            chunks,
            waiter: Waiter::default(),
            spent: Mutex::default(),
        }
    }

    pub(super) fn rank(&self) -> usize {
        self.ranks[self.index]
    }

    pub(super) fn index_of(&self, rank: usize) -> Option<usize> {
        self.ranks.binary_search(&rank).ok()
    }

    /// Rung for any news on this rank's pipes.
    #[inline]
    pub(super) fn post_bell(&self) -> &Bell {
        &self.own.header().post_bell.0
    }

    pub(super) fn refresh_deaths(&self) {
        self.deaths.refresh();
    }

    #[inline]
    pub(super) fn refresh_deaths_now_and_then(&self) {
        self.deaths.refresh_now_and_then();
    }

    pub(super) fn first_loss_of(&self, index: usize) -> Option<usize> {
        self.segments[index].header().first_loss.load(Relaxed).checked_sub(1)
    }

    /// The neighbours that have died, as of the last refresh.
    pub(super) fn dead_ranks(&self) -> impl Iterator<Item = usize> {
        (0..self.ranks.len())
            .filter(|&index| self.deaths.has_died(index))
            .map(|index| self.ranks[index])
    }

    /// A number that only this island's ranks have.
    pub(super) fn nonce(&self) -> u64 {
        self.segments[0].header().nonce.load(Relaxed)
    }

    pub(super) fn depart(&self) {
        self.own.depart();
    }

    /// Gives back the slots and lanes that only waited for peers to let go of them.
    fn reclaim(&self) {
        self.deaths.refresh();
        self.slots.reclaim(self);
        self.staging.reclaim(self);
    }

    /// The shared memory that this rank owns.
    pub(super) fn bytes(&self) -> usize {
        self.reclaim();
        size_of::<layout::Header>()
            + self.slots.bytes()
            + self.staging.bytes()
            + ring::bytes_in_use(self)
    }
}
