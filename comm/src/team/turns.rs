//! The order of the messages with tag 0.
//!
//! `send` and `isend` share a byte stream, but run on different threads. So each takes a numbered
//! *turn* when it is issued, and so do `recv` and `irecv`.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, OnceLock};

use crate::op::{Direction, Message};
use crate::os::lock;

/// For one peer and direction. They wrap.
#[derive(Default)]
struct Counts {
    taken: AtomicU32,
    passed: AtomicU32,
}

pub(crate) struct Turns {
    members: usize,
    /// From the context's first message on.
    counts: OnceLock<Box<[[Counts; 2]]>>,
    /// The turns of calls that never ran.
    forfeited: Mutex<Vec<(usize, Direction, u32)>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Turn<'a> {
    counts: &'a Counts,
    pub number: u32,
}

impl Turns {
    pub fn new(members: usize) -> Self {
        Self { members, counts: OnceLock::new(), forfeited: Mutex::default() }
    }

    #[inline(always)]
    fn counts(&self, peer: usize, direction: Direction) -> &Counts {
        let all =
            self.counts.get_or_init(|| (0..self.members).map(|_| Default::default()).collect());
        &all[peer][direction as usize]
    }

    /// One caller at a time.
    #[inline(always)]
    pub fn take(&self, message: &Message) -> Turn<'_> {
        let counts = self.counts(message.peer, message.direction);
        let number = counts.taken.load(Relaxed);
        counts.taken.store(number.wrapping_add(1), Relaxed);
        Turn { counts, number }
    }

    /// The turn with this `number`, which was taken for `message`.
    #[inline(always)]
    pub fn get(&self, message: &Message, number: u32) -> Turn<'_> {
        Turn { counts: self.counts(message.peer, message.direction), number }
    }

    /// Whether no message has a use for the byte stream.
    #[inline]
    pub fn are_all_passed(&self, peer: usize, direction: Direction) -> bool {
        let Counts { taken, passed } = self.counts(peer, direction);
        taken.load(Relaxed) == passed.load(Acquire)
    }

    #[cold]
    pub fn forfeit(&self, message: &Message, number: u32) {
        lock(&self.forfeited).push((message.peer, message.direction, number));
        self.pass_forfeited();
    }

    /// For whoever has long been waiting for a turn.
    pub fn pass_forfeited(&self) {
        lock(&self.forfeited).retain(|&(peer, direction, number)| {
            let turn = Turn { counts: self.counts(peer, direction), number };
            turn.has_come().then(|| turn.pass()).is_none()
        });
    }

    pub fn heap_bytes(&self) -> usize {
        self.counts.get().map_or(0, |counts| size_of_val(&**counts))
    }
}

impl Turn<'_> {
    #[inline(always)]
    pub fn has_come(self) -> bool {
        self.current() == self.number
    }

    /// The number of the turn that has come.
    #[inline(always)]
    pub fn current(self) -> u32 {
        self.counts.passed.load(Acquire)
    }

    /// The message has no more use for the byte stream. Returns whether another is waiting for it.
    #[inline(always)]
    pub fn pass(self) -> bool {
        let next = self.number.wrapping_add(1);
        self.counts.passed.store(next, Release);
        self.counts.taken.load(Relaxed) != next
    }
}
