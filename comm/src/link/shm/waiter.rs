//! How a rank waits for its peers: it spins briefly, then sleeps.

use std::hint::spin_loop;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::Host;
use crate::os::{Bell, Patience};
use crate::types::Result;

/// Polls between two looks at the clock.
const POLLS: usize = 128;

/// Longer than a wake-up takes. Otherwise two ranks can fall into waking each other in turn.
pub(crate) const SPIN: Duration = Duration::from_micros(200);

#[derive(Default)]
pub(super) struct Waiter {
    /// Another rank was last seen on this rank's core, so spinning would keep it from running.
    crowded: AtomicBool,
}

impl Host {
    #[inline]
    fn is_crowded(&self) -> bool {
        self.waiter.crowded.load(Relaxed)
    }

    /// Spins for a few microseconds at most, with no system call. Returns whether it is `ready`.
    #[inline]
    pub(in crate::link) fn glance(&self, mut ready: impl FnMut() -> bool) -> bool {
        let mut polls = if self.is_crowded() { 0 } else { POLLS };
        while !ready() {
            if polls == 0 {
                return false;
            }
            polls -= 1;
            spin_loop();
        }
        true
    }

    /// Waits until `absent` names no bell: that of a peer that is still awaited.
    ///
    /// `inspect` runs before each sleep, with fresh news of deaths, and ends the wait by failing.
    pub(super) fn wait<'a>(
        &self,
        timeout: Duration,
        absent: &mut dyn FnMut() -> Option<&'a Bell>,
        inspect: &mut dyn FnMut(&mut Patience) -> Result<()>,
    ) -> Result<()> {
        let start = Instant::now();
        while start.elapsed() < SPIN {
            if self.shares_its_core() {
                std::thread::yield_now();
            }
            if self.glance(|| absent().is_none()) {
                return Ok(());
            }
        }

        let mut patience = Patience::new(timeout);
        while let Some(bell) = absent() {
            self.deaths.refresh();
            if let Err(error) = inspect(&mut patience) {
                // A peer may have done its part just before it left.
                return if absent().is_none() { Ok(()) } else { Err(error) };
            }
            let moved_on = || absent().is_none_or(|next| !std::ptr::eq(next, bell));
            bell.sleep_unless(moved_on, Patience::TICK);
        }
        Ok(())
    }

    /// Publishes this rank's core and looks for another rank on it. This catches more ranks than
    /// cores, ranks bound to one core, and a scheduler that has put two together.
    pub(in crate::link) fn shares_its_core(&self) -> bool {
        let core = rustix::thread::sched_getcpu() + 1;
        let published = &self.own.header().core.0;
        if published.load(Relaxed) != core {
            published.store(core, Relaxed);
        }
        let cores = self.segments.iter().map(|segment| segment.header().core.0.load(Relaxed));
        let crowded =
            cores.enumerate().any(|(index, theirs)| index != self.index && theirs == core);
        self.waiter.crowded.store(crowded, Relaxed);
        crowded
    }
}
