//! Parameters of one type that travel as one flat vector, of which each rank has an equal block.

use candle_core::{DType, Device, Result, Tensor, TensorId, Var};
use leancomm::CommContext;

use super::ShardedOptions;
use super::parameter::{self, Parameter, PieceState, master_type};
use crate::staging::{Call, Staging};

/// A parameter as the user has given it.
pub struct Given {
    pub name: String,
    pub values: Tensor,
    pub var: Option<Var>,
    /// The variable that it was taken from, if any.
    pub origin: Option<TensorId>,
}

impl Given {
    pub fn is_trained(&self, options: &ShardedOptions) -> bool {
        let dtype = self.values.dtype();
        dtype.is_float() && dtype.size_in_bytes() > 1 && !(options.is_frozen)(&self.name)
    }
}

pub struct Bucket {
    pub parameters: Vec<Parameter>,
    pub is_trained: bool,
    pub device: Device,
    dtype: DType,
    /// With padding, so that the ranks divide it.
    len: usize,
}

impl Bucket {
    /// Gives all ranks the values of rank 0. All of `given` have one type, and are trained or all not.
    pub fn new(comm: &CommContext, given: Vec<Given>, options: &ShardedOptions) -> Result<Self> {
        let (first, is_trained) = (&given[0].values, given[0].is_trained(options));
        let (dtype, device) = (first.dtype(), first.device().clone());
        let block =
            given.iter().map(|it| it.values.elem_count()).sum::<usize>().div_ceil(comm.size());
        let len = block * comm.size();
        let (mut flat, mut parameters) = (Staging::zeros(len, dtype, &device)?, Vec::new());
        let mut offset = 0;
        for Given { name, values, var, origin } in given {
            flat.write(offset, &values)?;
            let within =
                |rank: usize| (rank * block).saturating_sub(offset).min(values.elem_count());
            parameters.push(Parameter {
                decays: !(options.skips_decay)(&name),
                name,
                shape: values.shape().clone(),
                dtype,
                offset,
                piece: within(comm.rank())..within(comm.rank() + 1),
                var,
                origin,
                state: PieceState::default(),
                unreduced: None,
                has_gradient: false,
                gradient: None,
            });
            offset += values.elem_count();
        }
        flat.queue(comm, Call::Broadcast(0))?;
        for Parameter { var, state, offset, piece, .. } in &mut parameters {
            match var {
                Some(var) => set(var, &mut flat, *offset)?,
                None if piece.start == piece.end => {}
                None => state.weights = Some(flat.tensor(*offset + piece.start, piece.len())?),
            }
        }
        Ok(Self { parameters, is_trained, device, dtype, len })
    }

    /// The result has all weights, in the model's type.
    pub fn queue_gather(&self, comm: &CommContext) -> Result<Staging> {
        let mut flat = Staging::zeros(self.len, self.dtype, &self.device)?;
        for parameter in self.parameters.iter().filter(|it| !it.piece.is_empty()) {
            flat.write(parameter.offset + parameter.piece.start, &parameter.weights()?)?;
        }
        flat.queue(comm, Call::Allgather).map(|_| flat)
    }

    /// Copies the gathered weights into the variables that `have_changed`. The others may be running
    /// statistics, which are each rank's own.
    pub fn set_vars(&mut self, mut flat: Staging, have_changed: &[bool]) -> Result<()> {
        for (parameter, _) in self.parameters.iter_mut().zip(have_changed).filter(|it| *it.1) {
            let Some(var) = &parameter.var else { continue };
            set(var, &mut flat, parameter.offset)?;
            parameter.state.weights.take_if(|weights| weights.dtype() == var.dtype());
        }
        Ok(())
    }

    /// Takes this rank's gradients, which count `weight` times. A missing one counts as zero.
    pub fn queue_reduction(&mut self, comm: &CommContext, weight: f64) -> Result<Staging> {
        let dtype = master_type(self.dtype);
        let mut flat = Staging::zeros(self.len, dtype, &self.device)?;
        for parameter in &mut self.parameters {
            let Some(own) = parameter.unreduced.take().filter(|_| weight > 0.0) else { continue };
            let own = if weight == 1.0 { own } else { (own.to_dtype(dtype)? * weight)? };
            flat.write(parameter.offset, &own)?;
            parameter.has_gradient = true;
        }
        flat.queue(comm, Call::ReduceScatter).map(|_| flat)
    }

    pub fn add_reduced(&mut self, mut flat: Staging) -> Result<()> {
        for it in self.parameters.iter_mut().filter(|it| !it.piece.is_empty()) {
            let piece = flat.tensor(it.offset + it.piece.start, it.piece.len())?;
            parameter::add(&mut it.gradient, piece)?;
        }
        Ok(())
    }
}

fn set(var: &Var, flat: &mut Staging, offset: usize) -> Result<()> {
    var.set(&flat.tensor(offset, var.shape())?)
}
