//! `leancomm bench`.

mod buffers;
mod gpu;
mod options;
mod pattern;
mod report;
mod shape;
mod trial;

use anyhow::{Context, Result, ensure};
use leancomm::{CommContextManager, ContextOptions, Place};

use crate::{procfs, run};
use options::Operation;
pub use options::Options;
use report::Report;
use trial::Trial;

pub fn main(options: &Options) -> Result<u8> {
    let sizes = options.sizes()?;
    let largest = sizes.last().copied().unwrap_or(0);
    if let Some(ranks) = options.ranks.filter(|_| !options.as_rank) {
        refuse_nesting()?;
        // Checked here as well, so that a mistake is reported once and not by every rank.
        options.cases(ranks)?;
        check_memory(largest, ranks)?;

        let mut command: Vec<_> = std::env::args_os().collect();
        command[0] = std::env::current_exe().context("cannot find this program's file")?.into();
        command.insert(2, "--as-rank".into());
        return run::launch(&run::Options::with_defaults(ranks, command));
    }

    let manager = CommContextManager::from_env()?;
    let cases = options.cases(manager.world_size())?;
    check_memory(largest, manager.local_size())?;
    if manager.world_size() == 1 && options.ranks.is_none() && !options.json {
        crate::console::report(
            "this is one rank, with nobody to talk to; pass --ranks N, or use a launcher",
        );
    }
    let place = options.place.0.map_or_else(|| manager.local_cuda_place(), Ok)?;
    let host = manager.create("host", Place::Cpu)?;
    let on_gpus = ContextOptions::new(place).concurrent(options.operation == Operation::Isendrecv);
    let comm =
        if place == Place::Cpu { host.clone() } else { manager.create_with("bench", on_gpus)? };

    let mut report = Report::new(options, &comm);
    'cases: for case in cases {
        for &bytes in &sizes {
            report.add(Trial { comm: &comm, host: &host, options, case }.measure(bytes)?);
            // All ranks stop together when rank 0's reader has gone, as after `| head`.
            let mut stop = [u8::from(report.is_cut_off())];
            host.broadcast(&mut stop, 0)?;
            if stop == [1] {
                break 'cases;
            }
        }
    }
    report.finish()
}

/// Under a launcher, every rank would start a job of its own, and they would fight for the cores.
fn refuse_nesting() -> Result<()> {
    for name in ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"] {
        let size =
            std::env::var(name).ok().and_then(|size| size.trim().parse().ok()).unwrap_or(1usize);
        ensure!(
            size <= 1,
            "{name}={size} says that a launcher has started the ranks already; leave --ranks out"
        );
    }
    Ok(())
}

/// Refuses a size that could only end with the kernel's out-of-memory killer.
fn check_memory(bytes: usize, ranks: usize) -> Result<()> {
    let total_kib = procfs::field("/proc/meminfo", "MemTotal").and_then(|kib| kib.parse().ok());
    let needed_kib = (bytes / 1024).saturating_mul(2 * ranks);
    ensure!(
        needed_kib <= total_kib.unwrap_or(usize::MAX),
        "two buffers of {bytes} bytes for each of {ranks} ranks are more than this host's memory; lower -e"
    );
    Ok(())
}
