//! A trial's source and destination on a GPU, timed by events.

#![allow(unsafe_code)]

use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::{CudaContext, result, sys};
use leancomm::{CommContext, DeviceBuffer, Element, Place};

use super::buffers::{Buffers, zeros};

pub struct OnGpu<T: Element> {
    buffers: [DeviceBuffer<T>; 2],
    on_host: Vec<T>,
    context: Arc<CudaContext>,
}

impl<T: Element> OnGpu<T> {
    pub fn new(ordinal: usize, lens: [usize; 2]) -> Result<Self> {
        let buffer = |count| DeviceBuffer::zeros(Place::Cuda(ordinal), count);
        Ok(Self {
            buffers: [buffer(lens[0])?, buffer(lens[1])?],
            on_host: zeros(lens[0].max(lens[1]))?,
            context: CudaContext::new(ordinal)?,
        })
    }
}

impl<T: Element> Buffers<T> for OnGpu<T> {
    type Buffer = DeviceBuffer<T>;

    fn both(&mut self) -> &mut [DeviceBuffer<T>; 2] {
        &mut self.buffers
    }

    fn write(&mut self, which: usize, fill: &mut dyn FnMut(&mut [T])) -> Result<()> {
        let on_host = &mut self.on_host[..self.buffers[which].len()];
        fill(on_host);
        Ok(self.buffers[which].copy_from_slice(on_host)?)
    }

    fn read(&mut self, which: usize) -> Result<&[T]> {
        let on_host = &mut self.on_host[..self.buffers[which].len()];
        self.buffers[which].copy_to_slice(on_host)?;
        Ok(on_host)
    }

    fn copy_source_to_destination(&mut self, comm: &CommContext) -> Result<()> {
        let ([src, dst], stream, bytes) =
            (&mut self.buffers, comm.stream(), size_of_val(&self.on_host[..]));
        let raw = stream.as_raw_cuda()?.cast();
        if bytes > 0 {
            // SAFETY: both buffers have that size, and are lent to the stream.
            let copy = |from, to| unsafe { result::memcpy_dtod_async(to, from, bytes, raw) };
            src.lend(stream, |from| dst.lend(stream, |to| copy(from, to)))???;
        }
        Ok(())
    }

    fn time(
        &mut self,
        comm: &CommContext,
        calls: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<f64> {
        // SAFETY: the context's stream outlives this function.
        let stream =
            unsafe { self.context.wrap_borrowed_stream(comm.stream().as_raw_cuda()?.cast()) };
        let now = || stream.record_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT));
        let start = now()?;
        calls(self)?;
        let end = now()?;
        comm.sync_comm_stream()?;

        let mut millis = 0.0;
        // By name, since cudarc may have been built for a newer driver and would ask for `_v2`.
        // SAFETY: that is the function's type, and both events are alive.
        unsafe {
            type Elapsed =
                unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> sys::CUresult;
            let driver = libloading::Library::new("libcuda.so.1")?;
            driver.get::<Elapsed>("cuEventElapsedTime")?(
                &mut millis,
                start.cu_event(),
                end.cu_event(),
            )
            .result()?;
        }
        Ok(f64::from(millis) / 1e3)
    }
}
