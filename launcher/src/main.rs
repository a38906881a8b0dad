//! The `leancomm` command.

mod bench;
mod console;
mod doctor;
mod limits;
mod procfs;
mod run;
mod trace;

use std::process::ExitCode;

use clap::Parser;

/// Starts the ranks of a leancomm job, benchmarks collectives, checks the set-up, and reads traces.
#[derive(Parser)]
#[command(name = "leancomm", version)]
enum Command {
    /// Start a program once for each of this host's ranks
    #[command(after_help = "Example: leancomm run -n 4 -- ./train --epochs 3")]
    Run(run::Options),
    /// Time and check a collective over a range of sizes, as nccl-tests does
    #[command(after_help = "Example: leancomm bench allreduce --ranks 4 -b 1K -e 16M -d bf16")]
    Bench(bench::Options),
    /// Show the launcher, driver, GPUs and NCCL that leancomm sees, and try an allreduce on each place
    Doctor,
    /// Merge the traces that LEANCOMM_TRACE has written into a timeline, and summarize them
    #[command(
        after_help = "Example: LEANCOMM_TRACE=traces leancomm run -n 4 -- ./train; leancomm trace traces"
    )]
    Trace(trace::Options),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(options) => run::launch(&options),
        Command::Bench(options) => bench::main(&options),
        Command::Doctor => doctor::main(),
        Command::Trace(options) => trace::main(&options),
    };
    ExitCode::from(console::exit_code(outcome))
}
