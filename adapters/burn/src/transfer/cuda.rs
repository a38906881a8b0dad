//! Calls on a CUDA context, for which NCCL works on the memory of burn's tensors.
//!
//! Any tensor may share its memory with others, so each operand gets a new one, by a copy within
//! the GPU. cubecl's streams are private, so this waits for cubecl before a call and for NCCL after.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::backend::{BackendTensor, Cube, DispatchDevice, DispatchTensorKind};
use burn::tensor::kind::Autodiff;
use burn::tensor::{Device, Tensor};
use burn_cubecl::cubecl;
use burn_cubecl::cubecl::cuda::CudaRuntime;
use burn_cubecl::kernel::untile;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeBackend, CubeDevice};
use burn_fusion::{Fusion, FusionBackend};
use cubecl_runtime::runtime::Runtime;
use leancomm::{CommContext, Place, RawCudaBuffer, Result, Typed};

use super::{Call, Operand};
use crate::error::burn_failed;

type Server = <CudaRuntime as Runtime>::Server;

/// `Cube` is one of these two types, as any crate in the program may turn on burn's `fusion`.
trait Resolve: burn::backend::Backend {
    /// A handle to the tensor's memory. `None` for one that is quantized or has autodiff.
    fn resolve(tensor: BackendTensor<Self>) -> Option<CubeTensor>;
}

impl Resolve for CubeBackend {
    fn resolve(tensor: BackendTensor<Self>) -> Option<CubeTensor> {
        match tensor {
            BackendTensor::Float(tensor)
            | BackendTensor::Int(tensor)
            | BackendTensor::Bool(tensor) => Some(tensor),
            BackendTensor::Quantized(_) | BackendTensor::Autodiff(_) => None,
        }
    }
}

impl<B> Resolve for Fusion<B>
where
    B: FusionBackend<
            FloatTensorPrimitive = CubeTensor,
            IntTensorPrimitive = CubeTensor,
            BoolTensorPrimitive = CubeTensor,
        >,
{
    fn resolve(tensor: BackendTensor<Self>) -> Option<CubeTensor> {
        match tensor {
            BackendTensor::Float(lazy) => Some(lazy.client.clone().resolve_tensor_float::<B>(lazy)),
            BackendTensor::Int(lazy) => Some(lazy.client.clone().resolve_tensor_int::<B>(lazy)),
            BackendTensor::Bool(lazy) => Some(lazy.client.clone().resolve_tensor_bool::<B>(lazy)),
            BackendTensor::Quantized(_) | BackendTensor::Autodiff(_) => None,
        }
    }
}

pub fn place_of(device: &Device) -> Option<Place> {
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Cube(CubeDevice::Cuda(gpu)) => Some(Place::Cuda(gpu.index)),
        _ => None,
    }
}

fn memory_of<K: Autodiff>(comm: &CommContext, tensor: Tensor<1, K>) -> Result<CubeTensor> {
    let memory = match tensor.without_autodiff().into_dispatch().kind {
        DispatchTensorKind::Cube(tensor) => Cube::resolve(tensor),
        _ => None,
    };
    memory.ok_or_else(|| burn_failed(comm, "lend a tensor", "it is no plain tensor of cubecl"))
}

/// A new tensor with the operand's values, and its memory unless it is empty.
fn allocate<K: Autodiff>(
    comm: &CommContext,
    operand: Operand<K>,
) -> Result<(Tensor<1, K>, Option<CubeTensor>)> {
    let Operand { len, dtype, device, values, .. } = operand;
    let tensor = match values {
        None if len > 0 => Tensor::zeros([len], (&device, dtype)),
        _ => Tensor::empty([len], (&device, dtype)),
    };
    if len == 0 {
        return Ok((tensor, None));
    }
    let memory = memory_of(comm, tensor.clone())?;
    if let Some(values) = values {
        let (from, to) = (untile(memory_of(comm, values)?).binding(), memory.clone().binding());
        cubecl::std::tensor::copy_into(&memory.client, from, to, dtype_to_storage_type(dtype));
    }
    Ok((tensor, Some(memory)))
}

pub fn run<K: Autodiff>(
    comm: &CommContext,
    call: &Call,
    operands: Vec<Operand<K>>,
) -> Result<Vec<Tensor<1, K>>> {
    // A context that has failed must not cost more memory with each call.
    comm.sync_comm_stream()?;
    let layouts: Vec<_> = operands.iter().map(|operand| (operand.len, operand.data_type)).collect();
    let allocated = operands.into_iter().map(|operand| allocate(comm, operand));
    let (mut tensors, memory): (Vec<_>, Vec<_>) = allocated.collect::<Result<_>>()?;

    if let Some(any) = memory.iter().flatten().next() {
        let handles = memory.iter().flatten().map(|memory| &memory.handle);
        cubecl::future::block_on(any.client.sync_buffers(handles))
            .map_err(|cause| burn_failed(comm, "compute a tensor", cause))?;
    }

    let (mut pins, mut raw) = (Vec::new(), Vec::new());
    for (memory, (len, data_type)) in memory.iter().zip(&layouts) {
        let (mut pointer, bytes) = (0, len * data_type.bytes());
        if let Some(memory) = memory {
            let pin = (memory.client.get_resource::<Server>(memory.handle.clone()))
                .map_err(|cause| burn_failed(comm, "lend a tensor", cause))?;
            if !memory.is_contiguous() || pin.resource().size < bytes as u64 {
                return Err(burn_failed(comm, "lend a tensor", "its new memory is not dense"));
            }
            pointer = pin.resource().ptr;
            pins.push(pin);
        }
        // SAFETY: `Operand` has checked the GPU, and the lines above the length. The memory is new,
        // so nothing else uses it, and cubecl's work on it has ended. Its pin keeps it allocated
        // and in place until the stream has been waited for, or else for good.
        #[allow(unsafe_code)]
        raw.push(unsafe { RawCudaBuffer::<u8>::new(comm.place(), pointer, bytes) }?);
    }
    let mut buffers = (raw.iter_mut().zip(&layouts))
        .map(|(raw, (_, data_type))| Typed::new(raw, *data_type))
        .collect::<Result<Vec<_>>>()?;

    let (issued, ended) = (call.issue(comm, &mut buffers), comm.sync_comm_stream());
    if ended.is_err() {
        // A failed wait does not prove that NCCL's kernel has stopped.
        std::mem::forget(pins);
    }
    issued.and(ended)?;
    Ok(tensors.split_off(call.sources()))
}
