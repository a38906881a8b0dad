//! How the speed depends on the element type, on the size, on queueing and on a trace.
//! `benches/costs` runs it with two ranks on two cores. Each figure is a median over alternating
//! batches.

use std::hint::black_box;
use std::time::Instant;

use anyhow::{Result, ensure};
use leancomm::half::{bf16, f16};
use leancomm::{CommContext, CommContextManager, Element, HostBuffer, Place, ReduceOp, Stream};
use leancomm_benches::medians;
use leancomm_tests::Gate;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const PAIRS: usize = 21;

/// The slowest rank's seconds.
fn time(comm: &CommContext, work: impl FnOnce() -> leancomm::Result<()>) -> Result<f64> {
    comm.barrier()?;
    let start = Instant::now();
    work()?;
    let mut slowest = [start.elapsed().as_secs_f64()];
    comm.allreduce(&mut slowest, ReduceOp::Max)?;
    Ok(slowest[0])
}

/// Seconds for one allreduce of `data`, which is all `one`.
fn allreduce<T: Element + PartialEq>(
    comm: &CommContext,
    data: &mut [T],
    op: ReduceOp,
    one: T,
) -> Result<f64> {
    let calls = ((32 << 20) / size_of_val(data)).max(1);
    comm.allreduce(data, op)?;
    let seconds = time(comm, || (0..calls).try_for_each(|_| comm.allreduce(data, op)))?;
    ensure!(data.iter().all(|&element| element == one), "a result is wrong");
    Ok(seconds / calls as f64)
}

fn narrow_types(comm: &CommContext, op: ReduceOp, mebibytes: usize) -> Result<String> {
    let one = if op == ReduceOp::Sum { 0.0 } else { 1.0 };
    let (half, brain) = (f16::from_f32(one), bf16::from_f32(one));
    let (mut wide, mut halves, mut brains) =
        (vec![one; mebibytes << 18], vec![half; mebibytes << 19], vec![brain; mebibytes << 19]);
    let sample = |_| {
        let usual = allreduce(comm, &mut wide, op, one)?;
        Ok([
            usual / allreduce(comm, &mut halves, op, half)?,
            usual / allreduce(comm, &mut brains, op, brain)?,
        ])
    };
    let [f16, bf16] =
        medians((0..PAIRS).map(sample).collect::<Result<_>>()?).map(|share| 100.0 * share);
    Ok(format!(
        "{op} of {mebibytes} MiB: f16 has {f16:.0}% of f32's bytes a second, and bf16 {bf16:.0}%"
    ))
}

fn growth(manager: &CommContextManager, comm: &CommContext) -> Result<String> {
    let mut data = vec![1.0f32; 1000 << 18];
    let sample = |_| {
        let (short, footprint) =
            (allreduce(comm, &mut data[..100 << 18], ReduceOp::Avg, 1.0)?, manager.footprint());
        let long = allreduce(comm, &mut data, ReduceOp::Avg, 1.0)?;
        ensure!(manager.footprint() == footprint, "the longer message takes more memory");
        Ok([long / short])
    };
    let [ratio] = medians((0..PAIRS / 2).map(sample).collect::<Result<_>>()?);
    Ok(format!("1000 MiB take {ratio:.1} times as long as 100 MiB, with the same memory"))
}

/// Behind a task, as in a training step, and on an idle stream, whose thread has to be woken.
fn queueing(comm: &CommContext) -> Result<String> {
    const CALLS: usize = 200;
    let mut buffers: Vec<_> = (0..CALLS).map(|_| HostBuffer::from(vec![1.0f32; 256])).collect();
    let mut queue = |calls: usize| {
        let start = Instant::now();
        buffers[..calls].iter_mut().try_for_each(|buffer| comm.allreduce(buffer, ReduceOp::Avg))?;
        anyhow::Ok(start.elapsed().as_secs_f64() * 1e6 / calls as f64)
    };
    let sample = |_| {
        let (gate, busy) = (Gate::on(comm.stream()), queue(CALLS)?);
        gate.open();
        comm.sync_comm_stream()?;
        std::thread::sleep(std::time::Duration::from_millis(2));
        let idle = queue(1)?;
        Ok(comm.sync_comm_stream().map(|()| [busy, idle])?)
    };
    let [busy, idle] = medians((0..10 * PAIRS).map(sample).collect::<Result<_>>()?);
    Ok(format!(
        "a queued call costs its caller {busy:.2} us on a busy stream, and {idle:.2} us on one that sleeps"
    ))
}

/// To give rank 0's compute a core of its own, both ranks' communication shares the other.
fn overlap(comm: &CommContext) -> Result<String> {
    let (own, mut cores) = (sched_getaffinity(None)?, [0; 2]);
    comm.allgather(
        &[(0..CpuSet::MAX_CPU).find(|&core| own.is_set(core)).unwrap_or(0) as u32],
        &mut cores,
    )?;
    let (side, mut spare) = (comm.on(&Stream::new(Place::Cpu)?), CpuSet::new());
    spare.set(cores[1] as usize);
    side.stream().launch(move || sched_setaffinity(None, &spare).expect("the core is allowed"))?;

    let mut buffer = HostBuffer::from(vec![1.0f32; 16 << 20]);
    let mut run = |communicates: bool, rounds: u64| {
        time(comm, || {
            (0..usize::from(communicates))
                .try_for_each(|_| side.allreduce(&mut buffer, ReduceOp::Avg))?;
            (0..rounds)
                .filter(|_| comm.rank() == 0)
                .fold(1.0f64, |value, _| black_box(value * 0.5 + 1.0));
            side.sync_comm_stream()
        })
    };
    let rounds = (1e6 * run(true, 0).and(run(true, 0))? / run(false, 1_000_000)?) as u64;
    let sample = |_| {
        let [talk, compute, both] =
            [run(true, 0)?, run(false, rounds)?, run(true, rounds)?].map(|seconds| seconds * 1e3);
        Ok([talk, compute, both, both / talk.max(compute)])
    };
    let [talk, compute, both, ratio] = medians((0..PAIRS).map(sample).collect::<Result<_>>()?);
    Ok(format!(
        "{talk:.1} ms of communication and {compute:.1} ms of compute take {both:.1} ms together, {ratio:.2} times the longer"
    ))
}

/// To be called before the process has other threads.
#[allow(unsafe_code)]
fn tracing(plain: &CommContext) -> Result<String> {
    const CALLS: usize = 2000;
    let folder = tempfile::tempdir()?;
    // SAFETY: there is no other thread.
    unsafe { std::env::set_var("LEANCOMM_TRACE", folder.path()) };
    let allgather = |own: &[u8]| {
        let mut all = vec![0; own.len() * plain.size()];
        plain.allgather(own, &mut all).map(|()| all)
    };
    let traced =
        CommContextManager::builder().exchange(allgather).build()?.create("traced", Place::Cpu)?;
    let batch = |comm: &CommContext| {
        time(comm, || (0..CALLS).try_for_each(|_| comm.allreduce(&mut [0f32; 2], ReduceOp::Sum)))
    };
    let sample = |_| Ok([(batch(&traced)? - batch(plain)?) * 1e6 / CALLS as f64]);
    let [cost] = medians((0..PAIRS).map(sample).collect::<Result<_>>()?);
    Ok(format!("a trace adds {cost:.2} us to a call"))
}

fn main() -> Result<()> {
    let manager = CommContextManager::from_env()?;
    let comm = manager.create("bench", Place::Cpu)?;
    let say = |line: String| (comm.rank() == 0).then(|| println!("{line}"));
    say(tracing(&comm)?);
    for op in [ReduceOp::Sum, ReduceOp::Avg, ReduceOp::Max] {
        for mebibytes in [1, 8, 64] {
            say(narrow_types(&comm, op, mebibytes)?);
        }
    }
    say(growth(&manager, &comm)?);
    say(queueing(&comm)?);
    say(overlap(&comm)?);
    Ok(())
}
