//! Averaging a module's gradients, a bucket at a time.

use std::collections::HashSet;

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{Bool, DType, Device, Float, Int, Shape, Tensor};
use leancomm::{CommContext, ReduceOp, Result};
use leancomm_training::Plan;

use crate::transfer::{self, Call, Operand};

/// A parameter that can have a gradient, without its number of dimensions in its type.
struct Slot {
    id: ParamId,
    device: Device,
    shape: Shape,
    dtype: DType,
    has_gradient: bool,
    take: fn(&Self, &CommContext, &mut GradientsParams, f64) -> Result<Operand<Float>>,
    put: fn(&Self, Tensor<1>, &mut GradientsParams),
    discard: fn(&Self, &mut GradientsParams),
}

impl Slot {
    fn take<const D: usize>(
        &self,
        comm: &CommContext,
        gradients: &mut GradientsParams,
        factor: f64,
    ) -> Result<Operand<Float>> {
        match gradients.remove::<D>(self.id) {
            Some(gradient) if factor == 1.0 => Operand::of(comm, gradient),
            Some(gradient) => Operand::of(comm, gradient.mul_scalar(factor)),
            None => {
                Operand::zeros(comm, self.shape.num_elements(), self.dtype, self.device.clone())
            }
        }
    }

    fn put<const D: usize>(&self, flat: Tensor<1>, gradients: &mut GradientsParams) {
        let gradient = transfer::unflatten(flat.without_autodiff(), self.shape.clone());
        gradients.register::<D>(self.id, gradient);
    }
}

/// In the order of `inventory`. Integers, truth values and repeated ids have no slot.
struct Slots<'a> {
    gradients: &'a GradientsParams,
    seen: HashSet<ParamId>,
    slots: Vec<Option<Slot>>,
}

impl Slots<'_> {
    fn add(&mut self, id: ParamId, slot: Option<Slot>) {
        self.slots.push(slot.filter(|_| self.seen.insert(id)));
    }
}

impl ModuleVisitor for Slots<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let (id, gradient) = (param.id, self.gradients.get::<D>(param.id));
        let like = gradient.as_ref().unwrap_or(param);
        let (device, shape, dtype) = (like.device().without_autodiff(), like.shape(), like.dtype());
        self.add(
            id,
            Some(Slot {
                id,
                device,
                shape,
                dtype,
                has_gradient: gradient.is_some(),
                take: Slot::take::<D>,
                put: Slot::put::<D>,
                discard: |slot, gradients| drop(gradients.remove::<D>(slot.id)),
            }),
        );
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.add(param.id, None);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.add(param.id, None);
    }
}

/// Without a `weight`, all ranks count alike.
pub fn run(
    plan: &Plan,
    module: &impl Module,
    gradients: &mut GradientsParams,
    weight: Option<f64>,
) -> Result<()> {
    let (comm, mut visitor) =
        (plan.comm(), Slots { gradients, seen: HashSet::new(), slots: Vec::new() });
    module.visit(&mut visitor);
    let slots = visitor.slots;
    let has_gradient = slots.iter().map(|slot| slot.as_ref().is_some_and(|slot| slot.has_gradient));
    let (buckets, factor) = match weight {
        Some(weight) => plan.weighted_buckets(has_gradient, weight)?,
        None => (plan.buckets(has_gradient)?, 1.0),
    };
    if factor == 0.0 {
        // The mean of an empty batch is NaN, which no factor would remove.
        for slot in slots.iter().flatten() {
            (slot.discard)(slot, gradients);
        }
    }
    for bucket in buckets {
        let bucket = || bucket.iter().flat_map(|&place| &slots[place]);
        let operands = bucket().map(|slot| (slot.take)(slot, comm, gradients, factor));
        let operands = operands.collect::<Result<_>>().inspect_err(|_| comm.abort())?;
        let means = transfer::run(comm, &Call::Allreduce(ReduceOp::Avg), operands)?;
        for (slot, mean) in bucket().zip(means) {
            (slot.put)(slot, mean, gradients);
        }
    }
    Ok(())
}
