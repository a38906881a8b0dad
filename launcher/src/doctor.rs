//! `leancomm doctor`: what this process sees, and a checked allreduce on each usable place.

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use cudarc::driver::{CudaContext, sys};
use leancomm::{CommContextManager, DeviceBuffer, ErrorKind, Place, ReduceOp, Stream};
use leancomm_sys::Nccl;

/// Enough to go through staging.
const LEN: usize = 100_000;

/// As the manager's own lines are laid out.
fn row(topic: &str, finding: &str) -> String {
    format!("{topic:<10} {finding}")
}

pub fn main() -> Result<u8> {
    let manager = CommContextManager::from_env();
    let speaks = manager.as_ref().map_or(true, |manager| manager.rank() == 0);
    let mut written = Ok(());
    let mut print = |lines: &str| {
        // A failed write does not stop the checks, which other ranks are part of.
        if speaks && written.is_ok() {
            written = writeln!(io::stdout(), "{lines}");
        }
    };

    print(&row("leancomm", env!("CARGO_PKG_VERSION")));
    match &manager {
        Ok(manager) => print(&manager.describe()),
        Err(error) => print(&row("launcher", &format!("FAILED: {error}"))),
    }
    let mut say = |topic: &str, finding: &str| print(&row(topic, finding));
    match gpus() {
        Ok(findings) => findings.iter().for_each(|(topic, finding)| say(topic, finding)),
        Err(error) => say("driver", &error.to_string()),
    }
    match Nccl::load() {
        Ok(nccl) => say("NCCL", &format!("{} at {}", nccl.version, nccl.path.display())),
        Err(error) => say("NCCL", &error.to_string()),
    }

    let Ok(manager) = manager else { return Ok(1) };
    // A rank without a GPU makes the call too, so that the others learn why.
    let gpu = manager.local_cuda_place().unwrap_or(Place::Cuda(manager.local_rank()));
    let mut failed = false;
    for (name, place) in [("cpu", Place::Cpu), ("cuda", gpu)] {
        let finding = match check_allreduce(&manager, place) {
            Ok(()) => format!("on {name}: ok"),
            Err(error) => match error.downcast_ref().map(leancomm::Error::kind) {
                // No GPU, or too few for the ranks.
                Some(ErrorKind::Unavailable | ErrorKind::InvalidArgument)
                    if place != Place::Cpu =>
                {
                    format!("on {name}: not run: {error}")
                }
                _ => {
                    failed = true;
                    crate::console::report(&format!("rank {}: {error}", manager.rank()));
                    format!("on {name}: FAILED")
                }
            },
        };
        say("allreduce", &finding);
    }
    crate::console::unless_closed(written).context("cannot write the findings")?;
    Ok(failed.into())
}

#[allow(unsafe_code)]
fn gpus() -> Result<Vec<(String, String)>> {
    // First, because cudarc panics where leancomm would explain.
    Stream::new(Place::Cuda(0))?;
    let mut version = 0;
    // SAFETY: it writes one integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    let mut findings = vec![(
        "driver".to_owned(),
        format!("libcuda.so.1, for CUDA {}.{}", version / 1000, version % 1000 / 10),
    )];
    for ordinal in 0..CudaContext::device_count()? {
        // Without a context, which would take memory on every GPU.
        let name = cudarc::driver::result::device::get(ordinal)
            .and_then(cudarc::driver::result::device::get_name)?;
        findings.push((format!("cuda:{ordinal}"), name));
    }
    Ok(findings)
}

fn check_allreduce(manager: &CommContextManager, place: Place) -> Result<()> {
    let comm = manager.create("doctor", place)?;
    let mut data: Vec<u32> = (0..LEN).map(|index| (index + comm.rank()) as u32).collect();
    if place == Place::Cpu {
        comm.allreduce(&mut data, ReduceOp::Sum)?;
    } else {
        let mut on_gpu = DeviceBuffer::from_slice(place, &data)?;
        comm.allreduce(&mut on_gpu, ReduceOp::Sum)?;
        on_gpu.copy_to_slice(&mut data)?;
    }
    manager.remove("doctor")?;
    let sum = |index| (0..comm.size()).map(|rank| (index + rank) as u32).sum::<u32>();
    ensure!(data.into_iter().eq((0..LEN).map(sum)), "the allreduce on {place} gave wrong sums");
    Ok(())
}
