//! A step with and without overlapped averaging, in alternating steps in the same processes.
//! `benches/adapters` runs it on two hosts.
//!
//! With `rate` as its argument, it prints the Mbit/s at which two hosts need as long to average the
//! gradients as to compute a step.

use anyhow::Result;
use leancomm::{CommContextManager, Place, ReduceOp};
use leancomm_adapter_benches::{MODEL_BYTES, Mode, Training, batch, check_losses, timed};
use leancomm_benches::medians;

/// The share of an Ethernet link's rate that is left for TCP's data.
const PAYLOAD: f64 = 0.95;

fn main() -> Result<()> {
    let argument = std::env::args().nth(1).unwrap_or("31".to_owned());
    let comm = CommContextManager::from_env()?.create("bench", Place::Cpu)?;
    let (input, mut alone) = (batch(&comm)?, Training::new(&comm, Mode::Alone)?);
    let mut compute = || timed(&comm, || alone.step(&input)).map(|(_, seconds)| seconds);
    if argument == "rate" {
        let [seconds] = medians((0..7).map(|_| Ok([compute()?])).collect::<Result<_>>()?);
        if comm.rank() == 0 {
            println!("{:.0}", MODEL_BYTES as f64 * 8e-6 / PAYLOAD / seconds);
        }
        return Ok(());
    }

    let mut modes = [Training::new(&comm, Mode::Plain)?, Training::new(&comm, Mode::Overlapped)?];
    let mut gradients = vec![0f32; MODEL_BYTES / size_of::<f32>()];
    let round = |_| {
        let ((), link) = timed(&comm, || Ok(comm.allreduce(&mut gradients, ReduceOp::Avg)?))?;
        let [plain, overlapped] = modes.each_mut().map(|mode| timed(&comm, || mode.step(&input)));
        let ((expected, plain), (loss, overlapped)) = (plain?, overlapped?);
        check_losses(loss, expected)?;
        Ok([compute()?, link, plain, overlapped, plain / overlapped])
    };
    let [seconds @ .., ratio] = medians((0..argument.parse()?).map(round).collect::<Result<_>>()?);
    let [compute, link, plain, overlapped] = seconds.map(|seconds| 1e3 * seconds);
    if comm.rank() == 0 {
        println!(
            "compute {compute:.0} ms, communication {link:.0} ms; a step {plain:.0} ms, \
             with overlap {overlapped:.0} ms: {ratio:.2} times as fast"
        );
    }
    Ok(())
}
