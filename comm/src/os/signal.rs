//! The signalling protocol, between threads and between processes alike.
//!
//! A writer publishes on a [`Counter`] or in a [`Mailbox`], and then rings its [`Doorbell`]. A reader
//! polls, and after a while sleeps on the writer's doorbell. All three may lie in zeroed memory.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use super::futex::{self, AtomicU32, AtomicU64, fence};

/// A number that one writer at a time raises, and that may wrap.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    /// Where counts start: just short of their wrap, so that every job soon crosses it.
    pub const ORIGIN: u64 = 0u64.wrapping_sub(100);

    /// Whoever sees `value` reached also sees all that the writer did before.
    #[inline]
    pub fn publish(&self, value: u64) {
        self.0.store(value, Release);
    }

    /// How far the counter is past `value`; negative if it has not got there.
    #[inline]
    pub fn lead_over(&self, value: u64) -> i64 {
        self.0.load(Acquire).wrapping_sub(value) as i64
    }

    #[inline]
    pub fn has_reached(&self, value: u64) -> bool {
        self.lead_over(value) >= 0
    }
}

/// One rank's side of a series of exchanges, numbered in rising *steps*.
///
/// At each step every rank writes an inline message, posts it, and reads those of all the others.
/// Two entries are enough: whoever posts step `s + 1` has finished reading step `s`, so a rank that
/// has seen all of those posts may overwrite its message of step `s`.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Mailbox<M>([MailboxEntry<M>; 2]);

/// A mailbox entry. The sequence flag shares a cache line with the start of the message.
#[derive(Default)]
#[repr(C, align(64))]
struct MailboxEntry<M> {
    sequence: Counter,
    message: M,
}

impl<M> Mailbox<M> {
    #[inline]
    fn entry(&self, step: u64) -> &MailboxEntry<M> {
        &self.0[(step % 2) as usize]
    }

    /// Readies the mailbox for the step after [`Counter::ORIGIN`].
    pub fn clear(&self) {
        self.0.iter().for_each(|entry| entry.sequence.publish(Counter::ORIGIN));
    }

    #[inline]
    pub fn message(&self, step: u64) -> &M {
        &self.entry(step).message
    }

    #[inline]
    pub fn post(&self, step: u64) {
        self.entry(step).sequence.publish(step);
    }

    /// This rank's part of one exchange, once it has written its message for `step`. `spin` checks
    /// briefly whether all peers have posted, and `wait` sleeps until they have.
    #[inline(always)]
    pub fn exchange<E>(
        &self,
        step: u64,
        doorbell: &Doorbell,
        spin: impl FnOnce() -> bool,
        wait: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        self.post(step);
        let all_posted = spin();
        // Only now, because its fence would keep the reads above from overlapping with the post.
        doorbell.ring();
        if all_posted { Ok(()) } else { wait() }
    }

    #[inline]
    pub fn has_posted(&self, step: u64) -> bool {
        self.entry(step).sequence.has_reached(step)
    }
}

/// A doorbell: it wakes sleepers, and costs no system call when there are none.
///
/// The lowest bit says that someone may be asleep. Ringing adds one, which clears that bit and
/// changes the word, so that a thread that is about to sleep stays awake.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Doorbell(AtomicU32);

const SLEEPERS: u32 = 1;

impl Doorbell {
    /// Puts the count of rings just short of its wrap. A sleeper may then miss one ring.
    pub fn reset(&self) {
        self.0.store(Counter::ORIGIN as u32, Relaxed);
    }

    /// To be called after a change that a sleeper may be waiting for.
    #[inline]
    pub fn ring(&self) {
        // Pairs with the sleeper's fence: either it sees the change, or we see its bit.
        fence(SeqCst);
        let word = self.0.load(Relaxed);
        // If the exchange fails, another ringer has won and wakes the same sleepers.
        if word & SLEEPERS != 0
            && self.0.compare_exchange(word, word.wrapping_add(1), Relaxed, Relaxed).is_ok()
        {
            futex::wake_all(&self.0);
        }
    }

    /// Sleeps until the next ring, at most for `limit`, unless `ready`. May return early.
    pub fn sleep_unless(&self, ready: impl FnOnce() -> bool, limit: Duration) {
        let word = self.0.fetch_or(SLEEPERS, Relaxed) | SLEEPERS;
        fence(SeqCst);
        if !ready() {
            futex::wait(&self.0, word, limit);
        }
    }

    /// Sleeps on the doorbell that `absent` names, that of the first peer that is still awaited.
    pub fn sleep_on_first<'a>(absent: &mut dyn FnMut() -> Option<&'a Self>, limit: Duration) {
        if let Some(doorbell) = absent() {
            doorbell
                .sleep_unless(|| absent().is_none_or(|next| !std::ptr::eq(next, doorbell)), limit);
        }
    }
}
