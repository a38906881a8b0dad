//! Polling for something that rings no doorbell.

use std::time::{Duration, Instant};

const EAGER: Duration = Duration::from_micros(500);

/// Yields at first, and then sleeps for a fiftieth of the time waited so far, 5 ms at most.
#[derive(Default)]
pub(crate) struct Backoff(Option<Instant>);

impl Backoff {
    pub fn pause(&mut self) {
        self.pause_with(std::thread::sleep);
    }

    /// With a `sleep` that an event may cut short.
    pub fn pause_with(&mut self, sleep: impl FnOnce(Duration)) {
        let waited = self.0.get_or_insert_with(Instant::now).elapsed();
        if waited < EAGER {
            std::thread::yield_now();
        } else {
            sleep((waited / 50).min(Duration::from_millis(5)));
        }
    }

    /// Polls until `ready`, for `limit` at most. Returns whether it is.
    pub fn until(limit: Duration, mut ready: impl FnMut() -> bool) -> bool {
        let mut backoff = Self::default();
        while !ready() {
            if backoff.0.is_some_and(|start| start.elapsed() >= limit) {
                return false;
            }
            backoff.pause();
        }
        true
    }
}
