//! Memory that leancomm owns, so that a call on it runs while candle goes on.

use candle_core::op::BackpropOp;
use candle_core::{DType, Device, Layout, Result, Shape, Storage, Tensor};
use leancomm::{BufMut, CommContext, Event, HostBuffer, ReduceOp, Typed};

use crate::bytes;
use crate::error::{invalid, wrap};

/// A call that works in place.
#[derive(Clone, Copy)]
pub enum Call {
    Average,
    Allgather,
    Broadcast(usize),
    /// Sums.
    ReduceScatter,
    Send {
        peer: usize,
        tag: u32,
    },
    Recv {
        peer: usize,
        tag: u32,
    },
}

impl Call {
    fn queue(self, comm: &CommContext, buf: &mut impl BufMut) -> leancomm::Result<Option<Event>> {
        match self {
            Self::Average => comm.allreduce(buf, ReduceOp::Avg)?,
            Self::Allgather => comm.allgather_in_place(buf)?,
            Self::Broadcast(root) => comm.broadcast(buf, root)?,
            Self::ReduceScatter => comm.reduce_scatter_in_place(buf, ReduceOp::Sum)?,
            Self::Send { peer, tag } => return comm.isend(buf, peer, tag).map(Some),
            Self::Recv { peer, tag } => return comm.irecv(buf, peer, tag).map(Some),
        }
        Ok(None)
    }
}

enum Memory {
    Host(HostBuffer<u8>),
    #[cfg(feature = "cuda")]
    Device(Box<cuda::Memory>),
}

/// A vector of one element type. Copies into and out of it come after the calls that are queued on it.
pub struct Staging {
    memory: Memory,
    dtype: DType,
}

impl Staging {
    pub fn zeros(len: usize, dtype: DType, device: &Device) -> Result<Self> {
        let len = bytes::span(dtype, 0..len)?.end;
        let memory = match device {
            Device::Cpu => Memory::Host(bytes::zeroed(len)?.into()),
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => Memory::Device(cuda::Memory::zeros(len, device)?.into()),
            _ => return Err(invalid(format!("leancomm cannot use {:?}", device.location()))),
        };
        Ok(Self { memory, dtype })
    }

    pub fn copy_of(tensor: &Tensor) -> Result<Self> {
        let mut this = Self::zeros(tensor.elem_count(), tensor.dtype(), tensor.device())?;
        this.write(0, tensor).map(|()| this)
    }

    /// Copies the tensor's elements to `offset`, converted to this vector's type.
    pub fn write(&mut self, offset: usize, tensor: &Tensor) -> Result<()> {
        if tensor.elem_count() == 0 {
            return Ok(());
        }
        let tensor = crate::storage::contiguous(&tensor.detach())?.to_dtype(self.dtype)?;
        let span = bytes::span(self.dtype, offset..offset + tensor.elem_count())?;
        let (storage, layout) = tensor.storage_and_layout();
        match (&mut self.memory, &*storage) {
            (Memory::Host(buffer), Storage::Cpu(storage)) => {
                buffer.write().map_err(wrap)?[span].copy_from_slice(bytes::on_cpu(storage, layout)?)
            }
            #[cfg(feature = "cuda")]
            (Memory::Device(memory), Storage::Cuda(storage)) => {
                memory.write(span.start, &bytes::on_gpu(storage, layout)?)?
            }
            _ => return Err(invalid("the tensors of one call are on different devices")),
        }
        Ok(())
    }

    /// A copy of `len` elements from `offset` on.
    pub fn storage(&mut self, offset: usize, len: usize) -> Result<Storage> {
        let (span, layout) =
            (bytes::span(self.dtype, offset..offset + len)?, Layout::contiguous(len));
        Ok(match &mut self.memory {
            Memory::Host(buffer) => {
                let mut storage = bytes::zeros_on_cpu(self.dtype, len)?;
                let source = &buffer.read().map_err(wrap)?[span];
                bytes::on_cpu_mut(&mut storage, &layout)?.copy_from_slice(source);
                Storage::Cpu(storage)
            }
            #[cfg(feature = "cuda")]
            Memory::Device(memory) => {
                let mut storage = bytes::zeros_on_gpu(&memory.device, self.dtype, len)?;
                bytes::with_gpu_mut(&mut storage, &layout, |view| memory.read(span.start, view))?;
                Storage::Cuda(storage)
            }
        })
    }

    pub fn tensor(&mut self, offset: usize, shape: impl Into<Shape>) -> Result<Tensor> {
        let (shape, is_variable) = (shape.into(), false);
        let storage = self.storage(offset, shape.elem_count())?;
        Ok(Tensor::from_storage(storage, shape, BackpropOp::none(), is_variable))
    }

    /// Returns a message's event.
    pub fn queue(&mut self, comm: &CommContext, call: Call) -> Result<Option<Event>> {
        let data_type = bytes::data_type(self.dtype);
        let queued = match &mut self.memory {
            Memory::Host(buffer) => {
                Typed::new(buffer, data_type).and_then(|mut buf| call.queue(comm, &mut buf))
            }
            #[cfg(feature = "cuda")]
            Memory::Device(memory) => Typed::new(&mut memory.buffer, data_type)
                .and_then(|mut buf| call.queue(comm, &mut buf)),
        };
        queued.map_err(wrap)
    }
}

#[cfg(feature = "cuda")]
#[allow(unsafe_code)]
mod cuda {
    use candle_core::cuda::WrapErr;
    use candle_core::cuda::cudarc::driver::result::memcpy_dtod_async;
    use candle_core::cuda::cudarc::driver::{CudaView, CudaViewMut, DevicePtr, DevicePtrMut};
    use candle_core::{CudaDevice, Result};
    use leancomm::DeviceBuffer;

    use crate::error::wrap;

    /// A call on one of candle's own slices would make candle's stream wait for it at once. With
    /// this buffer the stream waits only when it copies.
    pub struct Memory {
        pub buffer: DeviceBuffer<u8>,
        pub device: CudaDevice,
    }

    impl Memory {
        pub fn zeros(len: usize, device: &CudaDevice) -> Result<Self> {
            let buffer = device.alloc_zeros::<u8>(len)?.try_into().map_err(wrap)?;
            Ok(Self { buffer, device: device.clone() })
        }

        pub fn write(&mut self, offset: usize, source: &CudaView<'_, u8>) -> Result<()> {
            let stream = self.device.cuda_stream();
            let (from, _in_use) = source.device_ptr(&stream);
            self.copy(offset, source.len(), |own| [from, own])
        }

        pub fn read(&mut self, offset: usize, target: &mut CudaViewMut<'_, u8>) -> Result<()> {
            let (stream, len) = (self.device.cuda_stream(), target.len());
            let (to, _in_use) = target.device_ptr_mut(&stream);
            self.copy(offset, len, |own| [own, to])
        }

        /// `ends` gets the address of `offset`, and adds that of a view with `len` bytes.
        fn copy(
            &mut self,
            offset: usize,
            len: usize,
            ends: impl Fn(u64) -> [u64; 2],
        ) -> Result<()> {
            assert!(offset + len <= self.buffer.len());
            let stream = self.device.cuda_stream();
            let copy = |start: u64| {
                let [from, to] = ends(start + offset as u64);
                // SAFETY: both ends have `len` bytes, and are lent for work on this stream.
                unsafe { memcpy_dtod_async(to, from, len, stream.cu_stream()) }
            };
            self.buffer.lend(&stream.clone().into(), copy).map_err(wrap)?.w()
        }
    }
}
