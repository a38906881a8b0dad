//! Pipelined block exchange: the direct (linear) algorithm for all collectives in which *writers*
//! send blocks to *readers*.
//!
//! A writer has one *part* for each reader, or one that all readers share. Parts travel in *pieces*
//! at equal offsets: inline, or through the writer's staging buffer, used as a ring. Each byte is
//! written once and read only by the ranks that need it. A rank that both writes and reads stays
//! one piece behind with its reading, so it seldom waits.

mod swap;

use std::ops::Range;

use super::transfer::{self, Transfer};
use crate::backend::host::select::{Choice, select};
use crate::op::Algorithm;
use crate::team::Session;
use crate::transport::shm::{PAYLOAD_BYTES, Region};
use crate::types::{LocalRank, Result};
use leancomm_kernels::LINE;

/// A longer ring only pushes more out of the cache.
const MOST_PLACES: usize = 8;

/// How many pieces of its own part a rank copies at a time.
const OWN_PIECES: usize = 4;

/// How many parts fit in one inline message, each with room for the largest element.
const PARTS_PER_LETTER: usize = PAYLOAD_BYTES / 8;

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
pub(super) trait Hand {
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

/// Only the path of one inline message is compiled for each kind of `hand`.
#[inline(always)]
pub(super) fn run(session: &mut Session<'_>, shape: Shape, mut hand: impl Hand) -> Result<()> {
    let mut deal = Deal::new(session, shape, &mut hand);
    if deal.size > 1
        && deal.parts <= PARTS_PER_LETTER
        && transfer::is_short(session, shape.longest, deal.inline_bytes())
    {
        return deal.by_one_letter(session, 0..shape.longest);
    }
    run_long(session, shape, &mut { hand })
}

#[inline(never)]
fn run_long(session: &mut Session<'_>, shape: Shape, hand: &mut dyn Hand) -> Result<()> {
    if session.channel().size() == 1 {
        hand.take(0..shape.longest, &|_| unreachable!("there is no other member"));
        return Ok(());
    }
    transfer::run(session, Deal::new(session, shape, hand), shape.longest)
}

/// As `run`, for an alltoallv: each rank knows only its own longest part.
///
/// All ranks must take the same steps, so each puts that length in its first inline message. It
/// also starts as if the others' lengths were similar, which saves an exchange if they are.
#[inline(always)]
pub(super) fn run_uneven(
    session: &mut Session<'_>,
    shape: Shape,
    hand: &mut impl Hand,
) -> Result<()> {
    /// The offer of a staging buffer comes first, then the length, then the parts if they fit.
    const LENGTH: usize = 8;
    const PARTS: usize = 16;
    if session.channel().size() == 1 {
        return run_long(session, shape, hand);
    }
    let mut deal = Deal::new(session, shape, hand);
    let (own, parts) = (shape.longest, deal.parts);
    let inline_bytes = (PAYLOAD_BYTES - PARTS) / parts;
    let fits = |session: &Session<'_>, longest| transfer::is_short(session, longest, inline_bytes);
    let (mut ring, mut lane) = (None, None);
    if fits(session, own) {
        deal.give(&(0..own), |part, bytes| session.outgoing().at(PARTS + part * own).write(bytes));
        session.enclose(bytemuck::bytes_of(&[0, own]));
    } else {
        let is_staged = select(session.channel(), Choice::IntraNode { bytes: own, inline_bytes })
            == Algorithm::Staged;
        ring = deal.ring(session, 0, session.channel().chunks().largest / 2).filter(|_| is_staged);
        lane = ring.and_then(|ring| deal.begin(session, &ring));
        session
            .enclose(bytemuck::bytes_of(&[lane.map_or(0, |_| session.outgoing().number()), own]));
    }
    let expected = if parts == 1 && fits(session, own) { PARTS + own } else { 0 };
    session.exchange_expecting(|_| expected)?;

    let length_from = |member| session.incoming(member).at(LENGTH).number();
    let longest = deal.others(None).map(length_from).fold(own, usize::max);
    deal.shape.longest = longest;
    if fits(session, longest) {
        let own = deal.own;
        deal.hand.take(0..longest, &|writer| {
            session.incoming(writer).at(PARTS + part(parts, writer, own) * length_from(writer))
        });
        return Ok(());
    }
    let mut deal = Deal::new(session, deal.shape, hand as &mut dyn Hand);
    match ring.zip(lane).filter(|_| deal.have_all_offered(session)) {
        Some((ring, lane)) => deal.swap(session, &ring, lane),
        None => transfer::run(session, deal, longest),
    }
}

struct Deal<'h, H: ?Sized> {
    shape: Shape,
    hand: &'h mut H,
    own: LocalRank,
    size: usize,
    parts: usize,
}

/// The layout of a staging buffer that is used as a ring.
#[derive(Clone, Copy)]
struct Ring {
    /// Where in the parts the first piece starts.
    start: usize,
    piece_bytes: usize,
    parts: usize,
    /// A power of two.
    places: usize,
}

impl Ring {
    #[inline(always)]
    fn offset(&self, piece: usize, part: usize) -> usize {
        ((piece & (self.places - 1)) * self.parts + part) * self.piece_bytes
    }

    #[inline(always)]
    fn bytes_of(&self, piece: usize, longest: usize) -> Range<usize> {
        let start = self.start + piece * self.piece_bytes;
        within(&(start..start + self.piece_bytes), longest)
    }
}

/// Which of `writer`'s parts is for `reader`.
#[inline(always)]
fn part(parts: usize, writer: LocalRank, reader: LocalRank) -> usize {
    if parts == 1 { 0 } else { reader.0 - usize::from(reader > writer) }
}

// Progress values. A piece is read one step after it is written.
fn written(piece: usize) -> usize {
    2 * piece + 1
}

fn read(piece: usize) -> usize {
    2 * piece + 4
}

impl<'h, H: Hand + ?Sized> Deal<'h, H> {
    #[inline(always)]
    fn new(session: &Session<'_>, shape: Shape, hand: &'h mut H) -> Self {
        let (own, size) = (session.channel().own(), session.channel().size());
        Self { shape, hand, own, size, parts: if shape.has_one_part { 1 } else { size - 1 } }
    }

    #[inline(always)]
    fn writes(&self, member: LocalRank) -> bool {
        self.shape.writer.is_none_or(|writer| writer == member)
    }

    #[inline(always)]
    fn reads(&self) -> bool {
        self.shape.reader.is_none_or(|reader| reader == self.own)
    }

    /// The other members among `only`.
    #[inline(always)]
    fn others(
        &self,
        only: Option<LocalRank>,
    ) -> impl DoubleEndedIterator<Item = LocalRank> + Clone + use<H> {
        let own = self.own;
        only.map_or(0..self.size, |only| only.0..only.0 + 1)
            .map(LocalRank)
            .filter(move |&member| member != own)
    }

    /// Calls `write` with the number and the bytes of each part's piece, the first part last.
    #[inline(always)]
    fn give(&self, piece: &Range<usize>, mut write: impl FnMut(usize, &[u8])) {
        for reader in self.others(self.shape.reader).rev().take(self.parts) {
            let part = self.hand.part_for(reader);
            write(self::part(self.parts, self.own, reader), &part[within(piece, part.len())]);
        }
    }

    #[inline(always)]
    fn inline_bytes(&self) -> usize {
        if self.parts == 1 { PAYLOAD_BYTES } else { (PARTS_PER_LETTER / self.parts).max(1) * 8 }
    }

    #[inline(always)]
    fn by_one_letter(&mut self, session: &mut Session<'_>, piece: Range<usize>) -> Result<()> {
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
            let (own, parts) = (self.own, self.parts);
            self.hand.take(piece, &|writer| {
                session.incoming(writer).at(part(parts, writer, own) * stride)
            });
        }
        Ok(())
    }

    /// With more parts than fit in an inline message, the readers take turns.

    fn by_several_letters(&mut self, session: &mut Session<'_>, piece: Range<usize>) -> Result<()> {
        let place = |reader: LocalRank| reader.0 % PARTS_PER_LETTER * 8;
        for readers in transfer::pieces(0..self.size, PARTS_PER_LETTER) {
            for reader in readers
                .clone()
                .map(LocalRank)
                .filter(|&reader| reader != self.own && self.writes(self.own))
            {
                let part = self.hand.part_for(reader);
                session.outgoing().at(place(reader)).write(&part[within(&piece, part.len())]);
            }
            session.exchange()?;
            if readers.contains(&self.own.0) {
                let offset = place(self.own);
                self.hand.take(piece.clone(), &|writer| session.incoming(writer).at(offset));
            }
        }
        Ok(())
    }
}

impl Transfer for Deal<'_, dyn Hand + '_> {
    fn letter_bytes(&self) -> usize {
        self.inline_bytes()
    }

    fn by_letter(&mut self, session: &mut Session<'_>, piece: Range<usize>) -> Result<()> {
        if self.parts > PARTS_PER_LETTER {
            self.by_several_letters(session, piece)
        } else {
            self.by_one_letter(session, piece)
        }
    }

    fn by_lanes(&mut self, session: &mut Session<'_>, start: usize) -> Result<bool> {
        let (chunks, bytes) = (session.channel().chunks(), self.shape.longest - start);
        let best_piece = if self.is_swap() {
            even_pieces(bytes, chunks.largest)
        } else {
            chunks.piece_for(bytes)
        };
        let Some(ring) = self.ring(session, start, best_piece) else {
            return Ok(false);
        };
        // A lone reader has nobody to write for.
        let has_readers = self.writes(self.own) && self.shape.reader != Some(self.own);
        let lane = if has_readers { self.begin(session, &ring) } else { None };
        session.exchange()?;
        if has_readers && lane.is_none() || !self.have_all_offered(session) {
            return Ok(false);
        }
        match lane {
            Some(lane) if self.is_swap() => self.swap(session, &ring, lane),
            _ => self.pipeline(session, &ring, lane),
        }
        .map(|()| true)
    }
}

impl<'h, H: Hand + ?Sized> Deal<'h, H> {
    #[inline(always)]
    fn is_swap(&self) -> bool {
        self.shape.writer.is_none() && self.shape.reader.is_none() && self.parts == self.size - 1
    }

    /// `None` if a staging buffer is too small for this many parts.
    #[inline(always)]
    fn ring(&self, session: &Session<'_>, start: usize, best_piece: usize) -> Option<Ring> {
        let share = session.channel().lane_bytes() / self.parts;
        let piece_bytes = best_piece.min(share / 2 / LINE * LINE);
        let places =
            [MOST_PLACES, 4, 2].into_iter().find(|places| places * piece_bytes <= share)?;
        (piece_bytes > 0).then_some(Ring { start, piece_bytes, parts: self.parts, places })
    }

    /// Offers a staging buffer if one is free, with the first piece in it.
    #[inline(always)]
    fn begin<'s>(&self, session: &mut Session<'s>, ring: &Ring) -> Option<Region<'s>> {
        session.offer_lane().inspect(|&lane| self.write(lane, ring, 0))
    }

    #[inline(always)]
    fn have_all_offered(&self, session: &Session<'_>) -> bool {
        self.others(self.shape.writer)
            .all(|writer| self.shape.reader == Some(writer) || session.lane_of(writer).is_some())
    }

    #[inline(always)]
    fn write(&self, lane: Region<'_>, ring: &Ring, piece: usize) {
        self.give(&ring.bytes_of(piece, self.shape.longest), |part, bytes| {
            let place = lane.at(ring.offset(piece, part));
            place.prepare::<true>(bytes.len());
            place.write(bytes);
        });
    }

    /// Runs the rest, once all writers have written their first piece.
    fn pipeline(
        &mut self,
        session: &mut Session<'_>,
        ring: &Ring,
        lane: Option<Region<'_>>,
    ) -> Result<()> {
        let (writers, readers) = (self.others(self.shape.writer), self.others(self.shape.reader));
        let (own, longest) = (self.own, self.shape.longest);
        let last = (longest - ring.start).div_ceil(ring.piece_bytes) - 1;
        for piece in 0..=last {
            if let Some(lane) = lane.filter(|_| piece < last) {
                if let Some(in_its_place) = (piece + 1).checked_sub(ring.places) {
                    session.await_mark(readers.clone(), read(in_its_place))?;
                }
                self.write(lane, ring, piece + 1);
                session.publish(written(piece + 1));
            }
            if self.reads() {
                if piece > 0 {
                    session.await_mark(writers.clone(), written(piece))?;
                }
                let bytes = ring.bytes_of(piece, longest);
                self.hand.take_from_others(bytes.clone(), &|writer| {
                    let lane = session.lane_of(writer).expect("all writers have offered a lane");
                    let place = lane.at(ring.offset(piece, part(ring.parts, writer, own)));
                    place.prepare::<false>(bytes.len());
                    place
                });
                if self.shape.writer != Some(own) {
                    session.publish(read(piece));
                }
                // Done while the progress value travels, in longer copies than the ring allows.
                if piece == last || piece % OWN_PIECES == OWN_PIECES - 1 {
                    self.hand.take_own(
                        ring.bytes_of(piece - piece % OWN_PIECES, longest).start..bytes.end,
                    );
                }
            }
        }
        if lane.is_some() {
            // The staging buffer is only borrowed for this operation.
            session.await_mark(readers, read(last))?;
        }
        session.finish_marks(read(last));
        Ok(())
    }
}

/// The size that cuts `bytes` into an even number of equal pieces.
#[inline(always)]
fn even_pieces(bytes: usize, largest: usize) -> usize {
    bytes.div_ceil(2 * bytes.div_ceil(2 * largest)).next_multiple_of(LINE)
}
