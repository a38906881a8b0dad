//! This host's place in a job across hosts, in torchrun's flags and variables.

use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::{Context, Result, bail, ensure};
use rustix::net::{self, AddressFamily, SocketType};

use crate::limits::MAX_WORLD_SIZE;

/// torchrun's, for --master-addr and for --rdzv-endpoint.
const DEFAULT_PORT: u16 = 29500;
const DEFAULT_ENDPOINT_PORT: u16 = 29400;

fn node_count(text: &str) -> Result<usize, String> {
    let count =
        |text: &str| text.trim().parse().ok().filter(|count| (1..=MAX_WORLD_SIZE).contains(count));
    let (least, most) = text.split_once(':').unwrap_or((text, text));
    match count(least).zip(count(most)) {
        Some((least, most)) if least == most => Ok(least),
        Some(_) => {
            Err("an elastic range is not supported; give one number, and see --keep-going"
                .to_owned())
        }
        None => Err(format!("expected a number from 1 to {MAX_WORLD_SIZE}")),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Backend {
    Static,
    C10d,
}

fn backend(text: &str) -> Result<Backend, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "static" => Ok(Backend::Static),
        "c10d" => Ok(Backend::C10d),
        _ => Err("only static and c10d are supported".to_owned()),
    }
}

#[derive(Clone, Default, clap::Args)]
pub struct Nodes {
    /// The number of hosts, on each of which this command runs with the same LEANCOMM_SECRET [default: 1]
    #[arg(long, alias = "nnode", value_name = "N", value_parser = node_count)]
    nnodes: Option<usize>,
    /// This host's number, from 0 [default: 0]
    #[arg(long, alias = "node_rank", value_name = "N")]
    node_rank: Option<usize>,
    /// The name or address of host 0, as the others know it
    #[arg(long, alias = "master_addr", value_name = "HOST")]
    master_addr: Option<String>,
    /// The port on which host 0 waits for the others [default: 29500, or a free one on one host]
    #[arg(long, alias = "master_port", value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    master_port: Option<u16>,
    /// HOST[:PORT], in place of --master-addr and --master-port. Without --node-rank the hosts number themselves
    #[arg(long, alias = "rdzv_endpoint", value_name = "ADDRESS")]
    rdzv_endpoint: Option<String>,
    /// static, or c10d to have the hosts number themselves whatever --node-rank says
    #[arg(long, alias = "rdzv_backend", value_name = "NAME", value_parser = backend)]
    rdzv_backend: Option<Backend>,
    /// A name that keeps this job apart from others [default: the scheduler's job id]
    #[arg(long, alias = "rdzv_id", value_name = "ID")]
    rdzv_id: Option<String>,
    /// A job on this host alone, on a free port
    #[arg(long)]
    standalone: bool,
}

fn given(text: &Option<String>) -> Option<&str> {
    text.as_deref().map(str::trim).filter(|text| !text.is_empty())
}

/// Where this host's ranks are in the job, for one start.
pub struct Placement {
    pub node_rank: usize,
    pub first_rank: usize,
    pub world_size: usize,
    pub restarts: u32,
    pub max_restarts: u32,
    /// What only the ranks of this start have, if the hosts have met.
    pub job: Option<u64>,
}

impl Nodes {
    pub fn count(&self) -> usize {
        self.nnodes.unwrap_or(1)
    }

    /// `None` if the hosts number themselves.
    pub fn node_rank(&self) -> Option<usize> {
        match self.rdzv_backend {
            Some(Backend::C10d) => None,
            None if given(&self.rdzv_endpoint).is_some() => self.node_rank,
            _ => Some(self.node_rank.unwrap_or(0)),
        }
    }

    pub fn id(&self) -> Option<&str> {
        given(&self.rdzv_id).filter(|&id| id != "none")
    }

    /// The host and the port, as far as they are given.
    fn given_master(&self) -> Result<(Option<&str>, Option<u16>)> {
        let Some(endpoint) = given(&self.rdzv_endpoint).filter(|_| !self.standalone) else {
            let master = (given(&self.master_addr), self.master_port);
            return Ok(if self.standalone { (None, None) } else { master });
        };
        let (host, port) = match endpoint.rsplit_once(':') {
            Some((host, port)) if !host.contains(':') || host.ends_with(']') => {
                (host, port.parse().ok())
            }
            _ => (endpoint, Some(DEFAULT_ENDPOINT_PORT)),
        };
        let port = port.filter(|_| !host.is_empty());
        let port =
            port.with_context(|| format!("--rdzv-endpoint {endpoint:?} is not HOST or HOST:PORT"))?;
        ensure!(
            port != 0 || self.count() == 1,
            "on several hosts, --rdzv-endpoint needs a port other than 0"
        );
        Ok((Some(host.trim_matches(['[', ']'])), Some(port).filter(|&port| port != 0)))
    }

    pub fn master(&self) -> Result<(&str, u16)> {
        let (host, port) = self.given_master()?;
        let port = port.or_else(|| (self.count() == 1).then(free_port)?).unwrap_or(DEFAULT_PORT);
        Ok((host.unwrap_or("127.0.0.1"), port))
    }

    /// Whether the hosts' commands meet before they start their ranks. They need the secret for that.
    pub fn do_hosts_meet(&self) -> bool {
        let secret = std::env::var_os("LEANCOMM_SECRET").unwrap_or_default();
        self.count() > 1 && !secret.to_string_lossy().trim().is_empty()
    }

    pub fn check(&self, ranks: usize) -> Result<()> {
        let nodes = self.count();
        ensure!(!self.standalone || nodes == 1, "--standalone contradicts --nnodes {nodes}");
        if let Some(node_rank) =
            self.node_rank().filter(|&node_rank| node_rank >= nodes && !self.standalone)
        {
            bail!("--node-rank {node_rank} must be below --nnodes, {nodes}; hosts count from 0");
        }
        ensure!(
            nodes * ranks <= MAX_WORLD_SIZE || self.do_hosts_meet(),
            "{nodes} hosts of {ranks} ranks are more than a job's {MAX_WORLD_SIZE} ranks"
        );
        ensure!(
            self.given_master()?.0.is_some() || nodes == 1,
            "--nnodes {nodes} needs --master-addr or --rdzv-endpoint, the name or address of host 0"
        );
        ensure!(
            nodes == 1 || self.node_rank().is_some() || self.do_hosts_meet(),
            "the hosts need LEANCOMM_SECRET to number themselves; give all the same long, random text"
        );
        Ok(())
    }

    /// For hosts that do not meet, all of which then have as many `ranks`.
    pub fn placement(&self, ranks: usize, restarts: u32, max_restarts: u32) -> Placement {
        let node_rank = self.node_rank().filter(|_| !self.standalone).unwrap_or(0);
        let (first_rank, world_size) = (node_rank * ranks, self.count() * ranks);
        Placement { node_rank, first_rank, world_size, restarts, max_restarts, job: None }
    }

    /// Those that stay the same through restarts.
    pub fn variables(&self) -> Result<Vec<(&'static str, String)>> {
        // On one host the run id, and not the port, is what keeps two jobs apart.
        let own_id = format!("{}-{:016x}", std::process::id(), fastrand::u64(..));
        let run_id = self.id().unwrap_or(if self.count() == 1 { &own_id } else { "none" });
        let (host, port) = self.master()?;
        Ok(vec![
            ("GROUP_WORLD_SIZE", self.count().to_string()),
            ("MASTER_ADDR", host.to_owned()),
            ("MASTER_PORT", port.to_string()),
            ("TORCHELASTIC_RUN_ID", run_id.to_owned()),
            ("_LEANCOMM_JOB", if self.count() == 1 { own_id.clone() } else { String::new() }),
        ])
    }
}

/// For programs that listen on `MASTER_PORT` themselves. Nothing listens here.
fn free_port() -> Option<u16> {
    let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).ok()?;
    net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0)).ok()?;
    Some(SocketAddrV4::try_from(net::getsockname(&socket).ok()?).ok()?.port())
}
