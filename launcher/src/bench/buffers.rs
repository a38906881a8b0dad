//! A trial's source and destination, on the CPU.

use std::time::Instant;

use anyhow::{Context, Result};
use leancomm::{BufMut, CommContext, Element, ReduceOp};

use super::options::{Collective, Operation};
use super::shape::Shape;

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

    fn call(&mut self, comm: &CommContext, shape: &Shape, in_place: bool) -> Result<()> {
        let Collective { operation, op, root } = shape.collective;
        let (op, root, own, size) =
            (op.unwrap_or(ReduceOp::Sum), root.unwrap_or(0), comm.rank(), comm.size());
        // Out of place, the root's result starts as a copy of its source, as it does with NCCL.
        if matches!(operation, Operation::Broadcast | Operation::Reduce) && !in_place && root == own
        {
            self.copy_source_to_destination(comm)?;
        }
        let ([src, dst], [src_counts, dst_counts]) = (self.both(), &shape.counts);
        Ok(match operation {
            Operation::Allreduce if in_place => comm.allreduce(dst, op),
            Operation::Allreduce => comm.allreduce_into(src, dst, op),
            Operation::Broadcast => comm.broadcast(dst, root),
            Operation::Reduce => {
                comm.reduce(if in_place || root == own { dst } else { src }, op, root)
            }
            Operation::Allgather => comm.allgather(src, dst),
            Operation::Allgatherv => comm.allgatherv(src, dst, dst_counts),
            Operation::ReduceScatter => comm.reduce_scatter(src, dst, op),
            Operation::Alltoall => comm.alltoall(src, dst),
            Operation::Alltoallv => comm.alltoallv(src, src_counts, dst, dst_counts),
            Operation::Gather => comm.gather(src, dst, root),
            Operation::Scatter => comm.scatter(src, dst, root),
            Operation::Sendrecv => {
                comm.group().send(src, (own + 1) % size).recv(dst, (own + size - 1) % size).launch()
            }
            Operation::Barrier => comm.barrier(),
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
