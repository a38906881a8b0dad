//! All that `signal` takes from the machine. The loom tests put a model in this module's place.

pub(super) use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::time::Duration;

use rustix::thread::futex::{self, Flags, Timespec};

/// Sleeps while `word` holds `expected`, at most for `limit`. May return early.
pub(super) fn wait(word: &AtomicU32, expected: u32, limit: Duration) {
    // Every error (a changed word, a signal, the limit) means "check again".
    let _ = futex::wait(word, Flags::empty(), expected, Timespec::try_from(limit).ok().as_ref());
}

/// Wakes all who sleep on `word`, in any process.
pub(super) fn wake_all(word: &AtomicU32) {
    let _ = futex::wake(word, Flags::empty(), i32::MAX as u32);
}
