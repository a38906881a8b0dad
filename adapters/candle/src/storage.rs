//! Lending a tensor's memory to leancomm.

use std::cell::Cell;

#[cfg(feature = "cuda")]
use candle_core::CudaStorage;
use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, DType, InplaceOp1, Layout, Result, Tensor};
use leancomm::{Buf, BufMut, CommContext, Place, Typed};

use crate::bytes;
use crate::error::{invalid, wrap};

/// A call that reads one buffer and fills another.
pub trait Transfer {
    fn run<S: Buf + ?Sized, D: BufMut<Element = S::Element> + ?Sized>(
        &self,
        src: &S,
        dst: &mut D,
    ) -> Result<()>;
}

/// A call that changes one buffer.
pub trait Change {
    fn run<B: BufMut + ?Sized>(self, buf: &mut B) -> Result<()>;
}

/// Fails unless the context can work on the tensor.
pub fn check(comm: &CommContext, tensor: &Tensor) -> Result<()> {
    use candle_core::DeviceLocation::{Cpu, Cuda};
    let (key, location) = (comm.key(), tensor.device().location());
    match (location, comm.place()) {
        (Cpu, Place::Cpu) => Ok(()),
        (Cuda { gpu_id }, Place::Cuda(ordinal)) if gpu_id == ordinal && cfg!(feature = "cuda") => {
            Ok(())
        }
        (Cuda { .. }, _) if !cfg!(feature = "cuda") => {
            Err(invalid("a tensor on a GPU needs the feature `cuda` of leancomm-candle".to_owned()))
        }
        (_, place) => Err(invalid(format!(
            "context {key:?} is on {place}, but the tensor is on {location:?}"
        ))),
    }
}

pub fn check_reducible(tensor: &Tensor) -> Result<()> {
    let dtype = tensor.dtype();
    bytes::reducible_type(dtype).map(drop).ok_or_else(|| {
        invalid(format!("a tensor of {} can be moved, but not reduced", dtype.as_str()))
    })
}

/// candle's own copy takes each byte for one element.
pub fn contiguous(tensor: &Tensor) -> Result<Tensor> {
    if bytes::is_packed(tensor.dtype()) && !tensor.is_contiguous() {
        return Err(invalid(format!("a tensor of {} must be contiguous", tensor.dtype().as_str())));
    }
    tensor.contiguous()
}

pub fn transfer_on_cpu(
    call: &impl Transfer,
    storage: &CpuStorage,
    layout: &Layout,
    len: usize,
) -> Result<CpuStorage> {
    let (mut result, data_type) =
        (bytes::zeros_on_cpu(storage.dtype(), len)?, bytes::data_type(storage.dtype()));
    let target = bytes::on_cpu_mut(&mut result, &Layout::contiguous(len))?;
    let source = Typed::new(bytes::on_cpu(storage, layout)?, data_type).map_err(wrap)?;
    call.run(&source, &mut Typed::new(target, data_type).map_err(wrap)?).map(|()| result)
}

#[cfg(feature = "cuda")]
pub fn transfer_on_gpu(
    call: &impl Transfer,
    storage: &CudaStorage,
    layout: &Layout,
    len: usize,
) -> Result<CudaStorage> {
    let (source, data_type) = (bytes::on_gpu(storage, layout)?, bytes::data_type(storage.dtype()));
    let source = Typed::new(&source, data_type).map_err(wrap)?;
    let mut result = bytes::zeros_on_gpu(&storage.device, storage.dtype(), len)?;
    bytes::with_gpu_mut(&mut result, &Layout::contiguous(len), |target| {
        call.run(&source, &mut Typed::new(target, data_type).map_err(wrap)?)
    })?;
    Ok(result)
}

struct Changing<C>(Cell<Option<C>>);

impl<C: Change> Changing<C> {
    fn run<B: BufMut<Element = u8> + ?Sized>(&self, bytes: &mut B, dtype: DType) -> Result<()> {
        let mut buf = Typed::new(bytes, bytes::data_type(dtype)).map_err(wrap)?;
        self.take().run(&mut buf)
    }

    fn take(&self) -> C {
        self.0.take().expect("candle runs an op once")
    }
}

impl<C: Change> InplaceOp1 for Changing<C> {
    fn name(&self) -> &'static str {
        "leancomm"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        let (dtype, range) =
            (storage.dtype(), layout.contiguous_offsets().map(|(start, end)| start..end));
        // A step may average thousands of small gradients, for which the way through bytes is slow.
        match (storage, range.filter(|range| !range.is_empty())) {
            (CpuStorage::F32(data), Some(range)) => self.take().run(&mut data[range]),
            (CpuStorage::BF16(data), Some(range)) => self.take().run(&mut data[range]),
            (CpuStorage::F16(data), Some(range)) => self.take().run(&mut data[range]),
            (CpuStorage::F64(data), Some(range)) => self.take().run(&mut data[range]),
            (storage, _) => self.run(bytes::on_cpu_mut(storage, layout)?, dtype),
        }
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, storage: &mut CudaStorage, layout: &Layout) -> Result<()> {
        let dtype = storage.dtype();
        bytes::with_gpu_mut(storage, layout, |bytes| self.run(bytes, dtype))
    }
}

/// Lends the memory of a contiguous tensor, whose storage is locked meanwhile.
pub fn change(tensor: &Tensor, call: impl Change) -> Result<()> {
    tensor.inplace_op1(&Changing(Cell::new(Some(call))))
}

/// candle has no copy into a view with gaps, so this copies into it one matrix at a time.
struct WriteThrough;

impl WriteThrough {
    fn run<S: BackendStorage>(
        target: &mut S,
        view: &Layout,
        values: &S,
        of_values: &Layout,
    ) -> Result<()> {
        let mut axes: Vec<_> =
            view.dims().iter().copied().zip(view.stride().iter().copied()).collect();
        let columns = axes.pop_if(|(_, stride)| *stride == 1).map_or(1, |(len, _)| len);
        let (rows, row_stride) = axes.pop().unwrap_or((1, columns));
        for matrix in 0..view.shape().elem_count() / (rows * columns) {
            let (_, offset) = axes.iter().rfold((matrix, 0), |(rest, offset), (len, stride)| {
                (rest / len, offset + rest % len * stride)
            });
            let from = of_values.start_offset() + matrix * rows * columns;
            values.copy2d(
                target,
                rows,
                columns,
                columns,
                row_stride,
                from,
                view.start_offset() + offset,
            )?;
        }
        Ok(())
    }
}

impl candle_core::InplaceOp2 for WriteThrough {
    fn name(&self) -> &'static str {
        "leancomm"
    }

    fn cpu_fwd(
        &self,
        target: &mut CpuStorage,
        view: &Layout,
        values: &CpuStorage,
        of_values: &Layout,
    ) -> Result<()> {
        Self::run(target, view, values, of_values)
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        target: &mut CudaStorage,
        view: &Layout,
        values: &CudaStorage,
        of_values: &Layout,
    ) -> Result<()> {
        Self::run(target, view, values, of_values)
    }
}

/// The view with its dimensions in the order in which they lie in memory, and `values` in the same.
fn in_memory_order(view: &Tensor, values: &Tensor) -> Result<[Tensor; 2]> {
    let mut order: Vec<_> = (0..view.rank()).collect();
    order.sort_by_key(|&dim| std::cmp::Reverse(view.stride()[dim]));
    Ok([view.permute(&order[..])?, values.permute(order)?.contiguous()?])
}

/// Copies `values` into a view that has elements and is not contiguous.
pub fn write_through(view: &Tensor, values: &Tensor) -> Result<()> {
    let [view, values] = in_memory_order(&view.detach(), values)?;
    if view.is_contiguous() {
        return view.slice_set(&values, 0, 0);
    }
    view.inplace_op2(&values, &WriteThrough)
}
