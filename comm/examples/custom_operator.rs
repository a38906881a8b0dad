//! A custom operator that takes its device context and its scratch from the pool, so that it
//! neither creates a stream nor allocates scratch on each call.

use leancomm::{CommContextManager, DeviceContextPool, HostBuffer, Place, ReduceOp, Result};

/// Keeps the `keep` gradients of greatest magnitude and zeroes the rest. It only queues the work.
fn sparsify(pool: &DeviceContextPool, gradients: &mut HostBuffer<f32>, keep: usize) -> Result<()> {
    let device = pool.get(Place::Cpu)?;
    let mut scratch = device.workspace(gradients.len() * size_of::<f32>(), device.stream())?;
    scratch.launch_with(gradients, move |gradients, magnitudes: &mut [f32]| {
        for (magnitude, gradient) in magnitudes.iter_mut().zip(&*gradients) {
            *magnitude = gradient.abs();
        }
        let least = *magnitudes.select_nth_unstable_by(keep - 1, |a, b| b.total_cmp(a)).1;
        gradients
            .iter_mut()
            .filter(|gradient| gradient.abs() < least)
            .for_each(|gradient| *gradient = 0.0);
    })
    // The lease ends here. The next call gets the same memory, behind this task.
}

fn main() -> Result<()> {
    const LEN: usize = 10_000;
    const KEEP: usize = 100;
    let manager = CommContextManager::from_env()?;
    let comm = manager.create("world", Place::Cpu)?;

    let layer = || HostBuffer::from((0..LEN).map(|index| index as f32).collect::<Vec<_>>());
    let mut layers: Vec<_> = std::iter::repeat_with(layer).take(16).collect();
    for gradients in &mut layers {
        sparsify(manager.pool(), gradients, KEEP)?;
        // On another stream, but behind the operator: the work on one buffer stays in order.
        comm.allreduce(gradients, ReduceOp::Avg)?;
    }
    comm.sync_comm_stream()?;

    for gradients in &layers {
        assert_eq!(gradients.read()?.iter().filter(|&&gradient| gradient != 0.0).count(), KEEP);
    }
    let workspace = manager.pool().get(Place::Cpu)?.workspace_bytes();
    println!("rank {}: {} calls shared {workspace} bytes of workspace", comm.rank(), layers.len());
    Ok(())
}
