//! Tensor-parallel GPT-2: each rank loads its shard, and together they continue a text greedily.
//!
//! ```sh
//! leancomm run -n 2 -- target/release/examples/candle_generate "Once upon a time"
//! ```

#[path = "../gpt2/mod.rs"]
mod gpt2;
mod model;
mod weights;

use std::io::Write;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use gpt2::{Config, files};
use leancomm::{CommContextManager, Place};
use model::Gpt2;
use weights::Weights;

#[derive(Parser)]
struct Options {
    /// The text to continue
    #[arg(default_value = "The history of parallel computing begins with")]
    prompt: String,
    /// A name on the Hugging Face Hub, or a folder with config.json, tokenizer.json and model.safetensors
    #[arg(long, default_value = "distilbert/distilgpt2")]
    model: String,
    /// The most tokens to add
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u32).range(1..))]
    tokens: u32,
    /// Print the new tokens' numbers in place of the text
    #[arg(long)]
    numbers: bool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let manager = CommContextManager::from_env()?;
    let place = if cfg!(feature = "cuda") { manager.local_cuda_place()? } else { Place::Cpu };
    let (comm, file) =
        (manager.create("tensor-parallel", place)?, |name| files::find(&options.model, name));

    let config = Config::read(&file("config.json")?)?;
    model::check_ranks(&config, comm.size())?;
    let tokenizer = gpt2::tokenizer(&file("tokenizer.json")?)?;
    let prompt = gpt2::encode(&tokenizer, &config, &options.prompt)?;
    ensure!(!prompt.is_empty(), "the prompt is empty");
    ensure!(
        prompt.len() + options.tokens as usize <= config.n_positions,
        "the prompt's {} tokens and {} more are past the model's {}",
        prompt.len(),
        options.tokens,
        config.n_positions
    );

    let mut weights = Weights::open(&file("model.safetensors")?, &leancomm_candle::device(&comm)?)?;
    let (mut model, loaded) = (Gpt2::load(&comm, &mut weights, &config)?, weights.elements);
    drop(weights);

    let mut added = vec![model.next_token(&prompt)?];
    let start = Instant::now();
    while added.len() < options.tokens as usize && added.last() != config.eos_token_id.as_ref() {
        added.push(model.next_token(&added[added.len() - 1..])?);
    }
    let speed = (added.len() - 1) as f64 / start.elapsed().as_secs_f64();

    if comm.rank() == 0 {
        let text = options.prompt.clone()
            + &tokenizer.decode(&added, true).map_err(anyhow::Error::from_boxed)?;
        writeln!(
            std::io::stdout(),
            "{}",
            if options.numbers { format!("{added:?}") } else { text }
        )?;
        eprintln!(
            "ranks: {}; weights on each: {:.1} million; tokens a second: {speed:.1}",
            comm.size(),
            loaded as f64 / 1e6
        );
    }
    Ok(())
}
