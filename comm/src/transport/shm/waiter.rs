//! How a rank waits for its peers: it spins briefly, then sleeps.

use std::hint::spin_loop;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::memory::SharedMemory;
use crate::os::{Deadline, Doorbell, Timeout};
use crate::types::Result;

/// Polls between two reads of the clock.
const POLLS: usize = 128;

/// Longer than a wake-up takes. Otherwise two ranks can fall into waking each other in turn.
pub(crate) const SPIN: Duration = Duration::from_micros(200);

/// One wait for peers.
pub(crate) trait Wait {
    /// Checks without waiting. Once it is `true` it stays so.
    fn is_over(&mut self) -> bool;

    /// Runs before each sleep, with the deaths refreshed, and ends the wait by failing.
    fn inspect(&mut self, deadline: &mut Deadline) -> Result<()>;

    /// Sleeps for `tick` at most, unless the wait is over. It has lasted for `waited`.
    fn sleep(&mut self, waited: Duration, tick: Duration);
}

struct DoorbellWait<'w, 'a> {
    absent: &'w mut dyn FnMut() -> Option<&'a Doorbell>,
    inspect: &'w mut dyn FnMut(&mut Deadline) -> Result<()>,
}

impl Wait for DoorbellWait<'_, '_> {
    fn is_over(&mut self) -> bool {
        (self.absent)().is_none()
    }

    fn inspect(&mut self, deadline: &mut Deadline) -> Result<()> {
        (self.inspect)(deadline)
    }

    fn sleep(&mut self, _: Duration, tick: Duration) {
        Doorbell::sleep_on_first(self.absent, tick);
    }
}

impl SharedMemory {
    /// Spins for a few microseconds at most, with no system call. Returns whether it is `ready`.
    #[inline]
    pub fn spin(&self, mut ready: impl FnMut() -> bool) -> bool {
        let mut polls = if self.is_crowded.load(Relaxed) { 0 } else { POLLS };
        while !ready() {
            if polls == 0 {
                return false;
            }
            polls -= 1;
            spin_loop();
        }
        true
    }

    /// Waits until `absent` names no doorbell: that of a local peer that is still awaited.
    pub fn await_doorbells<'a>(
        &self,
        timeout: impl Into<Timeout>,
        absent: &mut dyn FnMut() -> Option<&'a Doorbell>,
        inspect: &mut dyn FnMut(&mut Deadline) -> Result<()>,
    ) -> Result<()> {
        self.wait(timeout, false, &mut DoorbellWait { absent, inspect })
    }

    /// Spins for as long as that is cheaper than sleeping. Returns whether it is `ready`.
    /// `polls_sockets` says that each check costs system calls.
    #[inline]
    pub fn spin_awhile(&self, polls_sockets: bool, mut ready: impl FnMut() -> bool) -> bool {
        let start = Instant::now();
        while start.elapsed() < SPIN {
            // A peer on another node may be on this very core, and cannot say so.
            if self.shares_its_core() || polls_sockets && start.elapsed() > SPIN / 10 {
                std::thread::yield_now();
            }
            if if polls_sockets { ready() } else { self.spin(&mut ready) } {
                return true;
            }
        }
        false
    }

    /// Spins as above, and then sleeps.
    #[inline]
    pub fn wait(
        &self,
        timeout: impl Into<Timeout>,
        polls_sockets: bool,
        wait: &mut impl Wait,
    ) -> Result<()> {
        if self.spin_awhile(polls_sockets, || wait.is_over()) {
            return Ok(());
        }
        let mut deadline = Deadline::new(timeout);
        while !wait.is_over() {
            self.deaths.refresh();
            if let Err(error) = wait.inspect(&mut deadline) {
                // A peer may have done its part just before it left.
                return if wait.is_over() { Ok(()) } else { Err(error) };
            }
            wait.sleep(deadline.waited(), self.tick(&deadline));
        }
        Ok(())
    }

    /// How long a waiter may sleep before its next check. The ranks' ticks differ a little, so that
    /// they take turns: the first to notice a death wakes the others.
    pub fn tick(&self, deadline: &Deadline) -> Duration {
        let share = 1.0 - self.index.0 as f32 / (4 * self.ranks.len()) as f32;
        let longest = self.longest_tick().min(deadline.waited() / 2).min(deadline.timeout() / 8);
        longest.mul_f32(share).max(Deadline::TICK)
    }

    /// Publishes this rank's core and looks for another rank on it. This catches more ranks than
    /// cores, ranks bound to one core, and a scheduler that has put two together.
    fn shares_its_core(&self) -> bool {
        let core = rustix::thread::sched_getcpu() + 1;
        let published = &self.own.header().core.0;
        if published.load(Relaxed) != core {
            published.store(core, Relaxed);
        }
        let cores = self.segments.iter().map(|segment| segment.header().core.0.load(Relaxed));
        let crowded =
            cores.enumerate().any(|(index, theirs)| index != self.index.0 && theirs == core);
        self.is_crowded.store(crowded, Relaxed);
        crowded
    }
}
