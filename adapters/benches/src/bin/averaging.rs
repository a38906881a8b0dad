//! Times `DataParallel::average` beside a loop over the `mpi` crate, on the same 200 gradients, in
//! alternating batches in the same processes. `benches/adapters` runs it.

use std::cell::RefCell;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::backprop::GradStore;
use candle_core::{CpuStorage, DType, Device, InplaceOp1, Layout, Tensor, Var};
use leancomm::{CommContext, CommContextManager, Place, ReduceOp};
use leancomm_candle::DataParallel;
use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives};

/// The crate has no allreduce in place. So the sum goes to a scratch that is kept, and the pass that
/// divides it brings it back.
struct MpiAverage(SimpleCommunicator, RefCell<Vec<f32>>);

impl InplaceOp1 for MpiAverage {
    fn name(&self) -> &'static str {
        "mpi"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
        let CpuStorage::F32(gradient) = storage else { candle_core::bail!("not f32") };
        let (sum, share) = (&mut self.1.borrow_mut()[..gradient.len()], 1.0 / self.0.size() as f32);
        self.0.all_reduce_into(&gradient[..], sum, SystemOperation::sum());
        gradient.iter_mut().zip(sum).for_each(|(mean, sum)| *mean = *sum * share);
        Ok(())
    }
}

/// Our microseconds, the loop's, and the loop's over ours, for 100 layers of this `width`.
fn measure(comm: &CommContext, width: usize, pairs: usize) -> Result<[f64; 3]> {
    let shapes = (0..100).flat_map(|_| [vec![width, width], vec![width]]);
    let vars: Vec<_> = shapes
        .map(|shape| Var::zeros(shape, DType::F32, &Device::Cpu))
        .collect::<Result<_, _>>()?;
    let parallel = DataParallel::from_vars(
        comm,
        vars.iter().enumerate().map(|(place, var)| (format!("{place:03}"), var.clone())),
    )?;
    let (peer, calls) = (
        MpiAverage(SimpleCommunicator::world(), vec![0.0; width * width].into()),
        2 + 100_000 / (width * width),
    );

    let time = |is_ours: bool| -> Result<f64> {
        let mut gradients = GradStore::default();
        for var in &vars {
            gradients.insert(
                var,
                Tensor::full(comm.rank() as f32, var.shape(), &Device::Cpu)?.contiguous()?,
            );
        }
        let mut start = Instant::now();
        // The first call is not timed.
        for call in 0..=calls {
            if is_ours {
                parallel.average(&mut gradients)?;
            } else {
                vars.iter()
                    .filter_map(|var| gradients.get(var))
                    .try_for_each(|gradient| gradient.inplace_op1(&peer))?;
            }
            if call == 0 {
                comm.barrier()?;
                start = Instant::now();
            }
        }
        let mut slowest = [start.elapsed().as_secs_f64() * 1e6 / calls as f64];
        for var in &vars {
            let means = gradients
                .get(var)
                .context("a gradient is gone")?
                .flatten_all()?
                .to_vec1::<f32>()?;
            ensure!(
                means.iter().all(|&mean| mean == (comm.size() - 1) as f32 / 2.0),
                "a mean is wrong"
            );
        }
        comm.allreduce(&mut slowest, ReduceOp::Max)?;
        Ok(slowest[0])
    };
    let sample = |_| {
        let [ours, theirs] = [time(true)?, time(false)?];
        Ok([ours, theirs, theirs / ours])
    };
    Ok(leancomm_benches::medians((0..pairs).map(sample).collect::<Result<_>>()?))
}

fn main() -> Result<()> {
    let pairs = std::env::args().nth(1).map_or(Ok(31), |pairs| pairs.parse())?;
    // Dropped only after a success: finalizing waits for all ranks.
    let universe =
        std::mem::ManuallyDrop::new(mpi::initialize().context("MPI has started before")?);
    let comm = CommContextManager::from_env()?.create("bench", Place::Cpu)?;
    for width in [16, 64, 256, 768] {
        let [ours, theirs, ratio] = measure(&comm, width, pairs)?;
        if comm.rank() == 0 {
            println!(
                "200 gradients of width {width:>3}: {ours:>8.0} us, the loop {theirs:>8.0} us, {ratio:.2} times as long"
            );
        }
    }
    drop(std::mem::ManuallyDrop::into_inner(universe));
    Ok(())
}
