//! Times leancomm beside an MPI: in the same processes, on the same `Vec`s, in alternating
//! batches. `benches/versus-mpi` runs it.
//!
//! For each size and case it prints both times per call in microseconds, and their ratio. Times
//! are those of the slowest rank, and each figure is the median over the pairs of batches.

mod mpi;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use leancomm::{CommContext, CommContextManager, Place, ReduceOp};

const BATCH_TIME: Duration = Duration::from_millis(2);

#[derive(Parser)]
struct Options {
    /// The MPI's build of mpi_shim.c
    shim: PathBuf,
    /// The least size, in bytes
    #[arg(long, default_value_t = 8)]
    from: usize,
    /// The greatest size, in bytes
    #[arg(long, default_value_t = 128 << 20)]
    to: usize,
    /// Pairs of batches for each figure
    #[arg(long, default_value = "21")]
    pairs: std::num::NonZeroUsize,
}

trait Contender {
    /// Sums, in place if there is no `src`.
    fn allreduce(&self, src: Option<&[f32]>, dst: &mut [f32]) -> Result<()>;
    fn broadcast(&self, buf: &mut [f32], root: usize) -> Result<()>;
}

impl Contender for CommContext {
    fn allreduce(&self, src: Option<&[f32]>, dst: &mut [f32]) -> Result<()> {
        Ok(match src {
            Some(src) => self.allreduce_into(src, dst, ReduceOp::Sum),
            None => self.allreduce(dst, ReduceOp::Sum),
        }?)
    }

    fn broadcast(&self, buf: &mut [f32], root: usize) -> Result<()> {
        Ok(self.broadcast(buf, root)?)
    }
}

#[derive(Clone, Copy, Debug)]
enum Case {
    InPlace,
    OutOfPlace,
    Broadcast,
}

/// One case at one size.
struct Trial<'a> {
    comm: &'a CommContext,
    case: Case,
    src: &'a [f32],
    dst: &'a mut [f32],
}

/// Small whole numbers, so that every order of summing gives the same result.
fn element(rank: usize, index: usize) -> f32 {
    ((index + 7 * rank) % 251) as f32
}

impl Trial<'_> {
    fn call(&mut self, contender: &impl Contender, root: usize) -> Result<()> {
        match self.case {
            Case::InPlace => contender.allreduce(None, self.dst),
            Case::OutOfPlace => contender.allreduce(Some(self.src), self.dst),
            Case::Broadcast => contender.broadcast(self.dst, root),
        }
    }

    fn check(&mut self, contender: &impl Contender, root: usize) -> Result<()> {
        self.dst.copy_from_slice(self.src);
        self.call(contender, root)?;
        let expected = |index| match self.case {
            Case::Broadcast => element(root, index),
            _ => (0..self.comm.size()).map(|rank| element(rank, index)).sum(),
        };
        let wrong =
            self.dst.iter().enumerate().filter(|&(index, &got)| got != expected(index)).count();
        ensure!(wrong == 0, "{wrong} of {} elements are wrong in {:?}", self.dst.len(), self.case);
        Ok(())
    }

    /// Microseconds per call.
    fn batch(&mut self, contender: &impl Contender, calls: usize) -> Result<f64> {
        // Untimed, to bring this contender's own memory back into the cache.
        self.call(contender, self.comm.size() - 1)?;
        self.comm.barrier()?;
        let start = Instant::now();
        for root in (0..self.comm.size()).cycle().take(calls) {
            self.call(contender, root)?;
        }
        let mut slowest = [start.elapsed().as_secs_f64() * 1e6 / calls as f64];
        self.comm.allreduce(&mut slowest, ReduceOp::Max)?;
        Ok(slowest[0])
    }

    /// Our time, the peer's, and the peer's over ours.
    fn measure(&mut self, peer: &impl Contender, pairs: usize) -> Result<[f64; 3]> {
        let comm = self.comm;
        self.check(comm, 0)?;
        self.check(peer, 0)?;
        let mut calls = comm.size();
        while self.batch(peer, calls)? * (calls as f64) < BATCH_TIME.as_secs_f64() * 1e6 {
            calls *= 2;
        }

        let mut samples = Vec::new();
        for pair in 0..pairs {
            let (ours, theirs) = if pair % 2 == 0 {
                (self.batch(comm, calls)?, self.batch(peer, calls)?)
            } else {
                let theirs = self.batch(peer, calls)?;
                (self.batch(comm, calls)?, theirs)
            };
            samples.push([ours, theirs, theirs / ours]);
        }
        self.check(comm, comm.size() - 1)?;
        self.check(peer, comm.size() - 1)?;
        Ok(leancomm_benches::medians(samples))
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    let comm = CommContextManager::from_env()?.create("bench", Place::Cpu)?;
    let peer = mpi::Mpi::init(&options.shim)?;
    ensure!(peer.size == comm.size(), "the shim and mpirun come from different MPIs");
    let say = |line: String| (comm.rank() == 0).then(|| println!("{line}"));
    say(format!(
        "# {} ranks; {}; ours, theirs and the ratio for each of",
        comm.size(),
        peer.version
    ));
    say("# allreduce in place, allreduce out of place, broadcast".to_owned());

    // Powers of two, and between them sizes that are not even whole cache lines.
    let sizes =
        (3..=27).flat_map(|power| [1 << power, (3 << power) / 2 + if power > 5 { 4 } else { 0 }]);
    for bytes in sizes.filter(|bytes| (options.from..=options.to).contains(bytes)) {
        let src: Vec<f32> = (0..bytes / 4).map(|index| element(comm.rank(), index)).collect();
        let mut dst = src.clone();
        let mut line = format!("{bytes:>10}");
        for case in [Case::InPlace, Case::OutOfPlace, Case::Broadcast] {
            let mut trial = Trial { comm: &comm, case, src: &src, dst: &mut dst };
            let [ours, theirs, ratio] = trial.measure(&peer, options.pairs.get())?;
            line += &format!("  {ours:>10.3} {theirs:>10.3} {ratio:>5.2}");
        }
        say(line);
    }
    peer.finalize();
    Ok(())
}
