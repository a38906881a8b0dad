//! Direct (linear) reduce and reduce-scatter. A rank that gets a result reads the others' data and
//! reduces it in rank order, so no byte travels twice. For a result of n bytes among p ranks, it
//! reads (p-1)n bytes from its peers.

use std::ops::Range;

use leancomm_kernels::Kernel;

use super::block_exchange;
use super::parts::{BlockBuffers, Shape};
use crate::device::host::Memory;
use crate::team::Session;
use crate::transport::shm::{Reducer, Region};
use crate::types::{LocalRank, Result};

/// The root works in place, on its target. The others have a source.
#[inline(always)]
pub(in crate::backend::host) fn reduce(
    session: &mut Session<'_>,
    reducer: &mut Reducer,
    kernel: Kernel,
    root: LocalRank,
    (source, target): Memory<'_>,
) -> Result<()> {
    if session.channel().size() == 1 {
        return Ok(());
    }
    let longest = source.map_or(target.len(), <[u8]>::len);
    let shape = Shape::gather(root, longest);
    block_exchange::run(
        session,
        shape,
        Reductions { reducer, kernel, own: root, source, stride: 0, longest, target },
    )
}

#[inline(always)]
pub(super) fn reduce_scatter(
    session: &mut Session<'_>,
    reducer: &mut Reducer,
    kernel: Kernel,
    source: &[u8],
    target: &mut [u8],
) -> Result<()> {
    if session.channel().size() == 1 {
        target.copy_from_slice(source);
        return Ok(());
    }
    let (own, longest) = (session.channel().own(), target.len());
    let shape = Shape::alltoall(longest);
    block_exchange::run(
        session,
        shape,
        Reductions { reducer, kernel, own, source: Some(source), stride: longest, longest, target },
    )
}

/// As `reduce_scatter`, where this rank's block of `bytes` takes the result.
#[inline(always)]
pub(super) fn reduce_scatter_in_place(
    session: &mut Session<'_>,
    reducer: &mut Reducer,
    kernel: Kernel,
    bytes: usize,
    blocks: &mut [u8],
) -> Result<()> {
    if session.channel().size() == 1 {
        return Ok(());
    }
    let own = session.channel().own().0 * bytes;
    block_exchange::run(
        session,
        Shape::alltoall(bytes),
        OwnBlock { reducer, kernel, own, bytes, blocks },
    )
}

struct OwnBlock<'a> {
    reducer: &'a mut Reducer,
    kernel: Kernel,
    /// Where this rank's block starts.
    own: usize,
    bytes: usize,
    blocks: &'a mut [u8],
}

impl BlockBuffers for OwnBlock<'_> {
    #[inline(always)]
    fn part_for(&self, reader: LocalRank) -> &[u8] {
        &self.blocks[reader.0 * self.bytes..][..self.bytes]
    }

    #[inline(always)]
    fn take_from_others<'r>(
        &mut self,
        piece: Range<usize>,
        from: &dyn Fn(LocalRank) -> Region<'r>,
    ) {
        self.reducer.reduce(self.kernel, (None, &mut self.blocks[self.own..][piece]), from, false);
    }
}

struct Reductions<'a> {
    reducer: &'a mut Reducer,
    kernel: Kernel,
    own: LocalRank,
    source: Option<&'a [u8]>,
    /// The distance between the parts in `source`.
    stride: usize,
    longest: usize,
    target: &'a mut [u8],
}

impl BlockBuffers for Reductions<'_> {
    #[inline(always)]
    fn part_for(&self, reader: LocalRank) -> &[u8] {
        self.source.map_or(&[], |source| &source[reader.0 * self.stride..][..self.longest])
    }

    #[inline(always)]
    fn take_from_others<'r>(
        &mut self,
        piece: Range<usize>,
        from: &dyn Fn(LocalRank) -> Region<'r>,
    ) {
        let own = self.source.map(|source| &source[self.own.0 * self.stride..][piece.clone()]);
        self.reducer.reduce(self.kernel, (own, &mut self.target[piece]), from, false);
    }
}
