//! leancomm's own host cost for one queued call on a GPU, or with the argument `xpu` on an XPU,
//! against a driver and a library that do nothing. `benches/costs` runs it with two ranks. It says
//! nothing about any device's speed.

use std::time::{Duration, Instant};

use anyhow::Result;
use cudarc::driver::CudaContext;
use leancomm::{CommContext, CommContextManager, DeviceBuffer, Place, ReduceOp::Sum, Stream};
use leancomm_tests::usage;

#[global_allocator]
static ALLOCATOR: usage::Counting = usage::Counting;

/// Between two syncs, as in one training step.
const CALLS: usize = 200;
const STEPS: usize = 2001;

fn measure(
    host: &CommContext,
    comm: &CommContext,
    case: &str,
    mut call: impl FnMut(usize) -> leancomm::Result<()>,
) -> Result<()> {
    // NCCL connects in the first call, which waits for all ranks.
    call(0)?;
    // The lists and the events grow to the most that has been open, as when a rank gets far ahead.
    for leader in 0..host.size() {
        for leads in [true, false] {
            if (host.rank() == leader) == leads {
                (0..2 * CALLS).try_for_each(&mut call)?;
            }
            host.barrier()?;
        }
        comm.barrier()?;
    }

    let mut times = Vec::with_capacity(STEPS);
    let allocations = [usage::own_allocations(), usage::allocations()];
    for _ in 0..STEPS {
        let start = Instant::now();
        (0..CALLS).try_for_each(&mut call)?;
        times.push(start.elapsed() / CALLS as u32);
        comm.barrier()?;
    }
    let own = usage::own_allocations() - allocations[0];
    let others = usage::allocations() - allocations[1] - own;
    times.sort_unstable();
    let [median, slow]: [Duration; 2] = [times[STEPS / 2], times[STEPS * 99 / 100]];
    if host.rank() == 0 {
        println!(
            "{case}: {median:?} a call ({slow:?} in the slowest 1% of steps), {own} allocations in {} calls, and {others} on other threads",
            STEPS * CALLS
        );
    }
    Ok(())
}

fn main() -> Result<()> {
    let manager = CommContextManager::from_env()?;
    let is_xpu = std::env::args().nth(1).is_some_and(|place| place == "xpu");
    let place = if is_xpu { Place::Xpu(manager.rank()) } else { Place::Cuda(manager.rank()) };
    let (host, comm) = (&manager.create("host", Place::Cpu)?, &manager.create("gpu", place)?);

    // This makes the device current, for the stand-in SDKs too, as it is in an application.
    let application = CudaContext::new(manager.rank())?;
    let mut buffer = DeviceBuffer::<f32>::zeros(place, 1024)?;
    measure(host, comm, "a DeviceBuffer on one stream", |_| comm.allreduce(&mut buffer, Sum))?;
    let handles = [comm.clone(), comm.on(&Stream::new(place)?)];
    measure(host, comm, "a DeviceBuffer on two streams in turn", |call| {
        handles[call % 2].allreduce(&mut buffer, Sum)
    })?;
    // The simulator would see a free as unordered, as its events have done nothing.
    std::mem::forget(buffer);
    if is_xpu {
        return Ok(());
    }

    let mut slice = application.new_stream()?.alloc_zeros::<f32>(1024)?;
    measure(host, comm, "a CudaSlice of another stream", |_| comm.allreduce(&mut slice, Sum))?;
    let per_thread = comm.on(&application.per_thread_stream().into());
    measure(host, comm, "the same on the per-thread stream", |_| {
        per_thread.allreduce(&mut slice, Sum)
    })?;
    std::mem::forget(slice);
    Ok(())
}
