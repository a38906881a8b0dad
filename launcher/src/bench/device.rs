//! A trial's source and destination on a GPU or an XPU.

use std::time::Instant;

use anyhow::Result;
use leancomm::{CommContext, DeviceBuffer, Element, Place};

use super::buffers::{Buffers, zeros};
use super::gpu::Gpu;

pub struct OnDevice<T: Element> {
    buffers: [DeviceBuffer<T>; 2],
    on_host: Vec<T>,
    /// An XPU's events have no times, so there the host's clock counts.
    gpu: Option<Gpu>,
}

impl<T: Element> OnDevice<T> {
    pub fn new(place: Place, lens: [usize; 2]) -> Result<Self> {
        let buffer = |count| DeviceBuffer::zeros(place, count);
        Ok(Self {
            buffers: [buffer(lens[0])?, buffer(lens[1])?],
            on_host: zeros(lens[0].max(lens[1]))?,
            gpu: if let Place::Cuda(ordinal) = place { Some(Gpu::new(ordinal)?) } else { None },
        })
    }
}

impl<T: Element> Buffers<T> for OnDevice<T> {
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
        let [src, dst] = &mut self.buffers;
        match &self.gpu {
            Some(_) => Gpu::copy(src, dst, comm.stream()),
            None => Ok(comm.group().send(src, comm.rank()).recv(dst, comm.rank()).launch()?),
        }
    }

    fn time(
        &mut self,
        comm: &CommContext,
        calls: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<f64> {
        if let Some(gpu) = self.gpu.clone() {
            return gpu.time(comm, || calls(self));
        }
        let start = Instant::now();
        calls(self)?;
        comm.sync_comm_stream()?;
        Ok(start.elapsed().as_secs_f64())
    }
}
