//! The buffer and the event of an `isend` or `irecv`. It starts behind its stream and its buffer,
//! but has a timeline of its own, so that the stream does not wait for it.

#![allow(unsafe_code)]

use std::sync::{Arc, Weak};
use std::task::Waker;

use super::batch::run_task;
use super::queue::{CpuEvent, CpuStream};
use super::storage::{Block, View, ViewMut};
use super::timeline::{OpenMessage, Progress, StreamPosition, Timeline};
use crate::device::hazards::Usage;
use crate::op::Message;
use crate::os::{Counter, lock};
use crate::types::Result;

pub(crate) enum MessageBuffer<'a> {
    Source(View<'a>),
    Target(ViewMut<'a>),
}

impl<'a> MessageBuffer<'a> {
    /// The bytes of a send that has no earlier work to wait for, and is not poisoned.
    #[inline]
    pub fn ready_source(&self, stream: &CpuStream) -> Option<&'a [u8]> {
        let Self::Source(View { block, span }) = *self else { return None };
        let (usage, mut is_ready) =
            (Usage { span, writes: false, is_message: true }, stream.pending().is_none());
        lock(&block.hazards).unfinished(usage, |_| is_ready = false);
        // SAFETY: earlier writers are done, and none can be issued during the borrow.
        (is_ready && block.check_poison(span).is_ok()).then(|| unsafe { block.bytes(span) })
    }
}

/// It must be finished, and only once it is ready: later work relies on both.
pub(crate) struct Detached {
    block: Arc<Block>,
    usage: Usage,
    position: StreamPosition,
    is_ready: bool,
}

impl Detached {
    pub const HEAP_BYTES: usize = size_of::<Timeline>();

    /// Also returns the earlier work that it waits for.
    #[inline]
    pub fn issue(
        stream: &CpuStream,
        buffer: MessageBuffer<'_>,
        (message, number): (Message, u64),
        progress: Weak<dyn Progress>,
    ) -> (Self, EarlierWork) {
        let (View { block, span }, writes) = match buffer {
            MessageBuffer::Source(view) => (view, false),
            MessageBuffer::Target(view) => (view.0, true),
        };
        let usage = Usage { span, writes, is_message: true };
        let (mut hazards, mut earlier) = (lock(&block.hazards), Vec::new());
        earlier.extend(stream.pending());
        hazards.unfinished(usage, |work| {
            if !stream.has(work) {
                earlier.push(work.clone());
            }
        });
        let timeline = Arc::new(Timeline::new(Some(OpenMessage::new(
            message,
            number,
            progress,
            !earlier.is_empty(),
        ))));
        let position = StreamPosition { timeline, ticket: Counter::ORIGIN.wrapping_add(1) };
        if !earlier.is_empty() {
            lock(&position.timeline.blocked_on).extend(earlier.iter().cloned());
        }
        hazards.record(usage, &position);
        drop(hazards);
        let is_ready = earlier.is_empty();
        (Self { block: block.clone(), usage, position, is_ready }, EarlierWork(earlier))
    }

    #[inline]
    pub fn event(&self) -> CpuEvent {
        CpuEvent::of_message(self.position.clone())
    }

    pub fn position(&self) -> &StreamPosition {
        &self.position
    }

    #[inline]
    pub fn open(&self) -> &OpenMessage {
        self.position.message().expect("its timeline is a message's")
    }

    /// Whether the earlier work is done.
    #[inline]
    pub fn is_ready(&mut self) -> bool {
        self.is_ready = self.is_ready || !self.position.is_blocked();
        self.is_ready
    }

    /// Returns the failure that has poisoned the bytes of a send that is ready.
    #[inline]
    pub fn check_poison(&self) -> Result<()> {
        self.block.check_poison(self.usage.span)
    }

    #[inline]
    pub fn source(&self) -> &[u8] {
        assert!(self.is_ready);
        // SAFETY: earlier writers are done, and later ones wait until this is finished.
        unsafe { self.block.bytes(self.usage.span) }
    }

    #[inline]
    pub fn target(&mut self) -> &mut [u8] {
        assert!(self.is_ready && self.usage.writes);
        // SAFETY: it came from a `ViewMut`, earlier work is done, and later work waits.
        unsafe { self.block.bytes_mut(self.usage.span) }
    }

    /// It runs wakers, and may drop the memory's owner, so the caller must hold no lock that the
    /// user's code could need.
    #[inline]
    pub fn finish(self, outcome: Result<()>) {
        assert!(self.is_ready);
        if self.usage.writes {
            self.block.written(self.usage.span, &outcome);
        }
        if let Err(error) = outcome {
            let _ = self.open().failure.set(error);
        }
        let Self { block, position, .. } = self;
        if let Some(last) = Arc::into_inner(block) {
            let _ = run_task(|| drop(last));
        }
        position.timeline.complete(position.ticket);
    }
}

/// What a message waits for before it starts.
pub(crate) struct EarlierWork(Vec<StreamPosition>);

impl EarlierWork {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Wakes `waker` as each part of it ends.
    pub fn wake_after(self, waker: &Waker) {
        for work in self.0 {
            if work.add_waker(waker.clone()).is_none() {
                waker.wake_by_ref();
            }
        }
    }
}
