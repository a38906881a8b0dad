//! One of a model's tensors, and this rank's piece of its state.

use std::ops::Range;

use candle_core::{DType, Result, Shape, Tensor, TensorId, Var};
use candle_nn::ParamsAdamW;

pub struct Parameter {
    pub name: String,
    pub shape: Shape,
    pub dtype: DType,
    pub decays: bool,
    /// Where it starts in its bucket.
    pub offset: usize,
    /// The elements that this rank updates. It may have none.
    pub piece: Range<usize>,
    /// The whole, unless it belongs to a layer.
    pub var: Option<Var>,
    /// The variable that it was taken from, if any.
    pub origin: Option<TensorId>,
    pub state: PieceState,
    /// This rank's own gradient of the whole, until its bucket is reduced.
    pub unreduced: Option<Tensor>,
    /// Whether this rank has had such a gradient since the last step.
    pub has_gradient: bool,
    /// The piece of all ranks' weighted sum since the last step.
    pub gradient: Option<Tensor>,
}

/// What a checkpoint has of a piece.
#[derive(Default)]
pub struct PieceState {
    /// `None` where the variable has them without loss.
    pub weights: Option<Tensor>,
    /// From the first update on.
    pub moments: Option<[Tensor; 2]>,
}

/// The type of the master weights, the moments and the reduced gradients.
pub fn master_type(dtype: DType) -> DType {
    if dtype == DType::F64 { DType::F64 } else { DType::F32 }
}

impl Parameter {
    /// For a piece that is not empty.
    pub fn weights(&self) -> Result<Tensor> {
        match (&self.state.weights, &self.var) {
            (Some(weights), _) => Ok(weights.clone()),
            (None, Some(var)) => var.as_detached_tensor().flatten_all()?.narrow(
                0,
                self.piece.start,
                self.piece.len(),
            ),
            (None, None) => unreachable!("a layer's piece has its weights"),
        }
    }

    pub fn receive(&mut self, gradient: &Tensor) -> Result<()> {
        add(&mut self.unreduced, gradient.detach())
    }

    /// AdamW's update number `step`, with the gradient multiplied by `scale`.
    pub fn update(&mut self, adamw: &ParamsAdamW, step: u64, scale: f64) -> Result<()> {
        let Some(gradient) = self.gradient.take() else { return Ok(()) };
        let (gradient, &ParamsAdamW { lr, beta1, beta2, eps, .. }) = ((gradient * scale)?, adamw);
        let mut moments = [(&gradient * (1.0 - beta1))?, (gradient.sqr()? * (1.0 - beta2))?];
        if let Some([first, second]) = self.state.moments.take() {
            moments = [((first * beta1)? + &moments[0])?, ((second * beta2)? + &moments[1])?];
        }
        let correction = |beta: f64| 1.0 / (1.0 - beta.powf(step as f64));
        let root = moments[1].sqrt()?.affine(correction(beta2).sqrt(), eps)?;
        let change = ((&moments[0] * (lr * correction(beta1)))? / root)?;
        let kept = if self.decays { 1.0 - lr * adamw.weight_decay } else { 1.0 };
        let weights = ((self.weights()?.to_dtype(gradient.dtype())? * kept)? - change)?;
        self.state = PieceState { weights: Some(weights), moments: Some(moments) };
        Ok(())
    }
}

pub fn add(sum: &mut Option<Tensor>, part: Tensor) -> Result<()> {
    *sum = Some(match sum.take() {
        Some(earlier) => (earlier + part)?,
        None => part,
    });
    Ok(())
}
