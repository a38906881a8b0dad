//! Running work on owned host buffers in stream order: queued, or on the caller's thread, where any
//! borrowed buffers are still alive.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::DerefMut;
use std::sync::Arc;

use smallvec::SmallVec;

use super::queue::{CpuStream, Dependencies, Work, catching_panics};
use super::storage::{Block, Storage};
use super::timeline::{Tail, Tails};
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
struct Use {
    operation: usize,
    block: Arc<Block>,
    /// `None` for a source.
    writing: Option<Writing>,
}

/// The owned buffers of some operations. The borrows show that no target is any other operand, and
/// that no access from outside is under way.
#[derive(Default)]
pub(crate) struct Batch<'a> {
    uses: SmallVec<[Use; 2]>,
    borrows: PhantomData<&'a mut Storage>,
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
        for Use { operation, block, writing } in self.0 {
            if matches!(writing, None | Some(Writing::Update)) {
                block.check_poison()?;
            }
            let memory = memory(&mut operations[*operation]);
            match writing {
                // SAFETY: it is this work's turn on the block, and no operation of the batch writes it.
                None => memory.0 = Some(unsafe { block.bytes() }),
                // SAFETY: it is this work's turn, the block came from a `&mut Storage`, and it is lent once.
                Some(_) => memory.1 = unsafe { block.bytes_mut() },
            }
        }
        Ok(())
    }
}

impl<'a> Batch<'a> {
    #[inline]
    pub fn add_source(&mut self, operation: usize, storage: &'a Storage) {
        self.uses.push(Use { operation, block: storage.0.clone(), writing: None });
    }

    #[inline]
    pub fn add_target(&mut self, operation: usize, storage: &'a mut Storage, writing: Writing) {
        self.uses.push(Use { operation, block: storage.0.clone(), writing: Some(writing) });
    }

    /// Queues `work` behind all that is on the stream, the buffers and the `tail`.
    pub fn enqueue(
        self,
        stream: &CpuStream,
        tail: Option<&mut Tail>,
        work: impl FnOnce(Access<'_>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (blocks, uses) = (self.distinct_blocks(), self.uses);
        // It runs at the ticket that is on all blocks' tails.
        enqueue(stream, &blocks, tail, Box::new(move || note_outcome(&uses, work(Access(&uses)))))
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
        let mut dependencies = Dependencies::new();
        let mut reserve = |tails: &mut Tails<'_>| stream.reserve(tails, &mut dependencies);
        let ticket = if self.uses.is_empty() {
            reserve(&mut [Some(tail.as_mut())])
        } else {
            with_tails(&self.distinct_blocks(), Some(tail.as_mut()), reserve)
        };
        drop(tail);
        let _turn = stream.await_turn(ticket, &mut dependencies)?;
        note_outcome(&self.uses, work(Access(&self.uses)))
    }

    /// The blocks, sorted by address, so that all callers lock them in the same order.
    fn distinct_blocks(&self) -> SmallVec<[Arc<Block>; 2]> {
        let mut blocks: SmallVec<[_; 2]> =
            self.uses.iter().map(|each| each.block.clone()).collect();
        blocks.sort_unstable_by_key(Arc::as_ptr);
        blocks.dedup_by_key(|block| Arc::as_ptr(block));
        blocks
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
    let ticket = stream.reserve(&mut [Some(tail.as_mut())], &mut dependencies);
    drop(tail);
    let _turn = stream.await_turn(ticket, &mut dependencies)?;
    work()
}

/// A failure poisons the targets, and a success makes them whole again.
#[inline]
fn note_outcome(uses: &[Use], outcome: Result<()>) -> Result<()> {
    let targets = uses
        .iter()
        .filter(|each| matches!(each.writing, Some(Writing::Overwrite | Writing::Update)));
    targets.fold(outcome, |outcome, target| target.block.written(outcome))
}

/// Apart, so that it is not compiled again for each of the users' tasks.
fn enqueue(
    stream: &CpuStream,
    blocks: &[Arc<Block>],
    tail: Option<&mut Tail>,
    work: Work,
) -> Result<()> {
    with_tails(blocks, tail, |tails| stream.enqueue(tails, work))
}

fn with_tails<R>(
    blocks: &[Arc<Block>],
    other: Option<&mut Tail>,
    issue: impl FnOnce(&mut Tails<'_>) -> R,
) -> R {
    let mut locked: SmallVec<[_; 2]> = blocks.iter().map(|block| lock(&block.tail)).collect();
    let tails = locked.iter_mut().map(|tail| Some(&mut **tail)).chain([other]);
    issue(&mut tails.collect::<SmallVec<[_; 3]>>())
}

/// Queues a user's task on some data and some scratch. Either is empty if absent. Poisoned data skips the task.
pub(crate) fn launch_on(
    stream: &CpuStream,
    data: Option<&mut Storage>,
    scratch: Option<&mut Storage>,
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
        catching_panics(|| {
            task(data, scratch);
            Ok(())
        })
    })
}
