//! The `leancomm` command.

mod bench;
mod doctor;
mod procfs;
mod run;
mod trace;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

/// The library's limit.
const MAX_WORLD_SIZE: usize = 65_536;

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
    ExitCode::from(exit_code(outcome))
}

/// Reports an error, if there is one.
fn exit_code(outcome: anyhow::Result<u8>) -> u8 {
    outcome.unwrap_or_else(|error| {
        report(&format!("{error:#}"));
        1
    })
}

/// A reader that has had enough, as `head` does, is no failure.
fn unless_closed(written: io::Result<()>) -> io::Result<()> {
    written.or_else(
        |error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) },
    )
}

/// Writes one whole line to stderr, and does not panic if that is closed.
fn report(message: &str) {
    let _ = io::stderr().write_all(format!("leancomm: {message}\n").as_bytes());
}
