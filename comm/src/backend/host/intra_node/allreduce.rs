//! One-shot and two-shot allreduce, of n bytes among p ranks.
//!
//! A small message is one-shot: each rank posts its data inline, and reads and reduces its peers'
//! (p-1)n bytes. Among many ranks, a few each reduce one cache line of all the messages, and post
//! the result in a second exchange.
//!
//! A larger message is two-shot, a direct reduce-scatter and allgather: each rank writes and reads
//! 2n(p-1)/p bytes of staging. It is cut into *chunks*, and each chunk into one *slice* for each
//! rank, its *owner*. Slices make a round trip: the owner reduces the others' copies with its own
//! data, in rank order, and answers with the result.

use std::ops::Range;

use leancomm_kernels::{Kernel, LINE};

use super::registered;
use super::round_trip::{self, RoundTrip};
use super::transfer::{self, LocalAlgorithm};
use crate::backend::host::fused::Operand;
use crate::backend::host::select::{Choice, select};
use crate::op::Algorithm;
use crate::team::{Channel, Session};
use crate::transport::shm::{Reducer, Region};
use crate::types::{LocalRank, Result};

#[inline]
pub(in crate::backend::host) fn run(
    session: &mut Session<'_>,
    reducer: &mut Reducer,
    kernel: Kernel,
    mut message: impl Operand,
) -> Result<()> {
    let bytes = message.len();
    if session.channel().size() == 1 {
        message.visit(0..bytes, |_, (source, target)| {
            _ = source.inspect(|source| target.copy_from_slice(source))
        });
        return Ok(());
    }
    transfer::run(session, Allreduce { reducer, kernel, message }, bytes)
}

struct Allreduce<'a, M> {
    reducer: &'a mut Reducer,
    kernel: Kernel,
    message: M,
}

impl<M: Operand> LocalAlgorithm for Allreduce<'_, M> {
    #[inline(always)]
    fn inline(&mut self, session: &mut Session<'_>, range: Range<usize>) -> Result<()> {
        self.message.visit(range.clone(), |at, (source, target)| match at {
            0 => session.write_inline(source.unwrap_or(target)),
            _ => session.outgoing().at(at).write(source.unwrap_or(target)),
        });
        session.exchange_expecting(|_| range.len())?;
        if select(session.channel(), Choice::InlineAllreduce) == Algorithm::ShardedInline {
            return self.reduce_shards(session, range);
        }
        self.reduce(range, |peer| session.incoming(peer), false);
        Ok(())
    }

    fn in_place(&mut self, session: &mut Session<'_>) -> Result<bool> {
        let Some(memory) = self.message.whole() else { return Ok(false) };
        registered::allreduce(session, self.reducer, self.kernel, memory)
    }

    fn staged(&mut self, session: &mut Session<'_>, start: usize) -> Result<bool> {
        let channel = session.channel();
        let Some(cut) = Cut::new(start..self.message.len(), channel) else {
            return Ok(false);
        };
        let stage = session.offer_staging();
        let chunks = cut.chunks;
        let mut slices = stage.map(|stage| Slices { allreduce: self, stage, cut });
        slices.iter_mut().for_each(|slices| slices.fill(session, 0));
        session.exchange()?;
        match slices {
            Some(slices) if channel.peers().all(|peer| session.staging_of(peer).is_some()) => {
                round_trip::run(session, chunks, slices).map(|()| true)
            }
            _ => Ok(false),
        }
    }
}

impl<M: Operand> Allreduce<'_, M> {
    /// Divides the reduction among the ranks, once all have posted the bytes in `range`.
    #[inline(never)]
    fn reduce_shards(&mut self, session: &mut Session<'_>, range: Range<usize>) -> Result<()> {
        let (own, share) = (
            session.channel().own().0,
            range.len().div_ceil(session.channel().size()).next_multiple_of(LINE),
        );
        let shares = || transfer::pieces(range.clone(), share.max(1));
        if let Some(ours) = shares().nth(own) {
            self.reduce(ours.clone(), |peer| session.incoming(peer).at(own * share), false);
            self.message.visit(ours, |at, (_, result)| session.outgoing().at(at).write(result));
        }
        session.exchange()?;
        for (owner, theirs) in shares().enumerate().filter(|&(owner, _)| owner != own) {
            self.message.visit(theirs, |at, (_, result)| {
                session.incoming(LocalRank(owner)).at(at).read(result)
            });
        }
        Ok(())
    }

    #[inline(always)]
    fn reduce<'r>(
        &mut self,
        range: Range<usize>,
        copy_from: impl Fn(LocalRank) -> Region<'r>,
        write_back: bool,
    ) {
        self.message.visit(range, |at, memory| {
            self.reducer.reduce(self.kernel, memory, |peer| copy_from(peer).at(at), write_back);
        });
    }
}

struct Slices<'s, 'a, M> {
    allreduce: &'s mut Allreduce<'a, M>,
    stage: Region<'s>,
    cut: Cut,
}

impl<M: Operand> RoundTrip for Slices<'_, '_, M> {
    fn fill(&mut self, session: &Session<'_>, chunk: usize) {
        let (channel, cut) = (session.channel(), &self.cut);
        for owner in channel.peers() {
            let copy = self.stage.at(cut.offset(chunk, owner, channel.own()));
            self.allreduce.message.visit(cut.slice(chunk, owner), |at, (source, target)| {
                copy.at(at).write(source.unwrap_or(target))
            });
        }
    }

    fn answer(&mut self, session: &Session<'_>, chunk: usize) {
        let (channel, cut) = (session.channel(), &self.cut);
        let copy_from = |peer| {
            let stage = session.staging_of(peer).expect("all ranks have offered a staging buffer");
            stage.at(cut.offset(chunk, channel.own(), peer))
        };
        channel.peers().for_each(|peer| copy_from(peer).prefetch::<true>(cut.slice_bytes));
        self.allreduce.reduce(cut.slice(chunk, channel.own()), copy_from, true);
    }

    fn drain(&mut self, session: &Session<'_>, chunk: usize) {
        let (channel, cut) = (session.channel(), &self.cut);
        for owner in channel.peers() {
            let result = self.stage.at(cut.offset(chunk, owner, channel.own()));
            // Prefetched for writing, because these lines are filled again next.
            result.prefetch::<true>(cut.slice_bytes);
            self.allreduce
                .message
                .visit(cut.slice(chunk, owner), |at, (_, target)| result.at(at).read(target));
        }
    }
}

/// How a message is cut into chunks and slices, the same on all ranks. Slices are whole cache
/// lines, and so whole elements.
struct Cut {
    whole: Range<usize>,
    ranks: usize,
    slice_bytes: usize,
    chunks: usize,
}

impl Cut {
    /// `None` if a staging buffer is too small for this many ranks.
    fn new(whole: Range<usize>, channel: &Channel) -> Option<Self> {
        let (ranks, staging_bytes) = (channel.size(), channel.staging_bytes());
        let largest =
            (staging_bytes / (2 * (ranks - 1)) / LINE * LINE).min(channel.chunks().largest);
        if largest == 0 {
            return None;
        }
        // Equal chunks, so that the last does not leave some owners idle.
        let chunks = whole.len().div_ceil(ranks * largest);
        let slice_bytes = whole.len().div_ceil(ranks * chunks).next_multiple_of(LINE);
        Some(Self { whole, ranks, slice_bytes, chunks })
    }

    /// The bytes of the message in `owner`'s slice of `chunk`. At the end they may be few or none.
    #[inline]
    fn slice(&self, chunk: usize, owner: LocalRank) -> Range<usize> {
        let start = self.whole.start + (chunk * self.ranks + owner.0) * self.slice_bytes;
        start.min(self.whole.end)..(start + self.slice_bytes).min(self.whole.end)
    }

    /// The offset of `owner`'s slice in the staging buffer of `filler`, which omits its own slice.
    #[inline]
    fn offset(&self, chunk: usize, owner: LocalRank, filler: LocalRank) -> usize {
        (chunk % 2 * (self.ranks - 1) + owner.0 - usize::from(owner > filler)) * self.slice_bytes
    }
}
