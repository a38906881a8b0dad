//! Times `allgather_in_place` and `reduce_scatter_in_place` beside their twins, in alternating
//! batches, and counts their allocations. `benches/costs` runs it.

use std::time::Instant;

use anyhow::{Result, ensure};
use leancomm::{CommContext, CommContextManager, Place, ReduceOp};
use leancomm_tests::usage;

#[global_allocator]
static ALLOCATOR: usage::Counting = usage::Counting;

const PAIRS: usize = 41;

struct Buffers {
    shard: Vec<f32>,
    whole: Vec<f32>,
}

/// The slowest rank's seconds for a batch, and this rank's allocations in it.
fn batch(
    comm: &CommContext,
    Buffers { shard, whole }: &mut Buffers,
    gathers: bool,
    in_place: bool,
) -> Result<(f64, usize)> {
    let (own, len) = (comm.rank(), shard.len());
    shard.fill(own as f32);
    whole.fill(own as f32);
    let mut call = || match (gathers, in_place) {
        (true, false) => comm.allgather(shard, whole),
        (true, true) => comm.allgather_in_place(whole),
        (false, false) => comm.reduce_scatter(whole, shard, ReduceOp::Max),
        (false, true) => comm.reduce_scatter_in_place(whole, ReduceOp::Max),
    };
    call().and_then(|()| comm.barrier())?;
    let (allocations, start) = (usage::own_allocations(), Instant::now());
    (0..(1_000_000 / (len + 500)).max(1)).try_for_each(|_| call())?;
    let (mut slowest, allocations) =
        ([start.elapsed().as_secs_f64()], usage::own_allocations() - allocations);
    let is_all = |block: &[f32], rank: usize| block.iter().all(|&element| element == rank as f32);
    let is_right = match (gathers, in_place) {
        (true, _) => whole.chunks(len).enumerate().all(|(rank, block)| is_all(block, rank)),
        (false, false) => is_all(shard, comm.size() - 1),
        (false, true) => is_all(&whole[own * len..][..len], comm.size() - 1),
    };
    ensure!(is_right, "a result is wrong");
    comm.allreduce(&mut slowest, ReduceOp::Max)?;
    Ok((slowest[0], allocations))
}

fn main() -> Result<()> {
    let comm = CommContextManager::from_env()?.create("bench", Place::Cpu)?;
    for (name, gathers) in [("allgather", true), ("reduce_scatter", false)] {
        let (mut ratios, mut allocations) = (Vec::new(), 0);
        for bytes in (3..=27).step_by(2).map(|power| 1usize << power) {
            let len = (bytes / 4 / comm.size()).max(1);
            let buffers =
                &mut Buffers { shard: vec![0.0; len], whole: vec![0.0; len * comm.size()] };
            let mut samples = Vec::new();
            for pair in 0..if bytes > 8 << 20 { PAIRS / 4 } else { PAIRS } {
                let mut times = [0.0; 2];
                for way in [pair % 2, 1 - pair % 2] {
                    let (time, made) = batch(&comm, buffers, gathers, way == 1)?;
                    (times[way], allocations) = (time, allocations + way * made);
                }
                samples.push([times[1] / times[0]]);
            }
            ratios.push(format!("{bytes} B {:.2}", leancomm_benches::medians(samples)[0]));
        }
        if comm.rank() == 0 {
            println!(
                "{name} in place, with {allocations} allocations, over its twin's time: {}",
                ratios.join(", ")
            );
        }
    }
    Ok(())
}
