//! The listener, which admits the peers that prove that they belong to the job.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};

use super::handshake::{
    HELLO_BYTES, HandshakeError, HandshakeReply, Hello, JobKey, REPLY_BYTES, check_greeting,
};
use crate::os::{ParentOnly, random};

/// Beyond this many, the oldest pending connection is dropped. A real rank then dials again.
const MOST_PENDING: usize = 64;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Listener {
    sockets: Vec<ParentOnly<TcpListener>>,
    /// The pending connections, which have been sent a challenge, oldest first.
    pending: VecDeque<PendingConnection>,
    /// The last peer that looked like a rank and was rejected, for an error message.
    pub rejected: Option<String>,
    /// Why no connection could be accepted at the last try.
    pub accept_error: Option<io::Error>,
}

struct PendingConnection {
    stream: ParentOnly<TcpStream>,
    challenge: Vec<u8>,
    hello: Vec<u8>,
    since: Instant,
}

pub(super) fn new_socket(address: SocketAddr) -> io::Result<std::os::fd::OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    Ok(net::socket_with(
        family,
        SocketType::STREAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?)
}

/// Reads towards `wanted` bytes. An end of the stream is an error.
pub(super) fn read_more(
    mut stream: &TcpStream,
    bytes: &mut Vec<u8>,
    wanted: usize,
) -> io::Result<()> {
    match (&mut stream).take((wanted - bytes.len()) as u64).read_to_end(bytes) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
        Ok(_) if bytes.len() < wanted => Err(io::ErrorKind::UnexpectedEof.into()),
        other => other.map(drop),
    }
}

/// A handshake's few bytes always fit in a new socket.
pub(super) fn send_all_now(stream: &TcpStream, bytes: &[u8]) -> io::Result<()> {
    Ok(net::send(stream, bytes, SendFlags::NOSIGNAL).map(drop)?)
}

impl Listener {
    /// Also listens at `address`. Returns it with the port that it has got.
    pub fn listen(&mut self, address: SocketAddr) -> io::Result<SocketAddr> {
        let socket = new_socket(address)?;
        if address.port() != 0 {
            // So that the last job's closed connections do not keep the port.
            sockopt::set_socket_reuseaddr(&socket, true)?;
        }
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, true)?;
        }
        net::bind(&socket, &address)?;
        net::listen(&socket, 4096)?;
        let socket = TcpListener::from(socket);
        let bound = socket.local_addr()?;
        self.sockets.push(ParentOnly::new(socket));
        Ok(bound)
    }

    /// Also listens at `ip`, on the first of `ports` that is free.
    pub fn listen_at_any(
        &mut self,
        ip: IpAddr,
        ports: impl Iterator<Item = u16>,
    ) -> io::Result<SocketAddr> {
        ports
            .map(|port| self.listen(SocketAddr::new(ip, port)))
            .find(|bound| {
                !bound.as_ref().is_err_and(|cause| cause.kind() == io::ErrorKind::AddrInUse)
            })
            .unwrap_or(Err(io::ErrorKind::AddrInUse.into()))
    }

    /// What to wait for before the next `admit`.
    pub fn events(&self) -> impl Iterator<Item = PollFd<'_>> {
        let sockets = self.sockets.iter().filter(|_| self.accept_error.is_none());
        let sockets = sockets.map(|socket| PollFd::new(socket, PollFlags::IN));
        sockets
            .chain(self.pending.iter().map(|pending| PollFd::new(&pending.stream, PollFlags::IN)))
    }

    /// Advances all handshakes. Returns the peers that have proved their rank and are `wanted`.
    pub fn admit(
        &mut self,
        job_key: &JobKey,
        own_rank: usize,
        mut wanted: impl FnMut(Hello) -> bool,
    ) -> Vec<(Hello, ParentOnly<TcpStream>)> {
        let mut admitted = Vec::new();
        for mut pending in std::mem::take(&mut self.pending) {
            let is_there = read_more(&pending.stream, &mut pending.hello, HELLO_BYTES).is_ok();
            let compared = match check_greeting(&pending.hello) {
                Ok(()) if pending.hello.len() == HELLO_BYTES => {
                    job_key.check_hello(&pending.challenge, &pending.hello)
                }
                Ok(()) if is_there && pending.since.elapsed() < HANDSHAKE_TIMEOUT => {
                    self.pending.push_back(pending);
                    continue;
                }
                other => other.and(Err(HandshakeError::Junk)),
            };
            match compared {
                Ok(hello) => {
                    let reply = match hello.to == own_rank {
                        true if wanted(hello) => HandshakeReply::Accepted,
                        true => HandshakeReply::Duplicate,
                        false => HandshakeReply::WrongRank,
                    };
                    let _ = send_all_now(&pending.stream, &job_key.reply(&pending.hello, reply));
                    admitted.extend(
                        (reply == HandshakeReply::Accepted).then_some((hello, pending.stream)),
                    );
                }
                Err(HandshakeError::Junk) => {}
                Err(handshake_error) => {
                    let _ = send_all_now(&pending.stream, &[0; REPLY_BYTES]);
                    let address =
                        pending.stream.peer_addr().map(|address| format!(" at {}", address.ip()));
                    self.rejected =
                        Some(format!("{handshake_error}{}", address.unwrap_or_default()));
                }
            }
        }
        self.challenge_new_connections(job_key);
        admitted
    }

    fn challenge_new_connections(&mut self, job_key: &JobKey) {
        self.accept_error = None;
        for socket in &self.sockets {
            // A few at a time, so that a flood from outside the job does not evict a rank before
            // its hello is read.
            for _ in 0..MOST_PENDING / 4 {
                let stream = match socket.accept() {
                    Ok((stream, _)) => ParentOnly::new(stream),
                    Err(error) => {
                        let is_exhausted = matches!(
                            error.raw_os_error(),
                            Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS)
                        );
                        if is_exhausted && self.pending.pop_front().is_none() {
                            self.accept_error = Some(error);
                        }
                        break;
                    }
                };
                let Ok(challenge) = random().map(|nonce| job_key.challenge(nonce)) else {
                    continue;
                };
                let greeted = stream.set_nonblocking(true).and_then(|()| stream.set_nodelay(true));
                if greeted.and_then(|()| send_all_now(&stream, &challenge)).is_ok() {
                    self.pending.drain(..(self.pending.len() + 1).saturating_sub(MOST_PENDING));
                    self.pending.push_back(PendingConnection {
                        stream,
                        challenge,
                        hello: Vec::new(),
                        since: Instant::now(),
                    });
                }
            }
        }
    }
}
