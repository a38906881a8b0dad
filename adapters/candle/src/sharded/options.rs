//! What a sharded optimizer is told at its start.

use std::fmt;
use std::sync::Arc;

use candle_core::Result;
use candle_nn::ParamsAdamW;

use crate::error::invalid;

type Choice = Arc<dyn Fn(&str) -> bool + Send + Sync>;

/// The settings of a [`ShardedAdamW`](crate::ShardedAdamW). All ranks must choose alike.
#[derive(Clone)]
pub struct ShardedOptions {
    pub(super) adamw: ParamsAdamW,
    pub(super) max_norm: f64,
    pub(super) is_frozen: Choice,
    pub(super) skips_decay: Choice,
}

impl From<ParamsAdamW> for ShardedOptions {
    fn from(adamw: ParamsAdamW) -> Self {
        let none: Choice = Arc::new(|_| false);
        Self { adamw, max_norm: f64::INFINITY, is_frozen: none.clone(), skips_decay: none }
    }
}

impl ShardedOptions {
    /// Scales the gradients of a step down so that their norm, over all parameters and ranks, is at
    /// most `max_norm`.
    #[must_use]
    pub fn clip_norm(self, max_norm: f64) -> Self {
        Self { max_norm, ..self }
    }

    /// Does not train the parameters with these names. Integers and 8-bit types are always frozen.
    #[must_use]
    pub fn freeze(self, is_frozen: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        Self { is_frozen: Arc::new(is_frozen), ..self }
    }

    /// Applies no weight decay to the parameters with these names, such as biases.
    #[must_use]
    pub fn no_decay(self, skips_decay: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        Self { skips_decay: Arc::new(skips_decay), ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let ParamsAdamW { lr, beta1, beta2, eps, weight_decay } = self.adamw;
        let ranges = [
            ("lr", lr, f64::INFINITY),
            ("beta1", beta1, 1.0),
            ("beta2", beta2, 1.0),
            ("eps", eps, f64::INFINITY),
            ("weight_decay", weight_decay, f64::INFINITY),
        ];
        for (name, value, end) in ranges {
            if !(0.0..end).contains(&value) {
                return Err(invalid(format!(
                    "{name} is {value}, but must be from 0 to below {end}"
                )));
            }
        }
        if self.max_norm > 0.0 {
            return Ok(());
        }
        Err(invalid(format!("clip_norm is {}, but must be above 0", self.max_norm)))
    }
}

impl fmt::Debug for ShardedOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShardedOptions")
            .field("adamw", &self.adamw)
            .field("clip_norm", &self.max_norm)
            .finish_non_exhaustive()
    }
}
