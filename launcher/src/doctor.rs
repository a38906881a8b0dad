//! `leancomm doctor`: what this process sees, and a checked allreduce on each usable place.

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use cudarc::driver::{CudaContext, sys};
use leancomm::{CommContextManager, DeviceBuffer, ErrorKind, Place, ReduceOp, Stream};
use leancomm_sys::Nccl;
use leancomm_sys::xpu::Shim;

/// Enough to go through staging.
const LEN: usize = 100_000;

const P800_HINT: &str = "libcuda.so.1 is Kunlun's libxpucuda.so here, so these devices are XPUs, such as \
                         the P800, and NCCL cannot use them; use the place xpu";

/// As the manager's own lines are laid out.
pub fn row(topic: &str, finding: &str) -> String {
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
    if is_xpu_posing_as_gpu() {
        say("hint", P800_HINT);
    }
    let shim = Shim::load();
    match &shim {
        Ok(shim) => {
            shim.describe().iter().for_each(|(topic, finding)| say(topic, finding));
            say("XPUs", &count_xpus(shim).unwrap_or_else(|error| error.to_string()));
        }
        Err(error) => say("XPU shim", &error.to_string()),
    }

    let Ok(manager) = manager else { return Ok(1) };
    // A rank without a GPU makes the call too, so that the others learn why.
    let gpu = manager.local_cuda_place().unwrap_or(Place::Cuda(manager.local_rank()));
    let xpu = manager.local_xpu_place().unwrap_or(Place::Xpu(manager.local_rank()));
    let mut failed = false;
    for (name, place) in [("cpu", Place::Cpu), ("cuda", gpu), ("xpu", xpu)] {
        let finding = match check_allreduce(&manager, place) {
            Ok(()) => format!("on {name}: ok"),
            Err(error) => match error.downcast_ref().map(leancomm::Error::kind) {
                Some(ErrorKind::Unavailable) if place == xpu && shim.is_err() => {
                    "on xpu: not run: no shim".to_owned()
                }
                // No device, or too few for the ranks.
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

#[allow(unsafe_code)]
fn is_xpu_posing_as_gpu() -> bool {
    // SAFETY: the driver's initializers are harmless. It is never unloaded.
    std::mem::forget(unsafe { libloading::Library::new("libcuda.so.1") });
    std::fs::read_to_string("/proc/self/maps").is_ok_and(|maps| maps.contains("/libxpucuda.so"))
}

#[allow(unsafe_code)]
fn count_xpus(shim: &Shim) -> Result<String> {
    // First, for its explanation.
    Stream::new(Place::Xpu(0))?;
    let mut count = 0;
    // SAFETY: it writes one integer.
    unsafe { (shim.table.device_count)(&mut count) };
    Ok(count.to_string())
}

fn check_allreduce(manager: &CommContextManager, place: Place) -> Result<()> {
    let comm = manager.create("doctor", place)?;
    let mut data: Vec<i32> = (0..LEN).map(|index| (index + comm.rank()) as i32).collect();
    if place == Place::Cpu {
        comm.allreduce(&mut data, ReduceOp::Sum)?;
    } else {
        let mut on_device = DeviceBuffer::from_slice(place, &data)?;
        comm.allreduce(&mut on_device, ReduceOp::Sum)?;
        on_device.copy_to_slice(&mut data)?;
    }
    manager.remove("doctor")?;
    let sum = |index| (0..comm.size()).map(|rank| (index + rank) as i32).sum::<i32>();
    ensure!(data.into_iter().eq((0..LEN).map(sum)), "the allreduce on {place} gave wrong sums");
    Ok(())
}
