//! The rendezvous at which the ranks of one node swap the descriptors of their shared memory.
//!
//! It uses an abstract Unix socket, which has no file and no network port, and is named after the
//! user and the job. The first rank to bind the name is the server. Both sides ask the kernel which
//! user is at the other end. Afterwards the socket is gone, and no rank is special.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;

use super::gather::Gathering;
use super::protocol::RendezvousMessage::{Ack, Gathered, Join};
use super::protocol::{Extent, Incoming, Participant, RendezvousSocket};
use super::unix_socket::{CREDENTIALS_PER_PACKET, JoinInfo, PacketSocket};
use crate::bootstrap::errors::lost;
use crate::bootstrap::exchange::hex;
use crate::bootstrap::settings::{Settings, TransportChoice};
use crate::os::{Deadline, ParentOnly, await_events, peer_of};
use crate::transport::shm::{Credentials, SharedMemory};
use crate::transport::tcp::sign;
use crate::types::{Error, ErrorKind, Result, decode, encode};

type NodeGathering<'a> = Gathering<'a, PacketSocket>;

pub(in crate::bootstrap) struct NodeRendezvous<'a> {
    /// A text that only this job's ranks on this node have in common.
    pub job: &'a str,
    pub rank: usize,
    /// The world ranks that are to come, in ascending order.
    pub ranks: &'a [usize],
    pub secret: &'a str,
    pub settings: &'a Settings,
}

impl NodeRendezvous<'_> {
    pub fn run(&self) -> Result<SharedMemory> {
        SharedMemory::between_processes(self.rank, self.ranks, self.settings.staging_bytes, |own| {
            self.swap(own)
        })
    }

    /// Hands in this rank's credentials and returns every rank's.
    fn swap(&self, credentials: Credentials) -> Result<Vec<Credentials>> {
        let name = format!(
            "leancomm-{}-{}",
            geteuid().as_raw(),
            hex(&sign(self.job.as_bytes(), &[])[..16])
        );
        let failed =
            |errno| Error::io(&format!("meet the other ranks at the socket @{name}"), errno);
        let address = SocketAddrUnix::new_abstract_name(name.as_bytes()).map_err(failed)?;
        let Self { rank, ranks, secret, settings, .. } = *self;
        let info = JoinInfo { rank, wants_tcp: settings.transport == TransportChoice::Tcp, secret };
        let deadline = Deadline::new(settings.timeout);
        let mut own = Participant { rank, ranks, extent: Extent::Node, deadline };
        loop {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            // A forked child that kept the listener would keep its name from the job's next manager.
            let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)
                .map(ParentOnly::new)
                .map_err(failed)?;
            if net::bind(&socket, &address).is_ok() {
                net::listen(&socket, ranks.len() as i32).map_err(failed)?;
                return serve(own, &info, socket, credentials);
            }
            match net::connect(&socket, &address) {
                Ok(()) if !is_own_user(&socket) => return Err(failed(Errno::ACCESS)),
                Ok(()) => {
                    let mut socket = PacketSocket::new(socket);
                    let is_admitted = join(&mut own, &info, &mut socket, &credentials)
                        .inspect_err(|error| socket.send(&own.failure(error)))?;
                    if is_admitted {
                        return Ok(socket.credentials);
                    }
                }
                // The server is not listening yet, is busy, or has just left.
                Err(Errno::CONNREFUSED | Errno::AGAIN) => {}
                Err(errno) => return Err(failed(errno)),
            }
            own.check_deadline(&own.others(), "")?;
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// The client's side, which leaves all ranks' credentials in `socket`. Returns `false` if the server
/// has left without admitting this rank.
fn join(
    own: &mut Participant<'_>,
    info: &JoinInfo<'_>,
    socket: &mut PacketSocket,
    credentials: &Credentials,
) -> Result<bool> {
    let (size, others) = (own.ranks.len(), own.others());
    let message = encode(&Join { size, data: encode(info) });
    socket.send_with(&message, std::slice::from_ref(credentials), || {
        own.check_deadline(&others, "")
    })?;
    let gathered = own.await_gathered(socket, None, |socket| {
        socket.send(&encode(&Ack));
        socket.credentials.len() >= size
    })?;
    Ok(gathered.is_some())
}

fn is_own_user(socket: &OwnedFd) -> bool {
    peer_of(socket.as_raw_fd()).is_some_and(|peer| peer.uid == geteuid().as_raw())
}

/// The server's side. Returns every rank's credentials, in rank order.
fn serve(
    own: Participant<'_>,
    info: &JoinInfo<'_>,
    listener: ParentOnly<OwnedFd>,
    credentials: Credentials,
) -> Result<Vec<Credentials>> {
    let mut clients = BTreeMap::new();
    let mut gathering = Gathering::new(own, &mut clients, &[]);
    let gathered = gather(&mut gathering, info, &listener);
    if gathered.is_err() {
        // The connections in the backlog are to get the error too.
        let _ = accept(&mut gathering, &listener);
    }
    // Closed before any client is done, so that its next rendezvous cannot run into this one.
    drop(listener);
    gathered
        .and_then(|()| hand_out(&mut gathering, credentials))
        .inspect_err(|error| gathering.fail(error))
}

fn gather(
    gathering: &mut NodeGathering<'_>,
    info: &JoinInfo<'_>,
    listener: &OwnedFd,
) -> Result<()> {
    while !gathering.is_complete() {
        gathering.wait([PollFd::new(listener, PollFlags::IN)], "")?;
        accept(gathering, listener)?;
        for index in (0..gathering.unranked.len()).rev() {
            admit(gathering, info, index)?;
        }
        gathering.receive()?;
    }
    Ok(())
}

fn accept(gathering: &mut NodeGathering<'_>, listener: &OwnedFd) -> Result<()> {
    // In bounded batches, so that a flood of other users' connections cannot starve the clients.
    for _ in gathering.own.ranks {
        match net::accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
            Ok(socket) if is_own_user(&socket) => {
                gathering.unranked.push(PacketSocket::new(ParentOnly::new(socket)))
            }
            Ok(_) | Err(Errno::INTR | Errno::CONNABORTED) => {}
            Err(Errno::AGAIN) => break,
            Err(errno) => return Err(Error::io("let another rank in", errno)),
        }
    }
    Ok(())
}

/// Once the connection `unranked[index]` has sent a message, makes it a client or drops it.
fn admit(gathering: &mut NodeGathering<'_>, ours: &JoinInfo<'_>, index: usize) -> Result<()> {
    let socket = &mut gathering.unranked[index];
    let (size, data) = match socket.receive()? {
        Incoming::NothingYet => return Ok(()),
        Incoming::Message(Join { size, data }) => (size, data),
        Incoming::Message(_) | Incoming::Closed => (0, Vec::new()),
    };
    match decode::<JoinInfo<'_>>(&data).filter(|_| socket.credentials.len() == 1) {
        None => {}
        Some(theirs) if theirs.secret != ours.secret => {
            let message = "a job with another secret is starting at this address; give all ranks the same \
                           LEANCOMM_SECRET, and each job its own MASTER_PORT";
            socket.send(&gathering.own.failure(&Error::new(ErrorKind::Mismatch, message)));
        }
        Some(JoinInfo { rank, wants_tcp, .. }) => {
            gathering.add(rank, size, Vec::new())?;
            if wants_tcp != ours.wants_tcp {
                let message = format!(
                    "LEANCOMM_TRANSPORT is tcp on only one of the ranks {} and {rank}; set it on all",
                    ours.rank
                );
                let culprit = if wants_tcp { rank } else { ours.rank };
                return Err(Error::blaming(ErrorKind::Mismatch, vec![culprit], message));
            }
            gathering.clients.insert(rank, gathering.unranked.swap_remove(index));
            return Ok(());
        }
    }
    gathering.unranked.swap_remove(index);
    Ok(())
}

/// Serves one client and one packet at a time, which keeps few descriptors in flight.
fn hand_out(
    gathering: &mut NodeGathering<'_>,
    credentials: Credentials,
) -> Result<Vec<Credentials>> {
    let Gathering { own, clients, .. } = gathering;
    let mut all: Vec<_> =
        clients.values_mut().filter_map(|client| client.credentials.pop()).collect();
    all.insert(clients.range(..own.rank).count(), credentials);
    let message = encode(&Gathered(Vec::new()));
    for (&rank, client) in &mut **clients {
        for batch in all.chunks(CREDENTIALS_PER_PACKET) {
            client.send_with(&message, batch, || own.check_deadline(&[rank], ""))?;
            loop {
                await_events(client.readable().as_mut_slice(), Deadline::TICK);
                match client.receive()? {
                    Incoming::Message(Ack) => break,
                    Incoming::Message(_) | Incoming::Closed => return Err(lost(rank)),
                    Incoming::NothingYet => own.check_deadline(&[rank], "")?,
                }
            }
        }
    }
    Ok(all)
}
