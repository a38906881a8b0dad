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
use super::options::Options;
use super::output::{Sink, Source};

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
    restarts: u32,
) -> Result<(Vec<Pid>, Vec<Source>)> {
    let shares = if options.no_bind { None } else { binding::shares(options.ranks) };
    let (mut pids, mut sources) = (Vec::new(), Vec::new());
    for (local_rank, rank) in options.world_ranks().enumerate() {
        let mut command = Command::new(&options.command[0]);
        command.args(&options.command[1..]).envs(job.iter().cloned()).process_group(0);
        command.env("TORCHELASTIC_RESTART_COUNT", restarts.to_string());
        command.envs(["RANK", "ROLE_RANK"].map(|name| (name, rank.to_string())));
        command.env("LOCAL_RANK", local_rank.to_string());
        if std::env::var_os("PYTHONUNBUFFERED").is_none() {
            // As under torchrun: output that Python holds back is lost when a rank is ended.
            command.env("PYTHONUNBUFFERED", "1");
        }
        command.stdin(if local_rank == 0 { Stdio::inherit() } else { Stdio::null() });
        if let Some(dir) = &options.log_dir {
            let path = log_path(dir, rank);
            let log = fs::create_dir_all(dir)
                .and_then(|()| File::options().create(true).append(true).open(&path))
                .with_context(|| format!("cannot open {}", path.display()))?;
            command.stdout(log.try_clone()?).stderr(log);
        } else {
            let tag = if options.tag_output { format!("[{rank}] ") } else { String::new() };
            let mut pipe_to = |sink| {
                let (reader, writer) =
                    io::pipe().context("cannot make a pipe for a rank; see `ulimit -n`")?;
                sources.push(Source::new(reader, sink, &tag));
                anyhow::Ok(writer)
            };
            command.stdout(pipe_to(Sink::Stdout)?).stderr(pipe_to(Sink::Stderr)?);
        }
        bind_and_tether(&mut command, shares.as_ref().map(|shares| shares[local_rank]));

        let program = options.command[0].display().to_string();
        pids.push(Pid::from_child(
            &command.spawn().map_err(|cause| CannotStart { program, cause })?,
        ));
    }
    Ok((pids, sources))
}

pub fn log_path(dir: &Path, rank: usize) -> PathBuf {
    dir.join(format!("rank-{rank}.log"))
}

/// What torchrun sets alike for all ranks on a node, and the pipe for notices.
pub fn job_variables(options: &Options, notices: &str) -> Vec<(&'static str, String)> {
    let fixed = [
        ("ROLE_NAME", "default"),
        ("TORCHELASTIC_MAX_RESTARTS", &options.max_restarts.to_string()),
        ("TORCHELASTIC_USE_AGENT_STORE", "False"),
        ("_LEANCOMM_NOTICES", notices),
    ];
    options
        .nodes
        .variables(options.ranks)
        .into_iter()
        .chain(fixed.map(|(name, value)| (name, value.to_owned())))
        .collect()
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
