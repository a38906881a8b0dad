//! Connecting to a rank that may have several addresses, of which only some work from here.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::admission::{
    CHALLENGE_BYTES, Pass, Stranger, VERDICT_BYTES, Verdict, check_greeting, greeting,
};
use super::door::{new_socket, read_more, say};
use crate::os::{ParentOnly, random};

/// The head start that each address has over the next.
const HEAD_START: Duration = Duration::from_millis(200);

/// Why connecting to one address failed.
#[derive(Debug)]
pub(crate) enum Setback {
    System(io::Error),
    Stranger(Stranger),
}

impl Setback {
    pub fn is(&self, errno: Errno) -> bool {
        matches!(self, Self::System(error) if error.raw_os_error() == Some(errno.raw_os_error()))
    }

    pub fn is_other_secret(&self) -> bool {
        matches!(self, Self::Stranger(Stranger::OtherSecret))
    }

    pub fn other_protocol(&self) -> Option<u32> {
        if let Self::Stranger(Stranger::OtherVersion(theirs)) = self { Some(*theirs) } else { None }
    }
}

impl std::fmt::Display for Setback {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::System(error) if self.is(Errno::MFILE) => write!(f, "{error}; raise `ulimit -n`"),
            Self::System(error) => error.fmt(f),
            Self::Stranger(stranger) => write!(f, "{stranger} answers there"),
        }
    }
}

pub(crate) enum Dialled {
    NotYet,
    Connected(ParentOnly<TcpStream>),
    /// The other side has a connection to this rank already, or is making one.
    Superfluous,
}

pub(crate) struct Dial {
    from: usize,
    to: usize,
    /// In reverse order: the last is tried first.
    untried: Vec<SocketAddr>,
    attempts: Vec<Attempt>,
    pub last_start: Instant,
    pub setbacks: Vec<(SocketAddr, Setback)>,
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
    pub fn new(from: usize, to: usize, mut addresses: Vec<SocketAddr>) -> Self {
        addresses.reverse();
        Self {
            from,
            to,
            untried: addresses,
            attempts: Vec::new(),
            last_start: Instant::now(),
            setbacks: Vec::new(),
        }
    }

    /// Whether the other side may be admitting this rank right now.
    pub fn has_said_hello(&self) -> bool {
        self.attempts.iter().any(|attempt| attempt.hello.is_some())
    }

    pub fn is_exhausted(&self) -> bool {
        self.attempts.is_empty() && self.untried.is_empty()
    }

    /// What has come of each address so far.
    pub fn account(&self) -> String {
        let failed = self.setbacks.iter().map(|(address, setback)| format!("{address}: {setback}"));
        let silent = self.attempts.iter().map(|attempt| format!("{}: no answer", attempt.address));
        failed.chain(silent).collect::<Vec<_>>().join("; ")
    }

    /// What to wait for before the next `advance`.
    pub fn events(&self) -> impl Iterator<Item = PollFd<'_>> {
        let has_said_hello = self.has_said_hello();
        let speaking =
            self.attempts.iter().filter(move |attempt| attempt.hello.is_some() == has_said_hello);
        speaking.map(|attempt| PollFd::new(&attempt.stream, PollFlags::IN))
    }

    pub fn advance(&mut self, pass: &Pass) -> Dialled {
        let mut index = 0;
        while index < self.attempts.len() {
            // One hello at a time, so that the other side never admits this rank twice.
            if self.has_said_hello() && self.attempts[index].hello.is_none() {
                index += 1;
                continue;
            }
            let setback = match self.attempts[index].advance(pass, self.from, self.to) {
                Ok(None) => {
                    index += 1;
                    continue;
                }
                Ok(Some(Verdict::Welcome)) => {
                    return Dialled::Connected(self.attempts.remove(index).stream);
                }
                Ok(Some(Verdict::Superfluous)) => return Dialled::Superfluous,
                Ok(Some(Verdict::WrongRank)) => Setback::Stranger(Stranger::OtherJob),
                Err(setback) => setback,
            };
            let Attempt { address, heard, hello, .. } = self.attempts.remove(index);
            match setback {
                // An overloaded listener has challenged this rank and then dropped it.
                Setback::System(_) if hello.is_some() || !heard.is_empty() => {
                    self.untried.push(address)
                }
                _ => self.setbacks.push((address, setback)),
            }
        }
        while let Some(address) = self
            .untried
            .pop_if(|_| self.attempts.is_empty() || self.last_start.elapsed() >= HEAD_START)
        {
            self.last_start = Instant::now();
            match Attempt::start(address) {
                Ok(attempt) => self.attempts.push(attempt),
                Err(error) => self.setbacks.push((address, Setback::System(error))),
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

    fn advance(&mut self, pass: &Pass, from: usize, to: usize) -> Result<Option<Verdict>, Setback> {
        if let Some(hello) = &self.hello {
            read_more(&self.stream, &mut self.heard, VERDICT_BYTES).map_err(Setback::System)?;
            let is_whole = self.heard.len() == VERDICT_BYTES;
            return is_whole
                .then(|| pass.check_verdict(hello, &self.heard))
                .transpose()
                .map_err(Setback::Stranger);
        }
        let read = read_more(&self.stream, &mut self.heard, CHALLENGE_BYTES);
        check_greeting(&self.heard).map_err(|stranger| {
            if matches!(stranger, Stranger::OtherVersion(_)) {
                // So that the other side can report the version mismatch too.
                let _ = say(&self.stream, &greeting());
            }
            Setback::Stranger(stranger)
        })?;
        read.map_err(Setback::System)?;
        if self.heard.len() == CHALLENGE_BYTES {
            let nonce = random().map_err(|error| Setback::System(io::Error::other(error)))?;
            let hello = pass.hello(&self.heard, from, to, nonce).map_err(Setback::Stranger)?;
            say(&self.stream, &hello).map_err(Setback::System)?;
            (self.hello, self.heard) = (Some(hello), Vec::new());
        }
        Ok(None)
    }
}
