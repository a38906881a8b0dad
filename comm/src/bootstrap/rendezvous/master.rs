//! Where rank 0 listens: `MASTER_ADDR` and `MASTER_PORT`.

use std::fmt;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::bootstrap::launcher::{TORCHRUN, master_of};
use crate::os::{Deadline, DeadlineStatus, Environment, Timeout, warn};
use crate::transport::tcp::is_local;
use crate::types::{Error, ErrorKind, Result};

/// torchrun's agent has `MASTER_PORT` itself. Rank 0 then takes the first free one of the next few.
const PORTS_BESIDE_TORCHRUN: u16 = 8;

/// After this long, a rank warns that rank 0's host is unknown or out of reach.
pub(super) const TIME_TO_APPEAR: Duration = Duration::from_secs(10);

/// Between two tries.
pub(super) fn pause(deadline: &Deadline) {
    let longest = (deadline.timeout() / 8).min(Duration::from_millis(500));
    std::thread::sleep((deadline.waited() / 10).min(longest));
}

/// The variables in which Slurm, PBS, LSF and Flux name a job.
const SCHEDULER_JOB_IDS: [&str; 4] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID"];

#[derive(Debug, PartialEq, Eq)]
pub(in crate::bootstrap) struct MasterAddress {
    host: String,
    pub(super) ports: RangeInclusive<u16>,
    /// The name of the Unix rendezvous, should the job be on one host.
    pub job: String,
    /// Tells this job from others with the same secret, and is the same on all hosts.
    pub(super) run: String,
    /// Nothing but the port and the secret keeps the job apart from others.
    pub is_anonymous: bool,
}

impl MasterAddress {
    pub fn from_env(env: &Environment) -> Result<Self> {
        let (host, port) = master_of(env)?;
        let is_taken = env
            .get("TORCHELASTIC_USE_AGENT_STORE")
            .is_some_and(|value| value.eq_ignore_ascii_case("true"));
        let ports = match port.checked_add(PORTS_BESIDE_TORCHRUN) {
            _ if !is_taken => port..=port,
            Some(last) => port + 1..=last,
            None => port - PORTS_BESIDE_TORCHRUN..=port - 1,
        };
        // torchrun's id is "none" unless the user has chosen one.
        let id = (env
            .get("_LEANCOMM_JOB")
            .or(env.get("TORCHELASTIC_RUN_ID"))
            .filter(|&id| id != "none"))
        .or_else(|| SCHEDULER_JOB_IDS.into_iter().find_map(|name| env.get(name)));
        Ok(Self {
            host,
            ports,
            job: TORCHRUN.job(env)?,
            run: format!("{port} {id:?}"),
            is_anonymous: id.is_none(),
        })
    }

    /// For the meeting of the hosts' `leancomm run` commands, at the port that their ranks take next.
    pub fn of_launchers(
        env: &Environment,
        host: &str,
        port: u16,
        id: Option<&str>,
    ) -> Result<Self> {
        let port = port.to_string();
        let schedulers =
            SCHEDULER_JOB_IDS.into_iter().filter_map(|name| Some((name, env.get(name)?)));
        let own = [
            ("MASTER_ADDR", host),
            ("MASTER_PORT", &port),
            ("TORCHELASTIC_RUN_ID", id.unwrap_or_default()),
        ];
        let master = Self::from_env(&schedulers.chain(own).collect())?;
        Ok(Self { run: format!("launchers {}", master.run), is_anonymous: false, ..master })
    }

    /// The same as with `MASTER_ADDR` and `MASTER_PORT` set by hand.
    pub fn parse(address: &str) -> Result<Self> {
        let parts = address.rsplit_once(':').filter(|(host, _)| !host.trim().is_empty());
        let Some((host, port)) = parts.filter(|(_, port)| port.trim().parse::<u16>().is_ok())
        else {
            return Err(Error::invalid(format!(
                "the rendezvous {address:?} is not HOST:PORT, as in localhost:29500"
            )));
        };
        Self::from_env(&[("MASTER_ADDR", host), ("MASTER_PORT", port)].into_iter().collect())
    }

    /// By its spelling alone. A host's own name can resolve to loopback, and still be known elsewhere.
    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }

    /// Whether it is one of the usual ways to say "this host", which the other hosts cannot mean.
    pub(super) fn is_localhost(&self) -> bool {
        ["localhost", "127.0.0.1", "::1"].contains(&self.host.as_str())
    }

    /// It waits for a name that is not known yet, as while a cluster is still starting its pods.
    pub fn is_this_host(&self, timeout: Timeout) -> Result<bool> {
        let mut deadline = Deadline::new(timeout).warning_after(TIME_TO_APPEAR);
        loop {
            let error = match self.resolve() {
                Ok(ips) => return Ok(ips.into_iter().any(is_local)),
                Err(error) => error,
            };
            match deadline.poll() {
                DeadlineStatus::Wait => {}
                DeadlineStatus::Warn => {
                    warn(&format!("{error}; waiting for it until the deadline"))
                }
                DeadlineStatus::GiveUp => return Err(error),
            }
            pause(&deadline);
        }
    }

    pub(super) fn resolve(&self) -> Result<Vec<IpAddr>> {
        let found = (self.host.as_str(), 0).to_socket_addrs();
        let found = found.map_err(|cause| {
            Error::new(ErrorKind::Unavailable, format!("cannot find {self}: {cause}"))
        })?;
        Ok(found.map(|address| address.ip()).collect())
    }

    pub(super) fn addresses(&self) -> Result<Vec<SocketAddr>> {
        let ips = self.resolve()?;
        Ok(self
            .ports
            .clone()
            .flat_map(|port| ips.iter().map(move |&ip| SocketAddr::new(ip, port)))
            .collect())
    }
}

impl fmt::Display for MasterAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MASTER_ADDR {:?}", self.host)
    }
}
