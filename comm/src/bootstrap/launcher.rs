//! The launchers, and the variables in which each describes a rank.

use std::os::fd::RawFd;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use super::pals;
use crate::os::{Environment, peer_of, warn};
use crate::types::{Error, Result};

pub(super) struct Launcher {
    pub name: &'static str,
    pub rank: &'static str,
    pub size: &'static str,
    pub local_rank: &'static str,
    /// The number of ranks on this host.
    pub local_size: &'static str,
    /// The variables that tell one job from another.
    pub job_variables: &'static [&'static str],
    /// Whether the rank variable, if set, was set by this launcher for this process.
    applies: fn(&Environment) -> bool,
    /// What only this job's ranks on this host have in common, beyond `job_variables`.
    job_stem: fn(&Environment) -> Result<String>,
}

/// torchrun, `leancomm run`, and ranks started by hand.
pub(super) static TORCHRUN: Launcher = Launcher {
    name: "torchrun, leancomm run, or by hand",
    rank: "RANK",
    size: "WORLD_SIZE",
    local_rank: "LOCAL_RANK",
    local_size: "LOCAL_WORLD_SIZE",
    job_variables: &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "_LEANCOMM_JOB"],
    applies: |_| true,
    job_stem: |env| {
        let (host, port) = master_of(env)?;
        // One spelling. On one host nothing listens there, and it only names the job.
        let is_loopback = ["::1", "127.0.0.1"].contains(&host.as_str());
        Ok(format!("{}:{port}", if is_loopback { "localhost" } else { &host }))
    },
};

pub(super) static OPEN_MPI: Launcher = Launcher {
    name: "Open MPI",
    rank: "OMPI_COMM_WORLD_RANK",
    size: "OMPI_COMM_WORLD_SIZE",
    local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
    local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
    // Version 4's namespace has only 16 bits of chance in it. The server's port is unique.
    job_variables: &["PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR", "PMIX_SERVER_URI2"],
    applies: |_| true,
    job_stem: |env| required(env, "PMIX_NAMESPACE", "it names Open MPI's job").map(str::to_owned),
};

/// The `mpirun` of MPICH and of Intel MPI.
pub(super) static HYDRA: Launcher = Launcher {
    name: "MPICH or Intel MPI",
    rank: "PMI_RANK",
    size: "PMI_SIZE",
    local_rank: "MPI_LOCALRANKID",
    local_size: "MPI_LOCALNRANKS",
    job_variables: &[],
    // `srun --mpi=pmi2` sets the PMI variables too, and PALS and Flux may set them with no channel.
    applies: |env| {
        let has_own_way =
            env.get("PMI_FD").is_none() && (PALS.is_present(env) || FLUX.is_present(env));
        env.get("MPI_LOCALNRANKS").is_some() || !SLURM.is_present(env) && !has_own_way
    },
    job_stem: hydra_proxy,
};

pub(super) static SLURM: Launcher = Launcher {
    name: "srun",
    rank: "SLURM_PROCID",
    size: "SLURM_STEP_NUM_TASKS",
    local_rank: "SLURM_LOCALID",
    local_size: "",
    job_variables: &["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"],
    // A batch script has no step, and the shell of `salloc` has one of the reserved numbers.
    applies: |env| {
        let is_reserved =
            |step: &str| step.parse::<i64>().is_ok_and(|step| !(0..0xffff_fff0).contains(&step));
        env.get("SLURM_STEP_ID").is_some_and(|step| !is_reserved(step))
    },
    job_stem: |env| required(env, "SLURM_JOB_ID", "it names Slurm's job").map(str::to_owned),
};

/// `flux run`.
pub(super) static FLUX: Launcher = Launcher {
    name: "Flux",
    rank: "FLUX_TASK_RANK",
    size: "FLUX_JOB_SIZE",
    local_rank: "FLUX_TASK_LOCAL_ID",
    local_size: "",
    job_variables: &["FLUX_JOB_ID", "FLUX_URI"],
    applies: |_| true,
    job_stem: |env| required(env, "FLUX_JOB_ID", "it names Flux's job").map(str::to_owned),
};

/// HPE's `mpiexec`, under PBS. It has no variable for the size: see `pals`.
pub(super) static PALS: Launcher = Launcher {
    name: "PALS",
    rank: "PALS_RANKID",
    size: "PALS_WORLD_SIZE",
    local_rank: "PALS_LOCAL_RANKID",
    local_size: "PALS_LOCAL_SIZE",
    job_variables: &["PALS_APID"],
    // On HPE's machines, Slurm and Flux set these variables too.
    applies: |env| !SLURM.is_present(env) && !FLUX.is_present(env),
    job_stem: |env| required(env, "PALS_APID", "it names PALS's job").map(str::to_owned),
};

/// LSF's `jsrun`.
static JSRUN: Launcher = Launcher {
    name: "jsrun",
    rank: "JSM_NAMESPACE_RANK",
    size: "JSM_NAMESPACE_SIZE",
    local_rank: "JSM_NAMESPACE_LOCAL_RANK",
    local_size: "JSM_NAMESPACE_LOCAL_SIZE",
    job_variables: &["LSB_JOBID", "PMIX_NAMESPACE"],
    applies: |_| true,
    job_stem: |env| required(env, "PMIX_NAMESPACE", "it names jsrun's step").map(str::to_owned),
};

/// In the order in which they are usually nested, from the inside out.
pub(super) static LAUNCHERS: [&Launcher; 7] =
    [&TORCHRUN, &OPEN_MPI, &HYDRA, &SLURM, &FLUX, &PALS, &JSRUN];

impl PartialEq for Launcher {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Launcher {
    /// The number of ranks, and the variable that gives it.
    pub fn size_in(&self, env: &Environment) -> Result<Option<(usize, &'static str)>> {
        match env.number(self.size)? {
            None if self == &PALS => pals::world_size(env),
            size => Ok(size.map(|size| (size, self.size))),
        }
    }

    /// Whether a script may number the ranks otherwise in a process that this launcher has started.
    pub fn may_be_overridden(&self) -> bool {
        [&FLUX, &PALS, &JSRUN].contains(&self)
    }

    /// What shows that the job has other hosts, if anything does.
    pub fn spans_hosts(&self, env: &Environment) -> Result<Option<String>> {
        let hosts = [(&SLURM, "SLURM_STEP_NUM_NODES"), (&FLUX, "FLUX_JOB_NNODES")];
        if let Some((_, name)) = hosts.into_iter().find(|(launcher, _)| *launcher == self) {
            let nodes = env.number(name)?.filter(|&nodes| nodes > 1);
            return Ok(nodes.map(|nodes| format!("{name} is {nodes}")));
        }
        let sizes = env.number(self.local_size)?.zip(self.size_in(env)?);
        Ok(sizes.filter(|(local, (all, _))| local < all).map(|(local, (all, name))| {
            format!("{}={local} is below {name}={all}", self.local_size)
        }))
    }

    pub fn is_present(&self, env: &Environment) -> bool {
        env.get(self.rank).is_some() && (self.applies)(env)
    }

    /// A text that is the same for this job's ranks on this host, and for no other job's.
    pub fn job(&self, env: &Environment) -> Result<String> {
        let values: Vec<_> = self.job_variables.iter().map(|name| env.get(name)).collect();
        Ok(format!("{} {:?} {values:?}", self.rank, (self.job_stem)(env)?))
    }
}

/// Under `srun --pty` only the first task has the terminal, so a program that is typed there waits
/// for ranks that never start. Until the result is dropped, a thread is ready to say so.
pub(super) fn hint_at_pty(env: &Environment) -> Option<Sender<()>> {
    env.get("SLURM_PTY_PORT")?;
    let (sender, dropped) = channel();
    let hint = move || {
        if dropped.recv_timeout(Duration::from_secs(3)) == Err(RecvTimeoutError::Timeout) {
            warn(
                "this is the first task of an `srun --pty`, and the others have not started the program; if you \
                 have typed it in that shell, use `srun --overlap PROGRAM` or `leancomm run -n N PROGRAM`",
            );
        }
    };
    std::thread::Builder::new().name("leancomm-hint".to_owned()).spawn(hint).ok().map(|_| sender)
}

fn required<'a>(env: &'a Environment, name: &str, reason: &str) -> Result<&'a str> {
    env.get(name).ok_or_else(|| Error::invalid(format!("{name} is not set, and {reason}")))
}

/// `MASTER_ADDR`, in lower case and without brackets, and `MASTER_PORT`.
pub(super) fn master_of(env: &Environment) -> Result<(String, u16)> {
    let host = required(env, "MASTER_ADDR", "the ranks need it to find each other")?;
    required(env, "MASTER_PORT", "the ranks need it to find each other")?;
    let port = env.parse("MASTER_PORT", "a port from 0 to 65535", |port| port.parse().ok())?;
    Ok((host.trim_matches(['[', ']']).to_ascii_lowercase(), port.unwrap_or_default()))
}

pub(super) fn hydra_socket(env: &Environment) -> Result<RawFd> {
    let value = required(env, "PMI_FD", "it is the channel to the launcher")?;
    value.parse().ok().filter(|&socket| peer_of(socket).is_some()).ok_or_else(|| {
        Error::invalid(format!(
            "PMI_FD={value:?} is not a socket to the launcher; a wrapper or MPI_Finalize may have closed it, and a program that uses \
             MPI itself should call CommContextManager::from_mpi"
        ))
    })
}

/// The process at the other end of `PMI_FD`. It is 0 as seen from a container with its own pids.
fn hydra_pid(env: &Environment) -> Result<i32> {
    Ok(peer_of(hydra_socket(env)?).map_or(0, |peer| peer.pid))
}

/// Ranks that a wrapper has put in containers may not share memory, although they are on one host.
pub(super) fn is_in_hydras_network(env: &Environment) -> bool {
    let network = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/net")).ok();
    hydra_pid(env).is_ok_and(|pid| {
        pid != 0 && network(&pid.to_string()).is_none_or(|theirs| Some(theirs) == network("self"))
    })
}

/// Hydra has no job id. But one proxy starts a job's ranks on a host, and it is the process at the
/// other end of `PMI_FD`. Asking the kernel for it leaves the channel untouched.
fn hydra_proxy(env: &Environment) -> Result<String> {
    // Containers can share a network, and so our socket's name, and repeat each other's pids.
    Ok(format!("{} {:?}", hydra_pid(env)?, std::fs::read_link("/proc/self/ns/pid").ok()))
}
