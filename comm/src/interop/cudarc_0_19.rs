//! The slices and streams of cudarc 0.19.
//!
//! cudarc's own event tracking cannot order an operation: it belongs to each Rust `CudaContext`
//! object, and can be off. So the operation waits for a slice's own stream, on which cudarc frees
//! the slice, and that stream then waits for the operation. To cudarc's tracking, the operation is
//! work on that stream.

use std::sync::Arc;

use cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut,
    DeviceSlice, SyncOnDrop,
};

use crate::device::accel::{
    BorrowedSlice, Device, DeviceMemory, DeviceOperand, DeviceStream, HazardTracking, Owner,
};
use crate::device::{Buf, BufMut, DeviceBuffer, Readable, Source, Stream, Target, Writable};
use crate::types::{Element, Error, Place, Result};
use crate::vendor::{RawContext, RawStream};

fn device_of(context: &CudaContext) -> Result<&'static Device> {
    let device = Device::at(Place::Cuda(context.ordinal()))?;
    if device.context != RawContext(context.cu_ctx().addr()) {
        let message = format!(
            "NCCL works in the primary context of {}; use CudaContext::new",
            device.place()
        );
        return Err(Error::invalid(message));
    }
    Ok(device)
}

fn handle_of(stream: &CudaStream) -> RawStream {
    RawStream(stream.cu_stream().expose_provenance())
}

/// The default streams work too. If the stream is not in a primary context, every use of it fails.
impl From<Arc<CudaStream>> for Stream {
    fn from(stream: Arc<CudaStream>) -> Self {
        let (place, raw) = (Place::Cuda(stream.context().ordinal()), handle_of(&stream));
        // SAFETY: the `Arc` keeps the stream alive.
        let wrapped = device_of(stream.context())
            .and_then(|device| unsafe { DeviceStream::wrap(device, raw, Some(Box::new(stream))) });
        Self::on_device(place, wrapped)
    }
}

fn operand<'a>(
    stream: &'a CudaStream,
    bytes: usize,
    borrow: impl FnOnce() -> (u64, SyncOnDrop<'a>),
) -> Result<DeviceOperand<'a>> {
    let device = device_of(stream.context())?;
    let _entered = device.enter()?;
    let (pointer, in_use) = borrow();
    // SAFETY: the stream outlives `'a`.
    let home = unsafe { DeviceStream::borrow(device, handle_of(stream)) };
    Ok(DeviceOperand {
        device,
        pointer,
        bytes,
        tracking: HazardTracking::Stream(BorrowedSlice { home, in_use: Some(in_use) }),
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
                operand(stream, DeviceSlice::num_bytes(self), || self.device_ptr(stream)).map(Source::Device)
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
                operand(stream, DeviceSlice::num_bytes(self), || self.device_ptr_mut(stream)).map(Target::Device)
            }
        }
    )*};
}
writable!(CudaSlice<T>, CudaViewMut<'_, T>);

struct TakenOver<T> {
    home: DeviceStream,
    _slice: CudaSlice<T>,
}

impl<T> Owner for TakenOver<T> {
    fn stream(&self) -> &DeviceStream {
        &self.home
    }
}

/// Takes the slice over without copying it. Later work is ordered behind the slice's work so far.
impl<T: Element> TryFrom<CudaSlice<T>> for DeviceBuffer<T> {
    type Error = Error;

    fn try_from(mut slice: CudaSlice<T>) -> Result<Self> {
        let (device, stream, bytes) =
            (device_of(slice.context())?, slice.stream().clone(), slice.num_bytes());
        let _entered = device.enter()?;
        // This also puts the slice's stream behind all the work that cudarc has tracked.
        let pointer = slice.device_ptr_mut(&stream).0;
        // SAFETY: the slice keeps its stream and its memory alive.
        let memory = unsafe {
            let home = DeviceStream::borrow(device, handle_of(&stream));
            DeviceMemory::adopt(pointer, bytes, Box::new(TakenOver { home, _slice: slice }))
        };
        memory.map(Self::around)
    }
}
