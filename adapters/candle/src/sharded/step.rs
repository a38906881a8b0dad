//! An optimizer step: the global norm, and the update of this rank's pieces.

use candle_core::{DType, Result, Tensor};
use leancomm::CommContext;
use leancomm_training::agree;

use super::model::Model;
use crate::error::{or_abort, wrap};

/// What all ranks have accumulated together.
struct Totals {
    weight: f64,
    squares: f64,
    /// For each parameter.
    has_gradient: Vec<bool>,
    have_one_rate: bool,
}

impl Model {
    fn totals(&self, comm: &CommContext) -> Result<Totals> {
        let squares = |piece: &Tensor| piece.to_dtype(DType::F64)?.sqr()?.sum_all();
        // All are queued before the first is read.
        let pieces = self.parameters().filter_map(|it| it.gradient.as_ref());
        let sums = pieces.map(squares).collect::<Result<Vec<_>>>()?;
        let squares = sums.iter().map(Tensor::to_scalar::<f64>).sum::<Result<f64>>()?;

        let flags: Vec<_> = self.parameters().map(|it| it.has_gradient).collect();
        let bits = |flags: &[bool]| flags.iter().rfold(0, |bits, &it| bits << 1 | u64::from(it));
        let numbers = [self.weight, squares, self.options.adamw.lr].map(f64::to_bits);
        let own: Vec<_> = numbers.into_iter().chain(flags.chunks(64).map(bits)).collect();
        let all = comm.allgather_vec(&own).map_err(wrap)?;
        let sum = |at: usize| all.iter().map(|words| f64::from_bits(words[at])).sum();
        let has = |at: usize| all.iter().any(|words| words[3 + at / 64] >> (at % 64) & 1 == 1);
        Ok(Totals {
            weight: sum(0),
            squares: sum(1),
            has_gradient: (0..flags.len()).map(has).collect(),
            have_one_rate: all.iter().all(|words| words[2] == own[2]),
        })
    }

    pub fn step(&mut self) -> Result<f64> {
        let comm = self.comm.labelled("ShardedAdamW::step");
        let totals = or_abort(&comm, || self.totals(&comm))?;
        if !totals.have_one_rate {
            let rate = format!("{:?}", self.options.adamw.lr);
            agree(&comm, "the learning rate", &rate).map_err(wrap)?;
        }
        self.options.check()?;
        let norm = if totals.weight > 0.0 { totals.squares.sqrt() / totals.weight } else { 0.0 };
        if totals.weight == 0.0 || !norm.is_finite() {
            self.forget_gradients();
            return Ok(norm);
        }

        let scale = (self.options.max_norm / norm).min(1.0) / totals.weight;
        self.steps += 1;
        let (adamw, step) = (self.options.adamw.clone(), self.steps);
        or_abort(&comm, || {
            for (parameter, _) in self.parameters_mut().zip(&totals.has_gradient).filter(|it| *it.1)
            {
                parameter.update(&adamw, step, scale)?;
            }
            self.publish(&comm, &totals.has_gradient).map(|()| norm)
        })
    }
}
