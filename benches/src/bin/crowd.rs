//! What many ranks on one host cost while they start, and while they wait. `benches/costs` runs it.

use std::time::Duration;

use anyhow::Result;
use leancomm::{CommContextManager, Place, ReduceOp};
use rustix::time::{ClockId, clock_gettime};

const WAIT: Duration = Duration::from_secs(10);

fn cpu_seconds() -> Result<f64> {
    Ok(Duration::try_from(clock_gettime(ClockId::ProcessCPUTime))?.as_secs_f64())
}

fn main() -> Result<()> {
    let manager = CommContextManager::from_env()?;
    let joined = cpu_seconds()?;
    let comm = manager.create("world", Place::Cpu)?;
    let started = cpu_seconds()?;
    comm.barrier()?;

    let before = cpu_seconds()?;
    if comm.rank() == comm.size() - 1 {
        std::thread::sleep(WAIT);
    }
    comm.barrier()?;
    let mut seconds = [joined, started, cpu_seconds()? - before];
    comm.allreduce(&mut seconds, ReduceOp::Sum)?;
    if comm.rank() == 0 {
        let [joined, started, waiting] = seconds;
        println!(
            "{} ranks: {started:.2} s of CPU in all up to their first context, {joined:.2} s of it up to \
             their managers; waiting {WAIT:?} for one, {:.1}% of a core",
            comm.size(),
            100.0 * waiting / WAIT.as_secs_f64()
        );
    }
    Ok(())
}
