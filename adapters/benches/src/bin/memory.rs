//! The heap that a rank holds in each way of training, as its allocator counts it. `benches/adapters`
//! runs it.

use anyhow::Result;
use leancomm::{CommContextManager, Place, ReduceOp};
use leancomm_adapter_benches::{MODEL_BYTES, Mode, Training, batch, check_losses};
use peak_alloc::PeakAlloc;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

fn main() -> Result<()> {
    let comm = CommContextManager::from_env()?.create("bench", Place::Cpu)?;
    let (input, mut plain) = (batch(&comm)?, None);
    // What candle allocates once must not count for the first mode.
    Training::new(&comm, Mode::Plain)?.step(&input)?;
    if comm.rank() == 0 {
        println!("on the fullest of {} ranks, in models (and as a share of plain):", comm.size());
        println!("{:<14} {:>14} {:>14} {:>14}", "", "with gradients", "after a step", "peak");
    }
    for mode in
        [Mode::Plain, Mode::Overlapped, Mode::ShardedVars, Mode::ShardedLayers, Mode::Recomputed]
    {
        let before = HEAP.current_usage();
        HEAP.reset_peak_usage();
        let mut training = Training::new(&comm, mode)?;
        training.step(&input)?;
        let (loss, with_gradients) = (training.backward(&input)?, HEAP.current_usage());
        training.update()?;
        let mut bytes =
            [with_gradients, HEAP.current_usage(), HEAP.peak_usage()].map(|it| it - before);
        comm.allreduce(&mut bytes, ReduceOp::Max)?;

        let (expected, of_plain) = *plain.get_or_insert((loss, bytes));
        check_losses(loss, expected)?;
        if comm.rank() == 0 {
            let cell = |at: usize| {
                let [models, share] =
                    [MODEL_BYTES, of_plain[at]].map(|unit| bytes[at] as f64 / unit as f64);
                format!(" {models:>7.2} ({:>3.0}%)", 100.0 * share)
            };
            println!("{:<14}{}", format!("{mode:?}"), [0, 1, 2].map(cell).concat());
        }
    }
    Ok(())
}
