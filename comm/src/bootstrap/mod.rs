//! Start-up: from a process's environment to a transport that reaches the other ranks.
//!
//! `identity` reads the rank and the world size from the `launcher`'s variables, and `method` chooses
//! how to find the peers. A job on one host only needs a `rendezvous` at a Unix socket. Any other job
//! first allgathers `peer_info` through an `exchange` (PMI, PMIx, TCP to rank 0, or the program's
//! own), and each node then holds its own rendezvous.

mod errors;
mod exchange;
mod identity;
mod job;
mod launcher;
mod listening;
mod method;
mod nesting;
mod notice;
mod pals;
mod peer_info;
mod rendezvous;
mod settings;
#[cfg(test)]
mod tests;

use std::sync::Arc;

#[cfg(feature = "mpi")]
pub(crate) use errors::check_deadline;
pub(crate) use exchange::Exchange;
pub(crate) use identity::Given;
pub(crate) use job::{Job, LocalRanks};
pub(crate) use peer_info::send_failure;
#[cfg(feature = "mpi")]
pub(crate) use settings::DEFAULT_TIMEOUT;
pub(crate) use settings::{GpuSettings, NcclMode, Settings, check_timeout};

use crate::os::Environment;
use crate::transport::shm::SharedMemory;
use crate::types::Result;
use identity::Identity;
use launcher::{SLURM, hint_at_pty};
use method::JoinMethod;
use notice::LauncherNotices;
use peer_info::Meeting;
use rendezvous::{MasterAddress, MasterRendezvous, NodeRendezvous, Role};
use settings::TransportChoice;

impl Job {
    /// Finds the other ranks. What the program has `given` overrides the environment.
    pub fn join(
        given: &Given,
        exchange: Option<Exchange<'_>>,
        settings: &Settings,
        env: &Environment,
    ) -> Result<Self> {
        if let Some(exchange) = exchange {
            let mut job = peer_info::join(
                exchange,
                (given.rank, given.world_size),
                &Meeting::default(),
                settings,
            )
            .map_err(|error| error.within("starting"))?;
            let launched = Identity::find(&Given::default(), env, Environment::of_ancestors).ok();
            job.local.device =
                launched.and_then(|launched| launched.local_rank).unwrap_or(job.local.rank);
            return Ok(job);
        }
        let identity = Identity::find(given, env, Environment::of_ancestors)?;
        let (Identity { rank, size, .. }, notices) = (identity, LauncherNotices::from_env(env));
        let _hint =
            (size > 1 && rank == 0 && identity.launcher == &SLURM).then(|| hint_at_pty(env));
        let mut job = JoinMethod::choose(&identity, given, settings, env)
            .and_then(|method| Self::join_by(method, rank, size, settings))
            .inspect_err(|error| notices.send(error))
            .map_err(|error| error.within(format_args!("starting rank {rank} of {size}")))?;
        // The launcher's numbers win: they stay right where containers divide a host, or
        // several launchers share a host.
        job.local.device = identity.local_rank.unwrap_or(job.local.rank);
        if let (Some(rank), Some(size)) = (identity.local_rank, identity.local_size) {
            job.local = LocalRanks { rank, size, ..job.local };
        }
        Ok(Self { notices, ..job })
    }

    fn join_by(method: JoinMethod, rank: usize, size: usize, settings: &Settings) -> Result<Self> {
        let is_anonymous = matches!(&method, JoinMethod::Master(master) if master.is_anonymous);
        let meeting = Meeting { is_anonymous, ..Meeting::default() };
        let exchange = match method {
            JoinMethod::Alone => {
                return Ok(Self::of_one_node(
                    SharedMemory::alone(0, settings.staging_bytes)?,
                    0,
                    [0].into(),
                ));
            }
            JoinMethod::OneHost(name) => {
                let ranks: Arc<[usize]> = (0..size).collect();
                let node = NodeRendezvous {
                    job: &name,
                    rank,
                    ranks: &ranks,
                    secret: &settings.secret,
                    settings,
                };
                let job = Self::of_one_node(node.run()?, rank, ranks);
                if settings.transport != TransportChoice::Tcp && settings.pretended_host.is_none() {
                    return Ok(job);
                }
                exchange::through_memory(&job, settings.timeout)?
            }
            JoinMethod::Pmi(socket) => exchange::through_pmi(socket, rank, size, settings.timeout),
            JoinMethod::Pmix => exchange::through_pmix(rank, size, settings.timeout),
            JoinMethod::Master(master) => {
                let (role, route) = (Role::Rank(rank), &meeting.route);
                MasterRendezvous { master, role, size, settings, route }.into_exchange()?
            }
        };
        peer_info::join(exchange, (Some(rank), Some(size)), &meeting, settings)
    }

    /// Makes a job of the hosts' `leancomm run` commands, whose numbers are `node_rank`.
    pub fn join_launchers(
        (host, port, id): (&str, u16, Option<&str>),
        (node_rank, size): (Option<usize>, usize),
        settings: &Settings,
        env: &Environment,
    ) -> Result<Self> {
        let (master, meeting) =
            (MasterAddress::of_launchers(env, host, port, id)?, Meeting::default());
        let (role, route) = (Role::Launcher(node_rank), &meeting.route);
        let exchange = MasterRendezvous { master, role, size, settings, route }.into_exchange()?;
        peer_info::join(exchange, (node_rank, Some(size)), &meeting, settings)
    }

    /// The name of the innermost launcher, whose variables this process follows.
    pub fn launcher_name() -> &'static str {
        let nested = nesting::innermost_first(&Environment::current(), Environment::of_ancestors);
        nested.first().map_or("none", |(launcher, _)| launcher.name)
    }

    /// Fails if MPI has not found the ranks that the launcher has started.
    #[cfg(feature = "mpi")]
    pub fn check_mpi_world(size: usize) -> Result<()> {
        let env = Environment::current();
        let nested = nesting::innermost_first(&env, Environment::of_ancestors);
        let mut claims = nested
            .iter()
            .filter_map(|(launcher, _)| Some((launcher, env.number(launcher.size).ok()??)));
        match claims.clone().next() {
            Some((launcher, started)) if claims.all(|(_, started)| started != size) => {
                Err(crate::Error::new(
                    crate::ErrorKind::Mismatch,
                    format!(
                        "MPI's world has {size} of the {started} ranks that the launcher ({}) has started, so the binary and mpirun come from \
                     different MPIs; use the mpirun of the MPI that it is linked to, or from_env, which needs no MPI",
                        launcher.name
                    ),
                ))
            }
            _ => Ok(()),
        }
    }
}
