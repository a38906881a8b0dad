//! Where rank 0 listens: `MASTER_ADDR` and `MASTER_PORT`.

use std::fmt;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;

use crate::bootstrap::launcher::{TORCHRUN, master_of};
use crate::os::Environment;
use crate::transport::tcp::is_local;
use crate::types::{Error, ErrorKind, Result};

/// torchrun's agent has `MASTER_PORT` itself. Rank 0 then takes the first free one of the next few.
const PORTS_BESIDE_TORCHRUN: u16 = 8;

#[derive(Debug, PartialEq, Eq)]
pub(in crate::bootstrap) struct MasterAddress {
    host: String,
    pub(super) ports: RangeInclusive<u16>,
    /// The name of the Unix rendezvous, should the job be on one host.
    pub job: String,
    /// Tells this job from others with the same secret, and is the same on all hosts.
    pub(super) run: String,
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
        Ok(Self {
            host,
            ports,
            job: TORCHRUN.job(env)?,
            run: format!("{port} {:?}", env.get("TORCHELASTIC_RUN_ID")),
        })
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

    pub fn is_this_host(&self) -> Result<bool> {
        Ok(self.resolve()?.into_iter().any(is_local))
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
