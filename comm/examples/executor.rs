//! A small executor that gives each operation a stream.
//!
//! It runs one data-parallel training step twice. With everything on the compute stream, each
//! allreduce holds up the next layer. With a stream for communication, they overlap, if the rank
//! has a core to spare. The program is the same: the work on one buffer always stays in order.

use std::time::{Duration, Instant};

use leancomm::{CommContext, CommContextManager, HostBuffer, Place, ReduceOp, Result, Stream};

const LAYERS: usize = 8;
const PARAMETERS: usize = 1 << 20;

#[derive(Clone, Copy)]
enum Operation {
    Backward,
    AverageGradients,
    Clip,
}

struct Executor<'a> {
    comm: &'a CommContext,
    compute: &'a Stream,
    communication: &'a Stream,
}

impl Executor<'_> {
    fn stream_for(&self, operation: Operation) -> &Stream {
        match operation {
            Operation::AverageGradients => self.communication,
            Operation::Backward | Operation::Clip => self.compute,
        }
    }

    fn queue(&self, operation: Operation, layer: &mut HostBuffer<f32>) -> Result<()> {
        let (stream, rank) = (self.stream_for(operation), self.comm.rank());
        match operation {
            Operation::Backward => stream.launch_with(layer, move |gradients| {
                for (index, gradient) in gradients.iter_mut().enumerate() {
                    *gradient = (((index + rank) % 1000) as f32).sqrt() - 16.0;
                }
            }),
            Operation::AverageGradients => self.comm.on(stream).allreduce(layer, ReduceOp::Avg),
            Operation::Clip => stream.launch_with(layer, |gradients| {
                gradients.iter_mut().for_each(|gradient| *gradient = gradient.clamp(-8.0, 8.0));
            }),
        }
    }

    /// Returns the gradients, and how long the step took.
    fn step(&self) -> Result<(Vec<Vec<f32>>, Duration)> {
        let mut layers: Vec<_> =
            (0..LAYERS).map(|_| HostBuffer::from(vec![1.0; PARAMETERS])).collect();
        self.comm.barrier()?;
        let start = Instant::now();
        for layer in layers.iter_mut().rev() {
            self.queue(Operation::Backward, layer)?;
            self.queue(Operation::AverageGradients, layer)?;
        }
        for layer in layers.iter_mut().rev() {
            self.queue(Operation::Clip, layer)?;
        }
        self.comm.on(self.communication).sync_comm_stream()?;
        self.compute.synchronize()?;
        let time = start.elapsed();
        Ok((layers.into_iter().map(HostBuffer::into_vec).collect::<Result<_>>()?, time))
    }
}

fn main() -> Result<()> {
    let manager = CommContextManager::from_env()?;
    let comm = &manager.create("world", Place::Cpu)?;
    let device = manager.pool().get(Place::Cpu)?;
    let compute = device.stream();

    let (expected, serial) = Executor { comm, compute, communication: compute }.step()?;
    let (gradients, overlapped) =
        Executor { comm, compute, communication: comm.stream() }.step()?;
    assert!(gradients == expected, "the choice of streams changed the result");
    println!("rank {}: {serial:.1?} on one stream, {overlapped:.1?} on two", comm.rank());
    Ok(())
}
