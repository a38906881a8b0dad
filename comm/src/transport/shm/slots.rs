//! Handing out this rank's slots and taking them back.
//!
//! A peer may still be reading a context's last inline message after this rank has removed the
//! context. So a slot is first *retired*, and freed only when every member has let go of it.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::layout::{MAX_CONTEXTS, Phase, SLOT_BYTES, SLOTS_OFFSET, State};
use super::segment::slot_range;
use super::segments::Segments;
use super::slot_handle::SlotHandle;
use crate::os::{Counter, lock};
use crate::types::{Error, Result};

#[derive(Default)]
pub(crate) struct Slots(Mutex<SlotUse>);

#[derive(Default)]
struct SlotUse {
    /// By index, up to the last slot that is taken.
    taken: Vec<bool>,
    retired: Vec<Retired>,
}

struct Retired {
    index: usize,
    members: Box<[SlotHandle]>,
}

impl Slots {
    /// Takes a slot and invites the peers to it under `key`.
    pub fn claim(&self, shm: &Segments, key: &str, invitation: &[u8]) -> Result<SlotHandle> {
        let mut used = lock(&self.0);
        let index = used.taken.iter().position(|taken| !taken).unwrap_or(used.taken.len());
        if index == MAX_CONTEXTS {
            return Err(Error::invalid(format!(
                "a rank can hold {MAX_CONTEXTS} contexts at a time; remove some, on all their ranks"
            )));
        }
        shm.own.commit(slot_range(index))?;
        if index == used.taken.len() {
            used.taken.push(false);
        }
        used.taken[index] = true;

        // The generation changes first, so that no straggler takes the new contents for the old.
        let header = shm.own.header();
        let state = State(header.directory[index].load(Acquire)).next_generation();
        header.directory[index].store(state.0, Release);
        std::sync::atomic::fence(Release);
        let slot = shm.own.slot(index);
        slot.mailbox.clear();
        slot.progress.value.publish(Counter::ORIGIN);
        slot.progress.summed.publish(Counter::ORIGIN);
        slot.progress.counters.iter().for_each(|counter| counter.publish(0));
        slot.doorbell.reset();
        slot.fault.write(&[]);
        slot.clear_activity();
        slot.recorder.begin();
        slot.key.write(key.as_bytes());
        slot.set_invitation(invitation);

        let handle = SlotHandle::new(shm.index, index, state);
        header.slots_end.store(used.taken.len(), Release);
        handle.enter(shm, Phase::Inviting);
        header.invitation_doorbell.ring();
        Ok(handle)
    }

    /// Closes `own` and keeps its slot until the `members` have let go.
    pub fn retire(&self, shm: &Segments, own: SlotHandle, members: &[SlotHandle]) {
        own.enter(shm, Phase::Closed);
        lock(&self.0).retired.push(Retired { index: own.index(), members: members.into() });
    }

    pub fn reclaim(&self, shm: &Segments) {
        let SlotUse { taken, retired } = &mut *lock(&self.0);
        let let_go = |slot: &mut Retired| slot.members.iter().all(|handle| handle.has_let_go(shm));
        for Retired { index, .. } in retired.extract_if(.., let_go) {
            taken[index] = false;
            release_unshared_pages(shm, taken, index);
        }
        taken.truncate(taken.iter().rposition(|&taken| taken).map_or(0, |last| last + 1));
        shm.own.header().slots_end.store(taken.len(), Release);
    }

    pub fn bytes(&self) -> usize {
        lock(&self.0).taken.iter().filter(|&&taken| taken).count() * SLOT_BYTES
    }
}

/// Gives back those pages of a freed slot on which no other slot is taken.
fn release_unshared_pages(shm: &Segments, taken: &[bool], index: usize) {
    let page = rustix::param::page_size();
    let slot_at = |offset: usize| (offset - SLOTS_OFFSET) / SLOT_BYTES;
    let slot = slot_range(index);
    for start in (slot.start / page * page..slot.end).step_by(page) {
        let mut local_peers = slot_at(start)..=slot_at(start + page - 1);
        if local_peers.all(|local_peer| taken.get(local_peer) != Some(&true)) {
            shm.own.release(start..start + page);
        }
    }
}
