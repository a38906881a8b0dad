//! The launchers, and the variables in which each describes a rank.

use std::os::fd::RawFd;

use crate::os::{Environment, peer_of};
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
    job_variables: &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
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
    // `srun --mpi=pmi2` sets the PMI variables too.
    applies: |env| env.get("MPI_LOCALNRANKS").is_some() || !SLURM.is_present(env),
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

/// In the order in which they are usually nested, from the inside out.
pub(super) static LAUNCHERS: [&Launcher; 4] = [&TORCHRUN, &OPEN_MPI, &HYDRA, &SLURM];

impl PartialEq for Launcher {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Launcher {
    /// What shows that the job has other hosts, if anything does.
    pub fn spans_hosts(&self, env: &Environment) -> Result<Option<String>> {
        if self == &SLURM {
            let nodes = env.number("SLURM_STEP_NUM_NODES")?.filter(|&nodes| nodes > 1);
            return Ok(nodes.map(|nodes| format!("SLURM_STEP_NUM_NODES is {nodes}")));
        }
        let sizes = env
            .number(self.local_size)?
            .zip(env.number(self.size)?)
            .filter(|(local, all)| local < all);
        Ok(sizes.map(|(local, all)| {
            format!("{}={local} is below {}={all}", self.local_size, self.size)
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
