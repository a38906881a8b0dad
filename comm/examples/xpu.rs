//! leancomm on Kunlun's XPUs: an allreduce on a chosen stream, a broadcast, and `sync_comm_stream`.
//! Build the shim once, and run it with one rank for each XPU:
//!
//! ```sh
//! leancomm xpu-shim --sdk /path/to/the/sdk
//! cargo build --release --example xpu --features leancomm/bkcl
//! mpirun -n 2 target/release/examples/xpu
//! ```

use leancomm::{CommContextManager, DeviceBuffer, ReduceOp, Stream};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let manager = CommContextManager::from_env()?;
    let place = manager.local_xpu_place()?;
    let comm = manager.create("world", place)?; // lean: a stream and a communicator
    assert_eq!(comm.footprint().device_bytes(), 0);

    // Your own kernels go inside `gradients.lend`, on the stream from `as_raw_xpu`.
    let mut gradients = DeviceBuffer::from_slice(place, &vec![comm.rank() as f32 + 1.0; 1 << 16])?;
    let side = comm.on(&Stream::new(place)?);
    side.allreduce(&mut gradients, ReduceOp::Sum)?;

    // BKCL may have no u64, but any type can be moved.
    let mut step = DeviceBuffer::from_slice(place, &[100 + comm.rank() as u64])?;
    side.broadcast(&mut step, 0)?;
    side.sync_comm_stream()?;

    let sum = (1..=comm.size()).sum::<usize>() as f32;
    assert!(gradients.to_vec()?.iter().all(|&gradient| gradient == sum));
    assert_eq!(step.to_vec()?, [100]);
    println!("rank {} of {} on {place} has the sum {sum}", comm.rank(), comm.size());
    Ok(())
}
