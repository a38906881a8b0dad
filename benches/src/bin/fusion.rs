//! Times 200 allreduces of 1 KiB, in one group and one by one, beside one of 200 KiB, in alternating
//! batches. `benches/costs` runs it.

use std::time::Instant;

use anyhow::{Result, ensure};
use leancomm::{CommContextManager, Place, ReduceOp};

const CALLS: usize = 100;

fn main() -> Result<()> {
    let comm = CommContextManager::from_env()?.create("bench", Place::Cpu)?;
    let (mut small, mut large) = (vec![vec![0f32; 256]; 200], vec![0f32; 200 * 256]);
    let mut time = |way: usize| -> Result<f64> {
        small.iter_mut().chain([&mut large]).for_each(|buffer| buffer.fill(comm.rank() as f32));
        comm.barrier()?;
        let start = Instant::now();
        for _ in 0..CALLS {
            match way {
                0 => comm.allreduce(&mut large, ReduceOp::Avg),
                1 => small
                    .iter_mut()
                    .fold(comm.group(), |group, buffer| group.allreduce(buffer, ReduceOp::Avg))
                    .launch(),
                _ => small.iter_mut().try_for_each(|buffer| comm.allreduce(buffer, ReduceOp::Avg)),
            }?;
        }
        let mut slowest = [start.elapsed().as_secs_f64() * 1e6 / CALLS as f64];
        let (results, mean) =
            (if way == 0 { large.clone() } else { small.concat() }, (comm.size() - 1) as f32 / 2.0);
        ensure!(results.iter().all(|&result| result == mean), "a result is wrong");
        comm.allreduce(&mut slowest, ReduceOp::Max)?;
        Ok(slowest[0])
    };
    let sample = |_| {
        let [one, group, singly] = [time(0)?, time(1)?, time(2)?];
        Ok([one, group, group / one, singly / one])
    };
    let [one, group, ratio, singly] =
        leancomm_benches::medians((0..101).map(sample).collect::<Result<_>>()?);
    if comm.rank() == 0 {
        println!(
            "200 allreduces of 1 KiB in a group: {group:.1} us, {ratio:.2} times one of 200 KiB ({one:.1} us); one by one, {singly:.2} times"
        );
    }
    Ok(())
}
