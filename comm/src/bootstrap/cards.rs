//! What the ranks of a job that may span hosts tell each other, in two rounds.
//!
//! In the first, each rank introduces itself, and names a *beacon*: an abstract socket that only
//! its own host can reach. Those that reach each other's hold a meeting, at which they pass
//! descriptors and so prove that they share memory. Only if that leaves anyone out do the ranks
//! listen on the network. In the second round they say where, or why they cannot.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::exchange::{CARD_BYTES, Exchange, hex};
use super::meeting::Meeting;
use super::notice::Notices;
use super::settings::Transport;
use super::{Job, Neighbourhood, Settings};
use crate::control::new_link;
use crate::op::disagreement;
use crate::os::random;
use crate::transport::Service;
use crate::transport::shm::Host;
use crate::transport::tcp::{Door, Interfaces, MAX_ADDRESSES, Network, Peer, sign};
use crate::types::{
    Error, ErrorKind, MAX_LOCAL_RANKS, MAX_RANKS, PROTOCOL, Ranks, Reader, Result, Writer,
    other_protocol,
};

/// Starts every card of every version.
const MAGIC: &[u8; 8] = b"leancard";

/// In its place, from a rank that cannot even introduce itself. Its reason follows.
const REGRETS: &[u8; 8] = b"leanfail";

#[derive(Debug, PartialEq, Eq)]
struct Introduction {
    /// Rank 0's is the job's secret, where the exchange is private.
    nonce: [u8; 32],
    /// Shows that the rank has the same `LEANCOMM_SECRET`.
    proof: [u8; 32],
    /// Ranks that differ in it are certainly apart, which saves trying their beacons.
    hint: [u8; 32],
    keeps_apart: bool,
    staging_cap: usize,
}

impl Introduction {
    fn own(settings: &Settings) -> Result<Self> {
        let nonce = random()?;
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let place = format!("{:?} {:?}", rustix::process::geteuid(), settings.pretended_host);
        let (proof, hint) = (
            sign(settings.secret.as_bytes(), &[b"proof", &nonce]),
            sign(&boot, &[place.as_bytes()]),
        );
        Ok(Self {
            nonce,
            proof,
            hint,
            keeps_apart: settings.transport == Transport::Tcp,
            staging_cap: settings.staging_bytes,
        })
    }

    fn write(&self, writer: Writer) -> Writer {
        writer
            .raw(&self.nonce)
            .raw(&self.proof)
            .raw(&self.hint)
            .byte(self.keeps_apart.into())
            .word(self.staging_cap as u64)
    }

    fn read(reader: &mut Reader<'_>) -> Option<Self> {
        Some(Self {
            nonce: reader.array()?,
            proof: reader.array()?,
            hint: reader.array()?,
            keeps_apart: reader.byte()? != 0,
            staging_cap: reader.word()? as usize,
        })
    }

    /// Lights this rank's beacon, or looks for another's.
    fn beacon(&self, is_own: bool) -> rustix::io::Result<OwnedFd> {
        let name = format!("leancomm-{}", hex(&sign(&self.nonce, &[b"beacon"])[..16]));
        let address = SocketAddrUnix::new_abstract_name(name.as_bytes())?;
        let socket =
            net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        if is_own { net::bind(&socket, &address) } else { net::connect(&socket, &address) }
            .map(|()| socket)
    }
}

/// Where a rank is, or why it has failed.
type Whereabouts = Result<Peer, (ErrorKind, String)>;

fn write_whereabouts(whereabouts: Result<&Peer, &Error>, writer: Writer) -> Writer {
    match whereabouts {
        Err(error) => writer.byte(error.kind().code()).text(&error.to_string(), CARD_BYTES - 20),
        Ok(Peer { host, addresses }) => {
            writer.byte(0).small(*host).list(addresses.iter(), |writer, address| {
                let ip = match address.ip() {
                    IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                    IpAddr::V6(ip) => ip,
                };
                writer.raw(&ip.octets()).small(address.port().into())
            })
        }
    }
}

fn read_whereabouts(reader: &mut Reader<'_>) -> Option<Whereabouts> {
    if let code @ 1.. = reader.byte()? {
        return Some(Err((ErrorKind::from_code(code)?, reader.text()?)));
    }
    let host = reader.small()?;
    let address = |reader: &mut Reader<'_>| {
        Some(SocketAddr::new(
            IpAddr::from(reader.array::<16>()?).to_canonical(),
            reader.small()?.try_into().ok()?,
        ))
    };
    Some(Ok(Peer { host, addresses: reader.list(address)? }))
}

/// One round: every rank's card, in rank order.
fn round<T>(
    exchange: &mut Exchange<'_>,
    write: impl FnOnce(Writer) -> Writer,
    read: impl Fn(&mut Reader<'_>) -> Option<T>,
) -> Result<Vec<T>> {
    let mut own = write(Writer::default().raw(MAGIC).small(PROTOCOL as usize)).0;
    assert!(own.len() <= CARD_BYTES);
    own.resize(CARD_BYTES, 0);
    let all = exchange(&own)?;
    if !all.len().is_multiple_of(CARD_BYTES) || !(1..=MAX_RANKS).contains(&(all.len() / CARD_BYTES))
    {
        return Err(Error::invalid(format!(
            "the exchange has returned {} bytes, and not the {CARD_BYTES} bytes of each of 1 to {MAX_RANKS} ranks",
            all.len()
        )));
    }
    let card = |(rank, card): (usize, &[u8])| {
        if let Some(Some(Err((kind, text)))) =
            card.strip_prefix(REGRETS).map(|rest| read_whereabouts(&mut Reader(rest)))
        {
            return Err(Error::blaming(kind, vec![rank], format!("on rank {rank}: {text}")));
        }
        let reader = &mut Reader(card);
        match reader.array().filter(|magic| magic == MAGIC).and_then(|_| reader.small()) {
            Some(theirs) if theirs != PROTOCOL as usize => Err(other_protocol(theirs as u32).with_remark(format_args!(" (rank {rank} differs)"))),
            version => version.and_then(|_| read(reader)).ok_or_else(|| {
                Error::blaming(ErrorKind::Mismatch, vec![rank], format!("what has come from rank {rank} is not leancomm's; all ranks must start it at the same point"))
            }),
        }
    };
    all.chunks(CARD_BYTES).enumerate().map(card).collect()
}

/// Takes part in the first round only to say why this rank cannot go on, so that none waits for it.
pub(crate) fn send_regrets(exchange: &mut Exchange<'_>, error: &Error) {
    let mut card = write_whereabouts(Err(error), Writer::default().raw(REGRETS)).0;
    card.resize(CARD_BYTES, 0);
    let _ = exchange(&card);
}

/// Links the ranks that take part in `exchange`. The `stated` rank and size must be the exchange's.
pub(super) fn swap(
    mut exchange: Exchange<'_>,
    stated: (Option<usize>, Option<usize>),
    settings: &Settings,
) -> Result<Job> {
    let lit = |own: Introduction| {
        Ok((own.beacon(true).map_err(|errno| Error::io("create a Unix socket", errno))?, own))
    };
    let (_beacon, own) = Introduction::own(settings)
        .and_then(lit)
        .inspect_err(|error| send_regrets(&mut exchange, error))?;
    let all = round(&mut exchange, |writer| own.write(writer), Introduction::read)?;
    let (rank, size) = (check(&own, &all, stated, settings)?, all.len());
    let key = sign(settings.secret.as_bytes(), &[b"key", &all[0].nonce]);

    let prepared = Prepared::new(rank, &all, &key, settings);
    let whereabouts = prepared.as_ref().map(|prepared| &prepared.peer);
    let peers =
        round(&mut exchange, |writer| write_whereabouts(whereabouts, writer), read_whereabouts);
    drop(exchange);
    let Prepared { host, neighbours, listening, .. } = prepared?;
    let peers = all_peers(peers?, size)?;

    let local_rank = neighbours.partition_point(|&other| other < rank);
    let local = Neighbourhood { rank: local_rank, size: neighbours.len(), device: local_rank };
    let staging_cap = all.iter().map(|other| other.staging_cap).min().unwrap_or(0);
    let network = listening
        .is_some()
        .then(|| Network::new(peers, own.keeps_apart, key, staging_cap))
        .transpose()?;
    let link = new_link(host, network);
    let service =
        listening.map(|(door, interfaces)| Service::start(&link, door, interfaces)).transpose()?;
    Ok(Job {
        rank,
        ranks: (0..size).collect(),
        local,
        link,
        notices: Notices::default(),
        _service: service,
    })
}

/// Returns this rank's number.
fn check(
    own: &Introduction,
    all: &[Introduction],
    (rank, size): (Option<usize>, Option<usize>),
    settings: &Settings,
) -> Result<usize> {
    let mut places = (0..all.len()).filter(|&rank| all[rank] == *own);
    let (Some(found), None) = (places.next(), places.next()) else {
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
    let strangers: Vec<_> = (0..all.len()).filter(differs).collect();
    if !strangers.is_empty() {
        let message = format!(
            "this rank's secret is not that of {}; give all ranks the same LEANCOMM_SECRET",
            Ranks(&strangers)
        );
        // With half of the ranks on each side, rank 0's is right.
        let is_odd_one = (2 * strangers.len(), strangers[0] == 0) > (all.len(), false);
        let culprits = if is_odd_one {
            (0..all.len()).filter(|rank| !differs(rank)).collect()
        } else {
            strangers
        };
        return Err(Error::blaming(ErrorKind::Mismatch, culprits, message));
    }
    if all.iter().any(|other| other.keeps_apart != own.keeps_apart) {
        let setting = |rank: usize| {
            format!(
                "LEANCOMM_TRANSPORT is {}",
                if all[rank].keeps_apart { "tcp" } else { "not tcp" }
            )
        };
        return Err(disagreement(all.iter().map(|other| other.keeps_apart).enumerate(), setting));
    }
    Ok(found)
}

fn all_peers(whereabouts: Vec<Whereabouts>, size: usize) -> Result<Vec<Peer>> {
    let failed: Vec<_> =
        (0..whereabouts.len()).filter(|&rank| whereabouts[rank].is_err()).collect();
    let peers: Result<Vec<_>, _> = whereabouts.into_iter().collect();
    let peers = peers.map_err(|(kind, text)| {
        Error::blaming(kind, failed.clone(), format!("on {}: {text}", Ranks(&failed)))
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

/// What a rank does between the two rounds.
struct Prepared {
    /// The ranks on this host.
    neighbours: Vec<usize>,
    host: Host,
    listening: Option<(Door, Interfaces)>,
    peer: Peer,
}

impl Prepared {
    fn new(rank: usize, all: &[Introduction], key: &[u8; 32], settings: &Settings) -> Result<Self> {
        let mut neighbours = Vec::new();
        for other in (0..all.len()).filter(|&other| all[other].hint == all[rank].hint) {
            match all[other].beacon(false) {
                Ok(_) => neighbours.push(other),
                Err(rustix::io::Errno::CONNREFUSED) => {}
                Err(errno) => {
                    return Err(Error::io("look for the other ranks on this host", errno));
                }
            }
        }
        let is_one_host = neighbours.len() == all.len();
        if neighbours.len() > MAX_LOCAL_RANKS {
            return Err(Error::invalid(format!(
                "a job has 1 to {MAX_LOCAL_RANKS} ranks on a host, not {}",
                neighbours.len()
            )));
        }
        if settings.transport == Transport::Shm && !is_one_host {
            let message = format!(
                "LEANCOMM_TRANSPORT is shm, but rank {rank} shares memory only with {}",
                Ranks(&neighbours)
            );
            return Err(Error::new(ErrorKind::Unavailable, message));
        }

        let host = if neighbours.len() == 1 || all[rank].keeps_apart {
            Host::alone(rank, settings.staging_bytes)?
        } else {
            let job = hex(&sign(key, &[b"meeting", &neighbours[0].to_le_bytes()]));
            Meeting { job: &job, rank, ranks: &neighbours, secret: "", settings }.attend()?
        };
        let (mut listening, mut peer) = (None, Peer { host: neighbours[0], addresses: Vec::new() });
        if !is_one_host || all[rank].keeps_apart && all.len() > 1 {
            let (mut door, interfaces, mut refusal) = (Door::default(), Interfaces::list()?, None);
            // An IPv6 address that is still being checked for duplicates cannot be bound.
            let listen = |ip| {
                door.listen(SocketAddr::new(ip, 0))
                    .map_err(|cause| refusal = Some(Error::io(&format!("listen at {ip}"), cause)))
                    .ok()
            };
            peer.addresses = interfaces
                .to_offer(&settings.interfaces, is_one_host)?
                .into_iter()
                .filter_map(listen)
                .take(MAX_ADDRESSES)
                .collect();
            refusal.filter(|_| peer.addresses.is_empty()).map_or(Ok(()), Err)?;
            listening = Some((door, interfaces));
        }
        Ok(Self { neighbours, host, listening, peer })
    }
}

#[test]
fn cards_survive_the_trip_and_any_damage() {
    let peer = Peer {
        host: 0,
        addresses: [["10.0.0.1:5", "[fd00::1]:65535"]; 4]
            .as_flattened()
            .iter()
            .map(|text| text.parse().unwrap())
            .collect(),
    };
    let (error, mut samples) = (Error::invalid("long ".repeat(99)), Vec::new());
    for whereabouts in [Ok(&peer), Err(&error)] {
        let mut echo: Exchange<'_> = Box::new(|own| {
            samples.push(own.to_vec());
            Ok(own.to_vec())
        });
        let read =
            round(&mut echo, |writer| write_whereabouts(whereabouts, writer), read_whereabouts)
                .unwrap()
                .remove(0);
        assert_eq!(
            read.ok().map(|read| read.addresses),
            whereabouts.ok().map(|peer| peer.addresses.clone())
        );
    }
    let parse = |bytes: &[u8]| {
        let mut replay: Exchange<'_> = Box::new(|_| Ok(bytes.to_vec()));
        let introduced = round(&mut replay, |writer| writer, Introduction::read).is_ok();
        round(&mut replay, |writer| writer, read_whereabouts).map(|all| all_peers(all, 1)).is_ok()
            && introduced
    };
    assert!(crate::types::fuzz(&samples, parse) > 5000);
}
