//! The progress thread: it makes a rank's connections, and reads those that no caller is reading.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::dialer::{DialOutcome, Dialer, GRACE};
use super::endpoint::Transport;
use super::mux::{ControlHandler, StreamId};
use super::observer::Observers;
use super::tcp::{Hello, Interfaces, Listener, Network, StripedSocket, Striping};
use crate::os::{Deadline, ParentOnly, await_events, lock, warn};
use crate::types::{Error, Result};

/// How long a frame is left in its socket for a caller that has just been woken. To buffer it would
/// cost a copy and fresh pages, which takes so long that the peer would fall asleep in its turn.
const WAKING_TIME: Duration = Duration::from_millis(1);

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
                observers: Observers::default(),
                unread: BTreeSet::new(),
                left: BTreeMap::new(),
                ended: BTreeSet::new(),
                death_notices: Vec::new(),
            };
            while !stop.load(SeqCst) {
                progress.wait();
                progress.accept_connections();
                progress.make_connections();
                progress.read_sockets();
                progress.tell_of_deaths();
                progress.observers.flush();
            }
        };
        let thread = std::thread::Builder::new().name("leancomm-net".to_owned()).spawn(serve);
        let thread = thread.map_err(|cause| Error::io("start the network's thread", cause))?;
        Ok(Self { endpoint: endpoint.clone(), is_stopping, thread: Some(thread) })
    }
}

impl<H: ControlHandler> Drop for ProgressThread<H> {
    fn drop(&mut self) {
        self.endpoint.await_owed_data();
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
    /// By the rank, and which of the connections to it.
    dials: BTreeMap<(usize, usize), Dialer>,
    observers: Observers,
    /// The ranks whose sockets have had events since this thread last read them.
    unread: BTreeSet<usize>,
    /// Those of them with a frame that is left for a caller: where that caller is, and since when.
    left: BTreeMap<usize, ((StreamId, u32), Instant)>,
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
        let calls = self.dials.values().flat_map(Dialer::events);
        let is_idle = self.is_relied_on() && self.dials.is_empty();
        let tick = if is_idle { self.endpoint.shm.longest_tick() } else { Deadline::TICK };
        let tick = if self.left.is_empty() { tick } else { WAKING_TIME };
        await_events(
            &mut own
                .chain(self.listener.events())
                .chain(calls)
                .chain(self.observers.events())
                .collect::<Vec<_>>(),
            tick,
        );
        let _ = rustix::io::read(&self.network.waker, &mut [0; 8]);
    }

    fn accept_connections(&mut self) {
        let (endpoint, had_accept_error, mut accepted) =
            (self.endpoint, self.listener.accept_error.is_some(), BTreeSet::new());
        let admitted = self.listener.admit(&self.network.job_key, endpoint.rank, |hello| {
            let rank = hello.from;
            // When two ranks dial each other at once, the lower rank's connection wins.
            let own_dial_wins = endpoint.rank < rank
                && self.dials.get(&(rank, 0)).is_some_and(Dialer::has_sent_hello);
            let is_peer = rank < endpoint.world_size && rank != endpoint.rank;
            let is_wanted = || match hello.index {
                0 => !own_dial_wins && endpoint.connection(rank).takes(hello.generation),
                index => endpoint.connection(rank).takes_further(hello.generation, index),
            };
            rank == Hello::NO_RANK || is_peer && is_wanted() && accepted.insert((rank, hello.index))
        });
        for (hello, stream) in admitted {
            if hello.from == Hello::NO_RANK {
                self.observers.answer(hello, stream, &endpoint.shm, self.network);
            } else {
                self.connect(hello.from, stream, hello);
            }
        }
        if let Some(cause) = self.listener.accept_error.as_ref().filter(|_| !had_accept_error) {
            warn(&format!(
                "rank {} cannot take a peer's connection: {cause}; raise `ulimit -n`",
                endpoint.rank
            ));
        }
    }

    /// `only_ip` is that of a connection that has worked.
    fn dial(&mut self, rank: usize, only_ip: Option<IpAddr>) {
        let mut connection = self.endpoint.connection(rank);
        if !connection.is_vacant() {
            return;
        }
        let mut addresses = self.addresses_of(rank);
        if addresses.iter().any(|address| Some(address.ip()) == only_ip) {
            addresses.retain(|address| Some(address.ip()) == only_ip);
        }
        let hello =
            Hello { generation: connection.generation(), ..Hello::first(self.endpoint.rank, rank) };
        self.dials.insert((rank, 0), Dialer::new(hello, addresses));
    }

    fn addresses_of(&self, rank: usize) -> Vec<SocketAddr> {
        let offered = &self.network.peers[rank].addresses;
        self.interfaces.to_try(offered, |address| self.network.is_preferred(rank, address))
    }

    /// Dials the other connections, once the `first` has reached the address `reached`.
    fn dial_further(&mut self, first: Hello, reached: SocketAddr) {
        let Striping { connections, is_over_interfaces } = self.network.striping;
        let is_other = |address: &SocketAddr| {
            is_over_interfaces && address.is_ipv4() == reached.is_ipv4() && *address != reached
        };
        for index in 1..connections {
            let others = self.addresses_of(first.to).into_iter().filter(is_other);
            let mut addresses: Vec<_> = [reached].into_iter().chain(others).collect();
            let turn = index % addresses.len();
            addresses.rotate_left(turn);
            self.dials.insert((first.to, index), Dialer::new(Hello { index, ..first }, addresses));
            self.network.wake();
        }
    }

    fn make_connections(&mut self) {
        let wanted = std::mem::take(&mut *lock(&self.network.requests));
        wanted.into_iter().for_each(|rank| self.dial(rank, None));
        for ((rank, index), mut dialer) in std::mem::take(&mut self.dials) {
            if index > 0
                && !self.endpoint.connection(rank).takes_further(dialer.hello.generation, index)
            {
                continue;
            }
            match dialer.advance(&self.network.job_key) {
                DialOutcome::Connected(stream) => {
                    let reached = stream.peer_addr().ok().filter(|_| index == 0);
                    self.connect(rank, stream, dialer.hello);
                    if let Some(reached) = reached {
                        self.dial_further(dialer.hello, reached);
                    }
                }
                // What the peer has sent on the first connection is still to be read.
                DialOutcome::Refused(_) if index > 0 => self.note_closing(rank, false),
                DialOutcome::Refused(_) if dialer.hello.generation > 0 => {
                    self.endpoint
                        .connection(rank)
                        .socket()
                        .into_iter()
                        .for_each(StripedSocket::end);
                    self.endpoint.shm.doorbell().ring();
                }
                DialOutcome::Refused(error) | DialOutcome::Failed(error) => {
                    self.give_up(rank, error)
                }
                DialOutcome::NotYet => {
                    let mut connection = self.endpoint.connection(rank);
                    connection.dial_account = dialer.account();
                    if dialer.start.elapsed() >= GRACE {
                        connection.note_no_answer();
                    }
                    self.dials.insert((rank, index), dialer);
                }
            }
        }
    }

    fn connect(&mut self, rank: usize, stream: ParentOnly<TcpStream>, hello: Hello) {
        self.dials.remove(&(rank, hello.index));
        let news = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
        match epoll::add(&self.sockets, &stream, EventData::new_u64(rank as u64), news) {
            Ok(()) if hello.index > 0 => {
                let mut connection = self.endpoint.connection(rank);
                let is_taken = connection.takes_further(hello.generation, hello.index);
                if let Some(socket) = connection.socket().filter(|_| is_taken) {
                    socket.attach(hello.index, stream);
                }
                connection.dial_account = None;
            }
            Ok(()) => {
                let mut connection = self.endpoint.connection(rank);
                connection.connect(stream, hello.generation);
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

    fn note_closing(&mut self, rank: usize, is_orderly: bool) {
        if let Some(socket) = self.endpoint.connection(rank).socket() {
            socket.note_closing(is_orderly);
        }
        self.unread.insert(rank);
    }

    fn read_sockets(&mut self) {
        let mut events = [MaybeUninit::uninit(); 256];
        if let Ok((news, _)) = epoll::wait(&self.sockets, &mut events, Some(&Timespec::default())) {
            for event in news {
                let rank = { event.data }.u64() as usize;
                self.unread.insert(rank);
                let is_reset = { event.flags }.intersects(EventFlags::HUP | EventFlags::ERR);
                if is_reset || { event.flags }.contains(EventFlags::RDHUP) {
                    self.note_closing(rank, !is_reset);
                }
            }
        }
        let (is_relied_on, mut broken) = (self.is_relied_on(), Vec::new());
        self.unread.retain(|&rank| {
            let mut connection = self.endpoint.connection(rank);
            // A caller that is polling reads straight into its own buffer.
            let can_wait = std::mem::take(&mut connection.is_attended) && !is_relied_on;
            let before = self.left.remove(&rank);
            let awaited = is_relied_on.then(|| connection.drain_up_to_awaited()).flatten();
            let left = awaited
                .map(|at| before.filter(|before| before.0 == at).unwrap_or((at, Instant::now())))
                .filter(|(_, since)| since.elapsed() < WAKING_TIME);
            self.left.extend(left.map(|left| (rank, left)));
            // The caller may be waiting for what is behind the frame.
            let is_overdue = awaited.is_some() && left.is_none();
            if is_overdue || !can_wait && !is_relied_on {
                connection.drain();
            }
            if !can_wait {
                self.endpoint.shm.doorbell().ring();
            }
            if connection.is_broken() {
                broken.push((rank, connection.socket().and_then(|socket| socket.peer_ip())));
                connection.cut();
            }
            can_wait
                || left.is_some()
                || connection.socket().is_some_and(|socket| socket.is_closing())
        });
        for (rank, ip) in broken {
            self.dial(rank, ip);
            self.network.wake();
        }
    }
}
