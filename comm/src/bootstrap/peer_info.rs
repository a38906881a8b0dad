//! The two allgathers by which the ranks of a job that may span hosts find each other.
//!
//! In the first round each rank sends its `HostInfo`, which names a probe socket: an abstract Unix
//! socket, which only its own host can reach. Ranks that reach each other's probe sockets form a node,
//! and pass the descriptors of their shared memory at a rendezvous. The ranks listen on the network
//! only if there are several nodes or TCP is forced. In the second round each sends its `AddressInfo`.

use std::cell::Cell;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::exchange::{Exchange, PEER_INFO_BYTES, hex};
use super::job::{Job, LocalRanks};
use super::listening::listen_for_peers;
use super::notice::LauncherNotices;
use super::rendezvous::NodeRendezvous;
use super::settings::{Settings, TransportChoice};
use crate::control::new_endpoint;
use crate::op::disagreement;
use crate::os::{ParentOnly, random, warn};
use crate::transport::ProgressThread;
use crate::transport::shm::SharedMemory;
use crate::transport::tcp::{Interfaces, Listener, MAX_CONNECTIONS, Network, Peer, Striping, sign};
use crate::types::{
    Error, ErrorKind, MAX_LOCAL_RANKS, MAX_RANKS, PROTOCOL, Ranks, RemoteError, Result, decode,
    encode, other_protocol,
};

/// In every version, peer info starts with this and `PROTOCOL` as a little-endian `u32`.
const MAGIC: &[u8; 8] = b"leancard";

/// Replaces both for a rank that has failed before the first round. Its error follows.
const FAILURE_MAGIC: &[u8; 8] = b"leanfail";

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
struct HostInfo {
    /// The job key is derived from rank 0's nonce and `LEANCOMM_SECRET`.
    nonce: [u8; 32],
    /// Shows that the rank has the same `LEANCOMM_SECRET`.
    proof: [u8; 32],
    /// Of the boot id and the user. Ranks that differ in it are on different nodes, and are not probed.
    host_hash: [u8; 32],
    forces_tcp: bool,
    staging_cap: usize,
    connections: usize,
    /// Of the program's name and its arguments.
    command_hash: [u8; 32],
}

impl HostInfo {
    fn own(settings: &Settings) -> Result<Self> {
        let nonce = random()?;
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let place = format!("{:?} {:?}", rustix::process::geteuid(), settings.pretended_host);
        let (proof, host_hash) = (
            sign(settings.secret.as_bytes(), &[b"proof", &nonce]),
            sign(&boot, &[place.as_bytes()]),
        );
        let mut arguments = std::env::args_os();
        let name = PathBuf::from(arguments.next().unwrap_or_default());
        let command = format!("{:?} {:?}", name.file_name(), arguments.collect::<Vec<_>>());
        Ok(Self {
            command_hash: sign(settings.secret.as_bytes(), &[b"command", command.as_bytes()]),
            nonce,
            proof,
            host_hash,
            forces_tcp: settings.transport == TransportChoice::Tcp,
            staging_cap: settings.staging_bytes,
            connections: settings.connections,
        })
    }

    /// Binds this rank's own probe socket, or connects to another rank's.
    fn probe_socket(&self, is_own: bool) -> rustix::io::Result<ParentOnly<OwnedFd>> {
        let name = format!("leancomm-{}", hex(&sign(&self.nonce, &[b"beacon"])[..16]));
        let address = SocketAddrUnix::new_abstract_name(name.as_bytes())?;
        let socket =
            net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        if is_own { net::bind(&socket, &address) } else { net::connect(&socket, &address) }
            .map(|()| ParentOnly::new(socket))
    }
}

/// A rank's addresses, or why it has failed.
type AddressInfo = Result<Peer, RemoteError>;

/// What the way in which the ranks have met says about the job.
#[derive(Default)]
pub(super) struct Meeting {
    /// Where this host has met rank 0 or, for rank 0, another host. It is set in the first round.
    pub route: Cell<Option<IpAddr>>,
    /// Ranks of another job could have joined, if that has the same port and secret.
    pub is_anonymous: bool,
}

/// Has room for 236 bytes of text. It names no ranks, since its receivers blame its sender.
fn short_report(error: &Error) -> RemoteError {
    RemoteError::verbatim(&error.clone().with_ranks([])).within(PEER_INFO_BYTES - 15)
}

fn padded(parts: &[&[u8]]) -> Vec<u8> {
    let mut info = parts.concat();
    assert!(info.len() <= PEER_INFO_BYTES);
    info.resize(PEER_INFO_BYTES, 0);
    info
}

/// One allgather: every rank's peer info, in rank order.
fn round<T: Serialize + DeserializeOwned>(exchange: &mut Exchange<'_>, own: &T) -> Result<Vec<T>> {
    let all = exchange(&padded(&[MAGIC, &PROTOCOL.to_le_bytes(), &encode(own)]))?;
    if !all.len().is_multiple_of(PEER_INFO_BYTES)
        || !(1..=MAX_RANKS).contains(&(all.len() / PEER_INFO_BYTES))
    {
        return Err(Error::invalid(format!(
            "the exchange has returned {} bytes, and not the {PEER_INFO_BYTES} bytes of each of 1 to {MAX_RANKS} ranks",
            all.len()
        )));
    }
    all.chunks(PEER_INFO_BYTES).enumerate().map(|(rank, info)| parse(rank, info)).collect()
}

fn parse<T: DeserializeOwned>(rank: usize, info: &[u8]) -> Result<T> {
    if let Some(report) = info.strip_prefix(FAILURE_MAGIC).and_then(decode::<RemoteError>) {
        return Err(report.to_error().within(format_args!("on rank {rank}")).with_ranks([rank]));
    }
    let parts = info.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk);
    if let Some(theirs) = parts.map(|(version, _)| u32::from_le_bytes(*version))
        && theirs != PROTOCOL
    {
        return Err(other_protocol(theirs).with_remark(format_args!(" (rank {rank} differs)")));
    }
    parts.and_then(|(_, body)| decode(body)).ok_or_else(|| {
        let message = format!(
            "what has come from rank {rank} is not leancomm's; all ranks must start it at the same point"
        );
        Error::blaming(ErrorKind::Mismatch, vec![rank], message)
    })
}

/// Takes part in the first round only to send this rank's error, so that no rank waits for it.
pub(crate) fn send_failure(exchange: &mut Exchange<'_>, error: &Error) {
    let _ = exchange(&padded(&[FAILURE_MAGIC, &encode(&short_report(error))]));
}

/// Connects the ranks that take part in `exchange`. The `stated` rank and size must be the exchange's.
pub(super) fn join(
    mut exchange: Exchange<'_>,
    stated: (Option<usize>, Option<usize>),
    meeting: &Meeting,
    settings: &Settings,
) -> Result<Job> {
    let bind = |own: HostInfo| {
        Ok((own.probe_socket(true).map_err(|errno| Error::io("create a Unix socket", errno))?, own))
    };
    let (_probe_socket, own) = HostInfo::own(settings)
        .and_then(bind)
        .inspect_err(|error| send_failure(&mut exchange, error))?;
    let all = round(&mut exchange, &own)?;
    let (rank, size) = (check_host_infos(&own, &all, stated, settings)?, all.len());
    let key = sign(settings.secret.as_bytes(), &[b"key", &all[0].nonce]);

    if meeting.is_anonymous {
        warn_of_other_commands(rank, &all);
    }

    let setup = NodeSetup::new(rank, &all, &key, meeting.route.get(), settings);
    let address_info: AddressInfo = match &setup {
        Ok(NodeSetup { peer, .. }) => Ok(peer.clone()),
        Err(error) => Err(short_report(error)),
    };
    let peers = round(&mut exchange, &address_info);
    drop(exchange);
    let NodeSetup { host, local_peers, listening, .. } = setup?;
    let peers = all_peers(peers?, size)?;

    let local_rank = local_peers.partition_point(|&other| other < rank);
    let local = LocalRanks { rank: local_rank, size: local_peers.len(), device: local_rank };
    let staging_cap = all.iter().map(|other| other.staging_cap).min().unwrap_or(0);
    let striping = Striping {
        connections: all
            .iter()
            .map(|other| other.connections)
            .fold(1, usize::max)
            .min(MAX_CONNECTIONS),
        is_over_interfaces: settings.interfaces.allowed.selects(),
    };
    let network = listening
        .is_some()
        .then(|| Network::new(peers, own.forces_tcp, key, staging_cap, striping))
        .transpose()?;
    let endpoint = new_endpoint(host, network);
    let service = listening
        .map(|(listener, interfaces)| ProgressThread::start(&endpoint, listener, interfaces))
        .transpose()?;
    Ok(Job {
        rank,
        ranks: (0..size).collect(),
        local,
        endpoint,
        notices: LauncherNotices::default(),
        _service: service,
    })
}

/// Rank 0 warns, and the first rank that differs from it.
fn warn_of_other_commands(rank: usize, all: &[HostInfo]) {
    let others: Vec<_> =
        (0..all.len()).filter(|&other| all[other].command_hash != all[0].command_hash).collect();
    if others.first().is_some_and(|&first| rank == 0 || rank == first) {
        warn(&format!(
            "rank 0 and {} run different programs or arguments, and so may be of different jobs; give \
             each job its own TORCHELASTIC_RUN_ID, which also ends this warning",
            Ranks(&others)
        ));
    }
}

/// Checks that the ranks agree on the secret and the transport. Returns this rank's number.
fn check_host_infos(
    own: &HostInfo,
    all: &[HostInfo],
    (rank, size): (Option<usize>, Option<usize>),
    settings: &Settings,
) -> Result<usize> {
    let mut matches = (0..all.len()).filter(|&rank| all[rank] == *own);
    let (Some(found), None) = (matches.next(), matches.next()) else {
        return Err(Error::invalid(
            "the exchange has not returned this rank's own bytes exactly once",
        ));
    };
    if rank.is_some_and(|rank| rank != found) || size.is_some_and(|size| size != all.len()) {
        return Err(Error::invalid(format!(
            "the exchange makes this rank {found} of {}, which is not what was set",
            all.len()
        )));
    }
    let differs = |&rank: &usize| {
        all[rank].proof != sign(settings.secret.as_bytes(), &[b"proof", &all[rank].nonce])
    };
    let outsiders: Vec<_> = (0..all.len()).filter(differs).collect();
    if !outsiders.is_empty() {
        let message = format!(
            "this rank's secret is not that of {}; give all ranks the same LEANCOMM_SECRET",
            Ranks(&outsiders)
        );
        // The minority is blamed. In a tie, rank 0's secret counts as right.
        let is_minority = (2 * outsiders.len(), outsiders[0] == 0) > (all.len(), false);
        let culprits = if is_minority {
            (0..all.len()).filter(|rank| !differs(rank)).collect()
        } else {
            outsiders
        };
        return Err(Error::blaming(ErrorKind::Mismatch, culprits, message));
    }
    if all.iter().any(|other| other.forces_tcp != own.forces_tcp) {
        let setting = |rank: usize| {
            format!(
                "LEANCOMM_TRANSPORT is {}",
                if all[rank].forces_tcp { "tcp" } else { "not tcp" }
            )
        };
        return Err(disagreement(all.iter().map(|other| other.forces_tcp).enumerate(), setting));
    }
    Ok(found)
}

fn all_peers(address_info: Vec<AddressInfo>, size: usize) -> Result<Vec<Peer>> {
    let failed: Vec<_> =
        (0..address_info.len()).filter(|&rank| address_info[rank].is_err()).collect();
    let peers: Result<Vec<_>, RemoteError> = address_info.into_iter().collect();
    let peers = peers.map_err(|report| {
        report.to_error().within(format_args!("on {}", Ranks(&failed))).with_ranks(failed.clone())
    })?;
    if peers.len() != size
        || peers
            .iter()
            .any(|peer| peers.get(peer.host).is_none_or(|lowest| lowest.host != peer.host))
    {
        return Err(Error::new(
            ErrorKind::Mismatch,
            "the ranks disagree on who shares a host; one may have died during start-up",
        ));
    }
    Ok(peers)
}

/// What a rank sets up between the two rounds.
struct NodeSetup {
    /// The ranks of this node, this rank included.
    local_peers: Vec<usize>,
    host: SharedMemory,
    listening: Option<(Listener, Interfaces)>,
    peer: Peer,
}

impl NodeSetup {
    fn new(
        rank: usize,
        all: &[HostInfo],
        key: &[u8; 32],
        route: Option<IpAddr>,
        settings: &Settings,
    ) -> Result<Self> {
        let mut local_peers = Vec::new();
        for other in (0..all.len()).filter(|&other| all[other].host_hash == all[rank].host_hash) {
            match all[other].probe_socket(false) {
                Ok(_) => local_peers.push(other),
                Err(rustix::io::Errno::CONNREFUSED) => {}
                Err(errno) => {
                    return Err(Error::io("look for the other ranks on this host", errno));
                }
            }
        }
        let is_one_host = local_peers.len() == all.len();
        if local_peers.len() > MAX_LOCAL_RANKS {
            return Err(Error::invalid(format!(
                "a job has 1 to {MAX_LOCAL_RANKS} ranks on a host, not {}",
                local_peers.len()
            )));
        }
        if settings.transport == TransportChoice::Shm && !is_one_host {
            let message = format!(
                "LEANCOMM_TRANSPORT is shm, but rank {rank} shares memory only with {}",
                Ranks(&local_peers)
            );
            return Err(Error::new(ErrorKind::Unavailable, message));
        }

        let host = if local_peers.len() == 1 || all[rank].forces_tcp {
            SharedMemory::alone(rank, settings.staging_bytes)?
        } else {
            let job = hex(&sign(key, &[b"rendezvous", &local_peers[0].to_le_bytes()]));
            NodeRendezvous { job: &job, rank, ranks: &local_peers, secret: "", settings }.run()?
        };
        let (mut listening, mut peer) =
            (None, Peer { host: local_peers[0], addresses: Vec::new(), preferred: 0 });
        if !is_one_host || all[rank].forces_tcp && all.len() > 1 {
            let interfaces = Interfaces::list()?;
            let offered = interfaces.to_offer(&settings.interfaces, route, is_one_host)?;
            let listener = listen_for_peers(&mut peer, offered, settings)?;
            listening = Some((listener, interfaces));
        }
        Ok(Self { local_peers, host, listening, peer })
    }
}

#[test]
fn peer_info_survives_the_trip_and_any_damage() {
    let peer = |host, text: &str| {
        let addresses = vec![text.parse().unwrap(); crate::transport::tcp::MAX_ADDRESSES];
        Peer { host, preferred: addresses.len(), addresses }
    };
    let mut samples = Vec::new();
    let cases: [AddressInfo; _] = [
        Ok(peer(0, "10.0.0.1:5")),
        Ok(peer(MAX_RANKS - 1, "[fd00::1]:65535")),
        Err(short_report(&Error::invalid("long ".repeat(99)))),
    ];
    for own in cases {
        let mut echo: Exchange<'_> = Box::new(|own| {
            samples.push(own.to_vec());
            Ok(own.to_vec())
        });
        assert_eq!(round(&mut echo, &own).unwrap(), [own]);
    }
    let parse = |bytes: &[u8]| {
        let _ = parse::<HostInfo>(0, bytes);
        let mut replay: Exchange<'_> = Box::new(|_| Ok(bytes.to_vec()));
        round(&mut replay, &Ok(peer(0, "10.0.0.1:5"))).map(|all| all_peers(all, 1)).is_ok()
    };
    assert!(crate::types::fuzz(&samples, parse) > 5000);
}
