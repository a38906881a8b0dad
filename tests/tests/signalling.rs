//! The library's own signalling code under loom, which tries every interleaving and every value
//! that a load may see. Its sleeps never time out here, so a lost wake-up is a deadlock.

#[path = "../../comm/src/os/signal.rs"]
mod signal;

use std::time::Duration;

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use signal::{Counter, Doorbell, Mailbox};

/// A model of the kernel's futex.
mod futex {
    use std::sync::atomic::Ordering::Relaxed;

    pub use loom::sync::atomic::{AtomicU32, AtomicU64, fence};
    use loom::sync::{Condvar, Mutex};

    loom::lazy_static! {
        static ref QUEUE: (Mutex<()>, Condvar) = Default::default();
    }

    pub fn wait(word: &AtomicU32, expected: u32, _: std::time::Duration) {
        let queue = QUEUE.0.lock().unwrap();
        // A read-modify-write, because the kernel sees the latest value.
        if word.fetch_add(0, Relaxed) == expected {
            drop(QUEUE.1.wait(queue));
        }
    }

    pub fn wake_all(_: &AtomicU32) {
        let _queue = QUEUE.0.lock().unwrap();
        QUEUE.1.notify_all();
    }
}

/// Plain memory. Loom fails the test if two accesses to it are not ordered.
#[derive(Default)]
struct Data(UnsafeCell<u64>);

#[allow(unsafe_code)]
impl Data {
    fn get(&self) -> u64 {
        // SAFETY: loom runs one thread at a time.
        self.0.with(|value| unsafe { *value })
    }

    fn set(&self, new: u64) {
        // SAFETY: as above.
        self.0.with_mut(|value| unsafe { *value = new });
    }
}

#[derive(Default)]
struct Slot {
    mailbox: Mailbox<Data>,
    progress: Counter,
    doorbell: Doorbell,
    staging: Data,
}

impl Slot {
    fn wait(&self, ready: impl Fn(&Self) -> bool) {
        while !ready(self) {
            self.doorbell.sleep_unless(|| ready(self), Duration::MAX);
        }
    }

    fn publish(&self, value: u64) {
        self.progress.publish(value);
        self.doorbell.ring();
    }
}

/// Runs `rank` on a thread for each slot, in every order with at most this many preemptions.
fn model<const N: usize>(preemptions: usize, rank: fn(usize, &[Slot; N])) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let slots = Arc::new(std::array::from_fn(|_| Slot::default()));
        slots.iter().for_each(|slot: &Slot| {
            slot.mailbox.clear();
            slot.doorbell.reset();
        });
        let spawn = |own| {
            let slots = slots.clone();
            loom::thread::spawn(move || rank(own, &slots))
        };
        let peers: Vec<_> = (1..N).map(spawn).collect();
        rank(0, &slots);
        peers.into_iter().for_each(|peer| peer.join().unwrap());
    });
}

/// The library's exchange, with a spin of one check.
fn exchange<const N: usize>(own: usize, slots: &[Slot; N], step: u64) {
    let (tag, step) = (10 * step, Counter::ORIGIN + step);
    let peers = || slots.iter().enumerate().filter(|&(peer, _)| peer != own);
    let absent =
        || peers().find(|(_, slot)| !slot.mailbox.has_posted(step)).map(|(_, slot)| &slot.doorbell);
    let wait = || {
        while absent().is_some() {
            Doorbell::sleep_on_first(&mut { absent }, Duration::MAX);
        }
        Ok::<_, ()>(())
    };
    let Slot { mailbox, doorbell, .. } = &slots[own];
    mailbox.message(step).set(tag + own as u64);
    mailbox.exchange(step, doorbell, || absent().is_none(), wait).unwrap();
    for (peer, slot) in peers() {
        assert_eq!(slot.mailbox.message(step).get(), tag + peer as u64);
    }
}

#[test]
fn two_inline_messages_are_enough_for_any_number_of_exchanges() {
    model::<2>(3, |own, slots| (1..=3).for_each(|step| exchange(own, slots, step)));
}

#[test]
fn three_ranks_exchange_without_a_lost_wake_up() {
    model::<3>(1, |own, slots| exchange(own, slots, 1));
}

#[test]
fn progress_hands_a_staging_buffer_back_and_forth() {
    model::<2>(3, |own, slots| {
        let (mine, theirs) = (&slots[own], &slots[1 - own]);
        mine.staging.set(1 + own as u64);
        mine.publish(1);
        theirs.wait(|slot| slot.progress.has_reached(1));
        theirs.staging.set(theirs.staging.get() + 1 + own as u64);
        mine.publish(2);
        theirs.wait(|slot| slot.progress.has_reached(2));
        assert_eq!(mine.staging.get(), 3);
        mine.staging.set(0);
    });
}

#[test]
fn two_ringers_of_one_doorbell_do_not_lose_a_sleeper_between_them() {
    model::<3>(3, |own, slots| {
        let both_done = |_: &Slot| slots[1..].iter().all(|slot| slot.progress.has_reached(1));
        if own == 0 {
            slots[0].wait(both_done);
        } else {
            slots[own].progress.publish(1);
            slots[0].doorbell.ring();
        }
    });
}

#[test]
fn counters_may_wrap() {
    loom::model(|| {
        let counter = Counter::default();
        counter.publish(u64::MAX);
        assert!(counter.has_reached(u64::MAX - 1) && !counter.has_reached(0));
        counter.publish(1);
        assert_eq!(counter.lead_over(u64::MAX), 2);
    });
}
