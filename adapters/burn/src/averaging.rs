//! Averaging a module's gradients, a bucket at a time, in host memory.

use std::collections::HashSet;

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{Bool, Bytes, DType, Device, Int, Shape, Tensor, TensorData};
use leancomm::half::{bf16, f16};
use leancomm::{CommContext, Error, ErrorKind, Group, ReduceOp, Result};
use leancomm_training::Plan;

use crate::{on_device, on_host};

/// A parameter that can have a gradient, without its number of dimensions in its type.
struct Slot {
    id: ParamId,
    device: Device,
    shape: Shape,
    dtype: DType,
    has_gradient: bool,
    take: fn(&Self, &CommContext, &mut GradientsParams) -> Result<TensorData>,
    put: fn(&Self, TensorData, &mut GradientsParams),
}

impl Slot {
    fn take<const D: usize>(
        &self,
        comm: &CommContext,
        gradients: &mut GradientsParams,
    ) -> Result<TensorData> {
        let zeros = || {
            TensorData::from_bytes(
                TensorData::full_dtype(self.shape.clone(), 0, self.dtype).into_bytes(),
                self.shape.clone(),
                self.dtype,
            )
        };
        gradients
            .remove::<D>(self.id)
            .map_or_else(|| Ok(zeros()), |gradient| on_host(comm, gradient.try_into_data()))
    }

    fn put<const D: usize>(&self, data: TensorData, gradients: &mut GradientsParams) {
        gradients.register(self.id, on_device::<D>(data, &self.device));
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

fn add<'a>(
    group: Group<'a>,
    (bytes, _, dtype): &'a mut (Bytes, Shape, DType),
) -> Result<Group<'a>> {
    fn add_as<'a, T: leancomm::Element>(
        group: Group<'a>,
        bytes: &'a mut [u8],
    ) -> Option<Group<'a>> {
        let elements: &mut [T] =
            if bytes.is_empty() { &mut [] } else { bytemuck::try_cast_slice_mut(bytes).ok()? };
        Some(group.allreduce(elements, ReduceOp::Avg))
    }
    let added = match dtype {
        DType::F64 => add_as::<f64>(group, bytes),
        DType::F32 | DType::Flex32 => add_as::<f32>(group, bytes),
        DType::F16 => add_as::<f16>(group, bytes),
        DType::BF16 => add_as::<bf16>(group, bytes),
        _ => None,
    };
    added.ok_or_else(|| {
        Error::new(
            ErrorKind::InvalidArgument,
            format!("a gradient of {} cannot be averaged", dtype.name()),
        )
    })
}

pub fn run(plan: &Plan, module: &impl Module, gradients: &mut GradientsParams) -> Result<()> {
    let (comm, mut visitor) =
        (plan.comm(), Slots { gradients, seen: HashSet::new(), slots: Vec::new() });
    module.visit(&mut visitor);
    let slots = visitor.slots;
    for bucket in
        plan.buckets(slots.iter().map(|slot| slot.as_ref().is_some_and(|slot| slot.has_gradient)))?
    {
        let bucket = || bucket.iter().flat_map(|&place| &slots[place]);
        let take = |slot: &Slot| (slot.take)(slot, comm, gradients).map(TensorData::into_parts);
        let mut all: Vec<_> = bucket().map(take).collect::<Result<_>>()?;
        all.iter_mut().try_fold(comm.group(), add).inspect_err(|_| comm.abort())?.launch()?;
        for (slot, (bytes, shape, dtype)) in bucket().zip(all) {
            (slot.put)(slot, TensorData::from_bytes(bytes, shape, dtype), gradients);
        }
    }
    Ok(())
}
