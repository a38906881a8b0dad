//! Trains a tiny GPT-2 on all ranks, and compares it with candle's own AdamW in one process.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_nn::{AdamW, Optimizer, ParamsAdamW, VarBuilder, VarMap};
use leancomm::{CommContext, CommContextManager, Place};

use crate::gpt2::Config;
use crate::model::{Block, Ends};
use crate::trainer::{MAX_NORM, Samples, Trainer};

const STEPS: u64 = 30;
/// With a smaller `eps`, AdamW blows up the rounding errors in a gradient that should be zero.
const ADAMW: ParamsAdamW =
    ParamsAdamW { lr: 0.003, beta1: 0.9, beta2: 0.99, eps: 1e-4, weight_decay: 0.01 };
/// The ranks sum in another order than one process does.
const TOLERANCE: f32 = 1e-4;

/// candle has no seed on the CPU, so this draws the matrices again.
fn initial_weights(config: &Config, device: &Device) -> Result<VarMap> {
    let vars = VarMap::new();
    let builder = VarBuilder::from_varmap(&vars, DType::F32, device);
    Ends::new(builder.clone(), config)?;
    for at in 0..config.n_layer {
        Block::new(builder.pp("h").pp(at), config)?;
    }
    for (name, var) in vars.data().lock().unwrap().iter().filter(|(_, var)| var.rank() == 2) {
        let mut rng = fastrand::Rng::with_seed(crc32fast::hash(name.as_bytes()).into());
        let values = (0..var.elem_count()).map(|_| 0.07 * (rng.f32() - 0.5));
        var.set(&Tensor::from_vec(values.collect(), var.shape(), device)?)?;
    }
    Ok(vars)
}

fn train_alone(config: &Config, vars: &VarMap, samples: &Samples, device: &Device) -> Result<()> {
    let builder = VarBuilder::from_varmap(vars, DType::F32, device);
    let ends = Ends::new(builder.clone(), config)?;
    let block = |hidden, at| Block::new(builder.pp("h").pp(at), config)?.forward(&hidden);
    let alone = CommContextManager::local(1)?[0].create("alone", Place::Cpu)?;
    let mut optimizer = AdamW::new(vars.all_vars(), ADAMW)?;
    for step in 0..STEPS {
        let batch = samples.tensor(&samples.of_step(&alone, step)?, device)?;
        let loss = ends.loss(&batch, |hidden| (0..config.n_layer).try_fold(hidden, block))?;
        let mut gradients = loss.backward()?;
        let all =
            vars.all_vars().into_iter().filter_map(|var| Some((gradients.remove(&var)?, var)));
        let all: Vec<(_, Var)> = all.collect();
        let squares = all.iter().map(|(it, _)| it.sqr()?.sum_all()?.to_scalar::<f32>());
        let norm = f64::from(squares.sum::<candle_core::Result<f32>>()?).sqrt();
        for (gradient, var) in all {
            gradients.insert(&var, (gradient * (MAX_NORM / norm).min(1.0))?);
        }
        optimizer.step(&gradients)?;
    }
    Ok(())
}

pub fn run(comm: &CommContext, device: &Device, recomputes: bool) -> Result<()> {
    let config = Config {
        n_embd: 32,
        n_head: 2,
        n_layer: 2,
        vocab_size: 128,
        n_positions: 16,
        layer_norm_epsilon: 1e-5,
        ..Config::default()
    };
    // An epoch has 37 samples, so that its last batch has one.
    let text = (1..).flat_map(|number| format!("{number} sheep, ").into_bytes());
    let samples =
        Samples { tokens: text.take(37 * 16 + 1).map(u32::from).collect(), length: 16, batch: 18 };

    let vars = initial_weights(&config, device)?;
    let source = VarBuilder::from_varmap(&vars, DType::F32, device);
    let mut trainer = Trainer::new(comm, &config, source, ADAMW, recomputes)?;
    for step in 1..=STEPS {
        let loss = trainer.step(&samples)?;
        if comm.rank() == 0 && step % 3 == 1 {
            println!("step {step}: loss {loss:.4}");
        }
    }

    let Some(weights) = trainer.optimizer.gather_weights(0)? else { return Ok(()) };
    train_alone(&config, &vars, &samples, device)?;
    let mut largest = 0f32;
    for (name, var) in vars.data().lock().unwrap().iter() {
        let differences = (&weights[name] - var.to_device(&Device::Cpu)?)?.abs()?.flatten_all()?;
        for difference in differences.to_vec1::<f32>()? {
            ensure!(difference <= TOLERANCE, "{name} is {difference:e} from one process's");
            largest = largest.max(difference);
        }
    }
    println!(
        "the weights of {} ranks are {largest:.1e} from one process's (at most {TOLERANCE:e})",
        comm.size()
    );
    Ok(())
}
