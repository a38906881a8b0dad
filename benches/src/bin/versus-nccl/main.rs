//! Times leancomm's allreduce beside raw calls to a blocking NCCL: in the same processes, on the
//! same stream and buffer, in alternating batches. `ci/gpu` runs it with one rank for each GPU.
//!
//! Times are the slowest rank's, and each figure is the median over the pairs of batches. The last
//! line says whether the goal is met. Only an error or a wrong sum makes the program fail.

mod raw;
mod trial;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use cudarc::driver::CudaContext;
use leancomm::{CommContext, CommContextManager, DeviceBuffer, Place};
use leancomm_benches::medians;
use raw::RawNccl;
use trial::{Pair, Side, Trial, alternate};

const MIB: usize = 1 << 20;

/// The most microseconds that queueing may take beyond raw NCCL's.
const HOST_COST_GOAL: f64 = 2.0;
/// The least percentage of raw NCCL's bus bandwidth, from 1 MiB up.
const BANDWIDTH_GOAL: f64 = 99.0;

/// Far fewer than fill CUDA's or NCCL's queues, so that no call waits for the GPU. Yet each batch
/// has its share of the work that leancomm does on every 32nd call.
const HOST_COST_CALLS: usize = 32;
/// As in nccl-tests, or fewer where a batch would take more than `LONGEST_BATCH_MICROS`.
const BANDWIDTH_CALLS: usize = 20;
const LONGEST_BATCH_MICROS: f64 = 100_000.0;

#[derive(Parser)]
struct Options {
    /// What to measure
    measurement: Measurement,
    /// The greatest size for the bandwidth and the windows
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u32).range(1..))]
    largest_mib: u32,
}

#[derive(Clone, Copy, ValueEnum)]
enum Measurement {
    /// The host's time to queue a call
    HostCost,
    /// The bus bandwidth, with the sync at the end of each batch
    Bandwidth,
    /// leancomm on `alloc_device`'s memory, beside leancomm on plain memory
    Windows,
}

/// The figure at the worst size, in words.
struct Outcome {
    figure: String,
    /// `None` if there is no goal.
    meets_goal: Option<bool>,
}

struct Bench<'a> {
    host: &'a CommContext,
    comm: &'a CommContext,
    raw: &'a RawNccl,
}

impl Bench<'_> {
    fn say(&self, line: &str) {
        if self.host.rank() == 0 {
            println!("{line}");
        }
    }

    /// A trial whose first results have been checked.
    fn trial(&self, bytes: usize) -> Result<Trial<'_>> {
        let Self { host, comm, raw } = self;
        let buffer = DeviceBuffer::zeros(comm.place(), bytes / size_of::<f32>())?;
        let mut trial = Trial { host, comm, raw, buffer };
        trial.check().map(|()| trial)
    }

    fn host_cost(&self) -> Result<Outcome> {
        self.say(&format!(
            "# us per call in batches of {HOST_COST_CALLS}; goal: at most {HOST_COST_GOAL} us extra to queue\n\
             #    bytes  pairs  our queue  raw queue      extra [quartiles]  our total  raw total"
        ));
        let mut worst = (f64::NEG_INFINITY, 0.0);
        for bytes in [1 << 10, 256 << 10] {
            let mut trial = self.trial(bytes)?;
            let pairs = trial.pairs(HOST_COST_CALLS)?;
            trial.check()?;

            let columns =
                |Pair { ours, raw }: &Pair| [ours.queued, raw.queued, ours.finished, raw.finished];
            let [ours, raw, our_total, raw_total] = medians(pairs.iter().map(columns).collect());
            let [low, extra, high] = quartiles(&pairs, |pair| pair.ours.queued - pair.raw.queued);
            self.say(&format!(
                "{bytes:>10} {:>6} {ours:>10.2} {raw:>10.2} {extra:>+10.2} [{low:+.2} {high:+.2}] {our_total:>10.1} {raw_total:>10.1}",
                pairs.len()
            ));
            if extra > worst.0 {
                worst = (extra, raw);
            }
        }
        let (extra, raw) = worst;
        let figure = format!("{extra:+.2} us on raw NCCL's {raw:.2}");
        Ok(Outcome { figure, meets_goal: Some(extra <= HOST_COST_GOAL) })
    }

    fn bandwidth(&self, largest: usize) -> Result<Outcome> {
        self.say(&format!(
            "# goal: {BANDWIDTH_GOAL}% of raw NCCL's bus bandwidth from 1 MiB up\n\
             #    bytes  pairs  calls     our us     raw us   our GB/s   raw GB/s  percent [quartiles]"
        ));
        let ranks = self.comm.size() as f64;
        let mut worst = (f64::INFINITY, 0);
        for bytes in sizes(largest) {
            let mut trial = self.trial(bytes)?;
            let calls = calls_in_a_batch(&mut trial)?;
            let pairs = trial.pairs(calls)?;
            trial.check()?;

            let columns = |pair: &Pair| [pair.ours.finished, pair.raw.finished];
            let [ours, raw] = medians(pairs.iter().map(columns).collect());
            let [low, percent, high] =
                quartiles(&pairs, |pair| 100.0 * pair.raw.finished / pair.ours.finished);
            let busbw = |micros: f64| bytes as f64 / micros / 1e3 * 2.0 * (ranks - 1.0) / ranks;
            self.say(&format!(
                "{bytes:>10} {:>6} {calls:>6} {ours:>10.1} {raw:>10.1} {:>10.2} {:>10.2} {percent:>8.2} [{low:.1} {high:.1}]",
                pairs.len(),
                busbw(ours),
                busbw(raw)
            ));
            if bytes >= MIB && percent < worst.0 {
                worst = (percent, bytes);
            }
        }
        let (percent, bytes) = worst;
        let figure = format!("{percent:.2}% of raw NCCL's at {} MiB", bytes / MIB);
        Ok(Outcome { figure, meets_goal: Some(percent >= BANDWIDTH_GOAL) })
    }

    fn windows(&self, largest: usize) -> Result<Outcome> {
        self.say("#    bytes  pairs  calls  window us   plain us    speed [quartiles]");
        let mut speeds = Vec::new();
        for bytes in sizes(largest) {
            let mut plain = self.trial(bytes)?;
            let mut window = Trial { buffer: self.comm.alloc_device(plain.buffer.len())?, ..plain };
            window.check()?;
            let calls = calls_in_a_batch(&mut plain)?;
            let pairs = alternate(calls, |side| match side {
                Side::Leancomm => window.batch(Side::Leancomm, calls),
                Side::Raw => plain.batch(Side::Leancomm, calls),
            })?;
            window.check().and(plain.check())?;

            let columns = |pair: &Pair| [pair.ours.finished, pair.raw.finished];
            let [on_window, on_plain] = medians(pairs.iter().map(columns).collect());
            let [low, speed, high] =
                quartiles(&pairs, |pair| pair.raw.finished / pair.ours.finished);
            self.say(&format!(
                "{bytes:>10} {:>6} {calls:>6} {on_window:>10.1} {on_plain:>10.1} {speed:>8.2} [{low:.2} {high:.2}]",
                pairs.len()
            ));
            speeds.push(speed);
        }
        speeds.sort_by(f64::total_cmp);
        let figure = format!(
            "{:.2} to {:.2} times plain memory's speed",
            speeds[0],
            speeds[speeds.len() - 1]
        );
        Ok(Outcome { figure, meets_goal: None })
    }
}

fn sizes(largest: usize) -> impl Iterator<Item = usize> {
    let sizes = std::iter::successors(Some(4 << 10), |bytes| Some(4 * bytes));
    sizes.take_while(move |&bytes| bytes < largest).chain([largest])
}

fn calls_in_a_batch(trial: &mut Trial<'_>) -> Result<usize> {
    // The faster of two, so that one delay does not shorten all batches.
    let mut one_call = || trial.batch(Side::Raw, 1).map(|timing| timing.finished);
    let one_call = one_call()?.min(one_call()?);
    Ok(((LONGEST_BATCH_MICROS / one_call) as usize).clamp(2, BANDWIDTH_CALLS))
}

/// The median, between the two values that show whether a miss could be noise.
fn quartiles(pairs: &[Pair], figure: impl Fn(&Pair) -> f64) -> [f64; 3] {
    let mut figures: Vec<_> = pairs.iter().map(figure).collect();
    figures.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarters| figures[figures.len() * quarters / 4])
}

fn main() -> Result<()> {
    let options = Options::parse();
    ensure!(
        std::env::var_os("NCCL_COMM_BLOCKING").is_none(),
        "NCCL_COMM_BLOCKING would override both sides; choose leancomm's mode with LEANCOMM_NCCL_MODE"
    );
    let manager = CommContextManager::from_env()?;
    ensure!(manager.world_size() > 1, "one rank would not use NCCL; start at least two");
    let place @ Place::Cuda(ordinal) = manager.local_cuda_place()? else { unreachable!() };
    let (host, comm) = (manager.create("host", Place::Cpu)?, manager.create("gpu", place)?);
    // This also makes the GPU current, as raw NCCL needs.
    let gpu = CudaContext::new(ordinal)?;
    let raw = RawNccl::connect(&host, &comm)?;
    let bench = Bench { host: &host, comm: &comm, raw: &raw };

    let card = gpu.name()?;
    let mode = std::env::var("LEANCOMM_NCCL_MODE").unwrap_or_else(|_| "unset".to_owned());
    bench.say(&format!(
        "# {} ranks on {card}; NCCL {}; LEANCOMM_NCCL_MODE is {mode}",
        comm.size(),
        raw.nccl.version
    ));
    let Outcome { figure, meets_goal } = match options.measurement {
        Measurement::HostCost => bench.host_cost()?,
        Measurement::Bandwidth => bench.bandwidth(options.largest_mib as usize * MIB)?,
        Measurement::Windows => bench.windows(options.largest_mib as usize * MIB)?,
    };
    let status =
        meets_goal.map_or("", |is_met| if is_met { ", goal met" } else { ", goal MISSED" });
    let caveat = if card.starts_with("Simulated") { " on the simulator" } else { "" };
    bench.say(&format!("result: {figure}{status}{caveat}"));
    raw.destroy()
}
