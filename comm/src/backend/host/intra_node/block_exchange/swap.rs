//! Pairwise exchange: the block exchange in which every rank has a separate part for each peer.
//! Each of p ranks writes p-1 parts and reads p-1. Pieces make round trips: an even piece goes out
//! in its writer's staging buffer, and the reader overwrites it with its own next piece.

use super::{BlockBuffers, BlockExchange, PieceRing, part};
use crate::backend::host::intra_node::round_trip::{self, RoundTrip};
use crate::team::Session;
use crate::transport::shm::Region;
use crate::types::{LocalRank, Result};

impl BlockExchange<'_, dyn BlockBuffers + '_> {
    /// Runs the rest, once all ranks have written their first piece.
    pub(super) fn swap(
        &mut self,
        session: &mut Session<'_>,
        ring: &PieceRing,
        stage: Region<'_>,
    ) -> Result<()> {
        let chunks = (self.shape.longest - ring.start).div_ceil(2 * ring.piece_bytes);
        round_trip::run(session, chunks, Swap { exchange: self, ring, stage })
    }
}

struct Swap<'a, 'd, 'h> {
    exchange: &'a mut BlockExchange<'d, dyn BlockBuffers + 'h>,
    ring: &'a PieceRing,
    stage: Region<'a>,
}

impl RoundTrip for Swap<'_, '_, '_> {
    fn fill(&mut self, _: &Session<'_>, chunk: usize) {
        let piece = self.ring.bytes_of(2 * chunk, self.exchange.shape.longest);
        self.exchange.give(&piece, |part, bytes| {
            self.stage.at(self.ring.offset(chunk % 2, part)).write(bytes)
        });
    }

    fn answer(&mut self, session: &Session<'_>, chunk: usize) {
        let (ring, own, longest) = (self.ring, self.exchange.own, self.exchange.shape.longest);
        let place_at = |peer| {
            let stage =
                session.staging_of(peer).expect("all members have offered a staging buffer");
            stage.at(ring.offset(chunk % 2, part(ring.parts, peer, own)))
        };
        let [piece, next] = [0, 1].map(|step| ring.bytes_of(2 * chunk + step, longest));
        self.exchange.others(None).for_each(|peer| place_at(peer).prefetch::<true>(piece.len()));
        self.exchange.buffers.take_from_others(piece, &place_at);
        // Parts are numbered without this rank.
        self.exchange.give(&next, |part, bytes| {
            place_at(LocalRank(part + usize::from(part >= own.0))).write(bytes)
        });
    }

    fn meanwhile(&mut self, chunk: usize) {
        let [piece, next] =
            [0, 1].map(|step| self.ring.bytes_of(2 * chunk + step, self.exchange.shape.longest));
        self.exchange.buffers.take_own(piece.start..next.end);
    }

    fn drain(&mut self, _: &Session<'_>, chunk: usize) {
        let (ring, own) = (self.ring, self.exchange.own);
        let piece = ring.bytes_of(2 * chunk + 1, self.exchange.shape.longest);
        self.exchange.buffers.take_from_others(piece.clone(), &|peer| {
            let place = self.stage.at(ring.offset(chunk % 2, part(ring.parts, own, peer)));
            place.prefetch::<true>(piece.len());
            place
        });
    }
}
