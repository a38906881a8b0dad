//! The way of all collectives in which *writers* deal blocks out to *readers*.
//!
//! A writer has one *part* for each reader, or one that all readers share. Parts travel in *pieces*
//! at equal offsets: by letter, or through the writer's lane, used as a ring. Each byte is written
//! once and read only by those who need it. A rank that does both reads one piece behind its
//! writing, so it seldom waits.

use std::ops::Range;

use super::transfer::{self, Transfer};
use crate::kernel::LINE;
use crate::link::shm::{PAYLOAD_BYTES, Region, Session};
use crate::vocabulary::Result;

/// Below this, a piece costs more in signals than it gains in overlap.
const SMALLEST_PIECE: usize = 4 << 10;
const LARGEST_PIECE: usize = 32 << 10;

/// A longer ring only pushes more out of the cache.
const MOST_PLACES: usize = 8;

/// The parts in one letter, each with room for the largest element.
const PARTS_PER_LETTER: usize = PAYLOAD_BYTES / 8;

/// Who deals to whom. It is the same on all members.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    /// `None` stands for all members.
    pub writer: Option<usize>,
    pub reader: Option<usize>,
    pub has_one_part: bool,
    /// The bytes in the longest part.
    pub longest: usize,
}

/// One member's data.
pub(super) trait Hand {
    /// On a writer: its part for `reader`.
    fn part_for(&self, reader: usize) -> &[u8];

    /// On a reader: takes a piece from each writer, itself included if it is one.
    fn take<'r>(&mut self, piece: Range<usize>, from: impl Fn(usize) -> Region<'r>);
}

/// The bytes of `piece` that a part of `len` bytes has.
#[inline]
pub(super) fn within(piece: &Range<usize>, len: usize) -> Range<usize> {
    piece.start.min(len)..piece.end.min(len)
}

#[inline]
pub(super) fn run(session: &mut Session<'_>, shape: Shape, mut hand: impl Hand) -> Result<()> {
    let (own, size) = (session.channel().own(), session.channel().size());
    if size == 1 {
        hand.take(0..shape.longest, |_| unreachable!("there is no other member"));
        return Ok(());
    }
    let parts = if shape.has_one_part { 1 } else { size - 1 };
    transfer::run(session, Deal { shape, hand, own, size, parts }, shape.longest)
}

struct Deal<H> {
    shape: Shape,
    hand: H,
    own: usize,
    size: usize,
    parts: usize,
}

// A piece is read in the step after that in which it is written.
fn written(piece: usize) -> usize {
    2 * piece + 1
}

fn read(piece: usize) -> usize {
    2 * piece + 4
}

impl<H: Hand> Deal<H> {
    #[inline]
    fn writes(&self, member: usize) -> bool {
        self.shape.writer.is_none_or(|writer| writer == member)
    }

    #[inline]
    fn reads(&self) -> bool {
        self.shape.reader.is_none_or(|reader| reader == self.own)
    }

    /// The other members among `only`.
    #[inline]
    fn others(
        &self,
        only: Option<usize>,
    ) -> impl DoubleEndedIterator<Item = usize> + Clone + use<H> {
        let own = self.own;
        only.map_or(0..self.size, |only| only..only + 1).filter(move |&member| member != own)
    }

    /// Which of `writer`'s parts is for `reader`.
    #[inline]
    fn part(&self, writer: usize, reader: usize) -> usize {
        if self.parts == 1 { 0 } else { reader - usize::from(reader > writer) }
    }

    /// Calls `write` with the number and the bytes of each part's piece, the first part last.
    #[inline]
    fn give(&self, piece: &Range<usize>, mut write: impl FnMut(usize, &[u8])) {
        for reader in self.others(self.shape.reader).rev().take(self.parts) {
            let part = self.hand.part_for(reader);
            write(self.part(self.own, reader), &part[within(piece, part.len())]);
        }
    }

    /// With more parts than a letter has room for, the readers take turns.
    #[cold]
    fn by_several_letters(&mut self, session: &mut Session<'_>, piece: Range<usize>) -> Result<()> {
        let place = |reader: usize| reader % PARTS_PER_LETTER * 8;
        for readers in transfer::pieces(0..self.size, PARTS_PER_LETTER) {
            for reader in
                readers.clone().filter(|&reader| reader != self.own && self.writes(self.own))
            {
                let part = self.hand.part_for(reader);
                session.outgoing().at(place(reader)).write(&part[within(&piece, part.len())]);
            }
            session.exchange()?;
            if readers.contains(&self.own) {
                let offset = place(self.own);
                self.hand.take(piece.clone(), |writer| session.incoming(writer).at(offset));
            }
        }
        Ok(())
    }
}

impl<H: Hand> Transfer for Deal<H> {
    #[inline]
    fn letter_bytes(&self) -> usize {
        if self.parts == 1 { PAYLOAD_BYTES } else { (PARTS_PER_LETTER / self.parts).max(1) * 8 }
    }

    #[inline]
    fn by_letter(&mut self, session: &mut Session<'_>, piece: Range<usize>) -> Result<()> {
        if self.parts > PARTS_PER_LETTER {
            return self.by_several_letters(session, piece);
        }
        let stride = piece.len();
        if self.writes(self.own) {
            self.give(&piece, |part, bytes| match part {
                0 => session.enclose(bytes),
                _ => session.outgoing().at(part * stride).write(bytes),
            });
        }
        let is_for_us =
            |member| self.parts == 1 && self.writes(member) && (self.reads() || member == self.own);
        session.exchange_expecting(|member| if is_for_us(member) { stride } else { 0 })?;
        if self.reads() {
            let (own, is_shared) = (self.own, self.parts == 1);
            let part = move |writer| if is_shared { 0 } else { own - usize::from(own > writer) };
            self.hand.take(piece, |writer| session.incoming(writer).at(part(writer) * stride));
        }
        Ok(())
    }

    fn by_lanes(&mut self, session: &mut Session<'_>, start: usize) -> Result<bool> {
        let (lane_bytes, Shape { longest, .. }) = (session.channel().lane_bytes(), self.shape);
        let piece_bytes =
            ((longest - start) / 4).next_multiple_of(LINE).clamp(SMALLEST_PIECE, LARGEST_PIECE);
        let piece_bytes = piece_bytes.min(lane_bytes / (2 * self.parts) / LINE * LINE);
        if piece_bytes == 0 {
            return Ok(false);
        }
        let (parts, own, last) =
            (self.parts, self.own, (longest - start).div_ceil(piece_bytes) - 1);
        let places = (lane_bytes / (parts * piece_bytes)).min(MOST_PLACES);
        let offset = |piece: usize, part: usize| (piece % places * parts + part) * piece_bytes;
        let bytes_of = |piece: usize| {
            start + piece * piece_bytes..longest.min(start + (piece + 1) * piece_bytes)
        };
        let (writers, readers) = (self.others(self.shape.writer), self.others(self.shape.reader));

        let has_readers = self.writes(own) && readers.clone().next().is_some();
        let lane = if has_readers { session.offer_lane() } else { None };
        let write = |this: &Self, lane: Region<'_>, piece: usize| {
            this.give(&bytes_of(piece), |part, bytes| {
                let place = lane.at(offset(piece, part));
                place.prefetch::<true>(bytes.len());
                place.write(bytes);
            });
        };
        lane.inspect(|&lane| write(self, lane, 0));
        session.exchange()?;
        // A lone reader has nobody to write for.
        let offers = writers.clone().filter(|&writer| self.shape.reader != Some(writer));
        if has_readers && lane.is_none()
            || offers.clone().any(|writer| session.lane_of(writer).is_none())
        {
            return Ok(false);
        }

        for piece in 0..=last {
            if let Some(lane) = lane.filter(|_| piece < last) {
                if let Some(in_its_place) = (piece + 1).checked_sub(places) {
                    session.await_mark(readers.clone(), read(in_its_place))?;
                }
                write(self, lane, piece + 1);
                session.publish(written(piece + 1));
            }
            if self.reads() {
                if piece > 0 {
                    session.await_mark(writers.clone(), written(piece))?;
                }
                self.hand.take(bytes_of(piece), |writer| {
                    let part = if parts == 1 { 0 } else { own - usize::from(own > writer) };
                    let place = session
                        .lane_of(writer)
                        .expect("all writers have offered a lane")
                        .at(offset(piece, part));
                    place.prefetch::<false>(bytes_of(piece).len());
                    place
                });
                session.publish(read(piece));
            }
        }
        if lane.is_some() {
            // The lane is only borrowed for this operation.
            session.await_mark(readers, read(last))?;
        }
        session.finish_marks(read(last));
        Ok(true)
    }
}
