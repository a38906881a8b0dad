//! The registered buffers of a channel's members. The members number their allocations alike.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use crate::transport::shm::{OwnBuffer, Region, SharedBuffer};
use crate::types::LocalRank;

#[derive(Default)]
pub(crate) struct Registrations {
    last_number: u32,
    /// By address, each with its number.
    own: BTreeMap<usize, (u32, Weak<OwnBuffer>)>,
    peers: BTreeMap<(u32, LocalRank), SharedBuffer>,
    /// The buffer that the peers may write in the running operation.
    exposed: Option<Arc<OwnBuffer>>,
}

/// Where some bytes lie in a member's registered memory: the allocation's number, and the offset.
/// The default is nowhere.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Location(pub [usize; 2]);

impl Location {
    #[inline]
    pub fn is_somewhere(self) -> bool {
        self.0[0] != 0
    }
}

impl Registrations {
    /// Adds one allocation, and forgets the buffers that have been freed.
    pub fn add(&mut self, own: &Arc<OwnBuffer>, peers: BTreeMap<LocalRank, SharedBuffer>) {
        self.own.retain(|_, (_, buffer)| buffer.strong_count() > 0);
        self.peers.retain(|_, buffer| !buffer.is_freed());
        self.last_number += 1;
        self.own.insert(own.start().addr(), (self.last_number, Arc::downgrade(own)));
        self.peers
            .extend(peers.into_iter().map(|(peer, buffer)| ((self.last_number, peer), buffer)));
    }

    pub fn has_own(&self) -> bool {
        self.own.values().any(|(_, buffer)| buffer.strong_count() > 0)
    }

    fn find(&self, bytes: &[u8]) -> Option<(Location, Arc<OwnBuffer>)> {
        let (start, (number, buffer)) = self.own.range(..=bytes.as_ptr().addr()).next_back()?;
        let (offset, buffer) = (bytes.as_ptr().addr() - start, buffer.upgrade()?);
        (offset + bytes.len() <= buffer.len())
            .then_some((Location([*number as usize, offset]), buffer))
    }

    pub fn locate(&self, bytes: &[u8]) -> Location {
        self.find(bytes).map(|(location, _)| location).unwrap_or_default()
    }

    /// Lets the peers write `bytes` until `take_back`, if they are a whole buffer.
    pub fn expose(&mut self, bytes: &mut [u8]) -> bool {
        self.exposed =
            self.find(bytes).map(|(_, buffer)| buffer).filter(|buffer| buffer.len() == bytes.len());
        self.exposed.is_some()
    }

    /// A peer that `may_still_write` is cut off.
    pub fn take_back(&mut self, may_still_write: bool) {
        self.exposed.take().filter(|_| may_still_write).inspect(|buffer| buffer.cut_off());
    }

    /// What `peer` has offered. This rank maps it for as long as the peer has not freed it.
    #[inline]
    pub fn region(&self, peer: LocalRank, Location([number, offset]): Location) -> Region<'_> {
        self.peers[&(number as u32, peer)].region().at(offset)
    }
}
