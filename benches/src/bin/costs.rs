//! What calls, contexts and waiting cost, apart from speed. `benches/costs` runs it with two
//! ranks, and rank 0 prints.

use std::time::{Duration, Instant};

use anyhow::Result;
use leancomm::{CommContext, CommContextManager, Place, ReduceOp};
use leancomm_tests::usage;
use rustix::time::{ClockId, clock_gettime};

#[global_allocator]
static ALLOCATOR: usage::Counting = usage::Counting;

const SMALL_CALLS: usize = 100_000;

/// The calls stand between two system calls that mark them in a trace.
fn small_calls(comm: &CommContext) -> Result<String> {
    let mark = |name: &str| std::path::Path::new(name).exists();
    mark("warm-up");
    (0..SMALL_CALLS).try_for_each(|_| comm.barrier())?;
    mark("calls-begin");
    (0..SMALL_CALLS).try_for_each(|_| comm.allreduce(&mut [0f32; 2], ReduceOp::Sum))?;
    mark("calls-end");
    Ok(format!("calls of 8 B: {SMALL_CALLS}"))
}

fn large_calls(manager: &CommContextManager, comm: &CommContext) -> Result<String> {
    let mut data = vec![0f32; 32 << 20];
    let (shared, allocations) = (usage::shared_bytes(), usage::allocations());
    for len in (1..=25).map(|power| 1 << power) {
        comm.allreduce(&mut data[..len], ReduceOp::Sum)?;
        comm.broadcast(&mut data[..len], 0)?;
    }
    let allocations = usage::allocations() - allocations;
    Ok(format!(
        "calls from 8 B to 128 MiB: {allocations} allocations, {} bytes of staging, a footprint of {} bytes",
        usage::shared_bytes() - shared,
        manager.footprint().host_bytes(),
    ))
}

fn usage_now() -> [isize; 4] {
    [usage::shared_bytes(), usage::heap_bytes(), usage::threads(), usage::descriptors().len()]
        .map(|count| count as isize)
}

fn growth_since(before: [isize; 4], units: isize) -> String {
    let after = usage_now();
    let [shared, heap, threads, descriptors] =
        [0, 1, 2, 3].map(|index| after[index] - before[index]);
    format!(
        "{} shared and {} heap bytes, {threads} threads, {descriptors} descriptors",
        shared / units,
        heap / units
    )
}

fn further_contexts(manager: &CommContextManager) -> Result<String> {
    const CONTEXTS: isize = 1000;
    let mut data = vec![0u8; 4 << 20];
    let before = usage_now();
    for key in 0..CONTEXTS {
        manager.create(&key.to_string(), Place::Cpu)?.allreduce(&mut data, ReduceOp::Sum)?;
    }
    let growth = growth_since(before, CONTEXTS);
    (0..CONTEXTS).try_for_each(|key| manager.remove(&key.to_string()))?;
    Ok(format!("each of {CONTEXTS} contexts, after moving 4 MiB: {growth}"))
}

fn churn(manager: &CommContextManager, comm: &CommContext) -> Result<String> {
    const CONTEXTS: u32 = 200_000;
    let settle = || comm.barrier().map(|()| manager.footprint());
    settle()?;
    let (before, start) = (usage_now(), Instant::now());
    for key in (0..CONTEXTS).map(|key| key.to_string()) {
        manager.create(&key, Place::Cpu)?;
        manager.remove(&key)?;
    }
    let time = start.elapsed() / CONTEXTS;
    settle()?;
    Ok(format!(
        "left by {CONTEXTS} creations and removals, of {time:.1?} each: {}",
        growth_since(before, 1)
    ))
}

fn waiting(comm: &CommContext) -> Result<String> {
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    comm.barrier()?;
    let (before, start) = (cpu_time()?, Instant::now());
    if comm.rank() != 0 {
        std::thread::sleep(Duration::from_secs(2));
    }
    comm.barrier()?;
    let share = (cpu_time()? - before).div_duration_f64(start.elapsed());
    Ok(format!("waiting 2 s for a late peer: {:.2}% of a core", 100.0 * share))
}

fn main() -> Result<()> {
    let manager = CommContextManager::from_env()?;
    let comm = manager.create("costs", Place::Cpu)?;
    let lines = if std::env::args().any(|argument| argument == "--small-calls") {
        vec![small_calls(&comm)?]
    } else {
        vec![
            large_calls(&manager, &comm)?,
            further_contexts(&manager)?,
            churn(&manager, &comm)?,
            waiting(&comm)?,
        ]
    };
    if comm.rank() == 0 {
        println!("{}", lines.join("\n"));
    }
    Ok(())
}
