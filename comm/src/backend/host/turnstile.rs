//! Keeping many threads that call one context from forming a convoy.
//!
//! Calls run in the order of their tickets. If every thread held one, each call would cost a switch
//! of threads, which takes far longer than a small call. So while one caller waits for its turn,
//! further ones come in one by one, and the running thread makes many calls in between.

use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::os::lock;

/// Long enough that the switch of threads is a small part of it.
const PAUSE: Duration = Duration::from_micros(200);

#[derive(Default)]
pub(super) struct Turnstile {
    /// The unfinished calls that have found the context busy.
    delayed: AtomicUsize,
    line: Mutex<()>,
}

/// To be kept until the call has ended.
pub(super) struct Delayed<'a>(&'a AtomicUsize);

impl Turnstile {
    /// For a caller that has found the context busy, before it takes a ticket.
    #[cold]
    pub fn enter(&self, is_idle: impl FnOnce() -> bool) -> Delayed<'_> {
        if self.delayed.fetch_add(1, Relaxed) > 0 {
            let _first_in_line = lock(&self.line);
            if !is_idle() {
                std::thread::sleep(PAUSE);
            }
        }
        Delayed(&self.delayed)
    }
}

impl Drop for Delayed<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
