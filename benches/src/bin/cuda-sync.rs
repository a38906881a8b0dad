//! How long after the last rank's kernel has ended `sync_comm_stream` returns, on the simulator.
//! `benches/costs` runs it on one host and across pretended ones. It says nothing about any GPU.
//!
//! On one host a sync waits only for its own rank's kernel, so a time can be negative.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use leancomm::{CommContextManager, DeviceBuffer, Place, ReduceOp};
use leancomm_tests::Simulator;
use rustix::time::{ClockId, clock_gettime};

const ROUNDS: usize = 301;

/// In microseconds, on a clock that all ranks share.
fn shared_time(instant: Instant) -> f64 {
    let (now, ago) = (clock_gettime(ClockId::Monotonic), instant.elapsed());
    now.tv_sec as f64 * 1e6 + now.tv_nsec as f64 / 1e3 - ago.as_secs_f64() * 1e6
}

fn main() -> Result<()> {
    let manager = CommContextManager::from_env()?;
    let place = Place::Cuda(manager.rank());
    let (host, comm) = (manager.create("host", Place::Cpu)?, manager.create("gpu", place)?);
    let last = comm.size() - 1;

    for (case, lateness, all_sync) in [
        ("all ranks sync", 0, true),
        ("the last rank's call comes 20 ms late", 20, true),
        ("only the last rank syncs, and the others sleep", 0, false),
    ] {
        let mut delays = Vec::new();
        for _ in 0..ROUNDS {
            let mut buffer = DeviceBuffer::from_slice(place, &[1u32])?;
            host.barrier()?;
            if comm.rank() == last {
                std::thread::sleep(Duration::from_millis(lateness));
            }
            comm.allreduce(&mut buffer, ReduceOp::Sum)?;
            let mut returned = 0.0;
            if all_sync || comm.rank() == last {
                comm.sync_comm_stream()?;
                returned = shared_time(Instant::now());
            }
            // What follows must not take a core from a rank that is still being timed.
            std::thread::sleep(Duration::from_millis(5));
            ensure!(buffer.to_vec()? == [comm.size() as u32], "the sum is wrong");
            let mut latest = [shared_time(Simulator::last_kernels_end()), returned];
            host.allreduce(&mut latest, ReduceOp::Max)?;
            delays.push(latest[1] - latest[0]);
        }
        delays.sort_by(f64::total_cmp);
        if host.rank() == 0 {
            let [median, slow] = [delays[ROUNDS / 2], delays[ROUNDS * 9 / 10]];
            println!("{case}: {median:.0} µs ({slow:.0} µs in the slowest tenth)");
        }
    }
    Ok(())
}
