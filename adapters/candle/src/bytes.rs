//! A tensor's memory as bytes, whatever its element type.

use std::ops::Range;

use bytemuck::allocation::try_zeroed_vec;
use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, DType, Device, Layout, Result, Storage, Tensor};
use leancomm::DataType;

use crate::error::invalid;

/// Passes the variants that candle's storages have to the macro `$each`.
macro_rules! all_types {
    ($each:ident!($($arguments:tt)*)) => {
        $each!($($arguments)*; U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3 F6E2M3 F6E3M2 F4 F8E8M0)
    };
}

/// Evaluates `$body` with `$data` as the elements of `$storage`.
macro_rules! with_elements {
    ($storage:expr, $kind:ident, $data:ident => $body:expr; $($variant:ident)*) => {
        match $storage {
            $($kind::$variant($data) => $body,)*
            #[allow(unreachable_patterns)]
            _ => return Err(unknown_type()),
        }
    };
}

/// The storage of `$dtype` around `$data`.
macro_rules! with_type {
    ($dtype:expr, $kind:ident, $data:expr; $($variant:ident)*) => {
        match $dtype {
            $(DType::$variant => $kind::$variant($data),)*
            _ => return Err(unknown_type()),
        }
    };
}

fn unknown_type() -> candle_core::Error {
    invalid("leancomm-candle is older than this element type of candle")
}

/// All types, in the order of their numbers in a message's header.
pub const TYPES: [DType; 14] = {
    macro_rules! list {
        (; $($variant:ident)*) => { [$(DType::$variant),*] };
    }
    all_types!(list!())
};

/// `None` for the microscaling types, which travel as bytes and have no reductions.
pub fn reducible_type(dtype: DType) -> Option<DataType> {
    Some(match dtype {
        DType::U8 => DataType::U8,
        DType::U32 => DataType::U32,
        DType::I16 => DataType::I16,
        DType::I32 => DataType::I32,
        DType::I64 => DataType::I64,
        DType::BF16 => DataType::Bf16,
        DType::F16 => DataType::F16,
        DType::F32 => DataType::F32,
        DType::F64 => DataType::F64,
        DType::F8E4M3 => DataType::F8E4M3,
        _ => return None,
    })
}

/// What the elements travel as.
pub fn data_type(dtype: DType) -> DataType {
    reducible_type(dtype).unwrap_or(DataType::U8)
}

/// Whether several elements share a byte.
pub fn is_packed(dtype: DType) -> bool {
    dtype.size_in_bytes() == 0
}

/// How many of `data_type` hold this many elements.
pub fn count(dtype: DType, elements: usize) -> Result<usize> {
    if !is_packed(dtype) {
        return Ok(elements);
    }
    let bits = elements.saturating_mul(safetensors::Dtype::from(dtype).bitsize());
    if !bits.is_multiple_of(8) {
        return Err(invalid(format!(
            "{elements} x {} is no whole number of bytes",
            dtype.as_str()
        )));
    }
    Ok(bits / 8)
}

/// The bytes of these elements.
pub fn span(dtype: DType, elements: Range<usize>) -> Result<Range<usize>> {
    let bytes = |at| Ok::<_, candle_core::Error>(count(dtype, at)? * data_type(dtype).bytes());
    Ok(bytes(elements.start)?..bytes(elements.end)?)
}

/// The bytes of a view into a storage of `len` bytes. An empty view may start anywhere.
fn span_of(dtype: DType, layout: &Layout, len: usize) -> Result<Range<usize>> {
    let span = match layout.contiguous_offsets() {
        _ if layout.shape().elem_count() == 0 => 0..0,
        Some((start, end)) => span(dtype, start..end)?,
        None => return Err(candle_core::Error::RequiresContiguous { op: "leancomm" }),
    };
    if span.end > len {
        return Err(invalid(format!(
            "a tensor's shape needs {} bytes, but it has {len}",
            span.end
        )));
    }
    Ok(span)
}

pub fn on_cpu<'a>(storage: &'a CpuStorage, layout: &Layout) -> Result<&'a [u8]> {
    let all: &[u8] =
        all_types!(with_elements!(storage, CpuStorage, data => bytemuck::cast_slice(data)));
    Ok(&all[span_of(storage.dtype(), layout, all.len())?])
}

pub fn on_cpu_mut<'a>(storage: &'a mut CpuStorage, layout: &Layout) -> Result<&'a mut [u8]> {
    let dtype = storage.dtype();
    let all: &mut [u8] =
        all_types!(with_elements!(storage, CpuStorage, data => bytemuck::cast_slice_mut(data)));
    let span = span_of(dtype, layout, all.len())?;
    Ok(&mut all[span])
}

/// Lends the bytes of a contiguous tensor on the CPU.
pub fn with_cpu<R>(tensor: &Tensor, read: impl FnOnce(&[u8]) -> R) -> Result<R> {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { unreachable!("it is on the CPU") };
    on_cpu(storage, layout).map(read)
}

/// The CRC-32 of a tensor's elements.
pub fn checksum(tensor: &Tensor) -> Result<u32> {
    with_cpu(&tensor.detach().contiguous()?.to_device(&Device::Cpu)?, crc32fast::hash)
}

pub fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    try_zeroed_vec(len).map_err(|()| {
        candle_core::Error::msg(format!("no memory for {len} x {} bytes", size_of::<T>()))
    })
}

pub fn zeros_on_cpu(dtype: DType, elements: usize) -> Result<CpuStorage> {
    Ok(all_types!(with_type!(dtype, CpuStorage, zeroed(count(dtype, elements)?)?)))
}

#[cfg(feature = "cuda")]
pub use cuda::*;

#[cfg(feature = "cuda")]
#[allow(unsafe_code)]
mod cuda {
    use candle_core::cuda::CudaStorageSlice;
    use candle_core::cuda::cudarc::driver::{CudaView, CudaViewMut};
    use candle_core::{CudaDevice, CudaStorage};

    use super::*;

    pub fn on_gpu<'a>(storage: &'a CudaStorage, layout: &Layout) -> Result<CudaView<'a, u8>> {
        let all = all_types!(with_elements!(&storage.slice, CudaStorageSlice, data => {
            // SAFETY: the elements are plain data without padding.
            unsafe { data.transmute::<u8>(data.num_bytes()) }
        }));
        let all = all.expect("a slice has its own bytes");
        Ok(all.slice(span_of(storage.dtype(), layout, all.len())?))
    }

    /// A part of a mutable view borrows the view, so it is lent to `change`.
    pub fn with_gpu_mut<R>(
        storage: &mut CudaStorage,
        layout: &Layout,
        change: impl FnOnce(&mut CudaViewMut<'_, u8>) -> Result<R>,
    ) -> Result<R> {
        let dtype = storage.dtype();
        let all = all_types!(with_elements!(&mut storage.slice, CudaStorageSlice, data => {
            // SAFETY: any bytes are valid elements.
            unsafe { data.transmute_mut::<u8>(data.num_bytes()) }
        }));
        let mut all = all.expect("a slice has its own bytes");
        let span = span_of(dtype, layout, all.len())?;
        change(&mut all.slice_mut(span))
    }

    pub fn zeros_on_gpu(device: &CudaDevice, dtype: DType, elements: usize) -> Result<CudaStorage> {
        let len = count(dtype, elements)?;
        let slice = all_types!(with_type!(dtype, CudaStorageSlice, device.alloc_zeros(len)?));
        Ok(CudaStorage { slice, device: device.clone() })
    }
}
