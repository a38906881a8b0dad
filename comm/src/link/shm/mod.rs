//! The link between ranks on one host: shared memory.
//!
//! Each rank owns one *segment*, which all the others map. In it lie a *slot* for each of the
//! rank's contexts and a few *lanes* of staging, which one operation at a time may borrow. The
//! slots of one context's members form a [`Channel`], and an operation on it is a [`Session`].

mod channel;
mod join;
#[cfg(feature = "cuda")]
mod journal;
mod layout;
mod life;
mod region;
mod seat;
mod segment;
mod session;
mod slots;
mod staging;
mod waiter;

use std::os::fd::OwnedFd;
use std::sync::Arc;

pub(crate) use channel::{Channel, Interrupt};
#[cfg(feature = "cuda")]
pub(crate) use journal::{Journal, Tally, Vigil};
pub(crate) use layout::{PAYLOAD_BYTES, SLOT_BYTES};
pub(crate) use region::{Reducer, Region};
pub(crate) use session::{Cursor, Session};

use crate::vocabulary::{Footprint, Result};
use life::Deaths;
use segment::{OwnSegment, Segment};
use slots::Slots;
use staging::Staging;
use waiter::Waiter;

/// What a rank hands to the others on its host: its segment, and the notice of its death.
pub(crate) type Credentials = [OwnedFd; 2];

/// One rank's end of the link. Its manager and its contexts share it.
pub(crate) struct Link {
    rank: usize,
    own: OwnSegment,
    /// Every rank's segment, this rank's included.
    segments: Arc<[Arc<Segment>]>,
    deaths: Deaths,
    slots: Slots,
    staging: Staging,
    waiter: Waiter,
}

impl Link {
    /// Links this process to others. `swap` turns this rank's credentials into every rank's.
    pub fn between_processes(
        rank: usize,
        staging_cap: usize,
        swap: impl FnOnce(Credentials) -> Result<Vec<Credentials>>,
    ) -> Result<Self> {
        let own = OwnSegment::create(staging_cap)?;
        let (lifeline, notice) = life::lifeline()?;
        let mut segments = Vec::new();
        let mut notices = Vec::new();
        for (peer, [memory, notice]) in swap([own.share()?, notice])?.into_iter().enumerate() {
            segments.push(if peer == rank {
                own.mapping()
            } else {
                Arc::new(Segment::map(&memory)?)
            });
            notices.push(notice);
        }
        Ok(Self::new(rank, own, segments.into(), Deaths::watch(notices, lifeline)?))
    }

    /// Links `ranks` ranks that all live in this process.
    pub fn within_process(ranks: usize, staging_cap: usize) -> Result<Vec<Self>> {
        let owned: Vec<_> =
            (0..ranks).map(|_| OwnSegment::create(staging_cap)).collect::<Result<_>>()?;
        let segments: Arc<[_]> = owned.iter().map(OwnSegment::mapping).collect();
        let link = |(rank, own)| Self::new(rank, own, segments.clone(), Deaths::default());
        Ok(owned.into_iter().enumerate().map(link).collect())
    }

    fn new(rank: usize, own: OwnSegment, segments: Arc<[Arc<Segment>]>, deaths: Deaths) -> Self {
        let staging = Staging::new(&own, &segments);
        Self {
            rank,
            own,
            segments,
            deaths,
            slots: Slots::default(),
            staging,
            waiter: Waiter::default(),
        }
    }

    /// Tells those who wait in `create` that this rank will join no further context.
    pub fn depart(&self) {
        self.own.depart();
    }

    /// Gives back the slots and lanes that only waited for peers to let go of them.
    fn reclaim(&self) {
        self.deaths.refresh();
        self.slots.reclaim(self);
        self.staging.reclaim(self);
    }

    /// The shared memory that this rank owns.
    pub fn footprint(&self) -> Footprint {
        self.reclaim();
        Footprint::on_host(size_of::<layout::Header>() + self.slots.bytes() + self.staging.bytes())
    }
}
