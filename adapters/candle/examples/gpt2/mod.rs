//! What the examples that run GPT-2 share: its files, its configuration and its tokens.

pub mod files;

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use tokenizers::Tokenizer;

#[derive(Clone, Default, serde::Deserialize)]
pub struct Config {
    pub n_embd: usize,
    pub n_head: usize,
    pub n_layer: usize,
    pub n_inner: Option<usize>,
    pub vocab_size: usize,
    pub layer_norm_epsilon: f64,
    pub activation_function: String,
    #[serde(default)]
    pub scale_attn_by_inverse_layer_idx: bool,
    pub scale_attn_weights: Option<bool>,
    pub tie_word_embeddings: Option<bool>,
    pub n_positions: usize,
    #[allow(dead_code, reason = "only generation needs it")]
    pub eos_token_id: Option<u32>,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path)?;
        let this: Self = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .context("config.json is not GPT-2's")?;
        let (heads, width) = (this.n_head, this.n_embd);
        ensure!(
            (1..=width).contains(&heads) && width.is_multiple_of(heads) && width <= 1 << 20,
            "config.json has {heads} heads for a width of {width}"
        );
        ensure!(
            this.activation_function == "gelu_new"
                && !this.scale_attn_by_inverse_layer_idx
                && this.scale_attn_weights != Some(false),
            "config.json asks for another activation or attention than GPT-2's"
        );
        ensure!(
            this.tie_word_embeddings != Some(false),
            "config.json asks for an output layer of its own, which GPT-2 has not"
        );
        Ok(this)
    }
}

pub fn tokenizer(path: &Path) -> Result<Tokenizer> {
    Tokenizer::from_file(path).map_err(|cause| anyhow!("cannot read tokenizer.json: {cause}"))
}

pub fn encode(tokenizer: &Tokenizer, config: &Config, text: &str) -> Result<Vec<u32>> {
    let encoded = tokenizer.encode_fast(text, false).map_err(anyhow::Error::from_boxed)?;
    ensure!(
        encoded.get_ids().iter().all(|&token| (token as usize) < config.vocab_size),
        "tokenizer.json gives a token that the model does not have"
    );
    Ok(encoded.get_ids().to_vec())
}
