//! The exchange for jobs whose launcher offers none: rank 0 listens at `MASTER_ADDR` and admits the
//! ranks that know the secret. Its port closes once all have come; the connections serve both rounds.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;

use super::gather::Gathering;
use super::master::MasterAddress;
use super::protocol::RendezvousMessage::{Gathered, Join};
use super::protocol::{Extent, Incoming, Participant, RendezvousSocket};
use super::tcp_socket::FramedSocket;
use crate::bootstrap::errors::{claimed_twice, lost};
use crate::bootstrap::exchange::Exchange;
use crate::bootstrap::settings::Settings;
use crate::os::{Deadline, await_events};
use crate::transport::tcp::{ConnectError, Dial, Dialled, JobKey, Listener};
use crate::types::{Error, ErrorKind, Result, encode, other_protocol};

type JobGathering<'a> = Gathering<'a, FramedSocket>;

/// How long rank 0's host may be unknown or down, as while a cluster is still starting it.
const TIME_TO_APPEAR: Duration = Duration::from_secs(30);

pub(in crate::bootstrap) fn through_master(
    master: MasterAddress,
    rank: usize,
    size: usize,
    settings: &Settings,
) -> Exchange<'static> {
    let key = JobKey::new(settings.secret.as_bytes(), master.run.as_bytes());
    let (ranks, timeout) = (Vec::from_iter(0..size), settings.timeout);
    let (mut clients, mut to_server) = (BTreeMap::new(), None);
    Box::new(move |data| {
        if *master.ports.start() == 0 {
            return Err(Error::invalid(
                "MASTER_PORT is 0, but across hosts all ranks must know the port",
            ));
        }
        let deadline = Deadline::new(timeout);
        let mut own = Participant { rank, ranks: &ranks, extent: Extent::Job, deadline };
        // A second rank 0 finds the port taken, or is on another host than the address.
        if rank == 0 {
            let listener = if clients.is_empty() { listen(&master)? } else { Listener::default() };
            let mut gathering = Gathering::new(own, &mut clients, data);
            return gather(&mut gathering, listener, &key)
                .and_then(|()| hand_out(&mut gathering))
                .inspect_err(|error| gathering.fail(error));
        }
        let socket = match &mut to_server {
            Some(socket) => socket,
            none => none.insert(connect(&mut own, &master, &key)?),
        };
        socket.send(&encode(&Join { size, data: data.to_vec() }));
        own.await_gathered(socket, Some(0), |_| true)
            .map(|all| all.expect("the server's rank is known"))
            .inspect_err(|error| socket.send(&own.failure(error)))
    })
}

/// On all interfaces, since the name may mean another address to the others than it does here.
fn listen(master: &MasterAddress) -> Result<Listener> {
    let everywhere = || Ok(vec![IpAddr::from(Ipv4Addr::UNSPECIFIED), Ipv6Addr::UNSPECIFIED.into()]);
    let ips = if master.is_loopback() { master.resolve() } else { everywhere() }?;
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
        for (rank, stream) in listener.admit(key, 0, |_| true) {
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

/// Dials until rank 0 is there.
fn connect(
    own: &mut Participant<'_>,
    master: &MasterAddress,
    key: &JobKey,
) -> Result<FramedSocket> {
    let (rank, timeout) = (own.rank, own.deadline.timeout());
    let (start, mut progress) = (Instant::now(), String::new());
    let is_overdue = || start.elapsed() >= TIME_TO_APPEAR.min(timeout / 2);
    let unreachable = |progress: &str| {
        Error::blaming(
            ErrorKind::Unavailable,
            vec![0],
            format!("cannot reach rank 0 at {master} ({progress})"),
        )
    };
    let mut wait = |progress: &str| own.check_deadline(&[0], &format!(" at {master} ({progress})"));
    loop {
        match master.addresses() {
            Err(error) if is_overdue() => return Err(error),
            Err(error) => progress = error.to_string(),
            Ok(addresses) => {
                let mut dial = Dial::new(rank, 0, addresses);
                let has_failed = |dial: &Dial, how: fn(&ConnectError) -> bool| {
                    dial.connect_errors.iter().any(|(_, error)| how(error))
                };
                // A silent address must not keep the others from being tried again.
                let is_stale = |dial: &Dial| {
                    !dial.has_sent_hello()
                        && !dial.connect_errors.is_empty()
                        && dial.last_start.elapsed() > Duration::from_secs(2)
                };
                while !dial.is_exhausted() && !is_stale(&dial) {
                    if let Dialled::Connected(stream) = dial.advance(key) {
                        return Ok(FramedSocket::new(stream));
                    }
                    wait(&if dial.connect_errors.is_empty() && !progress.is_empty() {
                        progress.clone()
                    } else {
                        dial.account()
                    })?;
                    await_events(&mut dial.events().collect::<Vec<_>>(), Deadline::TICK);
                }
                progress = dial.account();
                if let Some(theirs) =
                    dial.connect_errors.iter().find_map(|(_, error)| error.other_protocol())
                {
                    return Err(other_protocol(theirs));
                }
                if has_failed(&dial, ConnectError::is_other_secret) {
                    let message = format!(
                        "rank 0 at {master} has another secret; give all ranks the same LEANCOMM_SECRET, and each job its own MASTER_PORT"
                    );
                    return Err(Error::blaming(ErrorKind::Mismatch, vec![rank], message));
                }
                let is_up = has_failed(&dial, |error| {
                    error.is(Errno::CONNREFUSED) || matches!(error, ConnectError::HandshakeError(_))
                });
                let has_no_route = dial
                    .connect_errors
                    .iter()
                    .all(|(_, error)| error.is(Errno::NETUNREACH) || error.is(Errno::ADDRNOTAVAIL));
                if has_no_route || !is_up && is_overdue() {
                    return Err(unreachable(&progress));
                }
            }
        }
        wait(&progress)?;
        std::thread::sleep((start.elapsed() / 10).min(Duration::from_millis(500)));
    }
}
