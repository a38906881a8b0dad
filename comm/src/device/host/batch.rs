//! As `operands`, for all the buffers of a group at once.

#![allow(unsafe_code)]

use std::ops::DerefMut;
use std::sync::Arc;

use super::Memory;
use super::queue::{CpuStream, Dependencies};
use super::storage::Block;
use super::timeline::{Tail, Tails};
use crate::device::{Operands, Source, Target};
use crate::os::lock;
use crate::types::Result;

/// An owned buffer in one operation.
struct Use {
    operation: usize,
    block: Arc<Block>,
    is_target: bool,
    is_read: bool,
}

pub(crate) struct Batch<'a> {
    /// By operation, and empty where the buffer is owned.
    memories: Vec<Memory<'a>>,
    owned: Vec<Use>,
    has_borrowed: bool,
}

impl<'a> Batch<'a> {
    /// The borrows show that no target is any other operand.
    #[inline]
    pub fn of<'o: 'a>(operands: impl Iterator<Item = &'a mut Operands<'o>>) -> Self {
        let (mut owned, mut has_borrowed) = (Vec::new(), false);
        let memory = |(operation, operands): (usize, &'a mut Operands<'o>)| {
            let mut memory: Memory<'a> = (None, &mut []);
            match &operands.source {
                Some(Source::Borrowed(bytes)) => (memory.0, has_borrowed) = (Some(*bytes), true),
                Some(Source::Owned(storage)) => owned.push(Use {
                    operation,
                    block: storage.0.clone(),
                    is_target: false,
                    is_read: true,
                }),
                _ => {}
            }
            match &mut operands.target {
                Some(Target::Borrowed(bytes)) => (memory.1, has_borrowed) = (bytes, true),
                Some(Target::Owned(storage)) => {
                    owned.push(Use {
                        operation,
                        block: storage.0.clone(),
                        is_target: true,
                        is_read: operands.reads_target,
                    });
                }
                _ => {}
            }
            memory
        };
        let memories = operands.enumerate().map(memory).collect();
        Self { memories, owned, has_borrowed }
    }

    pub fn can_be_queued(&self) -> bool {
        !self.has_borrowed
    }

    /// Queues `work`, which gets the memories, or the failure that has spoilt an input.
    pub fn enqueue(
        self,
        stream: &CpuStream,
        tail: &mut Tail,
        work: impl FnOnce(Result<Vec<Memory<'_>>>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        assert!(self.can_be_queued());
        let (blocks, operations, owned) = (self.distinct_blocks(), self.memories.len(), self.owned);
        let job = move || {
            let memories = std::iter::repeat_with(Memory::default).take(operations).collect();
            // SAFETY: this runs at the ticket that is on all blocks' tails.
            unsafe { run_on(&owned, memories, work) }
        };
        with_tails(&blocks, tail, |tails| stream.enqueue(tails, job))
    }

    /// As `enqueue`, but waits for the turn and runs `work` on the caller's thread.
    #[inline]
    pub fn run_here(
        self,
        stream: &CpuStream,
        mut tail: impl DerefMut<Target: AsMut<Tail>>,
        work: impl FnOnce(Result<Vec<Memory<'_>>>) -> Result<()>,
    ) -> Result<()> {
        let mut dependencies = Dependencies::new();
        let ticket = with_tails(&self.distinct_blocks(), tail.as_mut(), |tails| {
            stream.reserve(tails, &mut dependencies)
        });
        drop(tail);
        let _turn = stream.await_turn(ticket, &mut dependencies)?;
        // SAFETY: the turn is on all blocks' tails, has come, and lasts until this returns.
        unsafe { run_on(&self.owned, self.memories, work) }
    }

    /// In the order of their addresses, in which all callers lock them.
    #[inline]
    fn distinct_blocks(&self) -> Vec<Arc<Block>> {
        if self.owned.is_empty() {
            return Vec::new();
        }
        let mut blocks: Vec<_> = self.owned.iter().map(|owned| owned.block.clone()).collect();
        blocks.sort_unstable_by_key(Arc::as_ptr);
        blocks.dedup_by_key(|block| Arc::as_ptr(block));
        blocks
    }
}

/// # Safety
///
/// It is this work's turn on all blocks, and the targets' came from a `&mut Storage`.
#[inline]
unsafe fn run_on<'a>(
    owned: &'a [Use],
    mut memories: Vec<Memory<'a>>,
    work: impl FnOnce(Result<Vec<Memory<'_>>>) -> Result<()>,
) -> Result<()> {
    let inputs =
        owned.iter().filter(|owned| owned.is_read).try_for_each(|owned| owned.block.soundness());
    for Use { operation, block, is_target, .. } in owned {
        // SAFETY: the caller's promise.
        unsafe {
            if *is_target {
                memories[*operation].1 = block.bytes_mut();
            } else {
                memories[*operation].0 = Some(block.bytes());
            }
        }
    }
    let outcome = work(inputs.map(|()| memories));
    owned
        .iter()
        .filter(|owned| owned.is_target)
        .fold(outcome, |outcome, owned| owned.block.written(outcome))
}

#[inline]
fn with_tails<R>(
    blocks: &[Arc<Block>],
    other: &mut Tail,
    issue: impl FnOnce(&mut Tails<'_>) -> R,
) -> R {
    if blocks.is_empty() {
        return issue(&mut [Some(other)]);
    }
    let mut locked: Vec<_> = blocks.iter().map(|block| lock(&block.tail)).collect();
    issue(
        &mut locked
            .iter_mut()
            .map(|tail| Some(&mut **tail))
            .chain([Some(other)])
            .collect::<Vec<_>>(),
    )
}
