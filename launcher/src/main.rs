//! The `leancomm` command.

mod bench;
mod console;
mod doctor;
mod gpus;
mod limits;
mod procfs;
mod run;
mod status;
mod text;
mod trace;
mod xpu_shim;

use std::process::ExitCode;

use clap::Parser;

/// Starts the ranks of a leancomm job, benchmarks collectives, checks the set-up, and shows what a job
/// waits for or has done.
#[derive(Parser)]
#[command(name = "leancomm", version)]
enum Command {
    /// Start a program once for each of this host's ranks
    #[command(
        after_help = "Example: leancomm run -n 4 -- ./train --epochs 3",
        args_override_self = true
    )]
    Run(Box<run::Options>),
    /// Time and check a collective over a range of sizes, as nccl-tests does
    #[command(after_help = "Example: leancomm bench allreduce --ranks 4 -b 1K -e 16M -d bf16")]
    Bench(bench::Options),
    /// Show the launcher, devices, NCCL and BKCL that leancomm sees, and try an allreduce on each place
    Doctor,
    /// Show what each rank of a running job is doing, and whom it waits for
    #[command(after_help = "Example: leancomm status $(pgrep -o train)")]
    Status(status::Options),
    /// Merge the traces that LEANCOMM_TRACE has written into a timeline, and summarize them
    #[command(
        after_help = "Example: LEANCOMM_TRACE=traces leancomm run -n 4 -- ./train; leancomm trace traces"
    )]
    Trace(trace::Options),
    /// Compile the shim through which leancomm uses Kunlun's XPUs, against your SDK
    #[command(
        after_help = "It obeys CXX and CXXFLAGS.\n\nExample: leancomm xpu-shim --sdk /usr/local/xpu --sdk ~/xccl"
    )]
    XpuShim(xpu_shim::Options),
    #[command(name = gpus::COMMAND, hide = true)]
    CountGpus,
}

fn main() -> ExitCode {
    let arguments = run::with_torchrun_defaults(std::env::args_os().collect());
    let outcome = arguments.and_then(|arguments| match Command::parse_from(arguments) {
        Command::Run(options) => run::launch(*options),
        Command::Status(options) => status::main(&options),
        Command::CountGpus => gpus::print_count(),
        Command::Bench(options) => bench::main(&options),
        Command::Doctor => doctor::main(),
        Command::Trace(options) => trace::main(&options),
        Command::XpuShim(options) => xpu_shim::main(&options),
    });
    ExitCode::from(console::exit_code(outcome))
}
