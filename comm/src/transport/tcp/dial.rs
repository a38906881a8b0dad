//! Connecting to a rank that may have several addresses, of which only some work from here.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::handshake::{
    CHALLENGE_BYTES, HandshakeError, HandshakeReply, Hello, JobKey, REPLY_BYTES, check_greeting,
    greeting,
};
use super::listener::{new_socket, read_more, send_all_now};
use crate::os::{ParentOnly, random};

/// The head start that each address has over the next.
const HEAD_START: Duration = Duration::from_millis(200);

/// Why connecting to one address failed.
#[derive(Debug)]
pub(crate) enum ConnectError {
    System(io::Error),
    HandshakeError(HandshakeError),
}

impl ConnectError {
    pub fn is(&self, errno: Errno) -> bool {
        matches!(self, Self::System(error) if error.raw_os_error() == Some(errno.raw_os_error()))
    }

    pub fn is_other_secret(&self) -> bool {
        matches!(self, Self::HandshakeError(HandshakeError::OtherSecret))
    }

    pub fn is_other_job(&self) -> bool {
        matches!(self, Self::HandshakeError(HandshakeError::OtherJob))
    }

    pub fn other_protocol(&self) -> Option<u32> {
        if let Self::HandshakeError(HandshakeError::OtherVersion(theirs)) = self {
            Some(*theirs)
        } else {
            None
        }
    }
}

impl std::fmt::Display for ConnectError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::System(error) if self.is(Errno::MFILE) => write!(f, "{error}; raise `ulimit -n`"),
            Self::System(error) => error.fmt(f),
            Self::HandshakeError(handshake_error) => write!(f, "{handshake_error} answers there"),
        }
    }
}

pub(crate) enum Dialled {
    NotYet,
    Connected(ParentOnly<TcpStream>),
    /// The other side has a connection to this rank already, or is making one.
    Duplicate,
}

pub(crate) struct Dial {
    hello: Hello,
    /// In reverse order: the last is tried first.
    untried: Vec<SocketAddr>,
    attempts: Vec<Attempt>,
    pub last_start: Instant,
    pub connect_errors: Vec<(SocketAddr, ConnectError)>,
}

struct Attempt {
    address: SocketAddr,
    stream: ParentOnly<TcpStream>,
    heard: Vec<u8>,
    /// Once it is sent.
    hello: Option<Vec<u8>>,
}

impl Dial {
    /// `addresses` are in order of preference.
    pub fn new(hello: Hello, mut addresses: Vec<SocketAddr>) -> Self {
        addresses.reverse();
        Self {
            hello,
            untried: addresses,
            attempts: Vec::new(),
            last_start: Instant::now(),
            connect_errors: Vec::new(),
        }
    }

    /// Whether the other side may be admitting this rank right now.
    pub fn has_sent_hello(&self) -> bool {
        self.attempts.iter().any(|attempt| attempt.hello.is_some())
    }

    pub fn is_exhausted(&self) -> bool {
        self.attempts.is_empty() && self.untried.is_empty()
    }

    /// Whether to start over: a silent address must not keep those that have failed from being tried
    /// again, and the kernel repeats its own attempt ever more seldom.
    pub fn is_stale(&self) -> bool {
        let limit = if self.connect_errors.is_empty() { 8 } else { 2 };
        self.last_start.elapsed() > Duration::from_secs(limit)
            && !self.has_sent_hello()
            && !(self.connect_errors.is_empty() && self.is_awaiting_peer())
    }

    /// Whether the other side's kernel has taken a connection.
    pub fn is_awaiting_peer(&self) -> bool {
        self.attempts.iter().any(|attempt| attempt.stream.peer_addr().is_ok())
    }

    /// What has come of each address so far.
    pub fn account(&self) -> String {
        let failed = self
            .connect_errors
            .iter()
            .map(|(address, connect_error)| format!("{address}: {connect_error}"));
        let silent = self.attempts.iter().map(|attempt| format!("{}: no answer", attempt.address));
        failed.chain(silent).collect::<Vec<_>>().join("; ")
    }

    /// What to wait for before the next `advance`.
    pub fn events(&self) -> impl Iterator<Item = PollFd<'_>> {
        let has_sent_hello = self.has_sent_hello();
        let speaking =
            self.attempts.iter().filter(move |attempt| attempt.hello.is_some() == has_sent_hello);
        speaking.map(|attempt| PollFd::new(&attempt.stream, PollFlags::IN))
    }

    pub fn advance(&mut self, job_key: &JobKey) -> Dialled {
        let mut index = 0;
        while index < self.attempts.len() {
            // One hello at a time, so that the other side never admits this rank twice.
            if self.has_sent_hello() && self.attempts[index].hello.is_none() {
                index += 1;
                continue;
            }
            let connect_error = match self.attempts[index].advance(job_key, self.hello) {
                Ok(None) => {
                    index += 1;
                    continue;
                }
                Ok(Some(HandshakeReply::Accepted)) => {
                    return Dialled::Connected(self.attempts.remove(index).stream);
                }
                Ok(Some(HandshakeReply::Duplicate)) => return Dialled::Duplicate,
                Ok(Some(HandshakeReply::WrongRank)) => {
                    ConnectError::HandshakeError(HandshakeError::OtherJob)
                }
                Err(connect_error) => connect_error,
            };
            let Attempt { address, heard, hello, .. } = self.attempts.remove(index);
            match connect_error {
                // An overloaded listener has challenged this rank and then dropped it.
                ConnectError::System(_) if hello.is_some() || !heard.is_empty() => {
                    self.untried.push(address)
                }
                _ => self.connect_errors.push((address, connect_error)),
            }
        }
        while let Some(address) = self
            .untried
            .pop_if(|_| self.attempts.is_empty() || self.last_start.elapsed() >= HEAD_START)
        {
            self.last_start = Instant::now();
            match Attempt::start(address) {
                Ok(attempt) => self.attempts.push(attempt),
                Err(error) => self.connect_errors.push((address, ConnectError::System(error))),
            }
        }
        Dialled::NotYet
    }
}

impl Attempt {
    fn start(address: SocketAddr) -> io::Result<Self> {
        let stream = ParentOnly::new(TcpStream::from(new_socket(address)?));
        stream.set_nodelay(true)?;
        match rustix::net::connect(&stream, &address) {
            // Connecting to a free port on this host can get that very port, and reach itself.
            Ok(()) | Err(Errno::INPROGRESS) if stream.local_addr()? == address => {
                rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
                Err(Errno::CONNREFUSED.into())
            }
            Ok(()) | Err(Errno::INPROGRESS) => {
                Ok(Self { address, stream, heard: Vec::new(), hello: None })
            }
            Err(errno) => Err(errno.into()),
        }
    }

    fn advance(
        &mut self,
        job_key: &JobKey,
        ends: Hello,
    ) -> Result<Option<HandshakeReply>, ConnectError> {
        if let Some(hello) = &self.hello {
            read_more(&self.stream, &mut self.heard, REPLY_BYTES).map_err(ConnectError::System)?;
            let is_whole = self.heard.len() == REPLY_BYTES;
            return is_whole
                .then(|| job_key.check_reply(hello, &self.heard))
                .transpose()
                .map_err(ConnectError::HandshakeError);
        }
        let read = read_more(&self.stream, &mut self.heard, CHALLENGE_BYTES);
        check_greeting(&self.heard).map_err(|handshake_error| {
            if matches!(handshake_error, HandshakeError::OtherVersion(_)) {
                // So that the other side can report the version mismatch too.
                let _ = send_all_now(&self.stream, &greeting());
            }
            ConnectError::HandshakeError(handshake_error)
        })?;
        read.map_err(ConnectError::System)?;
        if self.heard.len() == CHALLENGE_BYTES {
            let nonce = random().map_err(|error| ConnectError::System(io::Error::other(error)))?;
            let hello =
                job_key.hello(&self.heard, ends, nonce).map_err(ConnectError::HandshakeError)?;
            send_all_now(&self.stream, &hello).map_err(ConnectError::System)?;
            (self.hello, self.heard) = (Some(hello), Vec::new());
        }
        Ok(None)
    }
}
