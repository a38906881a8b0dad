//! Running work on owned host buffers in stream order: queued, or on the caller's thread, where any
//! borrowed buffers are still alive.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::DerefMut;
use std::sync::{Arc, MutexGuard};

use smallvec::SmallVec;

use super::queue::{CpuStream, Order, Work, catching_panics};
use super::storage::{Block, View, ViewMut};
use super::timeline::{Dependencies, StreamPosition, Tail, Timeline};
use crate::device::hazards::{Hazards, Recorded, Usage};
use crate::device::span::Span;
use crate::os::lock;
use crate::types::Result;

/// An operation's source, unless it works in place, and its target, which is empty if it has none.
pub(crate) type Memory<'a> = (Option<&'a [u8]>, &'a mut [u8]);

/// What work does with a buffer that it writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writing {
    Overwrite,
    /// It reads the old contents too.
    Update,
    /// The contents do not matter, so a failure does not poison them.
    Scratch,
}

/// An owned buffer in one operation.
#[derive(Clone)]
struct Use {
    operation: usize,
    block: Arc<Block>,
    span: Span,
    /// `None` for a source.
    writing: Option<Writing>,
}

impl Use {
    fn usage(&self) -> Usage {
        Usage::of(self.span, self.writing.is_some())
    }
}

/// The owned buffers of some operations. The borrows show that no target overlaps another operand, and
/// that no access from outside is under way.
#[derive(Default)]
pub(crate) struct Batch<'a> {
    uses: SmallVec<[Use; 2]>,
    borrows: PhantomData<ViewMut<'a>>,
}

/// A batch whose turn it is on all its buffers.
pub(crate) struct Access<'a>(&'a [Use]);

impl<'a> Access<'a> {
    /// Puts the buffers in the `memory` of their `operations`, or returns the failure that has poisoned an input.
    #[inline]
    pub fn lend<T>(
        self,
        operations: &mut [T],
        memory: impl Fn(&mut T) -> &mut Memory<'a>,
    ) -> Result<()> {
        for Use { operation, block, span, writing } in self.0 {
            if matches!(writing, None | Some(Writing::Update)) {
                block.check_poison(*span)?;
            }
            let memory = memory(&mut operations[*operation]);
            match writing {
                // SAFETY: it is this work's turn on the span, and no operation of the batch writes it.
                None => memory.0 = Some(unsafe { block.bytes(*span) }),
                // SAFETY: it is this work's turn, the span came from a `ViewMut`, and it is lent once.
                Some(_) => memory.1 = unsafe { block.bytes_mut(*span) },
            }
        }
        Ok(())
    }
}

impl<'a> Batch<'a> {
    #[inline]
    pub fn add_source(&mut self, operation: usize, View { block, span }: View<'a>) {
        self.uses.push(Use { operation, block: block.clone(), span, writing: None });
    }

    #[inline]
    pub fn add_target(&mut self, operation: usize, view: ViewMut<'a>, writing: Writing) {
        let View { block, span } = view.0;
        self.uses.push(Use { operation, block: block.clone(), span, writing: Some(writing) });
    }

    /// What it takes in a stream's queue, without its work.
    #[inline]
    pub fn queued_bytes(&self) -> usize {
        let spilled = if self.uses.spilled() { self.uses.capacity() * size_of::<Use>() } else { 0 };
        CpuStream::JOB_BYTES + size_of::<Self>() + spilled
    }

    /// Queues `work` behind all that is on the stream, the buffers and the `tail`.
    pub fn enqueue(
        mut self,
        stream: &CpuStream,
        tail: Option<&mut Tail>,
        work: impl FnOnce(Access<'_>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        self.sort();
        // The job may run, and drop its own list, before the blocks are unlocked.
        let (copy, uses) = (self.uses.clone(), self.uses);
        enqueue(stream, &copy, tail, Box::new(move || note_outcome(&uses, work(Access(&uses)))))
    }

    /// As `enqueue`, but waits for the turn and runs `work` on the caller's thread. The lock on the
    /// `tail` is released as soon as the work has its ticket.
    #[inline]
    pub fn run_here(
        &mut self,
        stream: &CpuStream,
        mut tail: impl DerefMut<Target: AsMut<Tail>>,
        work: impl FnOnce(Access<'_>) -> Result<()>,
    ) -> Result<()> {
        self.sort();
        let mut dependencies = Dependencies::new();
        let ticket = stream.reserve(order_of(&self.uses, Some(tail.as_mut())), &mut dependencies);
        drop(tail);
        let _turn = stream.await_turn(ticket, &mut dependencies)?;
        note_outcome(&self.uses, work(Access(&self.uses)))
    }

    /// By address, so that all callers lock the blocks in the same order.
    #[inline]
    fn sort(&mut self) {
        self.uses.sort_unstable_by_key(|each| Arc::as_ptr(&each.block));
    }
}

/// As [`Batch::run_here`], for work that has no owned buffer. It is the short path of small calls.
#[inline(always)]
pub(crate) fn run_borrowed(
    stream: &CpuStream,
    mut tail: impl DerefMut<Target: AsMut<Tail>>,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let mut dependencies = Dependencies::new();
    let ticket = stream.reserve(
        #[inline(always)]
        |timeline: &Arc<Timeline>, ticket, dependencies: &mut Dependencies| {
            tail.as_mut().advance(timeline, ticket, dependencies)
        },
        &mut dependencies,
    );
    drop(tail);
    let _turn = stream.await_turn(ticket, &mut dependencies)?;
    work()
}

/// A failure poisons the targets, and a success makes them whole again.
#[inline]
fn note_outcome(uses: &[Use], outcome: Result<()>) -> Result<()> {
    for each in uses {
        if matches!(each.writing, Some(Writing::Overwrite | Writing::Update)) {
            each.block.written(each.span, &outcome);
        }
    }
    outcome
}

/// Apart, so that it is not compiled again for each of the users' tasks.
fn enqueue(stream: &CpuStream, uses: &[Use], tail: Option<&mut Tail>, work: Work) -> Result<()> {
    stream.enqueue(order_of(uses, tail), work)
}

/// Locks the blocks of the sorted `uses` until they have been given a ticket.
#[inline]
fn order_of<'u>(uses: &'u [Use], tail: Option<&'u mut Tail>) -> impl Order + 'u {
    let by_block = uses.chunk_by(|one, next| Arc::ptr_eq(&one.block, &next.block));
    let locked: SmallVec<[(_, MutexGuard<'_, Hazards<_>>); 2]> =
        by_block.map(|uses| (uses, lock(&uses[0].block.hazards))).collect();
    move |timeline: &Arc<Timeline>, ticket, dependencies: &mut Dependencies| {
        if let Some(tail) = tail {
            tail.advance(timeline, ticket, dependencies);
        }
        if locked.is_empty() {
            return;
        }
        let position = StreamPosition { timeline: timeline.clone(), ticket };
        for (uses, mut hazards) in locked {
            for each in uses {
                hazards.earlier(each.usage(), |earlier| {
                    let is_known = dependencies.last().is_some_and(|last| last.covers(earlier));
                    if !(position.covers(earlier) || is_known || earlier.is_done()) {
                        dependencies.push(earlier.clone());
                    }
                });
                hazards.record(each.usage(), &position);
            }
        }
    }
}

/// Queues a user's task on some data and some scratch. Either is empty if absent. Poisoned data skips the task.
pub(crate) fn launch_on(
    stream: &CpuStream,
    data: Option<ViewMut<'_>>,
    scratch: Option<ViewMut<'_>>,
    task: impl FnOnce(&mut [u8], &mut [u8]) + Send + 'static,
) -> Result<()> {
    let mut batch = Batch::default();
    if let Some(data) = data {
        batch.add_target(0, data, Writing::Update);
    }
    if let Some(scratch) = scratch {
        batch.add_target(1, scratch, Writing::Scratch);
    }
    batch.enqueue(stream, None, |access| {
        let mut memories = <[Memory<'_>; 2]>::default();
        access.lend(&mut memories, |memory| memory)?;
        let [(_, data), (_, scratch)] = memories;
        run_task(|| task(data, scratch))
    })
}

/// Runs a user's task. A panic becomes an error here, so that it poisons the task's targets.
pub(crate) fn run_task(task: impl FnOnce()) -> Result<()> {
    catching_panics(|| {
        task();
        Ok(())
    })
}
