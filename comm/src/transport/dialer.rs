//! Dialing one peer until it answers, or is known to be gone.

use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use rustix::event::PollFd;
use rustix::io::Errno;

use super::tcp::{ConnectError, Dial, Dialled, Hello, JobKey, is_local};
use crate::os::ParentOnly;
use crate::types::{Error, ErrorKind};

/// How long to wait for silent addresses once another has refused the connection, for a peer that
/// says it is dialing this rank, and for the first answer after a break.
pub(super) const GRACE: Duration = Duration::from_secs(2);

/// It follows an account of the addresses that do not work.
pub(crate) const NETWORK_SETTINGS: &str = "LEANCOMM_IFNAME chooses the interfaces, LEANCOMM_PORTS \
     the ports, and LEANCOMM_ADDRESS the address of a rank behind NAT";

pub(super) enum DialOutcome {
    NotYet,
    Connected(ParentOnly<TcpStream>),
    /// The peer's port refuses the connection, so its process has most likely ended.
    Refused(Error),
    Failed(Error),
}

pub(super) struct Dialer {
    pub hello: Hello,
    addresses: Vec<SocketAddr>,
    /// `None` until `next_try`.
    dial: Option<Dial>,
    next_try: Instant,
    pub start: Instant,
    /// Of the last try that has ended.
    last_account: String,
}

impl Dialer {
    /// `addresses` are in order of preference.
    pub fn new(hello: Hello, addresses: Vec<SocketAddr>) -> Self {
        let start = Instant::now();
        Self { hello, addresses, dial: None, next_try: start, start, last_account: String::new() }
    }

    pub fn has_sent_hello(&self) -> bool {
        self.dial.as_ref().is_some_and(Dial::has_sent_hello)
    }

    pub fn events(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.dial.iter().flat_map(Dial::events)
    }

    /// What has come of each address. `None` while the peer's kernel has taken a connection that the
    /// peer has yet to answer, as when it is stopped.
    pub fn account(&self) -> Option<String> {
        match &self.dial {
            Some(dial) if dial.is_awaiting_peer() => None,
            Some(dial) if self.last_account.is_empty() => Some(dial.account()),
            _ => Some(self.last_account.clone()).filter(|account| !account.is_empty()),
        }
    }

    pub fn advance(&mut self, key: &JobKey) -> DialOutcome {
        if self.dial.is_none() && Instant::now() < self.next_try {
            return DialOutcome::NotYet;
        }
        let mut dial =
            self.dial.take().unwrap_or_else(|| Dial::new(self.hello, self.addresses.clone()));
        match dial.advance(key) {
            Dialled::Connected(stream) => return DialOutcome::Connected(stream),
            Dialled::Duplicate => self.next_try = Instant::now() + GRACE,
            Dialled::NotYet => {
                if let Some(outcome) = self.final_outcome(&dial) {
                    return outcome;
                } else if dial.is_exhausted() || dial.is_stale() {
                    // A link may be down for a while.
                    self.next_try = Instant::now() + (self.start.elapsed() / 10).min(GRACE);
                    self.last_account = dial.account();
                } else {
                    self.dial = Some(dial);
                }
            }
        }
        DialOutcome::NotYet
    }

    /// Once there is no point in dialing any longer.
    fn final_outcome(&self, dial: &Dial) -> Option<DialOutcome> {
        let (rank, errors) = (self.hello.to, &dial.connect_errors);
        let is_refusal =
            |error: &ConnectError| error.is(Errno::CONNREFUSED) || error.is(Errno::CONNRESET);
        // At an address that this host has too, it may be this host that refuses.
        let is_ambiguous = |address: &SocketAddr| {
            self.addresses.len() > 1 && !address.ip().is_loopback() && is_local(address.ip())
        };
        let is_stranger = |error: &ConnectError| matches!(error, ConnectError::HandshakeError(_));
        let has_worked_before = self.hello.generation > 0;
        let is_gone = errors.iter().any(|(address, error)| {
            (is_refusal(error) || has_worked_before && is_stranger(error)) && !is_ambiguous(address)
        });
        if !(dial.is_exhausted() || is_gone && dial.last_start.elapsed() >= GRACE) {
            return None;
        }
        let account = dial.account();
        if errors.iter().any(|(_, error)| error.is(Errno::MFILE)) {
            Some(DialOutcome::Failed(Error::io(&format!("connect to rank {rank}"), Errno::MFILE)))
        } else if is_gone {
            let message = format!(
                "rank {rank} exited or died while still needed, or a firewall refuses for it \
                 ({account}; LEANCOMM_PORTS chooses the ports)"
            );
            Some(DialOutcome::Refused(Error::blaming(ErrorKind::PeerLost, vec![rank], message)))
        } else if errors.iter().all(|(_, error)| is_refusal(error) || is_stranger(error)) {
            let message = format!("cannot reach rank {rank} ({account}); {NETWORK_SETTINGS}");
            Some(DialOutcome::Failed(Error::blaming(ErrorKind::Unavailable, vec![rank], message)))
        } else {
            None
        }
    }
}
