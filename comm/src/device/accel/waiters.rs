//! Event queries for a driver that has only a blocking wait.
//!
//! A *waiter* is a thread that waits for one stream's events in order, and marks each as done. It
//! is woken by a wait or a query and not by a recording, so that a warm call makes no system call.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

use super::position::TrackedEvent;
use crate::os::lock;
use crate::types::{Error, Result};
use crate::vendor::RawStream;

/// How long after an event's end a repeated query may still miss it.
pub(super) const LAG: Duration = Duration::from_millis(20);

/// A waiter ends after this long without an event.
const IDLE: Duration = Duration::from_secs(1);

/// Queries wake a waiter this seldom, as a caller that queues many calls makes many of them.
const TIME_BETWEEN_WAKES: Duration = Duration::from_micros(500);

/// The queued events cannot be reused, so this many wake the waiter even if nobody asks.
const BACKLOG: usize = 256;

struct Waiter<E> {
    stream: RawStream,
    events: VecDeque<E>,
    thread: Thread,
    woken: Instant,
}

impl<E> Waiter<E> {
    fn wake(&mut self) {
        self.woken = Instant::now();
        self.thread.unpark();
    }
}

pub(super) struct Waiters<E> {
    all: Mutex<Vec<Waiter<E>>>,
    /// The first failure of a wait. No later event can then be trusted.
    failure: OnceLock<Error>,
}

impl<E: TrackedEvent> Waiters<E> {
    pub fn new() -> Self {
        Self { all: Mutex::default(), failure: OnceLock::new() }
    }

    /// Has the event's waiter wait for it, behind those that were added before. `in_turn` runs in that
    /// same order.
    pub fn add(&'static self, event: &E, in_turn: impl FnOnce()) -> Result<()> {
        let (stream, mut all) = (event.position().stream, lock(&self.all));
        in_turn();
        let Some(waiter) = all.iter_mut().find(|waiter| waiter.stream == stream) else {
            let spawned = std::thread::Builder::new()
                .name("leancomm-event".to_owned())
                .spawn(move || self.run(stream))
                .map_err(|cause| Error::io("start a thread for a stream's events", cause))?;
            let (events, thread) = ([event.clone()].into(), spawned.thread().clone());
            all.push(Waiter { stream, events, thread, woken: Instant::now() });
            return Ok(());
        };
        waiter.events.push_back(event.clone());
        if waiter.events.len() == BACKLOG {
            waiter.wake();
        }
        Ok(())
    }

    /// Wakes the event's waiter, unless that has been woken within `pause` or has seen its end.
    pub fn wake(&self, event: &E, pause: Duration) {
        if event.has_been_waited_for().load(Acquire) {
            return;
        }
        let (stream, mut all) = (event.position().stream, lock(&self.all));
        let waiter = all.iter_mut().find(|waiter| waiter.stream == stream);
        if let Some(waiter) = waiter.filter(|waiter| waiter.woken.elapsed() >= pause) {
            waiter.wake();
        }
    }

    pub fn is_done(&self, event: &E) -> Result<bool> {
        self.wake(event, TIME_BETWEEN_WAKES);
        let is_done = event.has_been_waited_for().load(Acquire);
        self.failure.get().cloned().map_or(Ok(is_done), Err)
    }

    fn run(&self, stream: RawStream) {
        let (mut events, mut idle_since) = (VecDeque::new(), Instant::now());
        loop {
            let mut all = lock(&self.all);
            let own = all.iter().position(|waiter| waiter.stream == stream);
            let own = own.expect("only its own thread removes a waiter");
            std::mem::swap(&mut events, &mut all[own].events);
            if events.is_empty() && idle_since.elapsed() >= IDLE {
                return drop(all.swap_remove(own));
            }
            drop(all);
            if let Some(bound) = events.front().map(E::bind_thread) {
                for event in events.drain(..) {
                    let waited = bound.clone().and_then(|()| event.synchronize());
                    let _ = waited.map_err(|error| self.failure.set(error));
                    event.has_been_waited_for().store(true, Release);
                }
                idle_since = Instant::now();
            }
            std::thread::park_timeout(IDLE);
        }
    }
}
