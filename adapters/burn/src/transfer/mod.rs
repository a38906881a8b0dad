//! Lending flat tensors to leancomm. All that differs between places is below this module.

#[cfg(feature = "cuda")]
mod cuda;
pub mod host;

use burn::tensor::kind::Autodiff;
use burn::tensor::{BoolStore, DType, Device, Shape, Tensor};
use leancomm::{BufMut, CommContext, DataType, Place, ReduceOp, Result, Typed};

use crate::error::invalid;

/// Counts are in elements.
pub enum Call {
    // These have one operand. An allreduce may have any number, which form a group.
    Allreduce(ReduceOp),
    Broadcast(usize),
    Reduce(ReduceOp, usize),
    Send(usize),
    Recv(usize),
    // These have two operands: a source and a target.
    Allgather,
    Allgatherv(Vec<usize>),
    ReduceScatter(ReduceOp),
    Alltoall,
    Alltoallv { sent: Vec<usize>, received: Vec<usize> },
    Gather(usize),
    Scatter(usize),
    Sendrecv { to: usize, from: usize },
}

impl Call {
    /// How many of the operands, from the first, are only read.
    fn sources(&self) -> usize {
        match self {
            Self::Allreduce(_) | Self::Broadcast(_) | Self::Reduce(..) | Self::Recv(_) => 0,
            Self::Send(_)
            | Self::Allgather
            | Self::Allgatherv(_)
            | Self::ReduceScatter(_)
            | Self::Alltoall
            | Self::Alltoallv { .. }
            | Self::Gather(_)
            | Self::Scatter(_)
            | Self::Sendrecv { .. } => 1,
        }
    }

    fn issue<B: BufMut<Element = u8> + ?Sized>(
        &self,
        comm: &CommContext,
        buffers: &mut [Typed<&mut B>],
    ) -> Result<()> {
        match (self, buffers) {
            (Self::Allreduce(op), [buf]) => comm.allreduce(buf, *op),
            (Self::Allreduce(op), all) => {
                all.iter_mut().fold(comm.group(), |group, buf| group.allreduce(buf, *op)).launch()
            }
            (Self::Broadcast(root), [buf]) => comm.broadcast(buf, *root),
            (Self::Reduce(op, root), [buf]) => comm.reduce(buf, *op, *root),
            (Self::Send(peer), [src]) => comm.send(src, *peer),
            (Self::Recv(peer), [buf]) => comm.recv(buf, *peer),
            (Self::Allgather, [src, dst]) => comm.allgather(src, dst),
            (Self::Allgatherv(counts), [src, dst]) => comm.allgatherv(src, dst, counts),
            (Self::ReduceScatter(op), [src, dst]) => comm.reduce_scatter(src, dst, *op),
            (Self::Alltoall, [src, dst]) => comm.alltoall(src, dst),
            (Self::Alltoallv { sent, received }, [src, dst]) => {
                comm.alltoallv(src, sent, dst, received)
            }
            (Self::Gather(root), [src, dst]) => comm.gather(src, dst, *root),
            (Self::Scatter(root), [src, dst]) => comm.scatter(src, dst, *root),
            (Self::Sendrecv { to, from }, [src, dst]) => {
                comm.group().send(src, *to).recv(dst, *from).launch()
            }
            (_, all) => unreachable!("the call does not take {} operands", all.len()),
        }
    }
}

/// What one of a call's buffers starts as.
pub struct Operand<K: Autodiff> {
    len: usize,
    dtype: DType,
    data_type: DataType,
    device: Device,
    /// `None` stands for zeros.
    values: Option<Tensor<1, K>>,
}

impl<K: Autodiff> Operand<K> {
    /// Fails unless the context can work on such elements on `device`.
    pub fn zeros(comm: &CommContext, len: usize, dtype: DType, device: Device) -> Result<Self> {
        let data_type = data_type(dtype)
            .ok_or_else(|| invalid(comm, "a quantized tensor must be dequantized first"))?;
        check_device(comm, &device)?;
        Ok(Self { len, dtype, data_type, device, values: None })
    }

    /// The tensor's elements in row-major order.
    pub fn of<const D: usize>(comm: &CommContext, tensor: Tensor<D, K>) -> Result<Self> {
        let len = tensor.shape().num_elements();
        let zeros = Self::zeros(comm, len, tensor.dtype(), tensor.device())?;
        Ok(Self { values: (len > 0).then(|| tensor.without_autodiff().reshape([len])), ..zeros })
    }
}

/// Makes the call and waits for its end. Returns the operands that it has written, as new tensors.
pub fn run<K: Autodiff + 'static>(
    comm: &CommContext,
    call: &Call,
    operands: Vec<Operand<K>>,
) -> Result<Vec<Tensor<1, K>>> {
    #[cfg(feature = "cuda")]
    if comm.place() != Place::Cpu {
        return cuda::run(comm, call, operands);
    }
    host::run(comm, call, operands)
}

pub fn unflatten<const D: usize, K: Autodiff>(flat: Tensor<1, K>, shape: Shape) -> Tensor<D, K> {
    // To `reshape`, a 0 means "as before".
    if shape.num_elements() == 0 {
        return Tensor::empty(shape, (&flat.device(), flat.dtype()));
    }
    flat.reshape(shape)
}

/// Fails unless the context's place is one that this build serves.
pub fn check_place(comm: &CommContext) -> Result<()> {
    let remedy = match comm.place() {
        Place::Cpu => return Ok(()),
        Place::Cuda(_) if cfg!(feature = "cuda") => return Ok(()),
        Place::Cuda(_) => "turn on the feature `cuda` of leancomm-burn, or create it on the CPU",
        _ => "burn has no such device, so create it on the CPU",
    };
    Err(invalid(comm, format!("it is on {}; {remedy}", comm.place())))
}

fn check_device(comm: &CommContext, device: &Device) -> Result<()> {
    check_place(comm)?;
    #[cfg(feature = "cuda")]
    let is_there = cuda::place_of(device) == Some(comm.place());
    #[cfg(not(feature = "cuda"))]
    let is_there = false;
    if is_there || comm.place() == Place::Cpu {
        return Ok(());
    }
    Err(invalid(comm, format!("it is on {}, but the tensor is on {device:?}", comm.place())))
}

fn data_type(dtype: DType) -> Option<DataType> {
    Some(match dtype {
        DType::F64 => DataType::F64,
        DType::F32 | DType::Flex32 => DataType::F32,
        DType::F16 => DataType::F16,
        DType::BF16 => DataType::Bf16,
        DType::I64 => DataType::I64,
        DType::I32 => DataType::I32,
        DType::I16 => DataType::I16,
        DType::I8 => DataType::I8,
        DType::U64 => DataType::U64,
        DType::U32 | DType::Bool(BoolStore::U32) => DataType::U32,
        DType::U16 => DataType::U16,
        DType::U8 => DataType::U8,
        DType::Bool(BoolStore::Native | BoolStore::U8) => DataType::Bool,
        DType::QFloat(_) => return None,
    })
}
