//! Whether the pieces of a huge message should reach their readers through the cache or bypass it.
//!
//! Between cores that share a cache, the cache is faster by half. Between cores that don't, main
//! memory is twice as fast. A virtual machine does not say which cores share a cache, and moves its
//! cores about, so the writer times both ways now and then.

use std::time::{Duration, Instant};

/// Consecutive pieces that go the same way. Only the second half is timed: by then the ring holds
/// no earlier pieces.
const STRETCH: usize = 64;
const STRETCHES_BETWEEN_TRIALS: usize = 16;

#[derive(Default)]
pub(super) struct CacheRoute {
    half_way: Option<Instant>,
    /// The time through the cache, and the time when bypassing it.
    times: [Duration; 2],
}

impl CacheRoute {
    /// To be called before each piece, in order.
    pub fn goes_past_cache(&mut self, piece: usize, now: impl Fn() -> Instant) -> bool {
        let trial = piece / STRETCH % STRETCHES_BETWEEN_TRIALS;
        if trial >= self.times.len() {
            return self.times[1] < self.times[0];
        }
        if piece % STRETCH == STRETCH / 2 {
            self.half_way = Some(now());
        } else if let Some(half_way) = self.half_way.take_if(|_| piece % STRETCH == STRETCH - 1) {
            self.times[trial] = now() - half_way;
        }
        trial == 1
    }
}

#[test]
fn it_follows_the_faster_way_when_that_changes() {
    let (mut route, mut clock) = (CacheRoute::default(), Instant::now());
    let round = STRETCH * STRETCHES_BETWEEN_TRIALS;
    for (start, past_is_faster) in [(0, true), (round, false), (2 * round, true)] {
        let slow_pieces = (start..start + round).filter(|&piece| {
            let is_slow = route.goes_past_cache(piece, || clock) != past_is_faster;
            clock += Duration::from_micros(3 + u64::from(is_slow));
            is_slow
        });
        assert_eq!(slow_pieces.count(), STRETCH);
    }
}
