//! The progress thread: it makes a rank's connections, and reads those that no caller is reading.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::MaybeUninit;
use std::net::{IpAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::JoinHandle;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::dialer::{DialOutcome, Dialer, GRACE};
use super::endpoint::Transport;
use super::mux::ControlHandler;
use super::observer::Observers;
use super::tcp::{Hello, Interfaces, Listener, Network, Socket};
use crate::os::{Deadline, ParentOnly, await_events, lock, warn};
use crate::types::{Error, Result};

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
    dials: BTreeMap<usize, Dialer>,
    observers: Observers,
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
        let calls = self.dials.values().flat_map(Dialer::events);
        let is_idle = self.is_relied_on() && self.dials.is_empty();
        let tick = if is_idle { self.endpoint.shm.longest_tick() } else { Deadline::TICK };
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
        let (endpoint, had_accept_error, mut accepted_ranks) =
            (self.endpoint, self.listener.accept_error.is_some(), BTreeSet::new());
        let admitted = self.listener.admit(&self.network.job_key, endpoint.rank, |hello| {
            let rank = hello.from;
            // When two ranks dial each other at once, the lower rank's connection wins.
            let own_dial_wins =
                endpoint.rank < rank && self.dials.get(&rank).is_some_and(Dialer::has_sent_hello);
            let is_peer = rank < endpoint.world_size && rank != endpoint.rank;
            rank == Hello::NO_RANK
                || is_peer
                    && !own_dial_wins
                    && endpoint.connection(rank).takes(hello.generation)
                    && accepted_ranks.insert(rank)
        });
        for (hello, stream) in admitted {
            if hello.from == Hello::NO_RANK {
                self.observers.answer(hello, stream, &endpoint.shm, self.network);
            } else {
                self.connect(hello.from, stream, hello.generation);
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
        let offered = &self.network.peers[rank].addresses;
        let mut addresses =
            self.interfaces.to_try(offered, |address| self.network.is_preferred(rank, address));
        if addresses.iter().any(|address| Some(address.ip()) == only_ip) {
            addresses.retain(|address| Some(address.ip()) == only_ip);
        }
        let hello =
            Hello { from: self.endpoint.rank, to: rank, generation: connection.generation() };
        self.dials.insert(rank, Dialer::new(hello, addresses));
    }

    fn make_connections(&mut self) {
        let wanted = std::mem::take(&mut *lock(&self.network.requests));
        wanted.into_iter().for_each(|rank| self.dial(rank, None));
        for (rank, mut dialer) in std::mem::take(&mut self.dials) {
            match dialer.advance(&self.network.job_key) {
                DialOutcome::Connected(stream) => {
                    self.connect(rank, stream, dialer.hello.generation)
                }
                DialOutcome::Refused(_) if dialer.hello.generation > 0 => {
                    self.endpoint.connection(rank).socket().into_iter().for_each(Socket::end);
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
                    self.dials.insert(rank, dialer);
                }
            }
        }
    }

    fn connect(&mut self, rank: usize, stream: ParentOnly<TcpStream>, generation: u32) {
        self.dials.remove(&rank);
        let news = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        match epoll::add(&self.sockets, &stream, EventData::new_u64(rank as u64), news) {
            Ok(()) => {
                let mut connection = self.endpoint.connection(rank);
                connection.connect(stream, generation);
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
        let (is_relied_on, mut broken) = (self.is_relied_on(), Vec::new());
        self.unread.retain(|&rank| {
            let mut connection = self.endpoint.connection(rank);
            // A caller that is polling reads straight into its own buffer.
            let can_wait = std::mem::take(&mut connection.is_attended) && !is_relied_on;
            if !can_wait {
                connection.drain();
                self.endpoint.shm.doorbell().ring();
            }
            if connection.is_broken() {
                broken.push((rank, connection.socket().and_then(|socket| socket.peer_ip())));
                connection.cut();
            }
            can_wait
        });
        for (rank, ip) in broken {
            self.dial(rank, ip);
            self.network.wake();
        }
    }
}
