//! The exchange for jobs whose launcher offers none: rank 0 listens at `MASTER_ADDR` and admits the
//! ranks that know the secret. Its port closes once all have come; the connections serve both rounds.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use rustix::event::PollFlags;

use super::gather::Gathering;
use super::master::MasterAddress;
use super::protocol::RendezvousMessage::{Gathered, Join};
use super::protocol::{Extent, Incoming, Participant, RendezvousSocket};
use super::tcp_client::connect;
use super::tcp_socket::FramedSocket;
use crate::bootstrap::errors::{claimed_twice, lost};
use crate::bootstrap::exchange::Exchange;
use crate::bootstrap::settings::Settings;
use crate::os::{Deadline, await_events};
use crate::transport::tcp::{Hello, Interfaces, JobKey, Listener};
use crate::types::{Error, ErrorKind, Result, encode};

type JobGathering<'a> = Gathering<'a, FramedSocket>;

#[derive(Clone, Copy)]
pub(in crate::bootstrap) enum Role {
    Rank(usize),
    /// A `leancomm run`. Without a number, the one on the master's host is the first, and the others
    /// are numbered as they arrive.
    Launcher(Option<usize>),
}

pub(in crate::bootstrap) struct MasterRendezvous<'a> {
    pub master: MasterAddress,
    pub role: Role,
    pub size: usize,
    pub settings: &'a Settings,
    /// Gets this host's end of a connection between rank 0 and another host.
    pub route: &'a Cell<Option<IpAddr>>,
}

impl<'a> MasterRendezvous<'a> {
    pub fn into_exchange(self) -> Result<Exchange<'a>> {
        let Self { master, role, size, settings, route } = self;
        if *master.ports.start() == 0 {
            return Err(Error::invalid(
                "MASTER_PORT is 0, but across hosts all ranks must know the port",
            ));
        }
        let (rank, extent) = match role {
            Role::Rank(rank) => (Some(rank), Extent::Job),
            Role::Launcher(rank) => (rank, Extent::Launchers),
        };
        // A second rank 0 finds the port taken, or is on another host than the address.
        let mut listener = match rank {
            Some(0) => Some(listen(&master, settings)?),
            None if master.is_this_host(settings.timeout)? => listen(&master, settings).ok(),
            _ => None,
        };
        let rank = if listener.is_some() { 0 } else { rank.unwrap_or(Hello::NO_RANK) };
        let key = JobKey::new(settings.secret.as_bytes(), master.run.as_bytes());
        let (ranks, mut clients, mut to_server) = (Vec::from_iter(0..size), BTreeMap::new(), None);
        Ok(Box::new(move |data| {
            let deadline = Deadline::new(settings.timeout);
            let mut own = Participant { rank, ranks: &ranks, extent, deadline };
            if rank == 0 {
                let mut gathering = Gathering::new(own, &mut clients, data);
                let all = gather(&mut gathering, listener.take().unwrap_or_default(), &key)
                    .and_then(|()| hand_out(&mut gathering))
                    .inspect_err(|error| gathering.fail(error));
                route.set(clients.values().find_map(FramedSocket::route));
                return all;
            }
            let socket = match &mut to_server {
                Some(socket) => socket,
                none => none.insert(connect(&mut own, &master, &key)?),
            };
            route.set(socket.route());
            socket.send(&encode(&Join { size, data: data.to_vec() }));
            own.await_gathered(socket, Some(0), |_| true)
                .map(|all| all.expect("the server's rank is known"))
                .inspect_err(|error| socket.send(&own.failure(error)))
        }))
    }
}

/// On all interfaces, since the name may mean another address to the others than it does here. That
/// goes for "localhost" too, but not for some other address of loopback's that the user has picked.
fn listen(master: &MasterAddress, settings: &Settings) -> Result<Listener> {
    let everywhere = || Ok(vec![IpAddr::from(Ipv4Addr::UNSPECIFIED), Ipv6Addr::UNSPECIFIED.into()]);
    let stays_on_loopback = master.is_loopback()
        && (!master.is_localhost()
            || Interfaces::list()?.allows_only_loopback(&settings.interfaces));
    let ips = if stays_on_loopback { master.resolve() } else { everywhere() }?;
    let mut bind_error = io::Error::from(io::ErrorKind::AddrNotAvailable);
    for port in master.ports.clone() {
        let mut listener = Listener::default();
        let mut bind_errors: Vec<_> =
            ips.iter().filter_map(|&ip| listener.listen(SocketAddr::new(ip, port)).err()).collect();
        bind_errors.sort_by_key(|cause| cause.kind() == io::ErrorKind::AddrInUse);
        // A host may lack one of the two kinds of address.
        let is_open = bind_errors.len() < ips.len();
        match bind_errors.pop() {
            Some(cause) if !is_open || cause.kind() == io::ErrorKind::AddrInUse => {
                bind_error = cause
            }
            _ => return Ok(listener),
        }
    }
    let (first, last) = (master.ports.start(), master.ports.end());
    let ports = if first == last {
        format!("port {first}")
    } else {
        format!("any port from {first} to {last}")
    };
    Err(Error::io(&format!("listen for the other ranks on {ports}"), bind_error)
        .with_remark("; choose another MASTER_PORT"))
}

fn gather(gathering: &mut JobGathering<'_>, mut listener: Listener, key: &JobKey) -> Result<()> {
    while !gathering.is_complete() {
        let remark = listener.rejected.as_ref().map(|peer| format!(" ({peer} was turned away)"));
        gathering.wait(listener.events(), &remark.unwrap_or_default())?;
        for (hello, stream) in listener.admit(key, 0, |_| true) {
            let mut free =
                (1..gathering.own.ranks.len()).filter(|rank| !gathering.clients.contains_key(rank));
            let Some(rank) =
                Some(hello.from).filter(|&rank| rank != Hello::NO_RANK).or_else(|| free.next())
            else {
                gathering.unranked.push(FramedSocket::new(stream));
                let message =
                    "more hosts have come than --nnodes says; give each job its own --rdzv-id";
                return Err(Error::new(ErrorKind::Mismatch, message));
            };
            if let Some(earlier) = gathering.clients.insert(rank, FramedSocket::new(stream)) {
                gathering.unranked.push(earlier);
                return Err(claimed_twice(rank));
            }
        }
        if let Some(cause) = listener.accept_error.take() {
            return Err(Error::io("let another rank in", cause));
        }
        gathering.receive()?;
    }
    Ok(())
}

/// One client at a time, so that only one copy waits in memory.
fn hand_out(gathering: &mut JobGathering<'_>) -> Result<Vec<u8>> {
    let all: Vec<_> = gathering.contributions.values().flatten().copied().collect();
    let message = encode(&Gathered(all.clone()));
    for (&rank, client) in &mut *gathering.clients {
        client.send(&message);
        while !client.flush() {
            if let Ok(Incoming::Closed) = client.receive() {
                return Err(lost(rank));
            }
            gathering.own.check_deadline(&[rank], "")?;
            await_events(client.event(PollFlags::OUT).as_mut_slice(), Deadline::TICK);
        }
    }
    Ok(all)
}
