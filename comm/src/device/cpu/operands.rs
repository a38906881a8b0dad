//! Running work on host buffers in stream order: queued if all of them are owned, and otherwise
//! on the caller's thread, where the borrows are still alive.

#![allow(unsafe_code)]

use std::sync::Arc;

use super::queue::{CpuStream, Turn, catching_panics};
use super::storage::{Block, Storage};
use super::timeline::Tail;
use crate::device::{Source, Target};
use crate::os::lock;
use crate::vocabulary::Result;

/// An operation's source, unless it works in place, and its target.
pub(crate) type Memory<'a> = (Option<&'a [u8]>, &'a mut [u8]);

/// The buffers of one operation.
pub(crate) struct Operands<'a> {
    pub source: Option<Source<'a>>,
    pub target: Target<'a>,
    /// Whether the target's old contents are an input.
    pub reads_target: bool,
}

impl<'a> Operands<'a> {
    /// The owned buffers: source, then target.
    #[inline]
    fn blocks(&self) -> [Option<&Arc<Block>>; 2] {
        let source = match &self.source {
            Some(Source::Owned(storage)) => Some(&storage.0),
            _ => None,
        };
        let target = match &self.target {
            Target::Owned(storage) => Some(&storage.0),
            Target::Borrowed(_) => None,
        };
        [source, target]
    }

    #[inline]
    pub fn can_be_queued(&self) -> bool {
        matches!((&self.source, &self.target), (None | Some(Source::Owned(_)), Target::Owned(_)))
    }

    /// Queues `work`, which gets the memory, or the failure that has spoilt an input.
    pub fn enqueue(
        self,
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

    /// Takes a place in the stream for work on the caller's thread.
    #[inline]
    pub fn reserve(self, stream: &'a CpuStream, tail: &mut Tail) -> Reserved<'a> {
        let turn = with_tails(self.blocks(), Some(tail), |tails| stream.reserve(tails));
        Reserved { operands: self, turn }
    }
}

/// Operands that have their place in a stream.
pub(crate) struct Reserved<'a> {
    operands: Operands<'a>,
    turn: Turn<'a>,
}

impl Reserved<'_> {
    /// Waits for the turn and runs `work`, as [`Operands::enqueue`] would.
    #[inline]
    pub fn run(mut self, work: impl FnOnce(Result<Memory<'_>>) -> Result<()>) -> Result<()> {
        self.turn.wait()?;
        let Operands { source, target, reads_target } = self.operands;
        let (source_block, source) = match source {
            Some(Source::Owned(storage)) => (Some(&*storage.0), None),
            Some(Source::Borrowed(bytes)) => (None, Some(bytes)),
            None => (None, None),
        };
        let (target_block, target) = match target {
            Target::Owned(storage) => (Some(&*storage.0), &mut [][..]),
            Target::Borrowed(bytes) => (None, bytes),
        };
        // SAFETY: the turn is on both blocks' tails, has come, and lasts until this returns.
        unsafe { run_on([source_block, target_block], (source, target), reads_target, work) }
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
    let inputs = [source, target.filter(|_| reads_target)];
    let memory = inputs.into_iter().flatten().try_for_each(Block::soundness).map(|()| {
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

type Tails<'t> = std::iter::Flatten<std::array::IntoIter<Option<&'t mut Tail>, 3>>;

/// Locks the blocks' tails. At most one block is shared with other callers, so the order is free.
#[inline]
fn with_tails<R>(
    [first, second]: [Option<&Arc<Block>>; 2],
    other: Option<&mut Tail>,
    issue: impl FnOnce(Tails<'_>) -> R,
) -> R {
    let mut first = first.map(|block| lock(&block.tail));
    let mut second = second.map(|block| lock(&block.tail));
    issue([other, first.as_deref_mut(), second.as_deref_mut()].into_iter().flatten())
}
