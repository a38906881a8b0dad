//! Opening the ports at which a rank's peers reach it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::settings::Settings;
use crate::transport::tcp::{Listener, MAX_ADDRESSES, Peer};
use crate::types::{Error, Result};

/// Listens at the `offered` addresses, each with whether it is preferred, and enters them in `peer`.
pub(super) fn listen_for_peers(
    peer: &mut Peer,
    offered: Vec<(IpAddr, bool)>,
    settings: &Settings,
) -> Result<Listener> {
    let mut listener = Listener::default();
    let mut listen = |ip| {
        listener.listen_at_any(ip, settings.ports.iter().copied()).map_err(|cause| {
            let is_range_full = cause.kind() == io::ErrorKind::AddrInUse && settings.ports != [0];
            let remedy =
                "; LEANCOMM_PORTS needs a port for each rank on the host and for `leancomm run`, besides MASTER_PORT";
            Error::io(&format!("listen at {ip}"), cause).with_remark(if is_range_full {
                remedy
            } else {
                ""
            })
        })
    };
    if let Some(outer) = settings.address {
        // NAT may pass its packets on to any of this host's addresses.
        let any = if outer.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        peer.addresses.push(SocketAddr::new(outer, listen(any)?.port()));
        return Ok(listener);
    }
    let mut first_error = None;
    for (ip, is_preferred) in offered {
        match listen(ip) {
            Ok(address) => {
                peer.addresses.push(address);
                peer.preferred += usize::from(is_preferred);
            }
            // An IPv6 address that is still being checked for duplicates cannot be bound.
            Err(error) => _ = first_error.get_or_insert(error),
        }
        if peer.addresses.len() == MAX_ADDRESSES {
            break;
        }
    }
    first_error.filter(|_| peer.addresses.is_empty()).map_or(Ok(listener), Err)
}
