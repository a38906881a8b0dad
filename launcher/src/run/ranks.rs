//! Starting the ranks.

use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, getpid, getppid, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::binding;
use super::nodes::Placement;
use super::options::Options;
use super::output::{Sink, Source};
use super::routing::Route;

/// The program could not be started.
#[derive(Debug)]
pub struct CannotStart {
    program: String,
    cause: io::Error,
}

impl CannotStart {
    /// As a shell's.
    pub fn exit_code(&self) -> u8 {
        if self.cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
    }
}

impl std::fmt::Display for CannotStart {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let remedy = if self.cause.raw_os_error() == Some(libc::EMFILE) {
            "; raise `ulimit -n`"
        } else {
            ""
        };
        write!(f, "cannot start {}: {}{remedy}", self.program, self.cause)
    }
}

impl std::error::Error for CannotStart {}

/// Starts each rank in a process group of its own. Returns their ids, and their output pipes.
pub fn start(
    options: &Options,
    job: &[(&str, String)],
    placement: &Placement,
) -> Result<(Vec<Pid>, Vec<Source>)> {
    let shares = if options.no_bind { None } else { binding::shares(options.ranks) };
    let (words, mut pids, mut sources) = (options.program.command_line(), Vec::new(), Vec::new());
    let numbers = [
        ("WORLD_SIZE", placement.world_size),
        ("ROLE_WORLD_SIZE", placement.world_size),
        ("LOCAL_WORLD_SIZE", options.ranks),
        ("GROUP_RANK", placement.node_rank),
        ("TORCHELASTIC_RESTART_COUNT", placement.restarts as usize),
        ("TORCHELASTIC_MAX_RESTARTS", placement.max_restarts as usize),
    ];
    for local_rank in 0..options.ranks {
        let (rank, mut command) = (placement.first_rank + local_rank, Command::new(&words[0]));
        command.args(&words[1..]).envs(job.iter().cloned()).process_group(0);
        command.envs(numbers.map(|(name, number)| (name, number.to_string())));
        command.envs(placement.job.map(|job| ("_LEANCOMM_JOB", format!("{job:016x}"))));
        command.envs(["RANK", "ROLE_RANK"].map(|name| (name, rank.to_string())));
        command.env("LOCAL_RANK", local_rank.to_string());
        if std::env::var_os("PYTHONUNBUFFERED").is_none() {
            // As under torchrun: output that Python holds back is lost when a rank is ended.
            command.env("PYTHONUNBUFFERED", "1");
        }
        command.stdin(if local_rank == 0 { Stdio::inherit() } else { Stdio::null() });
        let log = options.routing.log_dir.as_ref().map(|dir| open_log(dir, rank)).transpose()?;
        let mut destination = |sink| {
            let Route { is_logged, is_shown, is_tagged } = options.routing.route(local_rank, sink);
            let log = log.as_ref().filter(|_| is_logged).map(File::try_clone).transpose()?;
            if !is_shown {
                return Ok(log.map_or(Stdio::null(), Stdio::from));
            }
            let (reader, writer) =
                io::pipe().context("cannot make a pipe for a rank; see `ulimit -n`")?;
            let tag = if is_tagged { format!("[{rank}] ") } else { String::new() };
            sources.push(Source::new(reader, sink, &tag, log));
            anyhow::Ok(writer.into())
        };
        command.stdout(destination(Sink::Stdout)?).stderr(destination(Sink::Stderr)?);
        bind_and_tether(&mut command, shares.as_ref().map(|shares| shares[local_rank]));

        let program = words[0].display().to_string();
        pids.push(Pid::from_child(
            &command.spawn().map_err(|cause| CannotStart { program, cause })?,
        ));
    }
    Ok((pids, sources))
}

pub fn log_path(dir: &Path, rank: usize) -> PathBuf {
    dir.join(format!("rank-{rank}.log"))
}

fn open_log(dir: &Path, rank: usize) -> Result<File> {
    let path = log_path(dir, rank);
    fs::create_dir_all(dir)
        .and_then(|()| File::options().create(true).append(true).open(&path))
        .with_context(|| format!("cannot open {}", path.display()))
}

/// What torchrun sets alike for all ranks and restarts, and the pipe for notices.
pub fn job_variables(options: &Options, notices: &str) -> Result<Vec<(&'static str, String)>> {
    let fixed = [
        ("ROLE_NAME", options.role.as_deref().unwrap_or("default")),
        ("TORCHELASTIC_USE_AGENT_STORE", "False"),
        ("_LEANCOMM_NOTICES", notices),
    ];
    let mut variables = options.nodes.variables()?;
    variables.extend(fixed.map(|(name, value)| (name, value.to_owned())));
    Ok(variables)
}

/// Binds the rank to its share, and lets it die with the supervisor, should both that and the
/// front be killed at once.
#[allow(unsafe_code)]
fn bind_and_tether(command: &mut Command, share: Option<CpuSet>) {
    let supervisor = getpid();
    let prepare = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() != Some(supervisor) {
            return Err(io::ErrorKind::Interrupted.into());
        }
        // Binding only helps with speed, and sandboxes may forbid it.
        let _ = share.map(|share| sched_setaffinity(None, &share));
        Ok(())
    };
    // SAFETY: `prepare` makes only system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}
