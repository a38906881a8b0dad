//! Timing and checking both sides at one size.

#![allow(unsafe_code)]

use std::time::Instant;

use anyhow::{Result, ensure};
use leancomm::{CommContext, DeviceBuffer, ReduceOp};

use crate::raw::RawNccl;

/// Pairs of batches run for this long, within the bounds below. A fixed number would be too few on
/// NVLink, or take minutes where ranks share a GPU.
const SAMPLING_SECONDS: f64 = 1.0;
const LEAST_PAIRS: usize = 9;
const MOST_PAIRS: usize = 1001;

#[derive(Clone, Copy, Debug)]
pub enum Side {
    Leancomm,
    Raw,
}

/// The slowest rank's microseconds per call in one batch.
#[derive(Clone, Copy)]
pub struct Timing {
    /// Until the last call has returned.
    pub queued: f64,
    /// Until the sync after it has returned.
    pub finished: f64,
}

pub struct Pair {
    pub ours: Timing,
    pub raw: Timing,
}

pub struct Trial<'a> {
    pub host: &'a CommContext,
    pub comm: &'a CommContext,
    /// On the stream of `comm`.
    pub raw: &'a RawNccl,
    pub buffer: DeviceBuffer<f32>,
}

impl Trial<'_> {
    /// Runs one call of each side on fresh data, and compares the results. The first time, this
    /// also makes NCCL connect the algorithm for this size.
    pub fn check(&mut self) -> Result<()> {
        // Small whole numbers, so that every order of summing gives the same result.
        let element = |rank: usize, index: usize| ((index + 7 * rank) % 251) as f32;
        let (rank, ranks, len) = (self.comm.rank(), self.comm.size(), self.buffer.len());
        let own: Vec<f32> = (0..len).map(|index| element(rank, index)).collect();
        let period: Vec<f32> =
            (0..251).map(|index| (0..ranks).map(|rank| element(rank, index)).sum()).collect();
        for side in [Side::Leancomm, Side::Raw] {
            self.buffer.copy_from_slice(&own)?;
            self.batch(side, 1)?;
            ensure!(
                self.buffer.to_vec()?.chunks(251).all(|sums| period.starts_with(sums)),
                "{side:?}: the sums of {len} elements are wrong on rank {rank}"
            );
        }
        Ok(())
    }

    pub fn batch(&mut self, side: Side, calls: usize) -> Result<Timing> {
        let Self { host, comm, raw, buffer } = self;
        // So that a batch starts on an idle stream, with none of leancomm's operations open.
        comm.sync_comm_stream()?;
        match side {
            Side::Leancomm => time(
                host,
                calls,
                || Ok(comm.allreduce(buffer, ReduceOp::Sum)?),
                || Ok(comm.sync_comm_stream()?),
            ),
            // All within `lend`, whose own driver calls must not count as NCCL's.
            Side::Raw => {
                let len = buffer.len();
                // SAFETY: `comm` keeps the stream alive, and the buffer is lent to it.
                buffer.lend(comm.stream(), |pointer| unsafe {
                    time(host, calls, || raw.allreduce(pointer, len), || raw.sync())
                })?
            }
        }
    }

    pub fn pairs(&mut self, calls: usize) -> Result<Vec<Pair>> {
        alternate(calls, |side| self.batch(side, calls))
    }
}

/// Batches of both sides, in which each goes first in turn.
pub fn alternate(calls: usize, mut batch: impl FnMut(Side) -> Result<Timing>) -> Result<Vec<Pair>> {
    // Untimed: a first batch makes the events and entries that later ones reuse.
    batch(Side::Leancomm)?;
    batch(Side::Raw)?;

    let (mut pairs, mut seconds) = (Vec::new(), 0.0);
    while pairs.len() < LEAST_PAIRS || pairs.len() < MOST_PAIRS && seconds < SAMPLING_SECONDS {
        let pair = if pairs.len() % 2 == 0 {
            let ours = batch(Side::Leancomm)?;
            Pair { ours, raw: batch(Side::Raw)? }
        } else {
            let raw = batch(Side::Raw)?;
            Pair { ours: batch(Side::Leancomm)?, raw }
        };
        // From times that all ranks share, so that they stop together.
        seconds += (pair.ours.finished + pair.raw.finished) * calls as f64 / 1e6;
        pairs.push(pair);
    }
    Ok(pairs)
}

fn time(
    host: &CommContext,
    calls: usize,
    mut queue: impl FnMut() -> Result<()>,
    sync: impl FnOnce() -> Result<()>,
) -> Result<Timing> {
    // Twice, as a rank that had to wait long in the first has slept, and would start late.
    host.barrier()?;
    host.barrier()?;
    let start = Instant::now();
    for _ in 0..calls {
        queue()?;
    }
    let queued = start.elapsed();
    sync()?;
    let mut micros = [queued, start.elapsed()].map(|time| time.as_secs_f64() * 1e6 / calls as f64);
    host.allreduce(&mut micros, ReduceOp::Max)?;
    Ok(Timing { queued: micros[0], finished: micros[1] })
}
