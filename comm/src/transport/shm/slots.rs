//! Handing out this rank's slots and taking them back.
//!
//! A peer may still be reading a context's last inline message after this rank has removed the
//! context. So a slot is first *retired*, and freed only when every member has let go of it.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::layout::{MAX_CONTEXTS, Phase, SLOT_BYTES, SLOTS_OFFSET, State};
use super::seat::Seat;
use super::segment::slot_range;
use super::segments::Segments;
use crate::os::{Counter, lock};
use crate::types::{Error, Result};

#[derive(Default)]
pub(crate) struct Slots(Mutex<Book>);

#[derive(Default)]
struct Book {
    /// By index, up to the last slot that is taken.
    taken: Vec<bool>,
    retired: Vec<Retired>,
}

struct Retired {
    index: usize,
    members: Box<[Seat]>,
}

impl Slots {
    /// Takes a slot and invites the peers to it under `key`.
    pub fn claim(&self, host: &Segments, key: &str, invitation: &[u8]) -> Result<Seat> {
        let mut book = lock(&self.0);
        let index = book.taken.iter().position(|taken| !taken).unwrap_or(book.taken.len());
        if index == MAX_CONTEXTS {
            return Err(Error::invalid(format!(
                "a rank can hold {MAX_CONTEXTS} contexts at a time; remove some, on all their ranks"
            )));
        }
        host.own.commit(slot_range(index))?;
        if index == book.taken.len() {
            book.taken.push(false);
        }
        book.taken[index] = true;

        // The generation changes first, so that no straggler takes the new contents for the old.
        let header = host.own.header();
        let state = State(header.directory[index].load(Acquire)).next_generation();
        header.directory[index].store(state.0, Release);
        std::sync::atomic::fence(Release);
        let slot = host.own.slot(index);
        slot.mailbox.clear();
        slot.progress.mark.publish(Counter::ORIGIN);
        slot.progress.summed.publish(Counter::ORIGIN);
        slot.progress.tallies.iter().for_each(|tally| tally.publish(0));
        slot.bell.reset();
        slot.fault.write(&[]);
        slot.vigil.end();
        slot.recorder.begin();
        slot.key.write(key.as_bytes());
        slot.set_invitation(invitation);

        let seat = Seat::new(host.index, index, state);
        header.slots_end.store(book.taken.len(), Release);
        seat.enter(host, Phase::Inviting);
        header.invitation_bell.ring();
        Ok(seat)
    }

    /// Closes `own` and keeps its slot until the `members` have let go.
    pub fn retire(&self, host: &Segments, own: Seat, members: &[Seat]) {
        own.enter(host, Phase::Closed);
        lock(&self.0).retired.push(Retired { index: own.index(), members: members.into() });
    }

    pub fn reclaim(&self, host: &Segments) {
        let Book { taken, retired } = &mut *lock(&self.0);
        let let_go = |slot: &mut Retired| slot.members.iter().all(|seat| seat.has_let_go(host));
        for Retired { index, .. } in retired.extract_if(.., let_go) {
            taken[index] = false;
            release_unshared_pages(host, taken, index);
        }
        taken.truncate(taken.iter().rposition(|&taken| taken).map_or(0, |last| last + 1));
        host.own.header().slots_end.store(taken.len(), Release);
    }

    pub fn bytes(&self) -> usize {
        lock(&self.0).taken.iter().filter(|&&taken| taken).count() * SLOT_BYTES
    }
}

/// Gives back those pages of a freed slot on which no other slot is taken.
fn release_unshared_pages(host: &Segments, taken: &[bool], index: usize) {
    let page = rustix::param::page_size();
    let slot_at = |offset: usize| (offset - SLOTS_OFFSET) / SLOT_BYTES;
    let slot = slot_range(index);
    for start in (slot.start / page * page..slot.end).step_by(page) {
        let mut neighbours = slot_at(start)..=slot_at(start + page - 1);
        if neighbours.all(|neighbour| taken.get(neighbour) != Some(&true)) {
            host.own.release(start..start + page);
        }
    }
}
