//! `leancomm status`: what each rank of a running job is doing.

mod report;

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use leancomm::__launcher::{JobSnapshot, Reach, observe};

use crate::procfs;
use report::Report;

/// A job counts as stuck once an operation has waited this long.
const STUCK_AFTER: Duration = Duration::from_secs(2);

/// How long a signal may be held back for the other hosts' answers.
const LONGEST_DELAY: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Options {
    /// The process of one of the job's ranks, or of its launcher on this host
    #[arg(value_name = "PID", value_parser = clap::value_parser!(u32).range(1..))]
    pid: u32,
    /// Print one JSON document instead of the text
    #[arg(long)]
    json: bool,
}

/// Without the supervisor of a `leancomm run`, whose own job is that of the hosts' commands.
fn processes_under(pid: u32) -> Vec<u32> {
    let name = |pid: &u32| procfs::field(&format!("/proc/{pid}/status"), "Name");
    let mut family = procfs::family(pid);
    family.retain(|pid| name(pid).as_deref() != procfs::SUPERVISOR_NAME.to_str().ok());
    family
}

fn text_of(jobs: &[JobSnapshot]) -> String {
    jobs.iter().map(|job| Report::new(job).text()).collect::<Vec<_>>().join("\n")
}

pub fn main(&Options { pid, json }: &Options) -> Result<u8> {
    let jobs = observe(&processes_under(pid), Reach::WholeJob)?;
    ensure!(
        !jobs.is_empty(),
        "neither process {pid} nor any of its descendants is a rank of a leancomm job, or else they are still waiting for the other hosts to start"
    );
    let text = if json {
        let jobs: Vec<_> = jobs.iter().map(|job| Report::new(job).json()).collect();
        format!("{:#}\n", serde_json::json!({ "jobs": jobs }))
    } else {
        text_of(&jobs)
    };
    crate::console::unless_closed(io::stdout().write_all(text.as_bytes()))
        .context("cannot write the status")?;
    Ok(0)
}

/// The status of this process's descendants, if one of them is stuck. Only then does it take a while.
pub fn of_stuck_job() -> Option<String> {
    let pids = processes_under(std::process::id());
    let local = observe(&pids, Reach::Processes).ok()?;
    let contexts = local.iter().flat_map(|job| &job.ranks).flat_map(|rank| &rank.contexts);
    let mut open = contexts.filter_map(|context| context.open.as_ref());
    open.find(|open| open.age >= STUCK_AFTER && !open.is_moving)?;
    let (done, whole) = std::sync::mpsc::channel();
    let _ = std::thread::Builder::new().spawn(move || done.send(observe(&pids, Reach::WholeJob)));
    Some(text_of(&whole.recv_timeout(LONGEST_DELAY).ok().and_then(Result::ok).unwrap_or(local)))
}
