//! The chaos runner: seeded programs in real processes, each with a fault at a random moment.
//!
//! A seed fixes the program, the layout, the fault and its delay. Where the fault lands is up to
//! the scheduler.

mod case;
mod driver;
mod rank;
mod soak;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use case::{Case, Choices};
use clap::Parser;
use leancomm_tests::usage;

#[global_allocator]
static ALLOCATOR: usage::Counting = usage::Counting;

#[derive(Parser)]
struct Options {
    /// The number of cases, each with one fault
    #[arg(long, default_value_t = 2000)]
    cases: u64,
    /// That of the first case
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many cases run at a time. Most of their time is spent waiting for deadlines
    #[arg(long, default_value_t = 12, value_parser = clap::value_parser!(u8).range(1..))]
    jobs: u8,
    /// In place of the cases, this many operations without a fault
    #[arg(long, value_name = "OPERATIONS", value_parser = clap::value_parser!(u64).range(1..))]
    soak: Option<u64>,
    #[command(flatten)]
    choices: Choices,
    #[arg(long, hide = true)]
    as_rank_of: Option<u64>,
}

fn main() -> ExitCode {
    let (options, start) = (Options::parse(), Instant::now());
    if let Some(seed) = options.as_rank_of {
        be_a_rank(&options, seed);
        return ExitCode::SUCCESS;
    }
    let has_passed =
        if options.soak.is_some() { drive_soak(&options) } else { drive_cases(&options) };
    println!("{} in {:.0?}", if has_passed { "passed" } else { "FAILED" }, start.elapsed());
    if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Afterwards the process must be as it was. The simulated driver keeps threads, files and memory.
fn be_a_rank(options: &Options, seed: u64) {
    let case = Case::new(seed, &options.choices);
    let is_on_gpus = if options.soak.is_some() {
        options.choices.on_devices() == Some(true)
    } else {
        case.is_on_gpus
    };
    println!("seed {seed}");
    let (descriptors, heap) = (usage::descriptors().len(), usage::heap_bytes());
    match options.soak {
        Some(operations) => soak::run(operations, seed, &options.choices).unwrap(),
        None => rank::run(&case, &options.choices),
    }
    let leftovers = || {
        let has_segments =
            std::fs::read_to_string("/proc/self/maps").unwrap().contains("memfd:leancomm");
        let others = [
            usage::threads() - 1,
            usage::descriptors().len() - descriptors,
            usage::heap_bytes().saturating_sub(heap + 4096),
        ];
        (has_segments, if is_on_gpus { [0; 3] } else { others })
    };
    let start = Instant::now();
    while leftovers() != (false, [0; 3]) {
        assert!(
            start.elapsed().as_secs() < 20,
            "segments, and threads, descriptors and heap, are left: {:?}",
            leftovers()
        );
        std::thread::sleep(Duration::from_millis(5));
    }
    println!("{}", driver::FINISHED);
}

fn drive_soak(Options { seed, choices, soak, .. }: &Options) -> bool {
    let limit = Duration::from_secs(60 + soak.unwrap_or(0) / 500);
    let fates = driver::run_ranks(
        *seed,
        choices.layout.as_deref().unwrap_or("aa"),
        choices.on_devices() == Some(true),
        &[],
        limit,
    );
    print!("{}", driver::account(&fates));
    fates.iter().all(driver::Fate::has_finished)
}

fn drive_cases(options: &Options) -> bool {
    let (seeds, results) =
        (Mutex::new(options.seed..options.seed + options.cases), Mutex::new(Vec::new()));
    let next = || seeds.lock().unwrap().next().map(|seed| Case::new(seed, &options.choices));
    std::thread::scope(|scope| {
        for _ in 0..options.jobs {
            scope.spawn(|| {
                while let Some(case) = next() {
                    let outcome =
                        driver::run_case(&case).map_err(|account| println!("==== {account}"));
                    results.lock().unwrap().push((case, outcome));
                }
            });
        }
    });

    let (results, mut counts) = (results.into_inner().unwrap(), BTreeMap::<_, [usize; 3]>::new());
    for (case, outcome) in &results {
        let [all, on_gpus, failed] = counts.entry(case.fault).or_default();
        (*all, *on_gpus, *failed) = (
            *all + 1,
            *on_gpus + usize::from(case.is_on_gpus),
            *failed + usize::from(outcome.is_err()),
        );
    }
    for (fault, [all, on_gpus, failed]) in counts {
        println!("{fault:?}: {all} cases, {on_gpus} of them on simulated devices, {failed} failed");
    }
    let mut delays: Vec<_> = results.iter().filter_map(|(_, outcome)| outcome.ok()?).collect();
    delays.sort_unstable();
    if let [.., longest] = delays[..] {
        println!(
            "from a kill to the last survivor's error: {:.1?} as the median, {longest:.1?} at most",
            delays[delays.len() / 2]
        );
    }
    results.iter().all(|(_, outcome)| outcome.is_ok())
}
