//! The speed of sharded training beside plain data parallelism, in alternating steps in the same
//! processes. `benches/adapters` runs it.

use anyhow::Result;
use leancomm::{CommContextManager, Place};
use leancomm_adapter_benches::{Mode, Training, batch, check_losses, timed};

const MODES: [Mode; 5] =
    [Mode::Plain, Mode::Overlapped, Mode::ShardedVars, Mode::ShardedLayers, Mode::Recomputed];

fn main() -> Result<()> {
    let rounds = std::env::args().nth(1).map_or(Ok(31), |rounds| rounds.parse())?;
    let comm = CommContextManager::from_env()?.create("bench", Place::Cpu)?;
    let all = MODES.iter().map(|&mode| Training::new(&comm, mode));
    let (mut all, input) = (all.collect::<Result<Vec<_>>>()?, batch(&comm)?);

    let round = |_| {
        let steps = all.iter_mut().map(|training| timed(&comm, || training.step(&input)));
        let steps = steps.collect::<Result<Vec<_>>>()?;
        steps.iter().try_for_each(|step| check_losses(step.0, steps[0].0))?;
        let speed = |at: usize| if at == 0 { steps[0].1 } else { steps[0].1 / steps[at].1 };
        Ok(std::array::from_fn::<_, { MODES.len() }, _>(speed))
    };
    let mut rounds = (0..=rounds).map(round).collect::<Result<Vec<_>>>()?;
    // The first allocates the optimizers' state.
    let [seconds, speeds @ ..] = leancomm_benches::medians(rounds.split_off(1));
    if comm.rank() == 0 {
        println!("a plain step on {} ranks takes {:.0} ms", comm.size(), 1e3 * seconds);
        for (mode, speed) in MODES[1..].iter().zip(speeds) {
            println!("{:<14} {speed:.2} times its speed", format!("{mode:?}"));
        }
    }
    Ok(())
}
