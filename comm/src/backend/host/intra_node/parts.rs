//! What a block exchange moves: *writers* have *parts* for *readers*.

use std::ops::Range;

use crate::transport::shm::Region;
use crate::types::LocalRank;

/// Who writes to whom. It is the same on all members.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    /// `None` stands for all members.
    pub writer: Option<LocalRank>,
    pub reader: Option<LocalRank>,
    pub has_one_part: bool,
    /// The bytes in the longest part.
    pub longest: usize,
}

impl Shape {
    #[inline]
    pub fn alltoall(longest: usize) -> Self {
        Self { writer: None, reader: None, has_one_part: false, longest }
    }

    #[inline]
    pub fn gather(root: LocalRank, longest: usize) -> Self {
        Self { reader: Some(root), has_one_part: true, ..Self::alltoall(longest) }
    }

    #[inline]
    pub fn scatter(root: LocalRank, longest: usize) -> Self {
        Self { writer: Some(root), ..Self::alltoall(longest) }
    }
}

/// One rank's buffers.
pub(super) trait BlockBuffers {
    /// On a writer: its part for `reader`.
    fn part_for(&self, reader: LocalRank) -> &[u8];

    /// On a reader: takes a piece from each other writer.
    fn take_from_others<'r>(&mut self, piece: Range<usize>, from: &dyn Fn(LocalRank) -> Region<'r>);

    /// On a reader: takes a piece of its own part, if any, unless `take_from_others` has done so.
    fn take_own(&mut self, _piece: Range<usize>) {}

    #[inline(always)]
    fn take<'r>(&mut self, piece: Range<usize>, from: &dyn Fn(LocalRank) -> Region<'r>) {
        self.take_from_others(piece.clone(), from);
        self.take_own(piece);
    }
}

/// `piece`, clipped to a part of `len` bytes.
#[inline(always)]
pub(super) fn within(piece: &Range<usize>, len: usize) -> Range<usize> {
    piece.start.min(len)..piece.end.min(len)
}
