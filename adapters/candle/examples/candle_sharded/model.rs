//! GPT-2 for training, as plain candle modules.

use candle_core::{D, Module, Result, Tensor};
use candle_nn::{Init, Linear, VarBuilder};

use crate::gpt2::Config;

const SMALL: Init = Init::Randn { mean: 0.0, stdev: 0.02 };

/// GPT-2 stores a matrix as inputs by outputs.
fn linear(builder: VarBuilder<'_>, inputs: usize, outputs: usize) -> Result<Linear> {
    let matrix = builder.get_with_hints((inputs, outputs), "weight", SMALL)?;
    Ok(Linear::new(matrix.t()?, Some(builder.get(outputs, "bias")?)))
}

/// candle's own layer has no backward pass.
struct LayerNorm {
    weight: Tensor,
    bias: Tensor,
    epsilon: f32,
}

impl LayerNorm {
    fn new(builder: VarBuilder<'_>, config: &Config) -> Result<Self> {
        Ok(Self {
            weight: builder.get_with_hints(config.n_embd, "weight", Init::Const(1.0))?,
            bias: builder.get(config.n_embd, "bias")?,
            epsilon: config.layer_norm_epsilon as f32,
        })
    }
}

impl Module for LayerNorm {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        candle_nn::ops::layer_norm_slow(input, &self.weight, &self.bias, self.epsilon)
    }
}

pub struct Block {
    norms: [LayerNorm; 2],
    attention: [Linear; 2],
    mlp: [Linear; 2],
    heads: usize,
}

impl Block {
    pub fn new(builder: VarBuilder<'_>, config: &Config) -> Result<Self> {
        let (width, hidden) = (config.n_embd, config.n_inner.unwrap_or(4 * config.n_embd));
        let norm = |name| LayerNorm::new(builder.pp(name), config);
        let linear = |name, inputs, outputs| linear(builder.pp(name), inputs, outputs);
        Ok(Self {
            norms: [norm("ln_1")?, norm("ln_2")?],
            attention: [
                linear("attn.c_attn", width, 3 * width)?,
                linear("attn.c_proj", width, width)?,
            ],
            mlp: [linear("mlp.c_fc", width, hidden)?, linear("mlp.c_proj", hidden, width)?],
            heads: config.n_head,
        })
    }

    fn attend(&self, input: &Tensor) -> Result<Tensor> {
        let (samples, tokens, width) = input.dims3()?;
        let all =
            self.attention[0].forward(input)?.reshape((samples, tokens, 3, self.heads, ()))?;
        let part = |at| all.get_on_dim(2, at)?.transpose(1, 2)?.contiguous();
        let mask =
            (0..tokens * tokens).map(|at| if at % tokens > at / tokens { -1e9f32 } else { 0.0 });
        let mask = Tensor::from_iter(mask, input.device())?.reshape((tokens, tokens))?;
        let scores = (part(0)?.matmul(&part(1)?.t()?)? / ((width / self.heads) as f64).sqrt())?;
        let shares = candle_nn::ops::softmax(&scores.broadcast_add(&mask)?, D::Minus1)?;
        let attended = shares.matmul(&part(2)?)?.transpose(1, 2)?.reshape(input.shape())?;
        self.attention[1].forward(&attended)
    }
}

impl Module for Block {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let middle = (input + self.attend(&self.norms[0].forward(input)?)?)?;
        let hidden = self.mlp[0].forward(&self.norms[1].forward(&middle)?)?.gelu()?;
        middle + self.mlp[1].forward(&hidden)?
    }
}

/// All that comes before and after the blocks. The embeddings are the output layer too.
pub struct Ends {
    embeddings: Tensor,
    positions: Tensor,
    norm: LayerNorm,
}

impl Ends {
    pub fn new(builder: VarBuilder<'_>, config: &Config) -> Result<Self> {
        let table = |rows, name| builder.get_with_hints((rows, config.n_embd), name, SMALL);
        Ok(Self {
            embeddings: table(config.vocab_size, "wte.weight")?,
            positions: table(config.n_positions, "wpe.weight")?,
            norm: LayerNorm::new(builder.pp("ln_f"), config)?,
        })
    }

    /// The mean loss in predicting each token of `samples` from those before it.
    pub fn loss(
        &self,
        samples: &Tensor,
        blocks: impl Fn(Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (count, tokens) = (samples.dim(0)?, samples.dim(1)? - 1);
        let from = |start| samples.narrow(1, start, tokens)?.contiguous()?.flatten_all();
        let embedded = self.embeddings.index_select(&from(0)?, 0)?.reshape((count, tokens, ()))?;
        let hidden = blocks(embedded.broadcast_add(&self.positions.narrow(0, 0, tokens)?)?)?;
        let logits = self.norm.forward(&hidden)?.flatten_to(1)?.matmul(&self.embeddings.t()?)?;
        candle_nn::loss::cross_entropy(&logits, &from(1)?)
    }
}
