//! A ring buffer in each direction between two ranks of a node.
//!
//! A rank's ring to a peer lies in its own segment, and has memory from its first use on. Each
//! write is a *record*: a *cell* of one cache line, plus the bytes that do not fit there (its
//! *bulk*), in the ring's bulk area or in a ping-pong buffer. So a small message takes one trip
//! between the cores.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::host::Host;
use super::layout::{CELL_BYTES, CELLS, RingHead};
use super::region::Region;
use super::shuttle::{Berth, Shuttles};
use crate::os::Counter;
use crate::types::{Result, SegmentIndex};
use leancomm_kernels::LINE;

/// A cell starts with 3 bytes for its bulk's length and ping-pong position, and 1 byte for the
/// length of its own data.
const LENGTHS: usize = 4;

/// How far one side has come.
#[derive(Clone, Copy)]
struct Position {
    cells: u64,
    bulk: u64,
}

impl Position {
    const START: Self =
        Self { cells: Counter::ORIGIN, bulk: Counter::ORIGIN.wrapping_mul(LINE as u64) };

    /// The cells and the bytes of bulk since `earlier`.
    #[inline(always)]
    fn since(self, earlier: Self) -> (usize, usize) {
        (
            self.cells.wrapping_sub(earlier.cells) as usize,
            self.bulk.wrapping_sub(earlier.bulk) as usize,
        )
    }
}

/// This rank's state of both rings with one peer.
pub(crate) struct Ring {
    peer: SegmentIndex,
    bulk_bytes: usize,
    is_open: [bool; 2],
    /// The next cell in each direction. Kept apart from the positions, as `CELLS` does not divide
    /// 2^64, where they wrap.
    next_cell: [usize; 2],
    written: Position,
    /// What the peer had taken at our last check.
    freed: Position,
    taken: Position,
    /// What the peer knows that we have taken.
    reported: Position,
    /// The record being read: its cell, the cell's unread part, and its unread bulk.
    cell: [u8; CELL_BYTES],
    in_cell: std::ops::Range<usize>,
    in_bulk: usize,
    /// Where that bulk lies, if it is in a ping-pong buffer.
    berth_in: Option<Berth>,
    /// The same for the record that `room` has last measured.
    berth_out: Option<Berth>,
    shuttles: Shuttles,
}

const OUT: usize = 0;
const IN: usize = 1;

impl Ring {
    pub fn new(host: &Host, peer: SegmentIndex) -> Self {
        let start = Position::START;
        Self {
            peer,
            bulk_bytes: host.ring_bytes(),
            is_open: [false; 2],
            next_cell: [0; 2],
            written: start,
            freed: start,
            taken: start,
            reported: start,
            cell: [0; CELL_BYTES],
            in_cell: 0..0,
            in_bulk: 0,
            berth_in: None,
            berth_out: None,
            shuttles: Shuttles::new(host.ring_bytes(), host.index > peer),
        }
    }

    #[inline]
    fn outgoing<'h>(&self, host: &'h Host) -> (&'h RingHead, Region<'h>) {
        host.own.ring(self.peer, 2 * self.bulk_bytes)
    }

    #[inline]
    fn incoming<'h>(&self, host: &'h Host) -> (&'h RingHead, Region<'h>) {
        host.segments[self.peer].ring(host.index, 2 * self.bulk_bytes)
    }

    /// A ping-pong buffer lies after the bulk area of its ring.
    #[inline]
    fn place_of<'h>(&self, host: &'h Host, berth: Berth) -> Region<'h> {
        let is_ours = berth.is_upper == (host.index > self.peer);
        let (_, bulk) = if is_ours { self.outgoing(host) } else { self.incoming(host) };
        bulk.at(self.bulk_bytes + berth.offset)
    }

    #[inline]
    fn offset(&self, position: u64) -> usize {
        position as usize & (self.bulk_bytes - 1)
    }

    #[inline(always)]
    fn pass_cell(&mut self, way: usize) {
        self.next_cell[way] =
            if self.next_cell[way] + 1 == CELLS { 0 } else { self.next_cell[way] + 1 };
    }

    #[cold]
    fn open(&mut self, host: &Host) -> Result<()> {
        host.own.commit_ring(self.peer, 2 * self.bulk_bytes)?;
        let (ring, Position { cells, bulk }) = (self.outgoing(host).0, Position::START);
        ring.cells.iter().for_each(|cell| cell.stamp.publish(cells));
        ring.taken.0.iter().zip([cells, bulk]).for_each(|(counter, start)| counter.publish(start));
        host.own.header().open_rings[self.peer.0 / 64].fetch_or(1 << (self.peer.0 % 64), Release);
        self.is_open[OUT] = true;
        Ok(())
    }

    /// How much of `wanted` bytes the next record can take, if there can be one. The message has
    /// `left` bytes still to go.
    #[inline(always)]
    pub fn room(&mut self, host: &Host, wanted: usize, left: usize) -> Result<Option<usize>> {
        if !self.is_open[OUT] {
            self.open(host)?;
        }
        // Larger pieces than in a staging buffer, as a message of one record takes the fast path.
        let best = wanted.min(host.chunks.piece_for(left).max(host.chunks.largest / 2));
        let berth = self.shuttles.berth_for(best, left);
        self.berth_out = berth.map(|(berth, _)| berth);
        let in_ring =
            best.min(self.bulk_bytes / 2).min(self.bulk_bytes - self.offset(self.written.bulk));
        let (piece, in_ring) = berth.map_or((in_ring, in_ring), |(_, piece)| (piece, 0));
        let fits = |freed: Position| {
            let (cells, bulk) = self.written.since(freed);
            cells < CELLS && bulk + in_ring <= self.bulk_bytes
        };
        if fits(self.freed) {
            return Ok(Some(piece));
        }
        let [cells, bulk] =
            self.outgoing(host).0.taken.0.each_ref().map(|counter| counter.lead_over(0) as u64);
        let fits = fits(Position { cells, bulk });
        self.freed = Position { cells, bulk };
        Ok(fits.then_some(piece))
    }

    /// `head` fits in a cell, and `room` has just granted `body`.
    #[inline(always)]
    pub fn write(&mut self, host: &Host, head: &[u8], body: &[u8]) {
        let (ring, bulk) = self.outgoing(host);
        let cell = &ring.cells[self.next_cell[OUT]];
        let (bytes, mut in_cell, mut in_bulk) = (Region::of_cell(&cell.bytes), head.len(), 0);
        let mut described = 0;
        if let Some(berth) = self.berth_out {
            self.place_of(host, berth).write(body);
            self.shuttles.note_written(berth, body.len());
            described = (body.len() as u32) << Berth::BITS | berth.encode();
        } else if LENGTHS + head.len() + body.len() <= CELL_BYTES {
            bytes.at(LENGTHS + head.len()).write(body);
            in_cell += body.len();
        } else {
            let place = bulk.at(self.offset(self.written.bulk));
            place.prepare::<true>(body.len());
            place.write(body);
            in_bulk = body.len();
            described = (in_bulk as u32) << Berth::BITS;
            self.written.bulk =
                self.written.bulk.wrapping_add(in_bulk.next_multiple_of(LINE) as u64);
        }
        bytes.at(LENGTHS).write(head);
        bytes.write(&(described << 8 | in_cell as u32).to_ne_bytes());
        self.written.cells = self.written.cells.wrapping_add(1);
        self.pass_cell(OUT);
        cell.stamp.publish(self.written.cells);

        host.segments[self.peer].header().post_bell.0.ring();
        // The next message is likely to be like this one. Prefetch its cache lines meanwhile.
        let free = self.bulk_bytes - self.written.since(self.freed).1;
        bulk.at(self.offset(self.written.bulk)).prepare::<true>(in_bulk.min(free));
    }

    /// Spins briefly for the next record, which is to have a body of `expected` bytes.
    /// Returns the unread bytes of its cell.
    #[inline]
    pub fn peek(&mut self, host: &Host, expected: usize) -> Option<&[u8]> {
        let is_unread = |this: &Self| !this.in_cell.is_empty() || this.in_bulk > 0;
        // Each poll of the cell prefetches a few lines of bulk, so that both come in one trip.
        let eager = if (CELL_BYTES / 2 + 1..=4 * LINE).contains(&expected) && self.is_open[IN] {
            expected
        } else {
            0
        };
        let bulk = self.incoming(host).1.at(self.offset(self.taken.bulk));
        let look = |this: &mut Self| {
            bulk.prefetch::<false>(eager);
            this.begin_record(host)
        };
        (is_unread(self) || host.glance(|| look(self))).then(|| &self.cell[self.in_cell.clone()])
    }

    #[inline(always)]
    fn begin_record(&mut self, host: &Host) -> bool {
        let segment = &host.segments[self.peer];
        if !self.is_open[IN] {
            self.is_open[IN] = segment.header().open_rings[host.index.0 / 64].load(Acquire)
                >> (host.index.0 % 64)
                & 1
                == 1;
            if !self.is_open[IN] {
                return false;
            }
        }
        let (ring, bulk) = self.incoming(host);
        let cell = &ring.cells[self.next_cell[IN]];
        if !cell.stamp.has_reached(self.taken.cells.wrapping_add(1)) {
            return false;
        }
        Region::of_cell(&cell.bytes).read(&mut self.cell);
        let lengths = bytemuck::pod_read_unaligned::<u32>(&self.cell[..LENGTHS]) as usize;
        (self.in_cell, self.in_bulk) =
            (LENGTHS..LENGTHS + (lengths & 0xff), lengths >> (8 + Berth::BITS));
        self.berth_in = self.shuttles.decode((lengths >> 8) as u32 % (1 << Berth::BITS));
        match self.berth_in {
            Some(berth) => self.place_of(host, berth).prepare::<true>(self.in_bulk),
            None => bulk.at(self.offset(self.taken.bulk)).prepare::<false>(self.in_bulk),
        }
        self.taken.cells = self.taken.cells.wrapping_add(1);
        self.pass_cell(IN);
        true
    }

    #[inline(always)]
    fn pass_bulk(&mut self, bytes: usize) {
        self.in_bulk -= bytes;
        if let Some(berth) = &mut self.berth_in {
            berth.offset += bytes;
            if self.in_bulk == 0 {
                self.shuttles.note_read(*berth);
            }
        } else {
            self.taken.bulk = self.taken.bulk.wrapping_add(bytes as u64);
            if self.in_bulk == 0 {
                self.taken.bulk =
                    self.taken.bulk.wrapping_add(LINE as u64 - 1) & !(LINE as u64 - 1);
            }
        }
    }

    /// Reads from one record at most. `rest` is how much more the reader wants after this.
    #[inline]
    pub fn read(&mut self, host: &Host, into: &mut [u8], rest: usize) -> usize {
        let is_there = !self.in_cell.is_empty() || self.in_bulk > 0 || self.begin_record(host);
        if is_there { self.read_after(host, 0, into, rest) } else { 0 }
    }

    /// As `read`, from the current record, after skipping `seen` bytes of its cell.
    #[inline(always)]
    pub fn read_after(&mut self, host: &Host, seen: usize, into: &mut [u8], rest: usize) -> usize {
        self.in_cell.start += seen;
        let segment = &host.segments[self.peer];
        let (ring, bulk) = self.incoming(host);
        let (early, late) = into.split_at_mut(into.len().min(self.in_cell.len()));
        early.copy_from_slice(&self.cell[self.in_cell.start..][..early.len()]);
        self.in_cell.start += early.len();
        let from_bulk = late.len().min(self.in_bulk);
        if from_bulk > 0 {
            let place = self.berth_in.map_or_else(
                || bulk.at(self.offset(self.taken.bulk)),
                |berth| self.place_of(host, berth),
            );
            if rest >= host.chunks.huge_bytes / 2 {
                place.read_past_cache(&mut late[..from_bulk]);
            } else {
                place.read(&mut late[..from_bulk]);
            }
            self.pass_bulk(from_bulk);
        }
        // Publish progress seldom, as that takes a cache line from the writer, but always before
        // the writer can be stuck.
        let (cells, bulk) = self.taken.since(self.reported);
        if cells >= CELLS / 4 || bulk >= self.bulk_bytes / 8 {
            self.reported = Position { bulk: self.taken.bulk & !(LINE as u64 - 1), ..self.taken };
            ring.taken.0[0].publish(self.reported.cells);
            ring.taken.0[1].publish(self.reported.bulk);
            segment.header().post_bell.0.ring();
        }
        early.len() + from_bulk
    }
}
