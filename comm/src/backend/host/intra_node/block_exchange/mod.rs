//! Pipelined block exchange: the direct (linear) algorithm for all collectives in which *writers*
//! send blocks to *readers*.
//!
//! A writer has one *part* for each reader, or one that all readers share. Parts travel in *pieces*
//! at equal offsets: inline, or through the writer's staging buffer, used as a ring. Each byte is
//! written once and read only by the ranks that need it. A rank that both writes and reads stays
//! one piece behind with its reading, so it seldom waits.

mod swap;

use std::ops::Range;

use leancomm_kernels::LINE;

use super::parts::{BlockBuffers, Shape, within};
use super::registered;
use super::transfer::{self, LocalAlgorithm};
use crate::backend::host::select::{Choice, select};
use crate::op::Algorithm;
use crate::team::Session;
use crate::transport::shm::{PAYLOAD_BYTES, Region};
use crate::types::{LocalRank, Result};

/// A longer ring only pushes more out of the cache.
const MOST_PLACES: usize = 8;

/// How many pieces of its own part a rank copies at a time.
const OWN_PIECES: usize = 4;

/// How many parts fit in one inline message, each with room for the largest element.
const PARTS_PER_MESSAGE: usize = PAYLOAD_BYTES / 8;

/// Only the path of one inline message is compiled for each kind of `buffers`.
#[inline(always)]
pub(super) fn run(
    session: &mut Session<'_>,
    shape: Shape,
    mut buffers: impl BlockBuffers,
) -> Result<()> {
    let mut exchange = BlockExchange::new(session, shape, &mut buffers);
    if exchange.size > 1
        && exchange.parts <= PARTS_PER_MESSAGE
        && transfer::is_short(session, shape.longest, exchange.inline_bytes())
    {
        return exchange.inline_once(session, 0..shape.longest);
    }
    run_long(session, shape, &mut { buffers })
}

#[inline(never)]
fn run_long(session: &mut Session<'_>, shape: Shape, buffers: &mut dyn BlockBuffers) -> Result<()> {
    if session.channel().size() == 1 {
        buffers.take(0..shape.longest, &|_| unreachable!("there is no other member"));
        return Ok(());
    }
    transfer::run(session, BlockExchange::new(session, shape, buffers), shape.longest)
}

/// As `run`, for an alltoallv: each rank knows only its own longest part.
///
/// All ranks must take the same steps, so each puts that length in its first inline message. It
/// also starts as if the others' lengths were similar, which saves an exchange if they are.
#[inline(always)]
pub(super) fn run_uneven(
    session: &mut Session<'_>,
    shape: Shape,
    buffers: &mut impl BlockBuffers,
) -> Result<()> {
    /// The offer of a staging buffer comes first, then the length, then the parts if they fit.
    const LENGTH: usize = 8;
    const PARTS: usize = 16;
    if session.channel().size() == 1 {
        return run_long(session, shape, buffers);
    }
    let mut exchange = BlockExchange::new(session, shape, buffers);
    let (own, parts) = (shape.longest, exchange.parts);
    let inline_bytes = (PAYLOAD_BYTES - PARTS) / parts;
    let fits = |session: &Session<'_>, longest| transfer::is_short(session, longest, inline_bytes);
    let (mut ring, mut stage) = (None, None);
    if fits(session, own) {
        exchange
            .give(&(0..own), |part, bytes| session.outgoing().at(PARTS + part * own).write(bytes));
        session.write_inline(bytemuck::bytes_of(&[0, own]));
    } else {
        let is_staged = select(session.channel(), Choice::IntraNode { bytes: own, inline_bytes })
            == Algorithm::Staged;
        ring =
            exchange.ring(session, 0, session.channel().chunks().largest / 2).filter(|_| is_staged);
        stage = ring.and_then(|ring| exchange.begin(session, &ring));
        session.write_inline(bytemuck::bytes_of(&[
            stage.map_or(0, |_| session.outgoing().number()),
            own,
        ]));
    }
    let expected = if parts == 1 && fits(session, own) { PARTS + own } else { 0 };
    session.exchange_expecting(|_| expected)?;

    let length_from = |member| session.incoming(member).at(LENGTH).number();
    let longest = exchange.others(None).map(length_from).fold(own, usize::max);
    exchange.shape.longest = longest;
    if fits(session, longest) {
        let own = exchange.own;
        exchange.buffers.take(0..longest, &|writer| {
            session.incoming(writer).at(PARTS + part(parts, writer, own) * length_from(writer))
        });
        return Ok(());
    }
    let mut exchange =
        BlockExchange::new(session, exchange.shape, buffers as &mut dyn BlockBuffers);
    match ring.zip(stage).filter(|_| exchange.have_all_offered(session)) {
        Some((ring, stage)) => exchange.swap(session, &ring, stage),
        None => transfer::run(session, exchange, longest),
    }
}

struct BlockExchange<'h, H: ?Sized> {
    shape: Shape,
    buffers: &'h mut H,
    own: LocalRank,
    size: usize,
    parts: usize,
}

/// The layout of a staging buffer that is used as a ring.
#[derive(Clone, Copy)]
struct PieceRing {
    /// Where in the parts the first piece starts.
    start: usize,
    piece_bytes: usize,
    parts: usize,
    /// A power of two.
    places: usize,
}

impl PieceRing {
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

impl<'h, H: BlockBuffers + ?Sized> BlockExchange<'h, H> {
    #[inline(always)]
    fn new(session: &Session<'_>, shape: Shape, buffers: &'h mut H) -> Self {
        let (own, size) = (session.channel().own(), session.channel().size());
        Self { shape, buffers, own, size, parts: if shape.has_one_part { 1 } else { size - 1 } }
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
            let part = self.buffers.part_for(reader);
            write(self::part(self.parts, self.own, reader), &part[within(piece, part.len())]);
        }
    }

    /// Takes `from` by value, since only such an argument can be marked for inlining.
    #[inline(always)]
    fn take<'r>(&mut self, piece: Range<usize>, from: impl Fn(LocalRank) -> Region<'r>) {
        self.buffers.take(piece, &from)
    }

    #[inline(always)]
    fn inline_bytes(&self) -> usize {
        if self.parts == 1 { PAYLOAD_BYTES } else { (PARTS_PER_MESSAGE / self.parts).max(1) * 8 }
    }

    #[inline(always)]
    fn inline_once(&mut self, session: &mut Session<'_>, piece: Range<usize>) -> Result<()> {
        let stride = piece.len();
        if self.writes(self.own) {
            self.give(&piece, |part, bytes| match part {
                0 => session.write_inline(bytes),
                _ => session.outgoing().at(part * stride).write(bytes),
            });
        }
        let is_for_us =
            |member| self.parts == 1 && self.writes(member) && (self.reads() || member == self.own);
        session.exchange_expecting(|member| if is_for_us(member) { stride } else { 0 })?;
        if self.reads() {
            let (own, parts) = (self.own, self.parts);
            self.take(
                piece,
                #[inline(always)]
                |writer| session.incoming(writer).at(part(parts, writer, own) * stride),
            );
        }
        Ok(())
    }

    /// With more parts than fit in an inline message, the readers take turns.
    fn inline_in_rounds(&mut self, session: &mut Session<'_>, piece: Range<usize>) -> Result<()> {
        let place = |reader: LocalRank| reader.0 % PARTS_PER_MESSAGE * 8;
        for readers in transfer::pieces(0..self.size, PARTS_PER_MESSAGE) {
            for reader in readers
                .clone()
                .map(LocalRank)
                .filter(|&reader| reader != self.own && self.writes(self.own))
            {
                let part = self.buffers.part_for(reader);
                session.outgoing().at(place(reader)).write(&part[within(&piece, part.len())]);
            }
            session.exchange()?;
            if readers.contains(&self.own.0) {
                let offset = place(self.own);
                self.buffers.take(piece.clone(), &|writer| session.incoming(writer).at(offset));
            }
        }
        Ok(())
    }
}

impl LocalAlgorithm for BlockExchange<'_, dyn BlockBuffers + '_> {
    fn inline_capacity(&self) -> usize {
        self.inline_bytes()
    }

    fn inline(&mut self, session: &mut Session<'_>, piece: Range<usize>) -> Result<()> {
        if self.parts > PARTS_PER_MESSAGE {
            self.inline_in_rounds(session, piece)
        } else {
            self.inline_once(session, piece)
        }
    }

    fn in_place(&mut self, session: &mut Session<'_>) -> Result<bool> {
        registered::block_exchange(session, self.shape, self.buffers)
    }

    fn staged(&mut self, session: &mut Session<'_>, start: usize) -> Result<bool> {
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
        let stage = if has_readers { self.begin(session, &ring) } else { None };
        session.exchange()?;
        if has_readers && stage.is_none() || !self.have_all_offered(session) {
            return Ok(false);
        }
        match stage {
            Some(stage) if self.is_swap() => self.swap(session, &ring, stage),
            _ => self.pipeline(session, &ring, stage),
        }
        .map(|()| true)
    }
}

impl<'h, H: BlockBuffers + ?Sized> BlockExchange<'h, H> {
    #[inline(always)]
    fn is_swap(&self) -> bool {
        self.shape.writer.is_none() && self.shape.reader.is_none() && self.parts == self.size - 1
    }

    /// `None` if a staging buffer is too small for this many parts.
    #[inline(always)]
    fn ring(&self, session: &Session<'_>, start: usize, best_piece: usize) -> Option<PieceRing> {
        let share = session.channel().staging_bytes() / self.parts;
        let piece_bytes = best_piece.min(share / 2 / LINE * LINE);
        let places =
            [MOST_PLACES, 4, 2].into_iter().find(|places| places * piece_bytes <= share)?;
        (piece_bytes > 0).then_some(PieceRing { start, piece_bytes, parts: self.parts, places })
    }

    /// Offers a staging buffer if one is free, with the first piece in it.
    #[inline(always)]
    fn begin<'s>(&self, session: &mut Session<'s>, ring: &PieceRing) -> Option<Region<'s>> {
        session.offer_staging().inspect(|&stage| self.write(stage, ring, 0))
    }

    #[inline(always)]
    fn have_all_offered(&self, session: &Session<'_>) -> bool {
        self.others(self.shape.writer)
            .all(|writer| self.shape.reader == Some(writer) || session.staging_of(writer).is_some())
    }

    #[inline(always)]
    fn write(&self, stage: Region<'_>, ring: &PieceRing, piece: usize) {
        self.give(&ring.bytes_of(piece, self.shape.longest), |part, bytes| {
            let place = stage.at(ring.offset(piece, part));
            place.prepare::<true>(bytes.len());
            place.write(bytes);
        });
    }

    /// Runs the rest, once all writers have written their first piece.
    fn pipeline(
        &mut self,
        session: &mut Session<'_>,
        ring: &PieceRing,
        stage: Option<Region<'_>>,
    ) -> Result<()> {
        let (writers, readers) = (self.others(self.shape.writer), self.others(self.shape.reader));
        let (own, longest) = (self.own, self.shape.longest);
        let last = (longest - ring.start).div_ceil(ring.piece_bytes) - 1;
        for piece in 0..=last {
            if let Some(stage) = stage.filter(|_| piece < last) {
                if let Some(in_its_place) = (piece + 1).checked_sub(ring.places) {
                    session.await_progress(readers.clone(), read(in_its_place))?;
                }
                self.write(stage, ring, piece + 1);
                session.publish(written(piece + 1));
            }
            if self.reads() {
                if piece > 0 {
                    session.await_progress(writers.clone(), written(piece))?;
                }
                let bytes = ring.bytes_of(piece, longest);
                self.buffers.take_from_others(bytes.clone(), &|writer| {
                    let stage = session
                        .staging_of(writer)
                        .expect("all writers have offered a staging buffer");
                    let place = stage.at(ring.offset(piece, part(ring.parts, writer, own)));
                    place.prepare::<false>(bytes.len());
                    place
                });
                if self.shape.writer != Some(own) {
                    session.publish(read(piece));
                }
                // Done while the progress value travels, in longer copies than the ring allows.
                if piece == last || piece % OWN_PIECES == OWN_PIECES - 1 {
                    self.buffers.take_own(
                        ring.bytes_of(piece - piece % OWN_PIECES, longest).start..bytes.end,
                    );
                }
            }
        }
        if stage.is_some() {
            // The staging buffer is only borrowed for this operation.
            session.await_progress(readers, read(last))?;
        }
        session.finish_progress(read(last));
        Ok(())
    }
}

/// The size that cuts `bytes` into an even number of equal pieces.
#[inline(always)]
fn even_pieces(bytes: usize, largest: usize) -> usize {
    bytes.div_ceil(2 * bytes.div_ceil(2 * largest)).next_multiple_of(LINE)
}
