//! Which addresses a rank offers, and in which order it tries a peer's.
//!
//! Host names play no part, since one may well resolve to 127.0.1.1. Nor can a rank know which of
//! its addresses the others reach, so it offers several. The handshake tells the right peer from
//! whatever else has the same address, as every host's container bridge does.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};

use if_addrs::IfAddr;

use crate::types::{Error, ErrorKind, Result};

/// The most addresses that a rank offers.
pub(crate) const MAX_ADDRESSES: usize = 8;

/// Name prefixes of interfaces that seldom lead to another host.
const INWARD: [&str; 9] =
    ["docker", "br-", "virbr", "veth", "cni", "lxc", "lxd", "podman", "vmnet"];

#[derive(Clone)]
struct Interface {
    name: String,
    ip: IpAddr,
    prefix: u8,
    /// The kernel can be a second late with this, so it only decides the order.
    is_running: bool,
}

/// This host's addresses.
pub(crate) struct Interfaces(Vec<Interface>);

/// Whether this host has the address.
pub(crate) fn is_local(ip: IpAddr) -> bool {
    UdpSocket::bind((ip, 0)).is_ok()
}

impl Interface {
    fn shares_a_subnet_with(&self, ip: IpAddr) -> bool {
        let common_bits = match (self.ip, ip) {
            (IpAddr::V4(own), IpAddr::V4(other)) => {
                (own.to_bits() ^ other.to_bits()).leading_zeros()
            }
            (IpAddr::V6(own), IpAddr::V6(other)) => {
                (own.to_bits() ^ other.to_bits()).leading_zeros()
            }
            _ => return false,
        };
        common_bits >= self.prefix.into()
    }

    fn is_inward(&self) -> bool {
        INWARD.iter().any(|start| self.name.starts_with(start))
    }
}

impl Interfaces {
    pub fn list() -> Result<Self> {
        let found = if_addrs::get_if_addrs()
            .map_err(|cause| Error::io("list the network interfaces", cause))?;
        let usable = found.into_iter().filter(|found| !found.is_link_local());
        let interface = |found: if_addrs::Interface| {
            let prefix = match &found.addr {
                IfAddr::V4(address) => address.prefixlen,
                IfAddr::V6(address) => address.prefixlen,
            };
            Interface { ip: found.ip(), is_running: found.is_oper_up(), name: found.name, prefix }
        };
        Ok(Self(usable.map(interface).collect()))
    }

    /// The addresses to listen at, likeliest first. `names` are those in `LEANCOMM_IFNAME`.
    pub fn to_offer(&self, names: &[String], is_one_host: bool) -> Result<Vec<IpAddr>> {
        let place_of =
            |interface: &Interface| names.iter().position(|name| *name == interface.name);
        if let Some(unknown) = names.iter().find(|&name| self.0.iter().all(|own| own.name != *name))
            && !self.0.iter().any(|own| place_of(own).is_some())
        {
            let mut known: Vec<_> = self.0.iter().map(|interface| &interface.name[..]).collect();
            known.sort_unstable();
            known.dedup();
            let message = format!(
                "LEANCOMM_IFNAME names {unknown:?}, but the interfaces that have an address are: {}",
                known.join(", ")
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let is_wanted = |own: &&Interface| match names {
            [] => own.ip.is_loopback() == is_one_host,
            _ => place_of(own).is_some(),
        };
        let mut offered: Vec<_> = self.0.iter().filter(is_wanted).collect();
        offered
            .sort_by_key(|own| (place_of(own), own.is_inward(), !own.is_running, own.ip.is_ipv6()));
        if offered.is_empty() {
            // Ranks of different users, say, can be apart on a host that has no other address.
            return Ok(vec![Ipv4Addr::LOCALHOST.into()]);
        }
        Ok(offered.into_iter().map(|interface| interface.ip).collect())
    }

    /// A peer's addresses in the order to try them: those on a network of ours first, and those
    /// that we have ourselves last.
    pub fn to_try(&self, offered: &[SocketAddr]) -> Vec<SocketAddr> {
        let mut ordered = offered.to_vec();
        ordered.sort_by_key(|address| {
            let is_own = self.0.iter().any(|own| own.ip == address.ip());
            let is_near =
                self.0.iter().any(|own| own.shares_a_subnet_with(address.ip()) && !own.is_inward());
            (is_own, !is_near)
        });
        ordered
    }
}

#[test]
fn a_container_bridge_comes_last_and_loopback_serves_one_host() {
    let own = [
        ("lo", "127.0.0.1", 8),
        ("docker0", "172.17.0.1", 16),
        ("ib0", "fd00::5", 64),
        ("eth0", "10.0.0.5", 24),
    ];
    let own = own.map(|(name, ip, prefix)| Interface {
        name: name.into(),
        ip: ip.parse().unwrap(),
        prefix,
        is_running: true,
    });
    let own = Interfaces(own.to_vec());
    let offer = |names: &[&str], is_one_host| {
        let names: Vec<_> = names.iter().map(|&name| name.to_owned()).collect();
        own.to_offer(&names, is_one_host).map(|offered| format!("{offered:?}"))
    };
    assert_eq!(offer(&[], false).unwrap(), "[10.0.0.5, fd00::5, 172.17.0.1]");
    assert_eq!(offer(&[], true).unwrap(), "[127.0.0.1]");
    assert_eq!(offer(&["ib1", "ib0", "eth0"], false).unwrap(), "[fd00::5, 10.0.0.5]");
    assert!(offer(&["eth7"], false).unwrap_err().to_string().ends_with("docker0, eth0, ib0, lo"));

    let offered =
        ["172.17.0.1:1", "192.168.0.6:1", "[fd00::6]:1"].map(|address| address.parse().unwrap());
    assert_eq!(format!("{:?}", own.to_try(&offered)), "[[fd00::6]:1, 192.168.0.6:1, 172.17.0.1:1]");
}
