//! Lending a tensor's memory to leancomm. All that differs between devices is in here.

use std::cell::Cell;
use std::ops::Range;

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, DType, InplaceOp1, Layout, Result, Tensor};
#[cfg(feature = "cuda")]
use candle_core::{CudaStorage, cuda::CudaStorageSlice};
use leancomm::{Buf, BufMut, CommContext, Place};

use crate::error::invalid;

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

/// Evaluates `$body` with `$data` as the elements, and `$wrap` as the variant that holds them.
macro_rules! with_elements {
    ($storage:expr, $kind:ident, $data:ident, $wrap:pat => $body:expr) => {
        with_elements!($storage, $kind, $data, $wrap => $body, U8 U32 I32 I64 F16 BF16 F32 F64)
    };
    ($storage:expr, $kind:ident, $data:ident, $wrap:pat => $body:expr, $($variant:ident)*) => {
        match $storage {
            $($kind::$variant($data) => {
                let $wrap = $kind::$variant;
                $body
            })*
            _ => Err(invalid("leancomm has no such element type".to_owned())),
        }
    };
}

/// Fails unless the context can work on the tensor.
pub fn check(comm: &CommContext, tensor: &Tensor) -> Result<()> {
    use DType::*;
    use candle_core::DeviceLocation::{Cpu, Cuda};
    let (key, dtype, location) = (comm.key(), tensor.dtype(), tensor.device().location());
    if !matches!(dtype, U8 | U32 | I32 | I64 | F16 | BF16 | F32 | F64) {
        return Err(invalid(format!(
            "context {key:?}: leancomm has no element type {}; use to_dtype first",
            dtype.as_str()
        )));
    }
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

/// An empty view may start anywhere.
fn range(layout: &Layout) -> Result<Range<usize>> {
    match layout.contiguous_offsets() {
        _ if layout.shape().elem_count() == 0 => Ok(0..0),
        Some((start, end)) => Ok(start..end),
        None => Err(candle_core::Error::RequiresContiguous { op: "leancomm" }),
    }
}

pub fn transfer_on_cpu(
    call: &impl Transfer,
    storage: &CpuStorage,
    layout: &Layout,
    len: usize,
) -> Result<CpuStorage> {
    with_elements!(storage, CpuStorage, data, wrap => {
        let mut result = Vec::new();
        result.try_reserve_exact(len).map_err(candle_core::Error::wrap)?;
        result.resize(len, Default::default());
        call.run(&data[range(layout)?], &mut result).map(|()| wrap(result))
    })
}

#[cfg(feature = "cuda")]
pub fn transfer_on_gpu(
    call: &impl Transfer,
    storage: &CudaStorage,
    layout: &Layout,
    len: usize,
) -> Result<CudaStorage> {
    let device = storage.device.clone();
    with_elements!(&storage.slice, CudaStorageSlice, data, wrap => {
        let mut result = device.alloc_zeros(len)?;
        call.run(&data.slice(range(layout)?), &mut result).map(|()| CudaStorage { slice: wrap(result), device })
    })
}

struct Changing<C>(Cell<Option<C>>);

impl<C: Change> Changing<C> {
    fn run<B: BufMut + ?Sized>(&self, buf: &mut B) -> Result<()> {
        self.0.take().expect("candle runs an op once").run(buf)
    }
}

impl<C: Change> InplaceOp1 for Changing<C> {
    fn name(&self) -> &'static str {
        "leancomm"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        with_elements!(storage, CpuStorage, data, _ => self.run(&mut data[range(layout)?]))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, storage: &mut CudaStorage, layout: &Layout) -> Result<()> {
        with_elements!(&mut storage.slice, CudaStorageSlice, data, _ => self.run(&mut data.slice_mut(range(layout)?)))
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
