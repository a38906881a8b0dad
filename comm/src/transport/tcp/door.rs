//! The listener, which admits the peers that prove that they belong to the job.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};

use super::admission::{HELLO_BYTES, Pass, Stranger, VERDICT_BYTES, Verdict, check_greeting};
use crate::os::{ParentOnly, random};

/// Beyond this many, the oldest pending connection is dropped. A real rank then dials again.
const MOST_VISITORS: usize = 64;
const LONGEST_VISIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Door {
    listeners: Vec<ParentOnly<TcpListener>>,
    /// The pending connections, which have been sent a challenge, oldest first.
    visitors: VecDeque<Visitor>,
    /// The last peer that looked like a rank and was rejected, for an error message.
    pub turned_away: Option<String>,
    /// Why no connection could be accepted at the last try.
    pub jam: Option<io::Error>,
}

struct Visitor {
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
pub(super) fn say(stream: &TcpStream, bytes: &[u8]) -> io::Result<()> {
    Ok(net::send(stream, bytes, SendFlags::NOSIGNAL).map(drop)?)
}

impl Door {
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
        let listener = TcpListener::from(socket);
        let bound = listener.local_addr()?;
        self.listeners.push(ParentOnly::new(listener));
        Ok(bound)
    }

    /// What to wait for before the next `admit`.
    pub fn events(&self) -> impl Iterator<Item = PollFd<'_>> {
        let listeners = self.listeners.iter().filter(|_| self.jam.is_none());
        let listeners = listeners.map(|listener| PollFd::new(listener, PollFlags::IN));
        listeners
            .chain(self.visitors.iter().map(|visitor| PollFd::new(&visitor.stream, PollFlags::IN)))
    }

    /// Advances all handshakes. Returns the peers that have proved their rank and are `wanted`.
    pub fn admit(
        &mut self,
        pass: &Pass,
        own_rank: usize,
        mut wanted: impl FnMut(usize) -> bool,
    ) -> Vec<(usize, ParentOnly<TcpStream>)> {
        let mut admitted = Vec::new();
        for mut visitor in std::mem::take(&mut self.visitors) {
            let is_there = read_more(&visitor.stream, &mut visitor.hello, HELLO_BYTES).is_ok();
            let judged = match check_greeting(&visitor.hello) {
                Ok(()) if visitor.hello.len() == HELLO_BYTES => {
                    pass.check_hello(&visitor.challenge, &visitor.hello)
                }
                Ok(()) if is_there && visitor.since.elapsed() < LONGEST_VISIT => {
                    self.visitors.push_back(visitor);
                    continue;
                }
                other => other.and(Err(Stranger::Junk)),
            };
            match judged {
                Ok([from, to]) => {
                    let verdict = match to == own_rank {
                        true if wanted(from) => Verdict::Welcome,
                        true => Verdict::Superfluous,
                        false => Verdict::WrongRank,
                    };
                    let _ = say(&visitor.stream, &pass.verdict(&visitor.hello, verdict));
                    admitted
                        .extend((verdict == Verdict::Welcome).then_some((from, visitor.stream)));
                }
                Err(Stranger::Junk) => {}
                Err(stranger) => {
                    let _ = say(&visitor.stream, &[0; VERDICT_BYTES]);
                    let address =
                        visitor.stream.peer_addr().map(|address| format!(" at {}", address.ip()));
                    self.turned_away = Some(format!("{stranger}{}", address.unwrap_or_default()));
                }
            }
        }
        self.challenge_newcomers(pass);
        admitted
    }

    fn challenge_newcomers(&mut self, pass: &Pass) {
        self.jam = None;
        for listener in &self.listeners {
            // A few at a time, so that a flood from outside the job does not evict a rank before
            // its hello is read.
            for _ in 0..MOST_VISITORS / 4 {
                let stream = match listener.accept() {
                    Ok((stream, _)) => ParentOnly::new(stream),
                    Err(error) => {
                        let is_jam = matches!(
                            error.raw_os_error(),
                            Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS)
                        );
                        if is_jam && self.visitors.pop_front().is_none() {
                            self.jam = Some(error);
                        }
                        break;
                    }
                };
                let Ok(challenge) = random().map(|nonce| pass.challenge(nonce)) else { continue };
                let greeted = stream.set_nonblocking(true).and_then(|()| stream.set_nodelay(true));
                if greeted.and_then(|()| say(&stream, &challenge)).is_ok() {
                    self.visitors.drain(..(self.visitors.len() + 1).saturating_sub(MOST_VISITORS));
                    self.visitors.push_back(Visitor {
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
