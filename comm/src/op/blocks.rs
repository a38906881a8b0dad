//! The ranks' shares of a buffer, and which go to and come from each.

use std::ops::Range;

use super::Counts;
use super::data::Data;
use crate::types::ElementType;

/// How a buffer is cut into one *block* for each rank, in rank order.
pub(crate) enum Blocks<'a> {
    /// The bytes in each block.
    Even(usize),
    /// One rank has all the bytes, and the others none.
    Only { rank: usize, bytes: usize },
    /// A few counts, which are summed when needed, and the bytes in an element.
    Few(&'a [usize], usize),
    /// Where each block starts, and where the last ends.
    Many(Vec<usize>),
}

impl<'a> Blocks<'a> {
    #[inline]
    pub fn of(counts: &'a [usize], element_bytes: usize) -> Self {
        if counts.len() <= 32 {
            return Self::Few(counts, element_bytes);
        }
        let ends = counts.iter().scan(0, |end, count| {
            *end += count * element_bytes;
            Some(*end)
        });
        Self::Many(std::iter::once(0).chain(ends).collect())
    }

    /// The bytes of `rank`'s block.
    #[inline(always)]
    pub fn at(&self, rank: usize) -> Range<usize> {
        match self {
            Self::Even(bytes) => rank * bytes..(rank + 1) * bytes,
            Self::Only { rank: only, bytes } => 0..if rank == *only { *bytes } else { 0 },
            Self::Few(counts, element_bytes) => {
                let before: usize = counts[..rank].iter().sum();
                before * element_bytes..(before + counts[rank]) * element_bytes
            }
            Self::Many(edges) => edges[rank]..edges[rank + 1],
        }
    }
}

/// A collective that amounts to a message each way between every two ranks, some of them empty.
pub(crate) struct Pairwise<'a> {
    pub element: ElementType,
    /// The blocks of this rank's source, by receiver.
    pub sent: Blocks<'a>,
    /// The blocks of its target, by sender.
    pub received: Blocks<'a>,
}

impl<'a> Pairwise<'a> {
    #[inline]
    pub fn alltoall(block: Data) -> Self {
        let (sent, received) = (Blocks::Even(block.bytes()), Blocks::Even(block.bytes()));
        Self { element: block.element, sent, received }
    }

    #[inline]
    pub fn alltoallv(element: ElementType, counts: Counts<'a>) -> Self {
        let [sent, received] = counts.map(|counts| Blocks::of(counts, element.bytes()));
        Self { element, sent, received }
    }

    #[inline]
    pub fn gather(block: Data, root: usize, own: usize) -> Self {
        let sent = Blocks::Only { rank: root, bytes: block.bytes() };
        let received = Blocks::Even(if own == root { block.bytes() } else { 0 });
        Self { element: block.element, sent, received }
    }

    #[inline]
    pub fn scatter(block: Data, root: usize, own: usize) -> Self {
        let Self { element, sent, received } = Self::gather(block, root, own);
        Self { element, sent: received, received: sent }
    }
}
