//! Fine-tunes a pretrained GPT-2 on a text, and goes on from its last checkpoint.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use candle_nn::{ParamsAdamW, VarBuilder};
use clap::value_parser;
use leancomm::CommContext;

use crate::gpt2::{self, Config, files};
use crate::trainer::{Samples, Trainer};

const MOST_TEXT_BYTES: u64 = 16 << 20;

#[derive(clap::Args)]
#[group(requires = "text")]
pub struct FineTuning {
    /// A name on the Hugging Face Hub, or a folder with config.json, tokenizer.json and model.safetensors
    #[arg(long, default_value = "distilbert/distilgpt2")]
    model: String,
    /// A folder that all ranks share, for the checkpoints and the finished model
    #[arg(long, default_value = "fine-tuned")]
    output: PathBuf,
    /// The step at which to stop
    #[arg(long, default_value_t = 50)]
    steps: u64,
    /// The steps from one checkpoint to the next
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u64).range(1..))]
    save_every: u64,
    /// The samples in a step, on all ranks together
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u16).range(1..))]
    batch: u16,
    /// The tokens in a sample
    #[arg(long, default_value_t = 64, value_parser = value_parser!(u16).range(1..))]
    length: u16,
    /// AdamW's learning rate
    #[arg(long, default_value_t = 5e-5)]
    learning_rate: f64,
}

fn read_text(path: &Path) -> Result<String> {
    let (file, mut text) = (File::open(path)?, String::new());
    let len = file.take(MOST_TEXT_BYTES + 4).read_to_string(&mut text);
    let is_too_long = fs::metadata(path)?.len().max(text.len() as u64) > MOST_TEXT_BYTES;
    ensure!(!is_too_long, "it has more than {} MiB", MOST_TEXT_BYTES >> 20);
    len?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

pub fn run(
    comm: &CommContext,
    device: &Device,
    path: &Path,
    options: &FineTuning,
    recomputes: bool,
) -> Result<()> {
    let text = read_text(path).with_context(|| format!("cannot read {}", path.display()))?;
    let file = |name| files::find(&options.model, name);
    let config = Config::read(&file("config.json")?)?;
    let tokens = gpt2::encode(&gpt2::tokenizer(&file("tokenizer.json")?)?, &config, &text)?;
    let samples = Samples { tokens, length: options.length.into(), batch: options.batch.into() };
    ensure!(
        samples.length <= config.n_positions,
        "--length is past the model's {}",
        config.n_positions
    );
    ensure!(
        samples.count() > 0,
        "{} has {} tokens, but a sample needs {}; lower --length",
        path.display(),
        samples.tokens.len(),
        samples.length + 1
    );
    let (weights, output) = (file("model.safetensors")?, &options.output);
    ensure!(
        output.join("model.safetensors").canonicalize().ok() != Some(weights.canonicalize()?),
        "--output would overwrite the model; name another folder"
    );

    #[allow(unsafe_code)]
    // SAFETY: nothing changes a model's file while it is being loaded.
    let source = unsafe { VarBuilder::from_mmaped_safetensors(&[weights], DType::F32, device)? };
    let has_prefix = source.contains_tensor("transformer.wte.weight");
    let source = if has_prefix { source.pp("transformer") } else { source };
    let adamw = ParamsAdamW { lr: options.learning_rate, ..ParamsAdamW::default() };
    let mut trainer = Trainer::new(comm, &config, source, adamw, recomputes)?;

    // With these the same, the step's number says where in the text to go on.
    let data = format!(
        "--model {} --batch {} --length {} on a text with the checksum {:08x}",
        options.model.trim_end_matches('/'),
        samples.batch,
        samples.length,
        crc32fast::hash(text.as_bytes())
    );
    let say = |line: String| (comm.rank() == 0).then(|| println!("{line}"));
    if let Some(saved) = trainer.optimizer.load(output)? {
        let theirs = saved.get("data").map_or("something else", String::as_str);
        ensure!(
            theirs == data,
            "the checkpoint in {} is for {theirs}, and not for {data}; name another --output",
            output.display()
        );
        say(format!("going on after step {}", trainer.optimizer.steps()));
    }
    let metadata = BTreeMap::from([("data".to_owned(), data)]);
    for step in trainer.optimizer.steps() + 1..=options.steps {
        say(format!("step {step}: loss {:.4}", trainer.step(&samples)?));
        if step % options.save_every == 0 || step == options.steps {
            trainer.optimizer.save(output, &metadata)?;
            say(format!("saved step {step}"));
        }
    }

    if let Some(weights) = trainer.optimizer.gather_weights(0)? {
        fs::create_dir_all(output)?;
        candle_core::safetensors::save(&weights, output.join("model.safetensors"))?;
        for name in ["config.json", "tokenizer.json"] {
            fs::write(output.join(name), fs::read(file(name)?)?)?;
        }
        println!("the model is in {}; try it with candle_generate --model", output.display());
    }
    Ok(())
}
