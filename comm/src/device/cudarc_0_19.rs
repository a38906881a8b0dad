//! The slices and streams of cudarc 0.19.
//!
//! cudarc's own event tracking cannot order an operation: it belongs to each Rust `CudaContext`
//! object, and can be off. So a slice is joined with its own stream, in whose order cudarc frees
//! it, before and after the operation. To the tracking, the operation is work on that stream.

#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::{
    CudaContext, CudaSlice, CudaStream as TheirStream, CudaView, CudaViewMut, DevicePtr,
    DevicePtrMut, DeviceSlice, SyncOnDrop,
};

use super::buffer::{Buf, BufMut, Readable, Source, Target, Writable};
use super::cuda::{CudaStream, DeviceMemory, DeviceOperand, Gpu, Keeper, Owner};
use super::{DeviceBuffer, Stream};
use crate::vocabulary::{Element, Error, Place, Result};

fn gpu_of(context: &CudaContext) -> Result<&'static Gpu> {
    let gpu = Gpu::get(context.ordinal())?;
    if !gpu.has_context(context.cu_ctx()) {
        let message =
            format!("NCCL works in the primary context of {}; use CudaContext::new", gpu.place());
        return Err(Error::invalid(message));
    }
    Ok(gpu)
}

/// The default streams work too. If the stream is not in a primary context, its every use fails.
impl From<Arc<TheirStream>> for Stream {
    fn from(stream: Arc<TheirStream>) -> Self {
        let (place, raw) = (Place::Cuda(stream.context().ordinal()), stream.cu_stream());
        // SAFETY: the `Arc` keeps the stream alive.
        let wrapped = gpu_of(stream.context())
            .and_then(|gpu| unsafe { CudaStream::wrap(gpu, raw, Some(Box::new(stream))) });
        Self::on_gpu(place, wrapped)
    }
}

/// A slice's own stream, and cudarc's note that the slice is in use there.
pub(crate) struct Loan<'a> {
    pub home: CudaStream,
    /// Records cudarc's event when it is dropped, which is after the operation has been joined.
    in_use: Option<SyncOnDrop<'a>>,
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        // cudarc leaves its context current.
        let _entered = self.home.gpu.enter();
        self.in_use = None;
    }
}

fn operand<'a>(
    stream: &'a TheirStream,
    bytes: usize,
    borrow: impl FnOnce() -> (u64, SyncOnDrop<'a>),
) -> Result<DeviceOperand<'a>> {
    let gpu = gpu_of(stream.context())?;
    let _entered = gpu.enter()?;
    let (pointer, in_use) = borrow();
    // SAFETY: the stream outlives `'a`.
    let home = unsafe { CudaStream::borrow(gpu, stream.cu_stream()) };
    Ok(DeviceOperand {
        gpu,
        pointer,
        bytes,
        keeper: Keeper::Stream(Loan { home, in_use: Some(in_use) }),
    })
}

macro_rules! readable {
    ($($ty:ty),*) => {$(
        impl<T: Element> Buf for $ty {
            type Element = T;
        }

        impl<T: Element> Readable for $ty {
            fn as_source(&self) -> Result<Source<'_>> {
                let stream = DeviceSlice::stream(self);
                operand(stream, DeviceSlice::num_bytes(self), || self.device_ptr(stream)).map(Source::Cuda)
            }
        }
    )*};
}
readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);

macro_rules! writable {
    ($($ty:ty),*) => {$(
        impl<T: Element> BufMut for $ty {}

        impl<T: Element> Writable for $ty {
            fn as_target(&mut self) -> Result<Target<'_>> {
                // SAFETY: the slice keeps its `Arc` while it is borrowed, and the stream does not
                // lie within the slice.
                let stream = unsafe { &*Arc::as_ptr(DeviceSlice::stream(self)) };
                operand(stream, DeviceSlice::num_bytes(self), || self.device_ptr_mut(stream)).map(Target::Cuda)
            }
        }
    )*};
}
writable!(CudaSlice<T>, CudaViewMut<'_, T>);

struct TakenOver<T> {
    home: CudaStream,
    _slice: CudaSlice<T>,
}

impl<T> Owner for TakenOver<T> {
    fn stream(&self) -> &CudaStream {
        &self.home
    }
}

/// Takes the slice over without copying it, behind its work so far.
impl<T: Element> TryFrom<CudaSlice<T>> for DeviceBuffer<T> {
    type Error = Error;

    fn try_from(mut slice: CudaSlice<T>) -> Result<Self> {
        let (gpu, stream, bytes) =
            (gpu_of(slice.context())?, slice.stream().clone(), slice.num_bytes());
        let _entered = gpu.enter()?;
        // This also puts the slice's stream behind all the work that cudarc has tracked.
        let pointer = slice.device_ptr_mut(&stream).0;
        // SAFETY: the slice keeps its stream and its memory alive.
        let memory = unsafe {
            let home = CudaStream::borrow(gpu, stream.cu_stream());
            DeviceMemory::adopt(pointer, bytes, Box::new(TakenOver { home, _slice: slice }))
        };
        memory.map(Self::around)
    }
}
