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

/// A list of interfaces in NCCL's syntax: names or their prefixes, with `^` in front to leave them
/// out, or `=` to take no prefixes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct InterfaceNames {
    names: Vec<String>,
    is_exclusion: bool,
    is_exact: bool,
}

impl InterfaceNames {
    pub fn parse(text: &str) -> Self {
        let list = text.trim_start_matches(['^', '=', ' ']);
        let signs = &text[..text.len() - list.len()];
        let names = list.split([',', ' ']).map(|name| name.trim_start_matches('^'));
        Self {
            names: names.filter(|name| !name.is_empty()).map(str::to_owned).collect(),
            is_exclusion: signs.contains('^'),
            is_exact: signs.contains('='),
        }
    }

    /// The first entry that names `interface`. An entry that is an interface's whole name is no prefix.
    fn position(&self, interface: &Interface, all: &[Interface]) -> Option<usize> {
        let is_prefix = |name: &String| !self.is_exact && all.iter().all(|own| own.name != *name);
        self.names.iter().position(|name| {
            interface.name == *name || interface.name.starts_with(name) && is_prefix(name)
        })
    }

    /// The interface's place in the order of choice, if it is chosen.
    fn place_of(&self, interface: &Interface, all: &[Interface]) -> Option<usize> {
        match self.position(interface, all) {
            position if self.is_exclusion => position.is_none().then_some(0),
            position => position,
        }
    }

    pub fn selects(&self) -> bool {
        !self.names.is_empty() && !self.is_exclusion
    }
}

/// What decides a rank's addresses.
#[derive(Clone, Default)]
pub(crate) struct InterfaceChoice {
    /// `LEANCOMM_IFNAME`.
    pub allowed: InterfaceNames,
    /// `NCCL_SOCKET_IFNAME`.
    pub preferred: InterfaceNames,
}

impl Interfaces {
    pub fn list() -> Result<Self> {
        let found = if_addrs::get_if_addrs()
            .map_err(|cause| Error::io("list the network interfaces", cause))?;
        // A link-local IPv6 address is of no use without the peer's name for the link.
        let usable =
            found.into_iter().filter(|found| found.ip().is_ipv4() || !found.is_link_local());
        let interface = |found: if_addrs::Interface| {
            let prefix = match &found.addr {
                IfAddr::V4(address) => address.prefixlen,
                IfAddr::V6(address) => address.prefixlen,
            };
            Interface { ip: found.ip(), is_running: found.is_oper_up(), name: found.name, prefix }
        };
        Ok(Self(usable.map(interface).collect()))
    }

    /// Whether `LEANCOMM_IFNAME` keeps this rank to loopback.
    pub fn allows_only_loopback(&self, InterfaceChoice { allowed, .. }: &InterfaceChoice) -> bool {
        let mut chosen = self.0.iter().filter(|own| allowed.place_of(own, &self.0).is_some());
        allowed.selects() && chosen.all(|own| own.ip.is_loopback())
    }

    /// The addresses to listen at, likeliest first, each with whether it is preferred. `to_master` is
    /// this host's end of its connection to rank 0.
    pub fn to_offer(
        &self,
        InterfaceChoice { allowed, preferred }: &InterfaceChoice,
        to_master: Option<IpAddr>,
        is_one_host: bool,
    ) -> Result<Vec<(IpAddr, bool)>> {
        let is_wanted = |own: &&Interface| {
            (allowed.selects() || own.ip.is_loopback() == is_one_host)
                && (allowed.names.is_empty() || allowed.place_of(own, &self.0).is_some())
        };
        let mut offered: Vec<_> = self.0.iter().filter(is_wanted).collect();
        if offered.is_empty() && !allowed.names.is_empty() && (allowed.selects() || !is_one_host) {
            let mut known: Vec<_> = self.0.iter().map(|interface| &interface.name[..]).collect();
            known.sort_unstable();
            known.dedup();
            let message = format!(
                "LEANCOMM_IFNAME {} {:?}, but the interfaces that have an address are: {}",
                if allowed.is_exclusion { "leaves out" } else { "names" },
                allowed.names.join(","),
                known.join(", ")
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        if offered.is_empty() {
            // Ranks of different users, say, can be apart on a host that has no other address.
            return Ok(vec![(Ipv4Addr::LOCALHOST.into(), false)]);
        }
        let nccl_place = |own: &Interface| preferred.place_of(own, &self.0).unwrap_or(usize::MAX);
        let rating = |own: &Interface| {
            (allowed.place_of(own, &self.0), nccl_place(own), Some(own.ip) != to_master)
        };
        offered.sort_by_key(|own| {
            let is_link_local = matches!(own.ip, IpAddr::V4(ip) if ip.is_link_local());
            (rating(own), own.is_inward(), is_link_local, !own.is_running, own.ip.is_ipv6())
        });
        let best = rating(offered[0]);
        let is_chosen = preferred.selects() && best.1 != usize::MAX || !best.2;
        Ok(offered.into_iter().map(|own| (own.ip, is_chosen && rating(own) == best)).collect())
    }

    /// A peer's addresses in the order to try them: the preferred ones, then those on a network of
    /// ours, and those that we have ourselves last.
    pub fn to_try(
        &self,
        offered: &[SocketAddr],
        is_preferred: impl Fn(&SocketAddr) -> bool,
    ) -> Vec<SocketAddr> {
        let mut ordered = offered.to_vec();
        ordered.sort_by_key(|address| {
            let is_own = self.0.iter().any(|own| own.ip == address.ip());
            let is_near =
                self.0.iter().any(|own| own.shares_a_subnet_with(address.ip()) && !own.is_inward());
            (is_own, !is_preferred(address), !is_near)
        });
        ordered
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host() -> Interfaces {
        let own = [
            ("lo", "127.0.0.1", 8),
            ("docker0", "172.17.0.1", 16),
            ("usb0", "169.254.7.7", 16),
            ("ib0", "fd00::5", 64),
            ("eth1", "10.0.1.5", 24),
            ("eth10", "10.0.10.5", 24),
        ];
        let interface = |(name, ip, prefix): (&str, &str, u8)| Interface {
            name: name.into(),
            ip: ip.parse().unwrap(),
            prefix,
            is_running: true,
        };
        Interfaces(own.map(interface).to_vec())
    }

    /// The addresses on offer, with `*` after the preferred ones.
    fn offer(allowed: &str, preferred: &str, to_master: &str) -> String {
        let [allowed, preferred] = [allowed, preferred].map(InterfaceNames::parse);
        let choice = InterfaceChoice { allowed, preferred };
        let shown = |(ip, is_preferred)| format!("{ip}{}", if is_preferred { "*" } else { "" });
        match host().to_offer(&choice, to_master.parse().ok(), false) {
            Ok(offered) => offered.into_iter().map(shown).collect::<Vec<_>>().join(" "),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_container_bridge_comes_last_and_loopback_serves_one_host() {
        assert_eq!(offer("", "", ""), "10.0.1.5 10.0.10.5 fd00::5 169.254.7.7 172.17.0.1");
        let on_one_host = host().to_offer(&InterfaceChoice::default(), None, true).unwrap();
        assert_eq!(on_one_host, [(Ipv4Addr::LOCALHOST.into(), false)]);

        let offered = ["172.17.0.1:1", "192.168.0.6:1", "[fd00::6]:1"]
            .map(|address| address.parse().unwrap());
        let order = |preferred: usize| {
            format!("{:?}", host().to_try(&offered, |address| *address == offered[preferred]))
        };
        assert_eq!(order(0), "[[fd00::6]:1, 192.168.0.6:1, 172.17.0.1:1]");
        assert_eq!(order(1), "[192.168.0.6:1, [fd00::6]:1, 172.17.0.1:1]");
    }

    #[test]
    fn names_are_prefixes_unless_an_interface_has_them_whole() {
        assert_eq!(offer(" ib1, ib0 ,eth1,", "", ""), "fd00::5 10.0.1.5");
        assert_eq!(offer("eth", "", ""), "10.0.1.5 10.0.10.5");
        assert_eq!(offer("^docker,usb,eth1", "", ""), "10.0.10.5 fd00::5");
        assert_eq!(offer("^docker,^usb,^eth", "", ""), "fd00::5");
        for refused in ["eth7", "=eth", "^d,u,i,e"] {
            assert!(offer(refused, "", "").ends_with("docker0, eth1, eth10, ib0, lo, usb0"));
        }
    }

    #[test]
    fn nccls_interfaces_are_preferred_and_then_the_way_to_the_master() {
        assert_eq!(offer("^d,u", "ib", "10.0.10.5"), "fd00::5* 10.0.10.5 10.0.1.5");
        assert_eq!(offer("^d,u", "", "10.0.10.5"), "10.0.10.5* 10.0.1.5 fd00::5");
        assert_eq!(offer("^d,u", "^eth1", "10.0.1.5"), "10.0.10.5 fd00::5 10.0.1.5");
        assert_eq!(offer("^d,u", "lo,bond", ""), "10.0.1.5 10.0.10.5 fd00::5");
        assert_eq!(offer("eth1,ib0", "ib", ""), "10.0.1.5 fd00::5");
    }
}
