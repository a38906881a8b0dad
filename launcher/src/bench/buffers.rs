//! A trial's source and destination, on the CPU.

use std::time::Instant;

use anyhow::{Context, Result};
use leancomm::{BufMut, CommContext, Element, Event, HostBuffer, ReduceOp};

use super::options::{Collective, Operation};
use super::shape::Shape;

pub trait Buffers<T: Element> {
    type Buffer: BufMut<Element = T>;

    /// The source, then the destination.
    fn both(&mut self) -> &mut [Self::Buffer; 2];
    fn write(&mut self, which: usize, fill: &mut dyn FnMut(&mut [T])) -> Result<()>;
    fn read(&mut self, which: usize) -> Result<&[T]>;
    fn copy_source_to_destination(&mut self, comm: &CommContext) -> Result<()>;
    /// Both buffers, if they are `Vec`s.
    fn vecs(&mut self) -> Option<&mut [Vec<T>; 2]> {
        None
    }

    /// The seconds from before the work that `calls` issue until after it.
    fn time(
        &mut self,
        _: &CommContext,
        calls: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<f64> {
        let start = Instant::now();
        calls(self).map(|()| start.elapsed().as_secs_f64())
    }

    fn call(&mut self, comm: &CommContext, shape: &Shape, in_place: bool) -> Result<()> {
        let Collective { operation, op, root } = shape.collective;
        let (op, root, own, size) =
            (op.unwrap_or(ReduceOp::Sum), root.unwrap_or(0), comm.rank(), comm.size());
        // Out of place, the root's result starts as a copy of its source, as it does with NCCL.
        let copies = matches!(operation.pattern(), Operation::Broadcast | Operation::Reduce);
        if copies && !in_place && root == own {
            self.copy_source_to_destination(comm)?;
        }
        if let Some([src, dst]) = self.vecs().filter(|_| operation.has_vecs()) {
            match operation {
                Operation::BroadcastVec => comm.broadcast_vec(dst, root)?,
                Operation::AllgatherVec => *dst = comm.allgather_vec(src)?.concat(),
                _ => *dst = comm.alltoall_vec(src, &shape.counts[0])?.0,
            }
            return Ok(());
        }
        let (next, previous) = ((own + 1) % size, (own + size - 1) % size);
        let ([src, dst], [src_counts, dst_counts]) = (self.both(), &shape.counts);
        Ok(match operation {
            Operation::Allreduce if in_place => comm.allreduce(dst, op),
            Operation::Allreduce => comm.allreduce_into(src, dst, op),
            Operation::Broadcast => comm.broadcast(dst, root),
            Operation::Reduce => {
                comm.reduce(if in_place || root == own { dst } else { src }, op, root)
            }
            Operation::Allgather if in_place => comm.allgather_in_place(dst),
            Operation::Allgather => comm.allgather(src, dst),
            Operation::Allgatherv => comm.allgatherv(src, dst, dst_counts),
            Operation::ReduceScatter if in_place => comm.reduce_scatter_in_place(src, op),
            Operation::ReduceScatter => comm.reduce_scatter(src, dst, op),
            Operation::Alltoall => comm.alltoall(src, dst),
            Operation::Alltoallv => comm.alltoallv(src, src_counts, dst, dst_counts),
            Operation::Gather => comm.gather(src, dst, root),
            Operation::Scatter => comm.scatter(src, dst, root),
            Operation::Sendrecv => comm.group().send(src, next).recv(dst, previous).launch(),
            Operation::Isendrecv => [comm.irecv(dst, previous, 0)?, comm.isend(src, next, 0)?]
                .iter()
                .try_for_each(Event::synchronize),
            Operation::BroadcastVec | Operation::AllgatherVec | Operation::AlltoallVec => {
                unreachable!("they are given `Vec`s")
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

    fn write(&mut self, which: usize, fill: &mut dyn FnMut(&mut [T])) -> Result<()> {
        fill(&mut self[which]);
        Ok(())
    }

    fn read(&mut self, which: usize) -> Result<&[T]> {
        Ok(&self[which])
    }

    fn copy_source_to_destination(&mut self, _: &CommContext) -> Result<()> {
        let [src, dst] = self;
        dst.copy_from_slice(src);
        Ok(())
    }

    fn vecs(&mut self) -> Option<&mut Self> {
        Some(self)
    }
}

impl<T: Element> Buffers<T> for [HostBuffer<T>; 2] {
    type Buffer = HostBuffer<T>;

    fn both(&mut self) -> &mut Self {
        self
    }

    fn write(&mut self, which: usize, fill: &mut dyn FnMut(&mut [T])) -> Result<()> {
        Ok(self[which].write().map(fill)?)
    }

    fn read(&mut self, which: usize) -> Result<&[T]> {
        Ok(self[which].read()?)
    }

    fn copy_source_to_destination(&mut self, _: &CommContext) -> Result<()> {
        let [src, dst] = self;
        dst.write()?.copy_from_slice(src.read()?);
        Ok(())
    }
}
