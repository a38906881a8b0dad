//! Choosing how a rank finds its peers.

use std::os::fd::RawFd;

use super::exchange::check_there_is_no_mpi;
use super::identity::{Given, Identity};
use super::launcher::{
    FLUX, HYDRA, Launcher, OPEN_MPI, SLURM, TORCHRUN, hydra_socket, is_in_hydras_network,
};
use super::rendezvous::MasterAddress;
use super::settings::Settings;
use crate::os::Environment;
use crate::types::{Error, MAX_LOCAL_RANKS, Result};

#[derive(Debug, PartialEq, Eq)]
pub(super) enum JoinMethod {
    Alone,
    /// A rendezvous at a Unix socket, under this name for the job.
    OneHost(String),
    /// PMI-1, on the launcher's socket.
    Pmi(RawFd),
    Pmix,
    /// TCP to rank 0.
    Master(MasterAddress),
}

impl JoinMethod {
    pub fn choose(
        identity: &Identity,
        given: &Given,
        settings: &Settings,
        env: &Environment,
    ) -> Result<Self> {
        let method = match (&given.rendezvous, identity.copied_from) {
            (Some(address), _) => {
                let master = MasterAddress::parse(address)?;
                if identity.size == 1 {
                    Self::Alone
                } else {
                    Self::by_address(master, None, settings)?
                }
            }
            _ if identity.size == 1 => Self::Alone,
            // A script has copied a launcher's numbers into RANK and WORLD_SIZE. Use that
            // launcher, unless the script has set MASTER_ADDR and any secret that the job needs.
            (None, Some(outer))
                if env.get("MASTER_ADDR").is_none()
                    || settings.secret.is_empty() && outer.spans_hosts(env)?.is_some() =>
            {
                Self::by_launcher(outer, settings, env)?
            }
            (None, _) => Self::by_launcher(identity.launcher, settings, env)?,
        };
        if matches!(method, Self::OneHost(_)) && identity.size > MAX_LOCAL_RANKS {
            return Err(Error::invalid(format!(
                "a job has 1 to {MAX_LOCAL_RANKS} ranks on a host"
            )));
        }
        Ok(method)
    }

    fn by_launcher(
        launcher: &'static Launcher,
        settings: &Settings,
        env: &Environment,
    ) -> Result<Self> {
        let evidence = launcher.spans_hosts(env)?;
        let says_nothing = env.get(launcher.local_size).is_none();
        if launcher == &HYDRA && env.get("PMI_FD").is_none() && env.get("MASTER_ADDR").is_some() {
            return Self::by_address(MasterAddress::from_env(env)?, evidence, settings);
        }
        if launcher == &HYDRA && (evidence.is_some() || says_nothing || !is_in_hydras_network(env))
        {
            return hydra_socket(env).map(Self::Pmi);
        }
        match evidence {
            None if launcher == &TORCHRUN && says_nothing => {
                Self::by_address(MasterAddress::from_env(env)?, None, settings)
            }
            None => launcher.job(env).map(Self::OneHost),
            Some(_)
                if launcher == &OPEN_MPI
                    || launcher != &TORCHRUN && env.get("PMIX_RANK").is_some() =>
            {
                Ok(Self::Pmix)
            }
            Some(_) if launcher == &SLURM && env.get("PMI_FD").is_some() => {
                check_there_is_no_mpi().and_then(|()| hydra_socket(env)).map(Self::Pmi)
            }
            Some(_) if launcher == &FLUX && env.get("PMI_FD").is_some() => {
                hydra_socket(env).map(Self::Pmi)
            }
            Some(evidence) if launcher != &TORCHRUN && env.get("MASTER_ADDR").is_none() => {
                let channel = match launcher == &SLURM {
                    true => "pass --mpi=pmix or --mpi=pmi2 to srun",
                    false => "have the launcher offer PMIx",
                };
                Err(Error::invalid(format!(
                    "{evidence}, so the job spans hosts; {channel}, or set MASTER_ADDR, MASTER_PORT and LEANCOMM_SECRET"
                )))
            }
            Some(evidence) => {
                Self::by_address(MasterAddress::from_env(env)?, Some(evidence), settings)
            }
        }
    }

    /// Without `evidence` of other hosts, the address and the secret decide whether the job is local.
    fn by_address(
        master: MasterAddress,
        evidence: Option<String>,
        settings: &Settings,
    ) -> Result<Self> {
        let evidence = match evidence {
            None if master.is_loopback() => return Ok(Self::OneHost(master.job)),
            _ if !settings.secret.is_empty() => return Ok(Self::Master(master)),
            None if master.is_this_host(settings.timeout)? => return Ok(Self::OneHost(master.job)),
            None => format!("{master} is not this host"),
            Some(evidence) => evidence,
        };
        Err(Error::invalid(format!(
            "{evidence}, so the job spans hosts and needs LEANCOMM_SECRET; give all ranks the same long, random text"
        )))
    }
}
