//! The bytes of an owned buffer that a call or a slice covers.

use std::ops::{Bound, Range, RangeBounds};

use crate::types::{EVERYWHERE, Error, Result};

#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub start: usize,
    pub end: usize,
    /// It is the buffer itself, and not a slice, however long.
    pub is_whole: bool,
}

impl Span {
    #[inline]
    pub fn whole(bytes: usize) -> Self {
        Self { start: 0, end: bytes, is_whole: true }
    }

    #[inline]
    pub fn len(self) -> usize {
        self.end - self.start
    }

    /// The offsets at which to look up. An empty buffer has an order and a poison too.
    #[inline]
    pub fn to_read(self) -> Range<usize> {
        self.start..self.end.max(self.is_whole.into())
    }

    /// The offsets at which to record.
    #[inline]
    pub fn to_write(self) -> Range<usize> {
        if self.is_whole { EVERYWHERE } else { self.start..self.end }
    }

    /// The slice that has this `range` of the span's elements.
    pub fn slice<T>(self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.elements(range.start_bound().cloned(), range.end_bound().cloned(), size_of::<T>())
    }

    pub fn split_at<T>(self, mid: usize) -> Result<(Self, Self)> {
        Ok((self.slice::<T>(..mid)?, self.slice::<T>(mid..)?))
    }

    fn elements(self, start: Bound<usize>, end: Bound<usize>, unit: usize) -> Result<Self> {
        let len = self.len() / unit;
        let start = match start {
            Bound::Included(start) => start as u128,
            Bound::Excluded(before) => before as u128 + 1,
            Bound::Unbounded => 0,
        };
        let end = match end {
            Bound::Included(last) => last as u128 + 1,
            Bound::Excluded(end) => end as u128,
            Bound::Unbounded => len as u128,
        };
        if start > end || end > len as u128 {
            let message = format!("the range {start}..{end} does not lie within {len} elements");
            return Err(Error::invalid(message));
        }
        let [start, end] = [start, end].map(|index| self.start + index as usize * unit);
        Ok(Self { start, end, is_whole: false })
    }
}
