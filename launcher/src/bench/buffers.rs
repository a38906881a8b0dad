//! A trial's source and destination, on the CPU.

use std::time::Instant;

use anyhow::{Context, Result};
use leancomm::{BufMut, CommContext, Element};

use super::options::Collective;

pub trait Buffers<T: Element> {
    type Buffer: BufMut<Element = T>;

    /// The source, then the destination.
    fn both(&mut self) -> &mut [Self::Buffer; 2];
    fn write(&mut self, which: usize, fill: impl FnOnce(&mut [T])) -> Result<()>;
    fn read_destination(&mut self) -> Result<&[T]>;
    fn copy_source_to_destination(&mut self, comm: &CommContext) -> Result<()>;
    /// The seconds from before the work that `calls` issue until after it.
    fn time(
        &mut self,
        comm: &CommContext,
        calls: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<f64>;

    fn call(&mut self, comm: &CommContext, collective: Collective, in_place: bool) -> Result<()> {
        // Out of place, the root's result is a copy as well, as it is with NCCL.
        if matches!(collective, Collective::Broadcast { root } if !in_place && root == comm.rank())
        {
            self.copy_source_to_destination(comm)?;
        }
        let [src, dst] = self.both();
        Ok(match collective {
            Collective::Allreduce(op) if in_place => comm.allreduce(dst, op),
            Collective::Allreduce(op) => comm.allreduce_into(src, dst, op),
            Collective::Broadcast { root } => comm.broadcast(dst, root),
            Collective::Barrier => comm.barrier(),
        }?)
    }
}

pub fn zeros<T: Element>(count: usize) -> Result<Vec<T>> {
    let mut buffer = Vec::new();
    buffer
        .try_reserve_exact(count)
        .with_context(|| format!("cannot allocate {count} elements; lower -e"))?;
    buffer.resize(count, T::zeroed());
    Ok(buffer)
}

impl<T: Element> Buffers<T> for [Vec<T>; 2] {
    type Buffer = Vec<T>;

    fn both(&mut self) -> &mut Self {
        self
    }

    fn write(&mut self, which: usize, fill: impl FnOnce(&mut [T])) -> Result<()> {
        fill(&mut self[which]);
        Ok(())
    }

    fn read_destination(&mut self) -> Result<&[T]> {
        Ok(&self[1])
    }

    fn copy_source_to_destination(&mut self, _: &CommContext) -> Result<()> {
        let [src, dst] = self;
        dst.copy_from_slice(src);
        Ok(())
    }

    fn time(
        &mut self,
        _: &CommContext,
        calls: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<f64> {
        let start = Instant::now();
        calls(self).map(|()| start.elapsed().as_secs_f64())
    }
}
