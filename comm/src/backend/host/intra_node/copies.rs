//! Direct (linear) allgather, alltoall, gather and scatter. Each block is written to shared memory
//! once, and read once by each rank that needs it: a rank reads at most p-1 blocks among p ranks.

use std::ops::Range;

use leancomm_kernels::copy_slice;

use super::block_exchange;
use super::parts::{BlockBuffers, Shape, within};
use crate::op::Pairwise;
use crate::team::Session;
use crate::transport::shm::Region;
use crate::types::{LocalRank, Result};

/// `place_of` says where each member's block goes in `target`.
#[inline(always)]
pub(in crate::backend::host) fn allgather(
    session: &mut Session<'_>,
    source: &[u8],
    target: &mut [u8],
    place_of: impl Fn(LocalRank) -> Range<usize>,
) -> Result<()> {
    let longest =
        session.channel().members().map(|member| place_of(member).len()).max().unwrap_or(0);
    let shape = Shape { has_one_part: true, ..Shape::alltoall(longest) };
    run(session, shape, (source, |_| 0..source.len()), (target, place_of))
}

/// As `allgather`, with blocks of one length, which keeps the short path free of searches.
#[inline(always)]
pub(super) fn allgather_even(
    session: &mut Session<'_>,
    source: &[u8],
    target: &mut [u8],
) -> Result<()> {
    let bytes = source.len();
    let shape = Shape { has_one_part: true, ..Shape::alltoall(bytes) };
    run(session, shape, (source, move |_| 0..bytes), (target, even_blocks(bytes)))
}

/// As `allgather`, with blocks of `bytes`, of which this rank's is in its place already.
#[inline(always)]
pub(in crate::backend::host) fn allgather_in_place(
    session: &mut Session<'_>,
    bytes: usize,
    target: &mut [u8],
    place_of: impl Fn(LocalRank) -> Range<usize>,
) -> Result<()> {
    let shape = Shape { has_one_part: true, ..Shape::alltoall(bytes) };
    let copies = Copies::new(session, shape, (&[], |_| 0..0), (target, place_of));
    block_exchange::run(session, shape, InPlace(copies))
}

/// As `pairwise`, with blocks of `bytes` between all members.
#[inline(always)]
pub(super) fn alltoall(
    session: &mut Session<'_>,
    bytes: usize,
    source: &[u8],
    target: &mut [u8],
) -> Result<()> {
    run(session, Shape::alltoall(bytes), (source, even_blocks(bytes)), (target, even_blocks(bytes)))
}

#[inline(always)]
fn even_blocks(bytes: usize) -> impl Fn(LocalRank) -> Range<usize> {
    move |member| member.0 * bytes..(member.0 + 1) * bytes
}

/// Alltoall, gather and scatter, whose blocks go from one writer to one reader each.
#[inline(always)]
pub(in crate::backend::host) fn pairwise(
    session: &mut Session<'_>,
    shape: Shape,
    Pairwise { sent, received, .. }: &Pairwise<'_>,
    source: &[u8],
    target: &mut [u8],
) -> Result<()> {
    run(
        session,
        shape,
        (source, |member| sent.at(member.0)),
        (target, |member| received.at(member.0)),
    )
}

/// As `pairwise`, where each member knows only the lengths of its own blocks.
#[inline(always)]
pub(super) fn alltoallv(
    session: &mut Session<'_>,
    Pairwise { sent, received, .. }: &Pairwise<'_>,
    source: &[u8],
    target: &mut [u8],
) -> Result<()> {
    let longest =
        session.channel().members().map(|member| sent.at(member.0).len()).max().unwrap_or(0);
    let shape = Shape::alltoall(longest);
    let source = (source, |member: LocalRank| sent.at(member.0));
    let target = (target, |member: LocalRank| received.at(member.0));
    block_exchange::run_uneven(session, shape, &mut Copies::new(session, shape, source, target))
}

#[inline(always)]
fn run(
    session: &mut Session<'_>,
    shape: Shape,
    source: (&[u8], impl Fn(LocalRank) -> Range<usize>),
    target: (&mut [u8], impl Fn(LocalRank) -> Range<usize>),
) -> Result<()> {
    block_exchange::run(session, shape, Copies::new(session, shape, source, target))
}

struct Copies<'a, P, Q> {
    own: LocalRank,
    huge_bytes: usize,
    writers: Range<usize>,
    source: &'a [u8],
    part_for: P,
    target: &'a mut [u8],
    place_of: Q,
}

impl<'a, P, Q> Copies<'a, P, Q> {
    /// Counts the target twice, because its sources pass through the cache too.
    #[inline(always)]
    fn is_huge(&self) -> bool {
        2 * self.target.len() >= self.huge_bytes
    }

    #[inline(always)]
    fn new(
        session: &Session<'_>,
        shape: Shape,
        (source, part_for): (&'a [u8], P),
        (target, place_of): (&'a mut [u8], Q),
    ) -> Self {
        let writers =
            shape.writer.map_or(0..session.channel().size(), |writer| writer.0..writer.0 + 1);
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

impl<P: Fn(LocalRank) -> Range<usize>, Q: Fn(LocalRank) -> Range<usize>> BlockBuffers
    for Copies<'_, P, Q>
{
    #[inline(always)]
    fn part_for(&self, reader: LocalRank) -> &[u8] {
        &self.source[(self.part_for)(reader)]
    }

    #[inline(always)]
    fn take_from_others<'r>(
        &mut self,
        piece: Range<usize>,
        from: &dyn Fn(LocalRank) -> Region<'r>,
    ) {
        let is_huge = self.is_huge();
        for writer in self.writers.clone().map(LocalRank).filter(|&writer| writer != self.own) {
            let block = &mut self.target[(self.place_of)(writer)];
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
        if self.writers.contains(&self.own.0) {
            let (is_huge, block) = (self.is_huge(), &mut self.target[(self.place_of)(self.own)]);
            let piece = within(&piece, block.len());
            copy_slice(
                &self.source[(self.part_for)(self.own)][piece.clone()],
                &mut block[piece],
                is_huge,
            );
        }
    }
}

/// Copies whose source is this rank's own block of the target.
struct InPlace<'a, P, Q>(Copies<'a, P, Q>);

impl<P: Fn(LocalRank) -> Range<usize>, Q: Fn(LocalRank) -> Range<usize>> BlockBuffers
    for InPlace<'_, P, Q>
{
    #[inline(always)]
    fn part_for(&self, _: LocalRank) -> &[u8] {
        &self.0.target[(self.0.place_of)(self.0.own)]
    }

    #[inline(always)]
    fn take_from_others<'r>(
        &mut self,
        piece: Range<usize>,
        from: &dyn Fn(LocalRank) -> Region<'r>,
    ) {
        self.0.take_from_others(piece, from);
    }
}
