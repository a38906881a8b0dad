//! Pipelined flat-tree broadcast: the root writes the data once, and each peer reads it once.
//!
//! A small message goes inline. A larger one goes in *pieces* through the root's staging buffer,
//! used as a ring: the root *writes* a piece, and the others *read* it while it writes the next.
//! Only the root needs a staging buffer.

use std::iter::once;
use std::ops::Range;
use std::time::Instant;

use super::route::Route;
use super::transfer::{self, Transfer};
use crate::team::Session;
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

// The progress values interleave, so that the rank that holds the others up has the lowest.
fn written(piece: usize) -> usize {
    2 * piece + 1
}

fn read(piece: usize) -> usize {
    2 * piece + 2
}

impl Transfer for Broadcast<'_> {
    #[inline]
    fn by_letter(&mut self, session: &mut Session<'_>, range: Range<usize>) -> Result<()> {
        let (root, data) = (self.root, &mut self.data[range]);
        let is_root = session.channel().own() == root;
        if is_root {
            session.enclose(data);
        }
        session.exchange_expecting(|member| if member == root { data.len() } else { 0 })?;
        if !is_root {
            session.incoming(root).read(data);
        }
        Ok(())
    }

    fn by_lanes(&mut self, session: &mut Session<'_>, start: usize) -> Result<bool> {
        let lane_bytes = session.channel().lane_bytes();
        if lane_bytes == 0 {
            return Ok(false);
        }
        let data = &mut self.data[start..];
        let piece_bytes = session.channel().chunks().piece_for(data.len()).min(lane_bytes / 2);
        let ring = Ring { piece_bytes, places: lane_bytes / piece_bytes };

        let is_root = session.channel().own() == self.root;
        let moved = if is_root {
            ring.send(session, data)?
        } else {
            ring.receive(session, self.root, data)?
        };
        if moved {
            session.finish_marks(read(data.len().div_ceil(piece_bytes) - 1));
        }
        Ok(moved)
    }
}

struct Ring {
    piece_bytes: usize,
    places: usize,
}

impl Ring {
    fn offset(&self, piece: usize) -> usize {
        piece % self.places * self.piece_bytes
    }

    fn send(&self, session: &mut Session<'_>, data: &[u8]) -> Result<bool> {
        let lane = session.offer_lane();
        if let Some(lane) = lane {
            lane.prepare::<true>(data.len());
            lane.write(&data[..data.len().min(self.piece_bytes)]);
        }
        session.exchange()?;
        let Some(lane) = lane else { return Ok(false) };

        let (readers, pieces) = (session.channel().peers(), data.chunks(self.piece_bytes));
        let (last, mut route) = (pieces.len() - 1, Route::default());
        for (piece, bytes) in pieces.enumerate().skip(1) {
            if let Some(in_its_place) = piece.checked_sub(self.places) {
                session.await_mark(readers.clone(), read(in_its_place))?;
            }
            let place = lane.at(self.offset(piece));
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
        session.await_mark(readers, read(last)).map(|()| true)
    }

    fn receive(&self, session: &mut Session<'_>, root: LocalRank, data: &mut [u8]) -> Result<bool> {
        session.exchange()?;
        let Some(lane) = session.lane_of(root) else { return Ok(false) };
        let is_huge = data.len() >= session.channel().chunks().huge_bytes;
        for (piece, bytes) in data.chunks_mut(self.piece_bytes).enumerate() {
            if piece > 0 {
                session.await_mark(once(root), written(piece))?;
            }
            let place = lane.at(self.offset(piece));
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
