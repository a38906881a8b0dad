//! A ring buffer in each direction between two ranks of a node.
//!
//! A rank's ring to a peer lies in its own segment, and has memory from its first use on. Each
//! write is a *record*: a *cell* of one cache line, plus the bytes that do not fit there (its
//! *bulk*), in the ring's bulk area or in a ping-pong buffer. So a small message takes one trip
//! between the cores.

use std::sync::atomic::Ordering::{Acquire, Release};

use leancomm_kernels::{LINE, padding};

use super::layout::{CELL_BYTES, CELLS, RingHead};
use super::memory::SharedMemory;
use super::ping_pong::{PingPong, PingPongPosition};
use super::region::Region;
use crate::os::Counter;
use crate::types::{Result, SegmentIndex};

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
    ping_pong_in: Option<PingPongPosition>,
    /// The same for the record that `room` has last measured.
    ping_pong_out: Option<PingPongPosition>,
    ping_pong: PingPong,
}

const OUT: usize = 0;
const IN: usize = 1;

impl SharedMemory {
    /// Whether `peer` has ever sent to this rank.
    pub fn has_ring_from(&self, peer: SegmentIndex) -> bool {
        let open = self.segments[peer].header().open_rings[self.index.0 / 64].load(Acquire);
        open >> (self.index.0 % 64) & 1 == 1
    }
}

impl Ring {
    pub fn new(shm: &SharedMemory, peer: SegmentIndex) -> Self {
        let start = Position::START;
        Self {
            peer,
            bulk_bytes: shm.ring_bytes(),
            is_open: [false; 2],
            next_cell: [0; 2],
            written: start,
            freed: start,
            taken: start,
            reported: start,
            cell: [0; CELL_BYTES],
            in_cell: 0..0,
            in_bulk: 0,
            ping_pong_in: None,
            ping_pong_out: None,
            ping_pong: PingPong::new(
                shm.ring_bytes() - padding(shm.ring_bytes()),
                shm.index > peer,
            ),
        }
    }

    #[inline]
    fn outgoing<'h>(&self, shm: &'h SharedMemory) -> (&'h RingHead, Region<'h>) {
        shm.own.ring(self.peer, 2 * self.bulk_bytes)
    }

    #[inline]
    fn incoming<'h>(&self, shm: &'h SharedMemory) -> (&'h RingHead, Region<'h>) {
        shm.segments[self.peer].ring(shm.index, 2 * self.bulk_bytes)
    }

    /// A ping-pong buffer lies after the bulk area of its ring.
    #[inline]
    fn place_of<'h>(&self, shm: &'h SharedMemory, position: PingPongPosition) -> Region<'h> {
        let is_ours = position.is_upper == (shm.index > self.peer);
        let (_, bulk) = if is_ours { self.outgoing(shm) } else { self.incoming(shm) };
        bulk.at(self.bulk_bytes + padding(self.bulk_bytes) + position.offset)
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
    fn open(&mut self, shm: &SharedMemory) -> Result<()> {
        shm.own.commit_ring(self.peer, 2 * self.bulk_bytes)?;
        let (ring, Position { cells, bulk }) = (self.outgoing(shm).0, Position::START);
        ring.cells.iter().for_each(|cell| cell.sequence.publish(cells));
        ring.taken.0.iter().zip([cells, bulk]).for_each(|(counter, start)| counter.publish(start));
        shm.own.header().open_rings[self.peer.0 / 64].fetch_or(1 << (self.peer.0 % 64), Release);
        self.is_open[OUT] = true;
        Ok(())
    }

    /// How much of `wanted` bytes the next record can take, if there can be one. The message has
    /// `left` bytes still to go.
    #[inline(always)]
    pub fn room(
        &mut self,
        shm: &SharedMemory,
        wanted: usize,
        left: usize,
    ) -> Result<Option<usize>> {
        if !self.is_open[OUT] {
            self.open(shm)?;
        }
        // Larger pieces than in a staging buffer, as a message of one record takes the fast path.
        let best = wanted.min(shm.chunks.piece_for(left).max(shm.chunks.largest / 2));
        let position = self.ping_pong.position_for(best, left);
        self.ping_pong_out = position.map(|(position, _)| position);
        let in_ring =
            best.min(self.bulk_bytes / 2).min(self.bulk_bytes - self.offset(self.written.bulk));
        let (piece, in_ring) = position.map_or((in_ring, in_ring), |(_, piece)| (piece, 0));
        let fits = |freed: Position| {
            let (cells, bulk) = self.written.since(freed);
            cells < CELLS && bulk + in_ring <= self.bulk_bytes
        };
        if fits(self.freed) {
            return Ok(Some(piece));
        }
        let [cells, bulk] =
            self.outgoing(shm).0.taken.0.each_ref().map(|counter| counter.lead_over(0) as u64);
        let fits = fits(Position { cells, bulk });
        self.freed = Position { cells, bulk };
        Ok(fits.then_some(piece))
    }

    /// `head` fits in a cell, and `room` has just granted `body`.
    #[inline(always)]
    pub fn write(&mut self, shm: &SharedMemory, head: &[u8], body: &[u8]) {
        let (ring, bulk) = self.outgoing(shm);
        let cell = &ring.cells[self.next_cell[OUT]];
        // In an exchange, the peer's cell then travels while this one is written.
        Region::of_cell(&self.incoming(shm).0.cells[self.next_cell[IN]].bytes).prefetch::<false>(1);
        let (bytes, mut in_cell, mut in_bulk) = (Region::of_cell(&cell.bytes), head.len(), 0);
        let mut described = 0;
        if let Some(position) = self.ping_pong_out {
            self.place_of(shm, position).write(body);
            self.ping_pong.note_written(position, body.len());
            described = (body.len() as u32) << PingPongPosition::BITS | position.encode();
        } else if LENGTHS + head.len() + body.len() <= CELL_BYTES {
            bytes.at(LENGTHS + head.len()).write(body);
            in_cell += body.len();
        } else {
            let place = bulk.at(self.offset(self.written.bulk));
            place.prepare::<true>(body.len());
            place.write(body);
            in_bulk = body.len();
            described = (in_bulk as u32) << PingPongPosition::BITS;
            self.written.bulk =
                self.written.bulk.wrapping_add(in_bulk.next_multiple_of(LINE) as u64);
        }
        bytes.at(LENGTHS).write(head);
        bytes.write(&(described << 8 | in_cell as u32).to_ne_bytes());
        self.written.cells = self.written.cells.wrapping_add(1);
        self.pass_cell(OUT);
        cell.sequence.publish(self.written.cells);

        shm.segments[self.peer].header().doorbell.0.ring();
        // The next message is likely to be like this one. Prefetch its cache lines meanwhile.
        Region::of_cell(&ring.cells[self.next_cell[OUT]].bytes).prefetch::<true>(1);
        let free = self.bulk_bytes - self.written.since(self.freed).1;
        bulk.at(self.offset(self.written.bulk)).prepare::<true>(in_bulk.min(free));
    }

    /// Spins briefly for the next record, which is to have a body of `expected` bytes.
    /// Returns the unread bytes of its cell.
    #[inline]
    pub fn peek(&mut self, shm: &SharedMemory, expected: usize) -> Option<&[u8]> {
        let is_unread = |this: &Self| !this.in_cell.is_empty() || this.in_bulk > 0;
        // Each poll of the cell prefetches a few lines of bulk, so that both come in one trip.
        let eager = if (CELL_BYTES / 2 + 1..=4 * LINE).contains(&expected) && self.is_open[IN] {
            expected
        } else {
            0
        };
        let bulk = self.incoming(shm).1.at(self.offset(self.taken.bulk));
        let poll = |this: &mut Self| {
            bulk.prefetch::<false>(eager);
            this.begin_record(shm)
        };
        (is_unread(self) || shm.spin(|| poll(self))).then(|| &self.cell[self.in_cell.clone()])
    }

    #[inline(always)]
    fn begin_record(&mut self, shm: &SharedMemory) -> bool {
        if !self.is_open[IN] {
            self.is_open[IN] = shm.has_ring_from(self.peer);
            if !self.is_open[IN] {
                return false;
            }
        }
        let (ring, bulk) = self.incoming(shm);
        let cell = &ring.cells[self.next_cell[IN]];
        if !cell.sequence.has_reached(self.taken.cells.wrapping_add(1)) {
            return false;
        }
        Region::of_cell(&cell.bytes).read(&mut self.cell);
        let lengths = bytemuck::pod_read_unaligned::<u32>(&self.cell[..LENGTHS]) as usize;
        (self.in_cell, self.in_bulk) =
            (LENGTHS..LENGTHS + (lengths & 0xff), lengths >> (8 + PingPongPosition::BITS));
        self.ping_pong_in =
            self.ping_pong.decode((lengths >> 8) as u32 % (1 << PingPongPosition::BITS));
        match self.ping_pong_in {
            Some(position) => self.place_of(shm, position).prepare::<true>(self.in_bulk),
            None => bulk.at(self.offset(self.taken.bulk)).prepare::<false>(self.in_bulk),
        }
        self.taken.cells = self.taken.cells.wrapping_add(1);
        self.pass_cell(IN);
        true
    }

    #[inline(always)]
    fn pass_bulk(&mut self, bytes: usize) {
        self.in_bulk -= bytes;
        if let Some(position) = &mut self.ping_pong_in {
            position.offset += bytes;
            if self.in_bulk == 0 {
                self.ping_pong.note_read(*position);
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
    pub fn read(&mut self, shm: &SharedMemory, into: &mut [u8], rest: usize) -> usize {
        let is_there = !self.in_cell.is_empty() || self.in_bulk > 0 || self.begin_record(shm);
        if is_there { self.read_after(shm, 0, into, rest) } else { 0 }
    }

    /// As `read`, from the current record, after skipping `seen` bytes of its cell.
    #[inline(always)]
    pub fn read_after(
        &mut self,
        shm: &SharedMemory,
        seen: usize,
        into: &mut [u8],
        rest: usize,
    ) -> usize {
        self.in_cell.start += seen;
        let segment = &shm.segments[self.peer];
        let (ring, bulk) = self.incoming(shm);
        let (early, late) = into.split_at_mut(into.len().min(self.in_cell.len()));
        early.copy_from_slice(&self.cell[self.in_cell.start..][..early.len()]);
        self.in_cell.start += early.len();
        let from_bulk = late.len().min(self.in_bulk);
        if from_bulk > 0 {
            let place = self.ping_pong_in.map_or_else(
                || bulk.at(self.offset(self.taken.bulk)),
                |position| self.place_of(shm, position),
            );
            if rest >= shm.chunks.huge_bytes / 2 {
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
            segment.header().doorbell.0.ring();
        }
        early.len() + from_bulk
    }
}
