//! The double-buffered pipeline for collectives in which every cache line carries data both ways.
//!
//! For each *chunk*, a rank *fills* its staging buffer. Each peer reads its share and writes an
//! *answer* over it, and the rank *drains* the answers. A core writes for free on lines that it has
//! just read, so this takes half as many transfers between cores as two one-way copies.
//!
//! The staging buffer has two *halves*, for the even and the odd chunks. Working on them in turn, a
//! rank only needs what its peers did one step ago, so it seldom waits.

use super::transfer::pieces;
use crate::team::Session;
use crate::types::Result;

pub(super) trait RoundTrip {
    fn fill(&mut self, session: &Session<'_>, chunk: usize);

    fn answer(&mut self, session: &Session<'_>, chunk: usize);

    /// Work that needs no peer, done while the answers travel.
    fn meanwhile(&mut self, _chunk: usize) {}

    fn drain(&mut self, session: &Session<'_>, chunk: usize);
}

/// The progress value that says that `chunk` is filled. The values rise in the order of `run`.
fn filled(chunk: usize) -> usize {
    chunk / 2 * 4 + chunk % 2 + 1
}

fn answered(chunk: usize) -> usize {
    filled(chunk) + 2
}

/// Runs the rest, once all have filled chunk 0. Afterwards no peer uses this rank's staging buffer.
#[inline]
pub(super) fn run(
    session: &mut Session<'_>,
    chunks: usize,
    mut trip: impl RoundTrip,
) -> Result<()> {
    let peers = session.channel().peers();
    if chunks > 1 {
        trip.fill(session, 1);
        session.publish(filled(1));
    }
    for pair in pieces(0..chunks, 2) {
        for chunk in pair.clone() {
            if chunk > 0 {
                session.await_progress(peers.clone(), filled(chunk))?;
            }
            trip.answer(session, chunk);
            session.publish(answered(chunk));
            trip.meanwhile(chunk);
        }
        for chunk in pair {
            session.await_progress(peers.clone(), answered(chunk))?;
            trip.drain(session, chunk);
            if chunk + 2 < chunks {
                trip.fill(session, chunk + 2);
                session.publish(filled(chunk + 2));
            }
        }
    }
    session.finish_progress(answered(chunks - 1));
    Ok(())
}
