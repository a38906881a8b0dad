//! How time grows with many open messages, and with many threads on one context. `benches/costs` runs
//! it with two ranks.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use leancomm::{CommContext, CommContextManager, Event, HostBuffer, Place, ReduceOp};
use rustix::time::{ClockId, clock_gettime};

const PAIRS: usize = 9;

#[derive(Clone, Copy, Debug)]
enum Messages {
    /// Rank 1 posts all its receives before rank 0 sends.
    Posted,
    /// The same, each with a tag of its own, in the opposite order.
    PostedWithTags,
    /// Rank 0 sends all, with their tags, before rank 1 receives them in the opposite order.
    Unexpected,
    /// Each rank sends as many as it receives, in one group of borrowed memory.
    Group,
    /// The same with slices of a `HostBuffer`.
    GroupOfSlices,
}

/// The slowest rank's seconds for `count` messages of one element.
fn time_messages(comm: &CommContext, way: Messages, count: usize) -> Result<f64> {
    let (own, peer) = (comm.rank(), 1 - comm.rank());
    let (sent, mut received) =
        (HostBuffer::from(Vec::from_iter(0..count)), HostBuffer::from(vec![0; count]));
    comm.barrier()?;
    let start = Instant::now();
    match way {
        Messages::Group => {
            let pairs = sent.read()?.chunks(1).zip(received.write()?.chunks_mut(1));
            pairs
                .fold(comm.group(), |group, (from, to)| group.send(from, peer).recv(to, peer))
                .launch()?;
        }
        Messages::GroupOfSlices => {
            let (mut rest, mut slices) = (received.slice_mut(..)?, Vec::new());
            for index in 0..count {
                let (first, others) = rest.into_split_at(1)?;
                slices.push((sent.slice(index..=index)?, first));
                rest = others;
            }
            slices
                .iter_mut()
                .fold(comm.group(), |group, (from, to)| group.send(from, peer).recv(to, peer))
                .launch()?;
            comm.sync_comm_stream()?;
        }
        _ => {
            let has_tags = !matches!(way, Messages::Posted);
            let goes_first = (own == 0) == matches!(way, Messages::Unexpected);
            (!goes_first).then(|| comm.barrier()).transpose()?;
            let issue = |index: usize| match (own, has_tags) {
                (0, _) => comm.isend(
                    &sent.slice(index..=index)?,
                    peer,
                    u32::from(has_tags) * (index as u32 + 1),
                ),
                (_, false) => comm.irecv(&mut received.slice_mut(index..=index)?, peer, 0),
                (_, true) => {
                    let index = count - 1 - index;
                    comm.irecv(&mut received.slice_mut(index..=index)?, peer, index as u32 + 1)
                }
            };
            let events = (0..count).map(issue).collect::<leancomm::Result<Vec<_>>>()?;
            goes_first.then(|| comm.barrier()).transpose()?;
            events.iter().try_for_each(Event::synchronize)?;
        }
    }
    let mut slowest = [start.elapsed().as_secs_f64()];
    ensure!(own == 0 || received.read()? == sent.read()?, "a message is wrong");
    comm.allreduce(&mut slowest, ReduceOp::Max)?;
    Ok(slowest[0])
}

/// The CPU seconds for each small allreduce of so many `threads`, on the rank that uses the most.
fn time_threads(comm: &CommContext, threads: usize) -> Result<f64> {
    const CALLS: usize = 256_000;
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let calls = || {
        (0..CALLS / threads).try_for_each(|_| {
            let mut sum = [1u32; 2];
            comm.allreduce(&mut sum, ReduceOp::Sum)?;
            ensure!(sum == [2; 2], "a result is wrong");
            Ok(())
        })
    };
    comm.barrier()?;
    let (before, start) = (cpu_time()?, std::sync::Barrier::new(threads));
    std::thread::scope(|scope| {
        let run = || (start.wait(), calls()).1;
        let threads: Vec<_> = (0..threads).map(|_| scope.spawn(run)).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("it does not panic"))
    })?;
    let mut most = [(cpu_time()? - before).as_secs_f64() / CALLS as f64];
    comm.allreduce(&mut most, ReduceOp::Max)?;
    Ok(most[0])
}

/// The medians of both figures, and of the second over the first.
fn compare(time: impl Fn(usize) -> Result<f64>, [few, many]: [usize; 2]) -> Result<[f64; 3]> {
    let sample = |_| {
        let (first, second) = (time(few)?, time(many)?);
        Ok([first, second, second / first])
    };
    Ok(leancomm_benches::medians((0..PAIRS).map(sample).collect::<Result<_>>()?))
}

fn main() -> Result<()> {
    use Messages::*;
    let comm = CommContextManager::from_env()?.create("bench", Place::Cpu)?;
    ensure!(comm.size() == 2, "it needs two ranks");
    let say = |line: String| (comm.rank() == 0).then(|| println!("{line}"));
    for way in [Posted, PostedWithTags, Unexpected, Group, GroupOfSlices] {
        let [_, time, ratio] =
            compare(|count| time_messages(&comm, way, count), [10_000, 100_000])?;
        say(format!("100,000 messages, {way:?}: {:.1} ms, {ratio:.1} times 10,000", time * 1e3));
    }
    for threads in [2, 8, 128] {
        let [one, each, ratio] = compare(|threads| time_threads(&comm, threads), [1, threads])?;
        say(format!(
            "{threads} threads on one context: {:.2} us of CPU for each call, {ratio:.1} times one thread's {:.2} us",
            each * 1e6,
            one * 1e6
        ));
    }
    Ok(())
}
