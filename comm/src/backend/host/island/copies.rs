//! The collectives that only move blocks: allgather, alltoall, gather and scatter.

use std::ops::Range;

use super::deal::{self, Hand, Shape, within};
use crate::kernel::copy_slice;
use crate::link::shm::{Region, Session};
use crate::op::Blocks;
use crate::vocabulary::Result;

/// Where each member's block lies in a buffer. One type for all, so that the long paths of the
/// exchange are compiled once.
#[derive(Clone, Copy)]
pub(in crate::backend::host) enum Places<'a> {
    /// With a stride of 0, all have the same.
    Strided {
        stride: usize,
        bytes: usize,
    },
    Blocks(&'a Blocks<'a>),
    Other(&'a dyn Fn(usize) -> Range<usize>),
}

impl Places<'_> {
    #[inline(always)]
    pub fn even(bytes: usize) -> Self {
        Self::Strided { stride: bytes, bytes }
    }

    #[inline(always)]
    fn shared(bytes: usize) -> Self {
        Self::Strided { stride: 0, bytes }
    }

    #[inline(always)]
    fn of(self, member: usize) -> Range<usize> {
        match self {
            Self::Strided { stride, bytes } => member * stride..member * stride + bytes,
            Self::Blocks(blocks) => blocks.at(member),
            Self::Other(place_of) => place_of(member),
        }
    }
}

/// `place_of` says where each member's block goes in `target`.
#[inline(always)]
pub(in crate::backend::host) fn allgather(
    session: &mut Session<'_>,
    source: &[u8],
    target: &mut [u8],
    place_of: Places<'_>,
) -> Result<()> {
    let longest =
        (0..session.channel().size()).map(|member| place_of.of(member).len()).max().unwrap_or(0);
    let shape = Shape { writer: None, reader: None, has_one_part: true, longest };
    run(session, shape, (source, Places::shared(source.len())), (target, place_of))
}

#[inline(always)]
pub(super) fn alltoall(
    session: &mut Session<'_>,
    source: &[u8],
    target: &mut [u8],
    bytes: usize,
) -> Result<()> {
    let block = Places::even(bytes);
    let shape = Shape { writer: None, reader: None, has_one_part: false, longest: bytes };
    run(session, shape, (source, block), (target, block))
}

#[inline(always)]
pub(super) fn alltoallv(
    session: &mut Session<'_>,
    (source, sent): (&[u8], &Blocks<'_>),
    (target, received): (&mut [u8], &Blocks<'_>),
) -> Result<()> {
    let longest =
        (0..session.channel().size()).map(|member| sent.at(member).len()).max().unwrap_or(0);
    let shape = Shape { writer: None, reader: None, has_one_part: false, longest };
    let copies = Copies::new(
        session,
        shape,
        (source, Places::Blocks(sent)),
        (target, Places::Blocks(received)),
    );
    deal::run_uneven(session, shape, copies)
}

#[inline(always)]
pub(super) fn gather(
    session: &mut Session<'_>,
    root: usize,
    source: &[u8],
    target: &mut [u8],
) -> Result<()> {
    let bytes = source.len();
    let shape = Shape { writer: None, reader: Some(root), has_one_part: true, longest: bytes };
    run(session, shape, (source, Places::shared(bytes)), (target, Places::even(bytes)))
}

/// `source` counts only on the root. No block is longer than `longest`.
#[inline(always)]
pub(in crate::backend::host) fn scatter(
    session: &mut Session<'_>,
    root: usize,
    source: (&[u8], Places<'_>),
    target: &mut [u8],
    longest: usize,
) -> Result<()> {
    let (shape, whole) = (
        Shape { writer: Some(root), reader: None, has_one_part: false, longest },
        Places::shared(target.len()),
    );
    run(session, shape, source, (target, whole))
}

#[inline(always)]
fn run(
    session: &mut Session<'_>,
    shape: Shape,
    source: (&[u8], Places<'_>),
    target: (&mut [u8], Places<'_>),
) -> Result<()> {
    deal::run(session, shape, Copies::new(session, shape, source, target))
}

struct Copies<'a> {
    own: usize,
    huge_bytes: usize,
    writers: Range<usize>,
    source: &'a [u8],
    part_for: Places<'a>,
    target: &'a mut [u8],
    place_of: Places<'a>,
}

impl<'a> Copies<'a> {
    /// The sources of all these bytes pass through the cache too.
    #[inline(always)]
    fn is_huge(&self) -> bool {
        2 * self.target.len() >= self.huge_bytes
    }

    #[inline(always)]
    fn new(
        session: &Session<'_>,
        shape: Shape,
        (source, part_for): (&'a [u8], Places<'a>),
        (target, place_of): (&'a mut [u8], Places<'a>),
    ) -> Self {
        let writers = shape.writer.map_or(0..session.channel().size(), |writer| writer..writer + 1);
        Self {
            own: session.channel().own(),
            huge_bytes: session.channel().chunks().huge_bytes,
            writers,
            source,
            part_for,
            target,
            place_of,
        }
    }
}

impl Hand for Copies<'_> {
    #[inline(always)]
    fn part_for(&self, reader: usize) -> &[u8] {
        &self.source[self.part_for.of(reader)]
    }

    #[inline(always)]
    fn take_from_others<'r>(&mut self, piece: Range<usize>, from: impl Fn(usize) -> Region<'r>) {
        let is_huge = self.is_huge();
        for writer in self.writers.clone().filter(|&writer| writer != self.own) {
            let block = &mut self.target[self.place_of.of(writer)];
            let piece = within(&piece, block.len());
            if is_huge {
                from(writer).read_past_cache(&mut block[piece])
            } else {
                from(writer).read(&mut block[piece])
            }
        }
    }

    #[inline(always)]
    fn take_own(&mut self, piece: Range<usize>) {
        if self.writers.contains(&self.own) {
            let (is_huge, block) = (self.is_huge(), &mut self.target[self.place_of.of(self.own)]);
            let piece = within(&piece, block.len());
            copy_slice(
                &self.source[self.part_for.of(self.own)][piece.clone()],
                &mut block[piece],
                is_huge,
            );
        }
    }
}
