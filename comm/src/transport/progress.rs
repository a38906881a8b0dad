//! The progress thread: it makes a rank's connections, and reads those that no caller is reading.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use super::endpoint::Transport;
use super::mux::ControlHandler;
use super::tcp::{ConnectError, Dial, Dialled, Interfaces, Listener, Network, is_local};
use crate::os::{Deadline, ParentOnly, await_events, lock, warn};
use crate::types::{Error, ErrorKind, Result};

/// How long to wait for silent addresses once another has refused the connection, and for a peer
/// that says it is dialing this rank.
const GRACE: Duration = Duration::from_secs(2);

/// Dropping it ends the thread.
pub(crate) struct ProgressThread<H: ControlHandler> {
    endpoint: Arc<Transport<H>>,
    is_stopping: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl<H: ControlHandler> ProgressThread<H> {
    /// For a transport that has a network.
    pub fn start(
        endpoint: &Arc<Transport<H>>,
        listener: Listener,
        interfaces: Interfaces,
    ) -> Result<Self> {
        let sockets = epoll::create(CreateFlags::CLOEXEC)
            .map_err(|errno| Error::io("watch sockets", errno))?;
        let is_stopping = Arc::new(AtomicBool::new(false));
        let (shared, stop) = (endpoint.clone(), is_stopping.clone());
        let serve = move || {
            let mut progress = ProgressLoop {
                endpoint: &shared,
                network: shared.network.as_ref().expect("the transport has a network"),
                listener,
                interfaces,
                sockets,
                dials: BTreeMap::new(),
                expected: BTreeMap::new(),
                unread: BTreeSet::new(),
                ended: BTreeSet::new(),
                death_notices: Vec::new(),
            };
            while !stop.load(SeqCst) {
                progress.wait();
                progress.accept_connections();
                progress.make_connections();
                progress.read_sockets();
                progress.tell_of_deaths();
            }
        };
        let thread = std::thread::Builder::new().name("leancomm-net".to_owned()).spawn(serve);
        let thread = thread.map_err(|cause| Error::io("start the network's thread", cause))?;
        Ok(Self { endpoint: endpoint.clone(), is_stopping, thread: Some(thread) })
    }
}

impl<H: ControlHandler> Drop for ProgressThread<H> {
    fn drop(&mut self) {
        self.endpoint.settle_network();
        self.is_stopping.store(true, SeqCst);
        if let Some(network) = &self.endpoint.network {
            network.wake();
        }
        self.thread.take().map(JoinHandle::join);
    }
}

struct ProgressLoop<'a, H> {
    endpoint: &'a Transport<H>,
    network: &'a Network,
    listener: Listener,
    interfaces: Interfaces,
    /// An epoll of all connected sockets.
    sockets: OwnedFd,
    dials: BTreeMap<usize, Dial>,
    /// The ranks that have said that they are dialing this rank, and when.
    expected: BTreeMap<usize, Instant>,
    /// The ranks whose sockets have had events since this thread last read them.
    unread: BTreeSet<usize>,
    /// The local peers that have ended, and those of them that are reported to the connected ranks.
    ended: BTreeSet<usize>,
    death_notices: Vec<Vec<u8>>,
}

impl<H: ControlHandler> ProgressLoop<'_, H> {
    fn is_relied_on(&self) -> bool {
        self.network.sleepers.load(SeqCst) > 0
    }

    /// While callers are polling, socket events must not wake this thread: it would take their
    /// core.
    fn wait(&self) {
        let own = [Some(&self.network.waker), self.is_relied_on().then_some(&self.sockets)];
        let own = own.into_iter().flatten().map(|source| PollFd::new(source, PollFlags::IN));
        let calls = self.dials.values().flat_map(Dial::events);
        await_events(
            &mut own.chain(self.listener.events()).chain(calls).collect::<Vec<_>>(),
            Deadline::TICK,
        );
        let _ = rustix::io::read(&self.network.waker, &mut [0; 8]);
    }

    fn accept_connections(&mut self) {
        let (endpoint, had_accept_error, mut accepted_ranks) =
            (self.endpoint, self.listener.accept_error.is_some(), BTreeSet::new());
        let admitted = self.listener.admit(&self.network.job_key, endpoint.rank, |rank| {
            // When two ranks dial each other at once, the lower rank's connection wins.
            let own_dial_wins =
                endpoint.rank < rank && self.dials.get(&rank).is_some_and(Dial::has_sent_hello);
            let is_peer = rank < endpoint.world_size && rank != endpoint.rank;
            is_peer
                && !own_dial_wins
                && endpoint.connection(rank).is_vacant()
                && accepted_ranks.insert(rank)
        });
        admitted.into_iter().for_each(|(rank, stream)| self.connect(rank, stream));
        if let Some(cause) = self.listener.accept_error.as_ref().filter(|_| !had_accept_error) {
            warn(&format!(
                "rank {} cannot take a peer's connection: {cause}; raise `ulimit -n`",
                endpoint.rank
            ));
        }
    }

    fn make_connections(&mut self) {
        let mut wanted = std::mem::take(&mut *lock(&self.network.requests));
        self.expected.retain(|&rank, since| {
            wanted.extend((since.elapsed() >= GRACE).then_some(rank));
            wanted.last() != Some(&rank)
        });
        for rank in wanted.into_iter().filter(|&rank| self.endpoint.connection(rank).is_vacant()) {
            let addresses = self.interfaces.to_try(&self.network.peers[rank].addresses);
            self.dials.insert(rank, Dial::new(self.endpoint.rank, rank, addresses));
        }
        for (rank, mut dial) in std::mem::take(&mut self.dials) {
            match dial.advance(&self.network.job_key) {
                Dialled::Connected(stream) => self.connect(rank, stream),
                Dialled::Duplicate => _ = self.expected.insert(rank, Instant::now()),
                Dialled::NotYet => match fatal_error(rank, &dial, self.network) {
                    Some(error) => self.give_up(rank, error),
                    None => _ = self.dials.insert(rank, dial),
                },
            }
        }
    }

    fn connect(&mut self, rank: usize, stream: ParentOnly<TcpStream>) {
        self.dials.remove(&rank);
        self.expected.remove(&rank);
        let news = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        match epoll::add(&self.sockets, &stream, EventData::new_u64(rank as u64), news) {
            Ok(()) => {
                let mut connection = self.endpoint.connection(rank);
                connection.connect(stream);
                self.death_notices.iter().for_each(|notice| connection.send_control(notice));
            }
            Err(errno) => self.give_up(rank, Error::io("watch a socket", errno)),
        }
        self.endpoint.shm.doorbell().ring();
    }

    /// Other hosts wait for this node's leader, which may be busy and so not see a death itself.
    fn tell_of_deaths(&mut self) {
        self.endpoint.shm.refresh_deaths_now_and_then();
        let ended = self.endpoint.shm.dead_ranks().filter(|&rank| self.ended.insert(rank));
        for notice in ended.filter_map(|rank| self.endpoint.handler.death_notice(rank)) {
            for mut connection in self.endpoint.connections() {
                if connection.socket().is_some_and(|socket| socket.stream().is_some()) {
                    connection.send_control(&notice);
                }
            }
            self.death_notices.push(notice);
        }
    }

    fn give_up(&self, rank: usize, error: Error) {
        self.endpoint.connection(rank).give_up(error);
        self.endpoint.shm.doorbell().ring();
    }

    fn read_sockets(&mut self) {
        let mut events = [MaybeUninit::uninit(); 256];
        if let Ok((news, _)) = epoll::wait(&self.sockets, &mut events, Some(&Timespec::default())) {
            self.unread.extend(news.iter().map(|event| { event.data }.u64() as usize));
        }
        let is_relied_on = self.is_relied_on();
        self.unread.retain(|&rank| {
            let mut connection = self.endpoint.connection(rank);
            // A caller that is polling reads straight into its own buffer.
            let can_wait = std::mem::take(&mut connection.is_attended) && !is_relied_on;
            if !can_wait {
                connection.drain();
                self.endpoint.shm.doorbell().ring();
            }
            can_wait
        });
    }
}

/// The error, once there is no point in dialing any longer.
fn fatal_error(rank: usize, dial: &Dial, network: &Network) -> Option<Error> {
    let is_gone = |(address, connect_error): &(std::net::SocketAddr, ConnectError)| {
        // At an address that this host has too, it may be this host that refuses.
        let is_ambiguous = network.peers[rank].addresses.len() > 1
            && !address.ip().is_loopback()
            && is_local(address.ip());
        (connect_error.is(Errno::CONNREFUSED) || connect_error.is(Errno::CONNRESET))
            && !is_ambiguous
    };
    let is_gone = dial.connect_errors.iter().any(is_gone);
    if !(dial.is_exhausted() || is_gone && dial.last_start.elapsed() >= GRACE) {
        return None;
    }
    let account = dial.account();
    Some(if dial.connect_errors.iter().any(|(_, connect_error)| connect_error.is(Errno::MFILE)) {
        Error::io(&format!("connect to rank {rank}"), Errno::MFILE)
    } else if is_gone {
        let message = format!(
            "rank {rank} exited or died while still needed, or a firewall refuses for it ({account})"
        );
        Error::blaming(ErrorKind::PeerLost, vec![rank], message)
    } else {
        let message =
            format!("cannot reach rank {rank} ({account}); LEANCOMM_IFNAME chooses the interface");
        Error::blaming(ErrorKind::Unavailable, vec![rank], message)
    })
}
