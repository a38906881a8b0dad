//! What a trial needs of CUDA itself: a plain copy, and timing by events.

#![allow(unsafe_code)]

use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::{CudaContext, result, sys};
use leancomm::{CommContext, DeviceBuffer, Element, Stream};

#[derive(Clone)]
pub struct Gpu {
    context: Arc<CudaContext>,
}

impl Gpu {
    pub fn new(ordinal: usize) -> Result<Self> {
        Ok(Self { context: CudaContext::new(ordinal)? })
    }

    pub fn copy<T: Element>(
        src: &mut DeviceBuffer<T>,
        dst: &mut DeviceBuffer<T>,
        stream: &Stream,
    ) -> Result<()> {
        let (raw, bytes) =
            (stream.as_raw_cuda()?.cast(), src.len().min(dst.len()) * size_of::<T>());
        if bytes > 0 {
            // SAFETY: both buffers have that size, and are lent to the stream.
            let copy = |from, to| unsafe { result::memcpy_dtod_async(to, from, bytes, raw) };
            src.lend(stream, |from| dst.lend(stream, |to| copy(from, to)))???;
        }
        Ok(())
    }

    /// The seconds from before the work that `calls` issue until after it.
    pub fn time(&self, comm: &CommContext, calls: impl FnOnce() -> Result<()>) -> Result<f64> {
        // SAFETY: the context's stream outlives this function.
        let stream =
            unsafe { self.context.wrap_borrowed_stream(comm.stream().as_raw_cuda()?.cast()) };
        let now = || stream.record_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT));
        let start = now()?;
        calls()?;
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
