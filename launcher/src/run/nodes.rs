//! This host's place in a job across hosts, in torchrun's flags and variables.

use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::{Result, ensure};
use rustix::net::{self, AddressFamily, SocketType};

use crate::limits::MAX_WORLD_SIZE;

/// torchrun's.
const DEFAULT_PORT: u16 = 29500;

#[derive(Default, clap::Args)]
pub struct Nodes {
    /// The number of hosts, on each of which this command runs with the same -n, --master-addr and LEANCOMM_SECRET [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_WORLD_SIZE as i64))]
    nnodes: Option<u32>,
    /// This host's number, from 0
    #[arg(long, alias = "node_rank", value_name = "N", default_value_t = 0)]
    pub node_rank: usize,
    /// The name or address of host 0, as the others know it
    #[arg(long, alias = "master_addr", value_name = "HOST")]
    master_addr: Option<String>,
    /// The port on which rank 0 waits for the others [default: 29500, or a free one on one host]
    #[arg(long, alias = "master_port", value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    master_port: Option<u16>,
}

impl Nodes {
    pub fn count(&self) -> usize {
        self.nnodes.unwrap_or(1) as usize
    }

    fn master_addr(&self) -> Option<&str> {
        self.master_addr.as_deref().map(str::trim).filter(|host| !host.is_empty())
    }

    /// Here, so that a mistake is reported once and not by every rank.
    pub fn check(&self, ranks: usize) -> Result<()> {
        let nodes = self.count();
        ensure!(
            self.node_rank < nodes,
            "--node-rank {} must be below --nnodes, {nodes}; hosts count from 0",
            self.node_rank
        );
        ensure!(
            nodes * ranks <= MAX_WORLD_SIZE,
            "{nodes} hosts of {ranks} ranks are more than a job's {MAX_WORLD_SIZE} ranks"
        );
        ensure!(
            nodes == 1 || self.master_addr().is_some(),
            "--nnodes {nodes} needs --master-addr, the name or address of host 0"
        );
        Ok(())
    }

    /// Those that are alike for all of this host's `ranks`.
    pub fn variables(&self, ranks: usize) -> Vec<(&'static str, String)> {
        let (nodes, is_alone) = (self.count(), self.count() == 1);
        // On one host the run id, and not the port, is what keeps two jobs apart.
        let run_id = if is_alone {
            format!("{}-{:016x}", std::process::id(), fastrand::u64(..))
        } else {
            "none".to_owned()
        };
        let port = self.master_port.or_else(|| is_alone.then(free_port)?).unwrap_or(DEFAULT_PORT);
        let numbers = [
            ("WORLD_SIZE", nodes * ranks),
            ("ROLE_WORLD_SIZE", nodes * ranks),
            ("LOCAL_WORLD_SIZE", ranks),
            ("GROUP_RANK", self.node_rank),
            ("GROUP_WORLD_SIZE", nodes),
            ("MASTER_PORT", port.into()),
        ];
        let texts = [
            ("MASTER_ADDR", self.master_addr().unwrap_or("127.0.0.1").to_owned()),
            ("TORCHELASTIC_RUN_ID", run_id),
        ];
        numbers.map(|(name, number)| (name, number.to_string())).into_iter().chain(texts).collect()
    }
}

/// For programs that listen on `MASTER_PORT` themselves. Nothing listens here.
fn free_port() -> Option<u16> {
    let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).ok()?;
    net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0)).ok()?;
    Some(SocketAddrV4::try_from(net::getsockname(&socket).ok()?).ok()?.port())
}
