//! The ranks' shares of a buffer.

use std::ops::Range;

/// How a buffer is cut into one *block* for each rank, in rank order.
pub(crate) enum Blocks<'a> {
    /// The bytes in each.
    Even(usize),
    /// A few counts, which are summed when needed, and the bytes in an element.
    Few(&'a [usize], usize),
    /// Where each starts, and where the last ends.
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
    #[inline]
    pub fn at(&self, rank: usize) -> Range<usize> {
        match self {
            Self::Even(bytes) => rank * bytes..(rank + 1) * bytes,
            Self::Few(counts, element_bytes) => {
                let before: usize = counts[..rank].iter().sum();
                before * element_bytes..(before + counts[rank]) * element_bytes
            }
            Self::Many(edges) => edges[rank]..edges[rank + 1],
        }
    }
}
