//! Collectives on registered memory, which need no staging.
//!
//! While any member has a registered buffer, a long collective starts with an exchange of *offers*,
//! which say where the members' data lies. If some of it is in plain memory, the usual algorithm follows.
//!
//! A member that gives up may reuse its memory at once. So a reader checks afterwards that it has
//! not, and peers write only into a whole buffer, which the session then cuts off.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use leancomm_kernels::{Kernel, LINE};

use super::parts::{BlockBuffers, Shape};
use super::transfer::{pieces, slice_of};
use crate::device::host::Memory;
use crate::team::{Location, Registrations, Session};
use crate::transport::shm::{PAYLOAD_BYTES, Reducer, Region};
use crate::types::{LocalRank, Result};

// An offer is a word of these flags, and then its locations.
const HAS_REGISTERED: usize = 1;
const IS_COMPLETE: usize = 2;
const IS_WRITABLE: usize = 4;

const FLAGS_BYTES: usize = size_of::<usize>();
const MOST_LOCATIONS: usize = (PAYLOAD_BYTES - FLAGS_BYTES) / size_of::<Location>();

fn registrations<'s>(session: &'s Session<'_>) -> &'s Registrations {
    session.cursor.registrations.as_ref().expect("offers are made only with registrations")
}

/// Exchanges offers. Returns the flags that all members have.
fn offer(
    session: &mut Session<'_>,
    locations: impl Fn(&Registrations, usize) -> Location,
    count: usize,
    mut flags: usize,
) -> Result<usize> {
    let own = registrations(session);
    flags |= IS_COMPLETE | if own.has_own() { HAS_REGISTERED } else { 0 };
    for (index, location) in (0..count).map(|index| (index, locations(own, index))) {
        flags &= if location.is_somewhere() { !0 } else { !IS_COMPLETE };
        session
            .outgoing()
            .at(FLAGS_BYTES + index * size_of::<Location>())
            .write(bytemuck::bytes_of(&location.0));
    }
    session.write_inline(&flags.to_ne_bytes());
    session.exchange()?;
    let all = session.channel().members().map(|member| session.incoming(member).number());
    let (of_all, of_any) =
        all.fold((!0, 0), |(of_all, of_any), flags| (of_all & flags, of_any | flags));
    if of_any & HAS_REGISTERED == 0 {
        session.cursor.registrations = None;
        return Ok(0);
    }
    Ok(of_all)
}

/// The memory at one of the locations in `peer`'s offer.
#[inline]
fn offered<'s>(session: &'s Session<'_>, peer: LocalRank, index: usize) -> Region<'s> {
    let mut location = Location::default();
    session
        .incoming(peer)
        .at(FLAGS_BYTES + index * size_of::<Location>())
        .read(bytemuck::bytes_of_mut(&mut location.0));
    registrations(session).region(peer, location)
}

/// Checks that no peer has given up under this rank's reading, and waits until all are done with its
/// memory. `last` is the progress value for that.
fn finish(session: &mut Session<'_>, last: usize) -> Result<()> {
    let channel = session.channel();
    fence(SeqCst);
    // None can have finished, as it waits for this rank.
    channel.check_open()?;
    session.publish(last);
    session.await_progress(channel.peers(), last)?;
    session.finish_progress(last);
    Ok(())
}

/// The block exchange, in which readers take their parts straight from the writers. Returns whether
/// it has run.
#[inline(never)]
pub(super) fn block_exchange(
    session: &mut Session<'_>,
    shape: Shape,
    buffers: &mut dyn BlockBuffers,
) -> Result<bool> {
    let (own, size) = (session.channel().own(), session.channel().size());
    let parts = if shape.has_one_part { 1 } else { size };
    if parts > MOST_LOCATIONS {
        return Ok(false);
    }
    let has_readers = shape.writer.is_none_or(|writer| writer == own) && shape.reader != Some(own);
    let location = |own: &Registrations, part| {
        own.locate(buffers.part_for(shape.reader.unwrap_or(LocalRank(part))))
    };
    if offer(session, location, if has_readers { parts } else { 0 }, 0)? & IS_COMPLETE == 0 {
        return Ok(false);
    }
    if shape.reader.is_none_or(|reader| reader == own) {
        let (session, part) = (&*session, own.0.min(parts - 1));
        buffers.take(0..shape.longest, &|writer| offered(session, writer, part));
    }
    finish(session, 1).map(|()| true)
}

/// The two-shot allreduce. Returns whether it has run.
#[inline(never)]
pub(super) fn allreduce(
    session: &mut Session<'_>,
    reducer: &mut Reducer,
    kernel: Kernel,
    (source, target): (Option<&[u8]>, &mut [u8]),
) -> Result<bool> {
    let is_writable = source.is_none()
        && session.cursor.registrations.as_mut().is_some_and(|own| own.expose(target));
    let location =
        |own: &Registrations, index| own.locate([source.unwrap_or(target), target][index]);
    let flags = offer(session, location, 2, if is_writable { IS_WRITABLE } else { 0 })?;
    let (own, size) = (session.channel().own(), session.channel().size());
    if flags & IS_WRITABLE != 0 {
        // Each reduces one slice of all the buffers, and writes the result to all of them.
        let slice = slice_of(0..target.len(), own.0, size);
        let input = |peer| offered(session, peer, 0).at(slice.start);
        reducer.reduce(kernel, (None, &mut target[slice.clone()]), input, true);
        finish(session, 1)?;
    }
    session.take_back_memory(false);
    if flags & (IS_COMPLETE | IS_WRITABLE) == IS_COMPLETE {
        reduce_and_gather(session, reducer, kernel, (source, target))?;
    }
    Ok(flags & IS_COMPLETE != 0)
}

/// Only reads the peers: their inputs for its own slice of a chunk, and one chunk later their results.
fn reduce_and_gather(
    session: &mut Session<'_>,
    reducer: &mut Reducer,
    kernel: Kernel,
    (source, target): Memory<'_>,
) -> Result<()> {
    let (channel, bytes) = (session.channel(), target.len());
    let (own, size) = (channel.own(), channel.size());
    let count = bytes.div_ceil(size * channel.chunks().largest);
    let chunks = || pieces(0..bytes, bytes.div_ceil(count).next_multiple_of(LINE));
    let (mut to_reduce, last) = (chunks().enumerate(), chunks().len());
    let mut reduce_next = |session: &Session<'_>, target: &mut [u8]| {
        let Some((index, chunk)) = to_reduce.next() else { return };
        let slice = slice_of(chunk, own.0, size);
        let memory = (source.map(|source| &source[slice.clone()]), &mut target[slice.clone()]);
        reducer.reduce(kernel, memory, |peer| offered(session, peer, 0).at(slice.start), false);
        session.publish(index + 1);
    };
    reduce_next(session, target);
    for (index, chunk) in chunks().enumerate() {
        reduce_next(session, target);
        session.await_progress(channel.peers(), index + 1)?;
        for owner in channel.peers() {
            let slice = slice_of(chunk.clone(), owner.0, size);
            offered(session, owner, 1).at(slice.start).read(&mut target[slice]);
        }
    }
    finish(session, last + 1)
}
