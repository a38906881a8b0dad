//! Lending this rank's staging buffers to operations.
//!
//! A buffer is borrowed if one is free, and never waited for. After a failed operation a stopped
//! peer may wake up and use the buffer, so it is *set aside*, outside the cap, until no member can.
//! A spare takes its place meanwhile.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};

use super::layout::{Plan, SPARE_LANES};
use super::seat::Seat;
use super::segment::{OwnSegment, Segment};
use super::segments::Segments;
use crate::os::lock;

/// A borrowed staging buffer.
pub(crate) struct Lane(u32);

pub(crate) struct Staging {
    plan: Plan,
    /// The part of a buffer that operations use: the least of all ranks' buffer sizes.
    pub usable_bytes: usize,
    /// A bit for each buffer that is committed and free.
    free: AtomicU64,
    book: Mutex<Book>,
}

#[derive(Default)]
struct Book {
    /// A bit for each buffer that has memory, free or not.
    committed: u64,
    set_aside: Vec<(Lane, Box<[Seat]>)>,
}

impl Staging {
    pub fn new(own: &OwnSegment, segments: &[Arc<Segment>]) -> Self {
        let sizes = segments.iter().map(|segment| segment.header().lane_bytes.load(Relaxed));
        let usable_bytes = sizes.min().unwrap_or(0);
        Self { plan: own.plan, usable_bytes, free: AtomicU64::new(0), book: Mutex::default() }
    }

    /// The lowest free buffer, which is the likeliest to be in the cache.
    #[inline]
    pub fn borrow(&self, own: &OwnSegment) -> Option<Lane> {
        let without_lowest = |free: u64| (free != 0).then(|| free & (free - 1));
        match self.free.fetch_update(Acquire, Relaxed, without_lowest) {
            Ok(free) => Some(Lane(free.trailing_zeros())),
            Err(_) => self.commit_another(own),
        }
    }

    #[cold]
    fn commit_another(&self, own: &OwnSegment) -> Option<Lane> {
        let mut book = lock(&self.book);
        let in_service = book.committed.count_ones() as usize - book.set_aside.len();
        let index = book.committed.trailing_ones();
        if in_service == self.plan.lanes || index as usize == self.plan.lanes + SPARE_LANES {
            return None;
        }
        own.commit(self.plan.range(index)).ok()?;
        book.committed |= 1 << index;
        Some(Lane(index))
    }

    /// Where the buffer starts in this rank's segment.
    #[inline]
    pub fn offset(&self, lane: &Lane) -> usize {
        self.plan.range(lane.0).start
    }

    #[inline]
    pub fn give_back(&self, lane: Lane) {
        self.free.fetch_or(1 << lane.0, Release);
    }

    pub fn set_aside(&self, lane: Lane, members: &[Seat]) {
        lock(&self.book).set_aside.push((lane, members.into()));
    }

    pub fn reclaim(&self, host: &Segments) {
        let Book { committed, set_aside } = &mut *lock(&self.book);
        let safe = |(_, members): &mut (Lane, Box<[Seat]>)| {
            members.iter().all(|seat| seat.has_stopped(host))
        };
        for (Lane(index), _) in set_aside.extract_if(.., safe) {
            host.own.release(self.plan.range(index));
            *committed &= !(1 << index);
        }
    }

    pub fn bytes(&self) -> usize {
        lock(&self.book).committed.count_ones() as usize * self.plan.lane_bytes
    }
}
