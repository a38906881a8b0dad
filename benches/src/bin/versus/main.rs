//! Times leancomm beside a peer: in the same processes, on the same `Vec`s, in alternating
//! batches. `benches/versus` runs it.
//!
//! For each case and size it prints a line with both times per call in microseconds, and their ratio. Times
//! are those of the slowest rank, and each figure is the median over the pairs of batches.

mod case;
mod floor;
mod shim;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use case::{Call, Case, Contender, element};
use clap::{Parser, ValueEnum};
use leancomm::{CommContext, CommContextManager, Place, ReduceOp};

const BATCH_TIME: Duration = Duration::from_millis(2);

#[derive(Parser)]
#[command(args_override_self = true)]
struct Options {
    /// The peer's shim, or a floor: flags or memcpy
    peer: String,
    /// The cases, with commas between [default: all]
    #[arg(long, value_delimiter = ',')]
    cases: Vec<Case>,
    /// The sizes in bytes, with commas between [default: two for each power of two]
    #[arg(long, value_delimiter = ',', conflicts_with_all = ["from", "to"])]
    sizes: Vec<usize>,
    /// The least size, in bytes
    #[arg(long, default_value_t = 8)]
    from: usize,
    /// The greatest size, in bytes
    #[arg(long, default_value_t = 128 << 20)]
    to: usize,
    /// Pairs of batches for each figure
    #[arg(long, default_value = "11")]
    pairs: std::num::NonZeroUsize,
    /// A batch is one call, and only the first results are checked: for slow links
    #[arg(long)]
    single_calls: bool,
}

impl Options {
    fn sizes(&self) -> Vec<usize> {
        if !self.sizes.is_empty() {
            return self.sizes.clone();
        }
        // Powers of two, and between them sizes that are not even whole cache lines.
        (3..=27)
            .flat_map(|power| [1 << power, (3 << power) / 2 + if power > 5 { 4 } else { 0 }])
            .filter(|bytes| (self.from..=self.to).contains(bytes))
            .collect()
    }
}

struct Trial<'a> {
    comm: &'a CommContext,
    call: Call<'a>,
    single_calls: bool,
}

impl Trial<'_> {
    /// Microseconds per call.
    fn batch(&mut self, contender: &impl Contender, calls: usize) -> Result<f64> {
        // Untimed, to bring this contender's own memory back into the cache.
        if !self.single_calls {
            contender.run(&mut self.call, self.comm.size() - 1)?;
        }
        self.comm.barrier()?;
        let start = Instant::now();
        for root in (0..self.comm.size()).cycle().take(calls) {
            contender.run(&mut self.call, root)?;
        }
        let mut slowest = [start.elapsed().as_secs_f64() * 1e6 / calls as f64];
        self.comm.allreduce(&mut slowest, ReduceOp::Max)?;
        Ok(slowest[0])
    }

    /// Our time, the peer's, and the peer's over ours.
    fn measure(&mut self, peer: &impl Contender, pairs: usize) -> Result<[f64; 3]> {
        let comm = self.comm;
        self.call.check(comm, comm, 0)?;
        self.call.check(comm, peer, 0)?;
        let mut calls = if self.single_calls { 1 } else { comm.size() };
        while !self.single_calls
            && self.batch(peer, calls)? * (calls as f64) < BATCH_TIME.as_secs_f64() * 1e6
        {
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
        if !self.single_calls {
            self.call.check(comm, comm, comm.size() - 1)?;
            self.call.check(comm, peer, comm.size() - 1)?;
        }
        Ok(leancomm_benches::medians(samples))
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    let comm = CommContextManager::from_env()?.create("bench", Place::Cpu)?;
    match options.peer.as_str() {
        "flags" => compare(&options, &comm, &floor::Flags::new(&comm)?, "flags"),
        "memcpy" => compare(&options, &comm, &floor::Memcpy, "memcpy"),
        path => {
            let peer = shim::Shim::init(path.as_ref())?;
            ensure!(peer.size == comm.size(), "the shim and mpirun come from different MPIs");
            compare(&options, &comm, &peer, &peer.version)?;
            comm.barrier()?;
            peer.finalize();
            Ok(())
        }
    }
}

fn compare(
    options: &Options,
    comm: &CommContext,
    peer: &impl Contender,
    version: &str,
) -> Result<()> {
    let say = |line: String| (comm.rank() == 0).then(|| println!("{line}"));
    say(format!("# {} ranks; {version}; case, bytes, ours, theirs, ratio", comm.size()));

    let cases = if options.cases.is_empty() { Case::value_variants() } else { &options.cases };
    for bytes in options.sizes() {
        let src: Vec<f32> = (0..bytes / 4).map(|index| element(comm.rank(), index)).collect();
        let mut dst = src.clone();
        for &case in cases {
            let (call, single_calls) =
                (Call::new(case, comm, &src, &mut dst), options.single_calls);
            let mut trial = Trial { comm, call, single_calls };
            let [ours, theirs, ratio] = trial.measure(peer, options.pairs.get())?;
            let name = case.to_possible_value().expect("no case is hidden");
            say(format!(
                "{:<14} {bytes:>10} {ours:>10.3} {theirs:>10.3} {ratio:>6.3}",
                name.get_name()
            ));
        }
    }
    Ok(())
}
