//! A small model with seeded weights and data, and its training in one process.
#![allow(dead_code)]

use std::collections::HashMap;

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_nn::{AdamW, Linear, Optimizer, ParamsAdamW, VarBuilder, VarMap};
use leancomm::{CommContext, ErrorKind};
use leancomm_candle::{Layer, ShardedAdamW, ShardedOptions, cause};

/// No number of ranks in the tests divides all the layers.
pub const WIDTHS: [usize; 4] = [3, 7, 5, 1];
pub const ADAMW: ParamsAdamW =
    ParamsAdamW { lr: 0.01, beta1: 0.9, beta2: 0.99, eps: 1e-6, weight_decay: 0.1 };

pub fn random(seed: usize, shape: &[usize]) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    let values = (0..shape.iter().product()).map(|_| rng.f64() - 0.5);
    Tensor::from_vec(values.collect(), shape, &Device::Cpu).unwrap()
}

/// The variables of these `layers`, whose values depend on `seed`.
pub fn vars(seed: usize, layers: &[usize], dtype: DType) -> VarMap {
    let vars = VarMap::new();
    for &at in layers {
        let shapes = [("weight", &[WIDTHS[at + 1], WIDTHS[at]][..]), ("bias", &[WIDTHS[at + 1]])];
        for (name, shape) in shapes {
            let values = random(100 * seed + 10 * at + shape.len(), shape).to_dtype(dtype).unwrap();
            let var = Var::from_tensor(&values).unwrap();
            vars.data().lock().unwrap().insert(format!("{at}.{name}"), var);
        }
    }
    vars
}

pub fn builder(vars: &VarMap, dtype: DType) -> VarBuilder<'static> {
    VarBuilder::from_varmap(vars, dtype, &Device::Cpu)
}

pub fn linear(at: usize, builder: VarBuilder<'_>) -> Result<Linear> {
    candle_nn::linear(WIDTHS[at], WIDTHS[at + 1], builder)
}

pub fn loss_of(builder: &VarBuilder<'_>, input: &Tensor) -> Result<Tensor> {
    let layer = |hidden: Tensor, at| linear(at, builder.pp(at))?.forward(&hidden)?.tanh();
    (0..3).try_fold(input.clone(), layer)?.sqr()?.mean_all()
}

/// A step's 12 samples.
pub fn batch(step: u64) -> Tensor {
    random(5000 + step as usize, &[12, WIDTHS[0]])
}

pub fn values_of(vars: &VarMap) -> HashMap<String, Tensor> {
    vars.data().lock().unwrap().iter().map(|(name, var)| (name.clone(), var.detach())).collect()
}

pub fn distance(one: &Tensor, other: &Tensor) -> f64 {
    // candle's conversion of fp8 to f64 never ends.
    let step = |tensor: &Tensor| if tensor.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    let [one, other] =
        [one, other].map(|it| it.to_dtype(step(it)).unwrap().to_dtype(DType::F64).unwrap());
    // The sum is NaN if any is.
    (one - other).and_then(|all| all.abs()?.sum_all()?.to_scalar()).unwrap()
}

#[track_caller]
pub fn assert_weights(got: &HashMap<String, Tensor>, expected: &VarMap, tolerance: f64) {
    let expected = values_of(expected);
    assert_eq!(got.len(), expected.len());
    for (name, values) in &expected {
        assert!(distance(&got[name], values) <= tolerance, "{name}: {} and {values}", got[name]);
    }
}

/// The weights after `steps` of candle's own AdamW on whole batches, and the gradients' norms.
pub fn trained_alone(steps: u64, max_norm: f64) -> Result<(VarMap, Vec<f64>)> {
    let (vars, mut norms) = (vars(0, &[0, 1, 2], DType::F64), Vec::new());
    let mut optimizer = AdamW::new(vars.all_vars(), ADAMW)?;
    for step in 0..steps {
        let loss = loss_of(&builder(&vars, DType::F64), &batch(step))?;
        let gradients = loss.backward()?;
        let squares = |var: &Var| gradients.get(var).unwrap().sqr()?.sum_all()?.to_scalar::<f64>();
        let norm = vars.all_vars().iter().map(squares).sum::<Result<f64>>()?.sqrt();
        optimizer.backward_step(&(loss * (max_norm / norm).min(1.0))?)?;
        norms.push(norm);
    }
    Ok((vars, norms))
}

/// The model on all ranks. Each letter of `kinds` makes a layer `v`ariables, `g`athered or `r`ecomputed.
pub struct Sharded {
    pub comm: CommContext,
    pub optimizer: ShardedAdamW,
    pub vars: VarMap,
    pub layers: Vec<(char, Option<Layer<Linear>>)>,
    dtype: DType,
}

impl Sharded {
    pub fn new(
        comm: &CommContext,
        kinds: &str,
        dtype: DType,
        options: impl Into<ShardedOptions>,
    ) -> Result<Self> {
        let (mut optimizer, mut layers) = (ShardedAdamW::new(comm, options)?, Vec::new());
        let whole: Vec<_> = kinds.match_indices('v').map(|(at, _)| at).collect();
        let (own, source) =
            (vars(comm.rank(), &whole, dtype), vars(comm.rank(), &[0, 1, 2], dtype));
        if !whole.is_empty() {
            optimizer.add_vars(&own)?;
        }
        for (at, kind) in kinds.char_indices() {
            let add =
                || optimizer.add_layer(builder(&source, dtype).pp(at), move |it| linear(at, it));
            layers.push((kind, (kind != 'v').then(add).transpose()?));
        }
        Ok(Self { comm: comm.clone(), optimizer, vars: own, layers, dtype })
    }

    pub fn loss(&self, input: &Tensor) -> Result<Tensor> {
        let mut hidden = input.to_dtype(self.dtype)?;
        for (at, layer) in self.layers.iter().enumerate() {
            hidden = match layer {
                (_, None) => linear(at, builder(&self.vars, self.dtype).pp(at))?.forward(&hidden),
                ('r', Some(layer)) => layer.recomputed(&hidden, Linear::forward),
                (_, Some(layer)) => layer.forward(&hidden),
            }?
            .tanh()?;
        }
        hidden.sqr()?.mean_all()
    }

    /// Returns the gradient's norm.
    pub fn step(&mut self) -> Result<f64> {
        let own =
            batch(self.optimizer.steps()).chunk(self.comm.size(), 0)?.remove(self.comm.rank());
        self.optimizer.backward(&self.loss(&own)?)?;
        self.optimizer.step()
    }

    /// As each rank sees them.
    pub fn weights(&self) -> HashMap<String, Tensor> {
        let all = (0..self.comm.size()).map(|root| self.optimizer.gather_weights(root).unwrap());
        let mut weights = all.flatten().last().unwrap();
        weights.extend(values_of(&self.vars));
        weights
    }
}

#[track_caller]
pub fn refusal<T>(outcome: Result<T>, kind: ErrorKind) -> leancomm::Error {
    let error = outcome.err().expect("the call fails");
    let error = cause(&error).unwrap_or_else(|| panic!("it is not leancomm's: {error}")).clone();
    assert_eq!(error.kind(), kind, "{error}");
    error
}
