//! leancomm in one page: a kernel on the compute stream, an allreduce on a chosen stream, a
//! broadcast, and `sync_comm_stream`. Run it with one rank for each GPU:
//!
//! ```sh
//! cargo build --release --example cuda --features leancomm/cuda
//! mpirun -n 2 target/release/examples/cuda
//! ```

#![allow(unsafe_code)]

use std::error::Error;

use cudarc::driver::result::{launch_kernel, module};
use leancomm::{CommContextManager, DeviceBuffer, ReduceOp, Stream};

const LEN: u32 = 1 << 16;
const PTX: &str = concat!(include_str!("cuda.ptx"), "\0");

/// Queues a kernel that adds `amount` to each element.
fn add(
    buffer: &mut DeviceBuffer<f32>,
    mut amount: f32,
    stream: &Stream,
) -> Result<(), Box<dyn Error>> {
    let (raw, mut len) = (stream.as_raw_cuda()?.cast(), LEN);
    // SAFETY: the kernel takes these arguments and stays within `len`, and it goes on the stream
    // that the buffer is lent to.
    Ok(buffer.lend(stream, |mut pointer| unsafe {
        let kernel = module::get_function(module::load_data(PTX.as_ptr().cast())?, c"add".into())?;
        let mut arguments =
            [(&raw mut pointer).cast(), (&raw mut len).cast(), (&raw mut amount).cast()];
        launch_kernel(kernel, (LEN.div_ceil(256), 1, 1), (256, 1, 1), 0, raw, &mut arguments)
    })??)
}

fn main() -> Result<(), Box<dyn Error>> {
    let manager = CommContextManager::from_env()?;
    let place = manager.local_cuda_place()?;
    let comm = manager.create("world", place)?; // lean: a stream and a communicator
    let device = manager.pool().get(place)?; // full: the compute stream and the workspace

    let mut gradients = DeviceBuffer::zeros(place, LEN as usize)?;
    add(&mut gradients, comm.rank() as f32 + 1.0, device.stream())?;

    // Behind the kernel, since the work on one buffer stays in order.
    let side = comm.on(&Stream::new(place)?);
    side.allreduce(&mut gradients, ReduceOp::Sum)?;

    let mut step = DeviceBuffer::from_slice(place, &[100 + comm.rank() as u64])?;
    side.broadcast(&mut step, 0)?;
    side.sync_comm_stream()?;

    let sum = (1..=comm.size()).sum::<usize>() as f32;
    assert!(gradients.to_vec()?.iter().all(|&gradient| gradient == sum));
    assert_eq!(step.to_vec()?, [100]);
    println!("rank {} of {} on {place} has the sum {sum}", comm.rank(), comm.size());
    Ok(())
}
