//! Pipelined flat-tree broadcast: the root writes the data once, and each peer reads it once.
//!
//! A small message goes inline. A larger one goes in *pieces* through the root's staging buffer,
//! used as a ring: the root *writes* a piece, and the others *read* it while it writes the next.
//! Only the root needs a staging buffer.

use std::iter::once;
use std::ops::Range;
use std::time::Instant;

use super::cache_route::CacheRoute;
use super::parts::{BlockBuffers, Shape};
use super::registered;
use super::transfer::{self, LocalAlgorithm};
use crate::team::Session;
use crate::transport::shm::Region;
use crate::types::{LocalRank, Result};

#[inline]
pub(in crate::backend::host) fn run(
    session: &mut Session<'_>,
    root: LocalRank,
    data: &mut [u8],
) -> Result<()> {
    if session.channel().size() == 1 {
        return Ok(());
    }
    let bytes = data.len();
    transfer::run(session, Broadcast { root, data }, bytes)
}

struct Broadcast<'a> {
    root: LocalRank,
    data: &'a mut [u8],
}

/// The same as a block exchange, and whether this rank is the root.
struct FromRoot<'b, 'a>(&'b mut Broadcast<'a>, bool);

impl BlockBuffers for FromRoot<'_, '_> {
    fn part_for(&self, _: LocalRank) -> &[u8] {
        self.0.data
    }

    fn take_from_others<'r>(
        &mut self,
        piece: Range<usize>,
        from: &dyn Fn(LocalRank) -> Region<'r>,
    ) {
        if !self.1 {
            from(self.0.root).read(&mut self.0.data[piece]);
        }
    }
}

// The progress values interleave, so that the rank that holds the others up has the lowest.
fn written(piece: usize) -> usize {
    2 * piece + 1
}

fn read(piece: usize) -> usize {
    2 * piece + 2
}

impl LocalAlgorithm for Broadcast<'_> {
    #[inline]
    fn inline(&mut self, session: &mut Session<'_>, range: Range<usize>) -> Result<()> {
        let (root, data) = (self.root, &mut self.data[range]);
        let is_root = session.channel().own() == root;
        if is_root {
            session.write_inline(data);
        }
        session.exchange_expecting(|member| if member == root { data.len() } else { 0 })?;
        if !is_root {
            session.incoming(root).read(data);
        }
        Ok(())
    }

    fn in_place(&mut self, session: &mut Session<'_>) -> Result<bool> {
        let shape = Shape { has_one_part: true, ..Shape::scatter(self.root, self.data.len()) };
        let is_root = session.channel().own() == self.root;
        registered::block_exchange(session, shape, &mut FromRoot(self, is_root))
    }

    fn staged(&mut self, session: &mut Session<'_>, start: usize) -> Result<bool> {
        let staging_bytes = session.channel().staging_bytes();
        if staging_bytes == 0 {
            return Ok(false);
        }
        let data = &mut self.data[start..];
        let piece_bytes = session.channel().chunks().piece_for(data.len()).min(staging_bytes / 2);
        let pipeline = Pipeline { piece_bytes, places: staging_bytes / piece_bytes };

        let is_root = session.channel().own() == self.root;
        let moved = if is_root {
            pipeline.send(session, data)?
        } else {
            pipeline.receive(session, self.root, data)?
        };
        if moved {
            session.finish_progress(read(data.len().div_ceil(piece_bytes) - 1));
        }
        Ok(moved)
    }
}

struct Pipeline {
    piece_bytes: usize,
    places: usize,
}

impl Pipeline {
    fn offset(&self, piece: usize) -> usize {
        piece % self.places * self.piece_bytes
    }

    fn send(&self, session: &mut Session<'_>, data: &[u8]) -> Result<bool> {
        let stage = session.offer_staging();
        if let Some(stage) = stage {
            stage.prepare::<true>(data.len());
            stage.write(&data[..data.len().min(self.piece_bytes)]);
        }
        session.exchange()?;
        let Some(stage) = stage else { return Ok(false) };

        let (readers, pieces) = (session.channel().peers(), data.chunks(self.piece_bytes));
        let (last, mut route) = (pieces.len() - 1, CacheRoute::default());
        for (piece, bytes) in pieces.enumerate().skip(1) {
            if let Some(in_its_place) = piece.checked_sub(self.places) {
                session.await_progress(readers.clone(), read(in_its_place))?;
            }
            let place = stage.at(self.offset(piece));
            if data.len() >= session.channel().chunks().huge_bytes
                && route.goes_past_cache(piece, Instant::now)
            {
                place.write_past_cache(bytes);
            } else {
                place.write(bytes);
            }
            session.publish(written(piece));
        }
        // The staging buffer is only borrowed for this operation.
        session.await_progress(readers, read(last)).map(|()| true)
    }

    fn receive(&self, session: &mut Session<'_>, root: LocalRank, data: &mut [u8]) -> Result<bool> {
        session.exchange()?;
        let Some(stage) = session.staging_of(root) else { return Ok(false) };
        let is_huge = data.len() >= session.channel().chunks().huge_bytes;
        for (piece, bytes) in data.chunks_mut(self.piece_bytes).enumerate() {
            if piece > 0 {
                session.await_progress(once(root), written(piece))?;
            }
            let place = stage.at(self.offset(piece));
            place.prepare::<false>(bytes.len());
            if is_huge {
                place.read_past_cache(bytes);
            } else {
                place.read(bytes);
            }
            session.publish(read(piece));
        }
        Ok(true)
    }
}
