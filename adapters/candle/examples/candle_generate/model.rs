//! One rank's shard of GPT-2.
//!
//! A rank has some of the attention heads, some of each MLP's hidden units, and some of the
//! vocabulary. Each of those parts ends in a sum over the ranks.

use std::ops::Range;
use std::slice::from_ref;

use anyhow::{Result, ensure};
use candle_core::{D, Module, Tensor};
use candle_nn::{LayerNorm, Linear};
use leancomm::CommContext;
use leancomm_candle::tensor_parallel::sum_partials;

use crate::gpt2::Config;
use crate::weights::Weights;

pub fn check_ranks(config: &Config, ranks: usize) -> Result<()> {
    let heads = config.n_head;
    let fitting: Vec<_> = (1..=heads).filter(|&ranks| heads.is_multiple_of(ranks)).collect();
    ensure!(
        fitting.contains(&ranks),
        "{ranks} ranks cannot share the model's {heads} attention heads evenly; start one of {fitting:?}"
    );
    Ok(())
}

/// This rank's share of `len` things. Shares differ by one at most.
fn share(comm: &CommContext, len: usize) -> Range<usize> {
    let start = |rank| (len as u128 * rank as u128 / comm.size() as u128) as usize;
    start(comm.rank())..start(comm.rank() + 1)
}

fn layer_norm(weights: &mut Weights, name: &str, config: &Config) -> Result<LayerNorm> {
    let mut vector = |part| weights.whole(&format!("{name}.{part}"), &[config.n_embd]);
    Ok(LayerNorm::new(vector("weight")?, vector("bias")?, config.layer_norm_epsilon))
}

/// A layer of which this rank computes some `outputs`. GPT-2 stores a matrix as inputs by outputs.
fn split_by_outputs(
    weights: &mut Weights,
    name: &str,
    shape: [usize; 2],
    outputs: &[Range<usize>],
) -> Result<Linear> {
    let matrix = weights.part(&format!("{name}.weight"), &shape, 1, outputs)?.t()?.contiguous()?;
    Ok(Linear::new(matrix, Some(weights.part(&format!("{name}.bias"), &shape[1..], 0, outputs)?)))
}

/// A layer of which this rank has some inputs.
struct SplitByInputs {
    partial: Linear,
    bias: Tensor,
}

impl SplitByInputs {
    fn load(
        weights: &mut Weights,
        name: &str,
        shape: [usize; 2],
        inputs: &Range<usize>,
    ) -> Result<Self> {
        let matrix = weights
            .part(&format!("{name}.weight"), &shape, 0, from_ref(inputs))?
            .t()?
            .contiguous()?;
        Ok(Self {
            partial: Linear::new(matrix, None),
            bias: weights.whole(&format!("{name}.bias"), &shape[1..])?,
        })
    }

    fn forward(&self, comm: &CommContext, input: &Tensor) -> Result<Tensor> {
        Ok(sum_partials(comm, &self.partial.forward(input)?)?.broadcast_add(&self.bias)?)
    }
}

struct Block {
    norms: [LayerNorm; 2],
    /// The queries, keys and values of this rank's heads.
    attention_in: Linear,
    attention_out: SplitByInputs,
    mlp_in: Linear,
    mlp_out: SplitByInputs,
    head_width: usize,
    /// The keys and values of the tokens so far.
    cache: Option<[Tensor; 2]>,
}

impl Block {
    fn load(
        comm: &CommContext,
        weights: &mut Weights,
        layer: usize,
        config: &Config,
    ) -> Result<Self> {
        let (width, name) = (config.n_embd, |part| format!("h.{layer}.{part}"));
        let (heads, hidden) = (share(comm, width), config.n_inner.unwrap_or(4 * width));
        let thrice = [0, 1, 2].map(|third| third * width + heads.start..third * width + heads.end);
        Ok(Self {
            norms: [
                layer_norm(weights, &name("ln_1"), config)?,
                layer_norm(weights, &name("ln_2"), config)?,
            ],
            attention_in: split_by_outputs(
                weights,
                &name("attn.c_attn"),
                [width, 3 * width],
                &thrice,
            )?,
            attention_out: SplitByInputs::load(
                weights,
                &name("attn.c_proj"),
                [width, width],
                &heads,
            )?,
            mlp_in: split_by_outputs(
                weights,
                &name("mlp.c_fc"),
                [width, hidden],
                from_ref(&share(comm, hidden)),
            )?,
            mlp_out: SplitByInputs::load(
                weights,
                &name("mlp.c_proj"),
                [hidden, width],
                &share(comm, hidden),
            )?,
            head_width: width / config.n_head,
            cache: None,
        })
    }

    fn attend(&mut self, input: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let tokens = input.dim(0)?;
        let all = self
            .attention_in
            .forward(input)?
            .reshape((tokens, 3, (), self.head_width))?
            .permute((1, 2, 0, 3))?
            .contiguous()?;
        let (mut keys, mut values) = (all.get(1)?, all.get(2)?);
        if let Some([earlier_keys, earlier_values]) = &self.cache {
            (keys, values) = (
                Tensor::cat(&[earlier_keys, &keys], 1)?,
                Tensor::cat(&[earlier_values, &values], 1)?,
            );
        }
        let scores = (all.get(0)?.matmul(&keys.t()?)? / (self.head_width as f64).sqrt())?
            .broadcast_add(mask)?;
        let attended = candle_nn::ops::softmax_last_dim(&scores)?.matmul(&values)?;
        self.cache = Some([keys, values]);
        Ok(attended.transpose(0, 1)?.reshape((tokens, ()))?)
    }

    fn forward(&mut self, comm: &CommContext, input: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let attended = self.attend(&self.norms[0].forward(input)?, mask)?;
        let middle = (input + self.attention_out.forward(comm, &attended)?)?;
        let hidden = self.mlp_in.forward(&self.norms[1].forward(&middle)?)?.gelu()?;
        Ok((middle + self.mlp_out.forward(comm, &hidden)?)?)
    }
}

pub struct Gpt2 {
    comm: CommContext,
    /// The tokens whose embeddings this rank has, and those.
    vocabulary: Range<usize>,
    embeddings: Tensor,
    positions: Tensor,
    blocks: Vec<Block>,
    norm: LayerNorm,
    tokens_seen: usize,
}

impl Gpt2 {
    pub fn load(comm: &CommContext, weights: &mut Weights, config: &Config) -> Result<Self> {
        let vocabulary = share(comm, config.vocab_size);
        Ok(Self {
            comm: comm.clone(),
            embeddings: weights.part(
                "wte.weight",
                &[config.vocab_size, config.n_embd],
                0,
                from_ref(&vocabulary),
            )?,
            vocabulary,
            positions: weights.whole("wpe.weight", &[config.n_positions, config.n_embd])?,
            blocks: (0..config.n_layer)
                .map(|layer| Block::load(comm, weights, layer, config))
                .collect::<Result<_>>()?,
            norm: layer_norm(weights, "ln_f", config)?,
            tokens_seen: 0,
        })
    }

    /// Each token's embedding is on one rank, and the others add zeros.
    fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        let row = |&token: &u32| match self.vocabulary.contains(&(token as usize)) {
            true => self.embeddings.get(token as usize - self.vocabulary.start),
            false => self.embeddings.get(0)?.zeros_like(),
        };
        let rows = Tensor::stack(&tokens.iter().map(row).collect::<Result<Vec<_>, _>>()?, 0)?;
        Ok((sum_partials(&self.comm, &rows)?
            + self.positions.narrow(0, self.tokens_seen, tokens.len())?)?)
    }

    /// Reads further `tokens`, and returns the likeliest to follow them.
    pub fn next_token(&mut self, tokens: &[u32]) -> Result<u32> {
        let (mut hidden, seen) = (self.embed(tokens)?, self.tokens_seen + tokens.len());
        let mask = (self.tokens_seen..seen).flat_map(|own| {
            (0..seen).map(move |other| if other > own { f32::NEG_INFINITY } else { 0.0 })
        });
        let mask = Tensor::from_iter(mask, hidden.device())?.reshape((tokens.len(), seen))?;
        self.tokens_seen = seen;
        for block in &mut self.blocks {
            hidden = block.forward(&self.comm, &hidden, &mask)?;
        }
        let last = self.norm.forward(&hidden.narrow(0, tokens.len() - 1, 1)?)?;
        let logits = last.matmul(&self.embeddings.t()?)?.squeeze(0)?;

        // Only each rank's best token travels.
        let best = logits.argmax(D::Minus1)?.to_scalar::<u32>()? as usize;
        let own = [
            f64::from(logits.get(best)?.to_scalar::<f32>()?),
            (self.vocabulary.start + best) as f64,
        ];
        let all =
            leancomm_candle::allgather(&self.comm, &Tensor::new(&[own], hidden.device())?, 0)?;
        self.comm.sync_comm_stream()?;
        let winner = all
            .to_vec2::<f64>()?
            .into_iter()
            .reduce(|best, next| if next[0] > best[0] { next } else { best });
        Ok(winner.expect("there is a rank")[1] as u32)
    }
}
