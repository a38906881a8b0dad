//! Times collectives on `alloc_host`'s memory beside those on plain slices, in alternating batches.
//! The input is rewritten before each call, as in training, and only the calls are timed.
//! `benches/costs` runs it.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use leancomm::{CommContext, CommContextManager, HostBuffer, Place, ReduceOp};

const PAIRS: usize = 21;
/// A slice starts this far into its buffer.
const MARGIN: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Case {
    /// On the buffer itself, so the call is queued.
    AllreduceOfABuffer,
    AllreduceOfAllItsElements,
    AllreduceOfASlice,
    /// What an adapter would have to do with a framework's own tensor.
    AllreduceOfACopy,
    Allgather,
    ReduceScatter,
    Broadcast,
}

/// A context, with all ranks' elements and one rank's share of them.
struct Side<'a> {
    comm: &'a CommContext,
    all: HostBuffer<f32>,
    share: HostBuffer<f32>,
    tensor: Vec<f32>,
    is_registered: bool,
}

impl<'a> Side<'a> {
    fn new(comm: &'a CommContext, case: Case, len: usize, is_registered: bool) -> Result<Self> {
        let buffer =
            |len| if is_registered { comm.alloc_host(len) } else { Ok(vec![0.0; len].into()) };
        let margin = if case == Case::AllreduceOfASlice { MARGIN } else { 0 };
        let tensor = vec![0.0; if case == Case::AllreduceOfACopy { len } else { 0 }];
        Ok(Self {
            comm,
            all: buffer(margin + len)?,
            share: buffer(len / comm.size())?,
            tensor,
            is_registered,
        })
    }

    fn input(&mut self, case: Case) -> Result<&mut [f32]> {
        Ok(match case {
            Case::Allgather => self.share.write()?,
            Case::AllreduceOfACopy => &mut self.tensor,
            _ => self.all.write()?,
        })
    }

    /// Returns the result.
    fn call(&mut self, case: Case) -> Result<&[f32]> {
        let (Self { comm, all, share, tensor, is_registered }, sum) = (self, ReduceOp::Sum);
        match (case, *is_registered) {
            (Case::AllreduceOfABuffer, true) => comm.allreduce(all, sum)?,
            (Case::AllreduceOfABuffer | Case::AllreduceOfAllItsElements, _) => {
                comm.allreduce(all.write()?, sum)?
            }
            (Case::AllreduceOfASlice, _) => {
                comm.allreduce(&mut all.write()?[MARGIN..], sum)?;
                return Ok(&all.read()?[MARGIN..]);
            }
            (Case::AllreduceOfACopy, is_registered) => {
                let copy = all.write()?;
                if is_registered {
                    copy.copy_from_slice(tensor);
                    comm.allreduce(copy, sum)?;
                    tensor.copy_from_slice(copy);
                } else {
                    comm.allreduce(tensor, sum)?;
                }
                return Ok(tensor);
            }
            (Case::Allgather, _) => comm.allgather(share.read()?, all.write()?)?,
            (Case::ReduceScatter, _) => {
                comm.reduce_scatter(all.read()?, share.write()?, sum)?;
                return Ok(share.read()?);
            }
            (Case::Broadcast, _) => comm.broadcast(all.write()?, 0)?,
        }
        Ok(all.read()?)
    }

    /// The slowest rank's seconds.
    fn batch(&mut self, case: Case) -> Result<f64> {
        let (comm, mut time) = (self.comm, Duration::ZERO);
        let (len, calls) = (self.share.len(), (2_000_000 / self.all.len()).max(1));
        // The first is not timed: it brings this side's memory back into the cache.
        for call in 0..=calls {
            self.input(case)?.fill((call + comm.rank()) as f32);
            comm.barrier()?;
            let start = Instant::now();
            let result = self.call(case)?;
            time += start.elapsed() * u32::from(call > 0);
            let expected = |block: usize| match case {
                Case::Allgather => call + block,
                Case::Broadcast => call,
                _ => (call..call + comm.size()).sum(),
            };
            let is_right = |(index, block): (usize, &[f32])| {
                block.iter().all(|&element| element == expected(index) as f32)
            };
            ensure!(
                call < calls || result.chunks(len).enumerate().all(is_right),
                "a result of {case:?} is wrong"
            );
        }
        let mut slowest = [time.as_secs_f64()];
        comm.allreduce(&mut slowest, ReduceOp::Max)?;
        Ok(slowest[0])
    }
}

fn main() -> Result<()> {
    let manager = CommContextManager::from_env()?;
    // Two contexts, as one with registered memory spends an exchange more on a plain slice.
    let contexts =
        [manager.create("plain", Place::Cpu)?, manager.create("registered", Place::Cpu)?];
    for &case in Case::value_variants() {
        let mut ratios = Vec::new();
        for bytes in (16..=26).step_by(2).map(|power| 1usize << power) {
            let len = (bytes / 4).next_multiple_of(manager.world_size());
            let mut sides = [
                Side::new(&contexts[0], case, len, false)?,
                Side::new(&contexts[1], case, len, true)?,
            ];
            let mut samples = Vec::new();
            for pair in 0..if bytes > 8 << 20 { PAIRS / 3 } else { PAIRS } {
                let mut times = [0.0; 2];
                for side in [pair % 2, 1 - pair % 2] {
                    times[side] = sides[side].batch(case)?;
                }
                samples.push([times[0] / times[1]]);
            }
            ratios.push((bytes >> 10, leancomm_benches::medians(samples)[0]));
        }
        let mean =
            (ratios.iter().map(|(_, ratio)| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
        let sizes: Vec<_> =
            ratios.iter().map(|(size, ratio)| format!("{size} KiB {ratio:.2}")).collect();
        if manager.rank() == 0 {
            println!(
                "{case:?}: registered memory has {mean:.2} times a plain slice's speed; {}",
                sizes.join(", ")
            );
        }
    }
    Ok(())
}
