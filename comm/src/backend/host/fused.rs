//! Allreduce fusion: several buffers are treated as one message, without being packed together.

use std::ops::Range;

use crate::device::host::Memory;

/// What an allreduce works on.
pub(super) trait Operand {
    fn len(&self) -> usize;

    /// The message, if it is one buffer on all ranks.
    fn whole(&mut self) -> Option<Memory<'_>>;

    /// Visits each contiguous run of bytes in `range`, with its offset from the range's start.
    fn visit(&mut self, range: Range<usize>, visit: impl FnMut(usize, Memory<'_>));
}

impl Operand for Memory<'_> {
    #[inline]
    fn len(&self) -> usize {
        self.1.len()
    }

    fn whole(&mut self) -> Option<Memory<'_>> {
        Some((self.0, self.1))
    }

    #[inline(always)]
    fn visit(&mut self, range: Range<usize>, mut visit: impl FnMut(usize, Memory<'_>)) {
        visit(0, (self.0.map(|source| &source[range.clone()]), &mut self.1[range]));
    }
}

/// Each buffer with the offset at which it ends.
pub(super) struct Fused<'a>(Vec<(usize, Memory<'a>)>);

impl<'a> Fused<'a> {
    pub fn with_capacity(buffers: usize) -> Self {
        Self(Vec::with_capacity(buffers))
    }

    #[inline]
    pub fn push(&mut self, memory: Memory<'a>) {
        self.0.push((self.len() + memory.1.len(), memory));
    }
}

impl Operand for Fused<'_> {
    #[inline]
    fn len(&self) -> usize {
        self.0.last().map_or(0, |(end, _)| *end)
    }

    fn whole(&mut self) -> Option<Memory<'_>> {
        if let [(_, only)] = &mut self.0[..] { only.whole() } else { None }
    }

    #[inline]
    fn visit(&mut self, range: Range<usize>, mut visit: impl FnMut(usize, Memory<'_>)) {
        let first = self.0.partition_point(|(end, _)| *end <= range.start);
        for (end, memory) in &mut self.0[first..] {
            let start = *end - memory.1.len();
            if start >= range.end {
                return;
            }
            let from = start.max(range.start);
            memory.visit(from - start..range.end.min(*end) - start, |_, stretch| {
                visit(from - range.start, stretch)
            });
        }
    }
}
