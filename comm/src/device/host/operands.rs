//! Running work on host buffers in stream order: queued if all of them are owned, and otherwise
//! on the caller's thread, where the borrows are still alive.

#![allow(unsafe_code)]

use std::ops::DerefMut;
use std::sync::Arc;

use super::queue::{CpuStream, Dependencies, catching_panics};
use super::storage::{Block, Storage};
use super::timeline::{Tail, Tails};
use crate::device::{Operands, Source, Target};
use crate::os::lock;
use crate::types::Result;

/// An operation's source, unless it works in place, and its target, which is empty if it has none.
pub(crate) type Memory<'a> = (Option<&'a [u8]>, &'a mut [u8]);

impl Operands<'_> {
    /// The owned buffers: source, then target.
    #[inline]
    fn blocks(&self) -> [Option<&Arc<Block>>; 2] {
        let source = match &self.source {
            Some(Source::Owned(storage)) => Some(&storage.0),
            _ => None,
        };
        let target = match &self.target {
            Some(Target::Owned(storage)) => Some(&storage.0),
            _ => None,
        };
        [source, target]
    }

    #[inline]
    pub fn can_be_queued(&self) -> bool {
        !matches!(self.source, Some(Source::Borrowed(_)))
            && !matches!(self.target, Some(Target::Borrowed(_)))
    }

    /// Queues `work`, which gets the memory, or the failure that has spoilt an input.
    pub fn enqueue(
        &mut self,
        stream: &CpuStream,
        tail: &mut Tail,
        work: impl FnOnce(Result<Memory<'_>>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        assert!(self.can_be_queued());
        let [source, target] = self.blocks().map(|block| block.cloned());
        let reads_target = self.reads_target;
        let job = move || {
            let blocks = [source.as_deref(), target.as_deref()];
            // SAFETY: this runs at the ticket that is on both blocks' tails.
            unsafe { run_on(blocks, (None, &mut []), reads_target, work) }
        };
        with_tails(self.blocks(), Some(tail), |tails| stream.enqueue(tails, job))
    }

    /// As `enqueue`, but waits for the turn and runs `work` on the caller's thread. The lock on
    /// the `tail` is released as soon as the work has its place.
    #[inline]
    pub fn run_here(
        &mut self,
        stream: &CpuStream,
        mut tail: impl DerefMut<Target: AsMut<Tail>>,
        work: impl FnOnce(Result<Memory<'_>>) -> Result<()>,
    ) -> Result<()> {
        let mut dependencies = Dependencies::new();
        let ticket = with_tails(self.blocks(), Some(tail.as_mut()), |tails| {
            stream.reserve(tails, &mut dependencies)
        });
        drop(tail);
        let _turn = stream.await_turn(ticket, &mut dependencies)?;

        let (source_block, source) = match self.source {
            Some(Source::Owned(storage)) => (Some(&*storage.0), None),
            Some(Source::Borrowed(bytes)) => (None, Some(bytes)),
            None => (None, None),
            Some(Source::Device(_)) => unreachable!("the front checks places"),
        };
        let (target_block, target) = match &mut self.target {
            Some(Target::Owned(storage)) => (Some(&*storage.0), &mut [][..]),
            None => (None, &mut [][..]),
            Some(Target::Borrowed(bytes)) => (None, &mut **bytes),
            Some(Target::Device(_)) => unreachable!("the front checks places"),
        };
        // SAFETY: the turn is on both blocks' tails, has come, and lasts until this returns.
        unsafe { run_on([source_block, target_block], (source, target), self.reads_target, work) }
    }
}

/// Runs `work` on the blocks, and on `borrowed` where there is none.
///
/// # Safety
///
/// It is this work's turn on both blocks, and the target's came from a `&mut Storage`.
#[inline]
unsafe fn run_on(
    [source, target]: [Option<&Block>; 2],
    borrowed: Memory<'_>,
    reads_target: bool,
    work: impl FnOnce(Result<Memory<'_>>) -> Result<()>,
) -> Result<()> {
    if source.is_none() && target.is_none() {
        return work(Ok(borrowed));
    }
    let soundness = |input: Option<&Block>| input.map_or(Ok(()), Block::soundness);
    let inputs = soundness(source).and_then(|()| soundness(target.filter(|_| reads_target)));
    let memory = inputs.map(|()| {
        // SAFETY: the caller's promise. The `&mut` also shows that the blocks are distinct.
        unsafe {
            (
                source.map(|block| block.bytes()).or(borrowed.0),
                target.map_or(borrowed.1, |block| block.bytes_mut()),
            )
        }
    });
    let outcome = work(memory);
    match target {
        Some(block) => block.written(outcome),
        None => outcome,
    }
}

/// Queues a user's task on some data and some scratch. Either is empty if absent.
///
/// Data that earlier work has spoilt skips the task. Scratch has no contents to spoil.
pub(crate) fn launch_on(
    stream: &CpuStream,
    data: Option<&mut Storage>,
    scratch: Option<&mut Storage>,
    task: impl FnOnce(&mut [u8], &mut [u8]) + Send + 'static,
) -> Result<()> {
    let blocks = [data, scratch].map(|storage| storage.map(|storage| &storage.0));
    let [data, scratch] = blocks.map(|block| block.cloned());
    let job = move || {
        // SAFETY: this runs at the ticket that is on both blocks' tails, and both came from a
        // `&mut Storage`.
        unsafe {
            let scratch = scratch.as_ref().map_or(&mut [][..], |block| block.bytes_mut());
            run_on([None, data.as_deref()], (None, &mut []), true, |memory| {
                catching_panics(|| memory.map(|(_, data)| task(data, scratch)))
            })
        }
    };
    with_tails(blocks, None, |tails| stream.enqueue(tails, job))
}

/// Locks the blocks' tails. At most one block is shared with other callers, so the order is free.
#[inline]
fn with_tails<R>(
    [first, second]: [Option<&Arc<Block>>; 2],
    other: Option<&mut Tail>,
    issue: impl FnOnce(&mut Tails<'_>) -> R,
) -> R {
    let mut first = first.map(|block| lock(&block.tail));
    let mut second = second.map(|block| lock(&block.tail));
    issue(&mut [other, first.as_deref_mut(), second.as_deref_mut()])
}
