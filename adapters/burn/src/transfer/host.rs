//! Calls on a CPU context, for which the tensors of any back end go through host memory.

use std::any::Any;

use burn::tensor::kind::{Autodiff, Basic};
use burn::tensor::{DType, Device, Tensor, TensorData};
use leancomm::{CommContext, Result, Typed};

use super::{Call, Operand};
use crate::error::burn_failed;

pub fn run<K: Autodiff + 'static>(
    comm: &CommContext,
    call: &Call,
    mut operands: Vec<Operand<K>>,
) -> Result<Vec<Tensor<1, K>>> {
    let mut memory = Vec::new();
    for operand in &mut operands {
        let data = match operand.values.take() {
            Some(tensor) => download(comm, tensor)?,
            None => TensorData::full_dtype([operand.len], 0, operand.dtype),
        };
        memory.push(data.into_bytes());
    }
    // Bytes that another tensor shares are copied by this mutable borrow.
    let mut buffers = (memory.iter_mut().zip(&operands))
        .map(|(bytes, operand)| Typed::new(&mut bytes[..], operand.data_type))
        .collect::<Result<Vec<_>>>()?;
    call.issue(comm, &mut buffers)?;

    let written = memory.into_iter().zip(operands).skip(call.sources());
    Ok(written
        .map(|(bytes, Operand { len, dtype, device, .. })| {
            upload(TensorData::from_bytes(bytes, [len], dtype), &device)
        })
        .collect())
}

pub fn download<const D: usize, K: Basic>(
    comm: &CommContext,
    tensor: Tensor<D, K>,
) -> Result<TensorData> {
    tensor.try_into_data().map_err(|cause| burn_failed(comm, "copy a tensor to the host", cause))
}

/// The tensor keeps the data's type.
pub fn upload<const D: usize, K: Basic + 'static>(
    data: TensorData,
    device: &Device,
) -> Tensor<D, K> {
    let (bytes, shape, dtype) = data.into_parts();
    // The GPU back ends take no data in `Flex32`, which has the bits of `F32`.
    let stored = if dtype == DType::Flex32 { DType::F32 } else { dtype };
    let data = TensorData::from_bytes(bytes, shape, stored);
    let mut tensor = Tensor::<D, K>::from_data(data, (device, stored));
    if stored != dtype
        && let Some(float) = (&mut tensor as &mut dyn Any).downcast_mut::<Tensor<D>>()
    {
        *float = float.clone().cast(dtype);
    }
    tensor
}
