//! Trains GPT-2 with its weights, gradients and optimizer state split among the ranks.
//!
//! ```sh
//! leancomm run -n 2 -- target/release/examples/candle_sharded
//! leancomm run -n 2 --max-restarts 3 -- target/release/examples/candle_sharded --text README.md
//! ```
//!
//! `trainer.rs` has all that is particular to leancomm.

mod check;
mod fine_tune;
#[path = "../gpt2/mod.rs"]
mod gpt2;
mod model;
mod trainer;

use std::path::PathBuf;

use clap::Parser;
use leancomm::{CommContextManager, Place};

/// Without --text, trains a tiny model and fails unless it matches training in one process
#[derive(Parser)]
struct Options {
    /// Fine-tune a pretrained model on this file, in UTF-8 and of at most 16 MiB
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// Save memory: keep no block's weights or activations for the backward pass
    #[arg(long)]
    recompute: bool,
    #[command(flatten)]
    fine_tuning: fine_tune::FineTuning,
}

fn main() -> anyhow::Result<()> {
    let Options { text, recompute, fine_tuning } = Options::parse();
    let manager = CommContextManager::from_env()?;
    let place = if cfg!(feature = "cuda") { manager.local_cuda_place()? } else { Place::Cpu };
    let comm = manager.create("sharded", place)?;
    let device = leancomm_candle::device(&comm)?;
    match text {
        Some(text) => fine_tune::run(&comm, &device, &text, &fine_tuning, recompute),
        None => check::run(&comm, &device, recompute),
    }
}
