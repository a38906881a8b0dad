//! The exchange where no launcher has a channel: rank 0 listens at `MASTER_ADDR`, admits those who
//! have the secret, and passes their cards round. Its port closes as soon as all have come.

mod guest;
mod hub;
mod line;

use std::fmt;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;

use super::Exchange;
use crate::bootstrap::Settings;
use crate::bootstrap::launcher::{TORCHRUN, master_of};
use crate::os::Environment;
use crate::transport::tcp::{Pass, is_local};
use crate::types::{Error, ErrorKind, Result};

/// torchrun's agent has `MASTER_PORT` itself. Rank 0 then takes the first free one of the next few.
const PORTS_BESIDE_TORCHRUN: u16 = 8;

#[derive(Debug, PartialEq, Eq)]
pub(in crate::bootstrap) struct Master {
    host: String,
    ports: RangeInclusive<u16>,
    /// The name of the meeting, should the job be on one host.
    pub job: String,
    /// What tells the job from its neighbours, and is the same on all hosts.
    run: String,
}

impl Master {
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

    fn resolve(&self) -> Result<Vec<IpAddr>> {
        let found = (self.host.as_str(), 0).to_socket_addrs();
        let found = found.map_err(|cause| {
            Error::new(ErrorKind::Unavailable, format!("cannot find {self}: {cause}"))
        })?;
        Ok(found.map(|address| address.ip()).collect())
    }

    fn addresses(&self) -> Result<Vec<SocketAddr>> {
        let ips = self.resolve()?;
        Ok(self
            .ports
            .clone()
            .flat_map(|port| ips.iter().map(move |&ip| SocketAddr::new(ip, port)))
            .collect())
    }
}

impl fmt::Display for Master {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MASTER_ADDR {:?}", self.host)
    }
}

/// What both sides know.
struct Occasion {
    master: Master,
    rank: usize,
    size: usize,
    pass: Pass,
    timeout: std::time::Duration,
}

pub(in crate::bootstrap) fn through_master(
    master: Master,
    rank: usize,
    size: usize,
    settings: &Settings,
) -> Exchange<'static> {
    let pass = Pass::new(settings.secret.as_bytes(), master.run.as_bytes());
    let occasion = Occasion { master, rank, size, pass, timeout: settings.timeout };
    if *occasion.master.ports.start() == 0 {
        return Box::new(|_| {
            Err(Error::invalid("MASTER_PORT is 0, but across hosts all ranks must know the port"))
        });
    }
    // A second rank 0 finds the port taken, or is on another host than the address.
    if rank == 0 {
        let mut hub = hub::Hub::new(occasion);
        Box::new(move |own| hub.round(own))
    } else {
        let mut guest = guest::Guest::new(occasion);
        Box::new(move |own| guest.round(own))
    }
}
