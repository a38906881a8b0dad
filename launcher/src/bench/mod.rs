//! `leancomm bench`.

mod buffers;
mod device;
mod gpu;
mod nccl_tests;
mod options;
mod pattern;
mod report;
mod shape;
mod trial;

use anyhow::{Context, Result, ensure};
use leancomm::{CommContext, CommContextManager, ContextOptions, Place, ReduceOp};

use crate::{gpus, procfs, run};
pub use options::Options;
use options::{Operation, Where};
use report::Report;
use trial::Trial;

pub fn main(options: &Options) -> Result<u8> {
    let sizes = options.sizes()?;
    let largest = sizes.last().copied().unwrap_or(0);
    options.unsupported.check()?;
    let gpus = options.gpus();
    ensure!(
        gpus == 1 || options.ranks.is_none_or(|ranks| ranks == gpus),
        "a rank has one GPU; use -g 1, and --ranks for the number of GPUs"
    );
    if let Some(ranks) = options.ranks.or((gpus > 1).then_some(gpus)).filter(|_| !options.as_rank) {
        refuse_nesting(if gpus > 1 {
            "a rank has one GPU, so start one for each and use -g 1"
        } else {
            "leave --ranks out"
        })?;
        if gpus > 1 && options.place.is_none() {
            let found = gpus::count()
                .with_context(|| format!("-g {gpus} needs GPUs; use --ranks {gpus} for the CPU"))?;
            ensure!(found >= gpus, "-g {gpus} needs as many GPUs, and this host has {found}");
        }
        // Checked here as well, so that a mistake is reported once and not by every rank.
        options.cases(ranks)?;
        check_memory(largest, ranks)?;

        let mut command: Vec<_> = std::env::args_os().collect();
        command[0] = std::env::current_exe().context("cannot find this program's file")?.into();
        command.insert(2, "--as-rank".into());
        return run::launch(run::Options::with_defaults(ranks, command));
    }

    let manager = CommContextManager::from_env()?;
    let cases = options.cases(manager.world_size())?;
    check_memory(largest, manager.local_size())?;
    if manager.world_size() == 1 && options.ranks.is_none() && !options.json {
        crate::console::report(
            "this is one rank, with nobody to talk to; pass --ranks N, or use a launcher",
        );
    }
    let host = manager.create("host", Place::Cpu)?;
    let place = choose_place(options, &manager, &host)?;
    let on_gpus = ContextOptions::new(place).concurrent(options.operation == Operation::Isendrecv);
    let comm =
        if place == Place::Cpu { host.clone() } else { manager.create_with("bench", on_gpus)? };

    let (mut report, mut has_measured) = (Report::new(options, &comm), false);
    'cases: for case in cases {
        for &bytes in &sizes {
            let trial = Trial { comm: &comm, host: &host, options, case };
            let Some(row) = trial.measure(bytes)? else { continue 'cases };
            report.add(row);
            has_measured = true;
            // All ranks stop together when rank 0's reader has gone, as after `| head`.
            let mut stop = [u8::from(report.is_cut_off())];
            host.broadcast(&mut stop, 0)?;
            if stop == [1] {
                break 'cases;
            }
        }
    }
    ensure!(
        has_measured,
        "{place} has none of these reductions; `leancomm doctor` lists those that it has"
    );
    report.finish()
}

fn choose_place(
    options: &Options,
    manager: &CommContextManager,
    host: &CommContext,
) -> Result<Place> {
    match options.place {
        Some(Where::At(place)) => return Ok(place),
        Some(Where::OwnGpu) => return Ok(manager.local_cuda_place()?),
        Some(Where::OwnXpu) => return Ok(manager.local_xpu_place()?),
        None if options.ngpus.is_none() && options.gpus() == 1 => return Ok(Place::Cpu),
        None => {}
    }
    let gpu = manager.local_cuda_place();
    let mut has_any = [u8::from(gpu.is_ok())];
    host.allreduce(&mut has_any, ReduceOp::Max)?;
    match gpu {
        Err(error) if has_any == [0] => {
            if host.rank() == 0 {
                crate::console::report(&format!("measuring the CPU, as -g finds no GPU: {error}"));
            }
            Ok(Place::Cpu)
        }
        gpu => Ok(gpu?),
    }
}

/// Under a launcher, every rank would start a job of its own, and they would fight for the cores.
fn refuse_nesting(remedy: &str) -> Result<()> {
    for name in [
        "WORLD_SIZE",
        "OMPI_COMM_WORLD_SIZE",
        "PMI_SIZE",
        "SLURM_STEP_NUM_TASKS",
        "PALS_LOCAL_SIZE",
        "FLUX_JOB_SIZE",
        "JSM_NAMESPACE_SIZE",
    ] {
        let size =
            std::env::var(name).ok().and_then(|size| size.trim().parse().ok()).unwrap_or(1usize);
        ensure!(
            size <= 1,
            "{name}={size} says that a launcher has started the ranks already; {remedy}"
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
