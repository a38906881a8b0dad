//! All of one context's open `isend`s and `irecv`s.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Wake, Waker};
use std::time::Instant;

use super::peer::{Peer, Reading};
use super::step::{Finished, Posted};
use super::thread::MessageThread;
use super::watch::{self, Watchlist};
use crate::backend::failure::CallError;
use crate::device::host::{Detached, OpenMessage, StreamPosition};
use crate::op::{Data, Direction, Message};
use crate::os::{Deadline, lock, try_lock};
use crate::team::{Team, Turns};
use crate::transport::mux::StreamKind;
use crate::types::{ContextRank, Error};

/// A context's team, and the turns on its byte streams.
type Context<'a> = (&'a Team, &'a Turns);

/// How many frames a new send may put out before its call returns.
const FIRST_ROUNDS: usize = 4;

enum Notice {
    /// Some of the work that the message with this number waits for has ended.
    Unblocked(Message, u64),
    Watched(StreamPosition),
}

/// What other threads have to say to the queues. They need no lock that is held during a copy.
pub(in crate::backend::host) struct Notices {
    list: Mutex<Vec<Notice>>,
    has_any: AtomicBool,
    pub thread: Arc<MessageThread>,
}

struct Unblocking(Arc<Notices>, Message, u64);

impl Wake for Unblocking {
    fn wake(self: Arc<Self>) {
        self.0.add(Notice::Unblocked(self.1, self.2));
    }
}

impl Notices {
    fn add(&self, notice: Notice) {
        let mut list = lock(&self.list);
        list.push(notice);
        self.has_any.store(true, Release);
        drop(list);
        self.thread.wake();
    }

    #[inline]
    pub fn has_any(&self) -> bool {
        self.has_any.load(Acquire)
    }

    pub fn watch(&self, message: &StreamPosition) {
        self.add(Notice::Watched(message.clone()));
    }

    /// The waker for the work that the message with this number waits for.
    pub fn unblocking(self: &Arc<Self>, message: Message, number: u64) -> Waker {
        Arc::new(Unblocking(self.clone(), message, number)).into()
    }
}

/// The queues, and what is read of them without their lock.
pub(in crate::backend::host) struct Nonblocking {
    pub queues: Mutex<MessageQueues>,
    pub notices: Arc<Notices>,
    pub open: AtomicUsize,
    /// A caller has done a round with all peers since the thread last looked.
    pub is_attended: AtomicBool,
    /// A caller is waiting for the lock, which the thread would take again and again.
    pub is_contended: AtomicBool,
    /// Someone is waiting for a message.
    pub is_watched: AtomicBool,
}

impl Nonblocking {
    pub fn new(thread: Arc<MessageThread>) -> Self {
        let notices = Notices { list: Mutex::default(), has_any: AtomicBool::new(false), thread };
        let (queues, open, is_attended, is_contended, is_watched) = Default::default();
        Self { queues, notices: Arc::new(notices), open, is_attended, is_contended, is_watched }
    }

    #[inline]
    pub fn lock_for_caller(&self) -> MutexGuard<'_, MessageQueues> {
        try_lock(&self.queues).unwrap_or_else(|| {
            self.is_contended.store(true, Relaxed);
            let queues = lock(&self.queues);
            self.is_contended.store(false, Relaxed);
            queues
        })
    }

    /// Without what each open message takes.
    pub fn heap_bytes(&self) -> usize {
        size_of::<Self>() + lock(&self.queues).peers.values().map(Peer::heap_bytes).sum::<usize>()
    }
}

pub(in crate::backend::host) struct MessageQueues {
    peers: BTreeMap<ContextRank, Peer>,
    /// How many messages there have been, and how many of them are open.
    pub issued: u64,
    pub open: usize,
    watchlist: Watchlist,
    last_inspection: Instant,
    /// Once the context has failed or ended: why, and the messages that cannot end yet, as work
    /// before them has not. By number.
    abandoned: Option<(Error, BTreeMap<u64, Box<Posted>>)>,
    /// Where the next probe of all peers starts, so that none is starved.
    next_probed: usize,
    pub is_tended: bool,
}

impl Default for MessageQueues {
    fn default() -> Self {
        Self {
            peers: BTreeMap::new(),
            issued: 0,
            open: 0,
            watchlist: Watchlist::default(),
            last_inspection: Instant::now(),
            abandoned: None,
            next_probed: 0,
            is_tended: false,
        }
    }
}

impl MessageQueues {
    /// What one open message takes, with its share of the queues and of its buffer's hazards.
    pub const MESSAGE_BYTES: usize = size_of::<Posted>() + Detached::HEAP_BYTES + 128;

    #[inline]
    fn peer(&mut self, member: usize) -> &mut Peer {
        self.peers.entry(ContextRank(member)).or_insert_with_key(|&member| Peer::new(member))
    }

    /// Takes a new message, and starts it if it is a send and ready.
    #[inline]
    pub fn add(
        &mut self,
        context: Context<'_>,
        posted: Box<Posted>,
        finished: &mut Finished,
    ) -> Result<(), CallError> {
        let (team, Message { direction, peer, .. }) = (context.0, posted.message());
        // A small send needs nothing from its receiver, so it would be lost silently if that has gone.
        let status = match direction {
            Direction::Send => {
                team.check_receiver(ContextRank(peer)).map_err(|error| posted.blame(error))
            }
            Direction::Recv => Ok(()),
        };
        self.open += 1;
        let peer = self.peer(peer);
        peer.add(team, posted);
        status?;
        for _ in 0..if direction == Direction::Send { FIRST_ROUNDS } else { 0 } {
            if !peer.step(context, Reading::Later, finished)? || !peer.has_bytes_to_send() {
                break;
            }
        }
        Ok(())
    }

    /// Sends a message that is ready whole, if that needs no waiting. Returns whether it did. No other
    /// message may be issued meanwhile.
    #[inline]
    pub fn send_at_once(&mut self, context: Context<'_>, message: &Message, body: &[u8]) -> bool {
        self.peer(message.peer).send_at_once(context, message, body)
    }

    #[cold]
    pub fn take_notices(&mut self, team: &Team, notices: &Notices, finished: &mut Finished) {
        let mut list = lock(&notices.list);
        notices.has_any.store(false, Release);
        let taken = std::mem::take(&mut *list);
        drop(list);
        for notice in taken {
            match (notice, &mut self.abandoned) {
                (Notice::Watched(message), None) => self.watchlist.add(team, message),
                (Notice::Watched(_), Some(_)) => {}
                (Notice::Unblocked(message, _), None) => {
                    self.peer(message.peer).touch(message.direction, message.tag)
                }
                (Notice::Unblocked(_, number), Some((error, blocked))) => {
                    if blocked.get_mut(&number).is_some_and(|posted| posted.buffer.is_ready()) {
                        finished.extend(
                            blocked.remove(&number).map(|posted| (posted, Err(error.clone()))),
                        );
                    }
                }
            }
        }
    }

    /// One round with each peer that has open messages. Returns whether anything has moved.
    #[inline]
    pub fn step(
        &mut self,
        context: Context<'_>,
        finished: &mut Finished,
    ) -> Result<bool, CallError> {
        let mut has_moved = false;
        for peer in self.peers.values_mut().filter(|peer| peer.open > 0) {
            has_moved |= peer.step(context, Reading::AsNeeded, finished)?;
        }
        Ok(has_moved)
    }

    pub fn is_abandoned(&self) -> bool {
        self.abandoned.is_some()
    }

    /// Fails all open messages. No other may be added.
    #[cold]
    pub fn abandon(&mut self, team: &Team, error: Error, finished: &mut Finished) {
        if self.open > 0 {
            team.channel.endpoint.shm.withdraw_references();
        }
        let mut blocked = BTreeMap::new();
        for mut posted in
            std::mem::take(&mut self.peers).into_values().flat_map(Peer::into_messages)
        {
            if posted.buffer.is_ready() {
                finished.push((posted, Err(error.clone())));
            } else {
                blocked.insert(posted.number(), posted);
            }
        }
        (self.watchlist, self.abandoned) = (Watchlist::default(), Some((error, blocked)));
    }

    pub fn has_watched(&mut self) -> bool {
        self.watchlist.has_open()
    }

    /// Whether a send waits for its bytes to leave this host, which rings no doorbell.
    pub fn has_leaving(&self) -> bool {
        self.peers.values().any(|peer| !peer.traffic.leaving.is_empty())
    }

    /// Whether only this rank's own work keeps the message from going on.
    fn waits_for_local_work(&self, context: Context<'_>, position: &StreamPosition) -> bool {
        position.is_blocked() || self.local_wait(context, watch::open(position)).is_some()
    }

    /// Fails if the message needs a peer that has gone, as of the last refresh of the deaths.
    pub fn check_peer(
        &mut self,
        context: Context<'_>,
        position: &StreamPosition,
        finished: &mut Finished,
    ) -> Result<(), CallError> {
        let (team, peer) = (context.0, ContextRank(watch::open(position).message.peer));
        if watch::has_ended(position)
            || team.is_active(peer)
            || self.waits_for_local_work(context, position)
        {
            return Ok(());
        }
        // The peer may have done its part before it went.
        let Message { direction, tag, .. } = watch::open(position).message;
        self.peer(peer.0).touch(direction, tag);
        while self.peer(peer.0).step(context, Reading::AsNeeded, finished)? {}
        if watch::has_ended(position) {
            return Ok(());
        }
        team.check_status([peer].into_iter()).map_err(|error| (error, watch::call_of(position)))
    }

    /// Checks the peers and the deadlines of the watched messages, unless it has just done so.
    pub fn inspect(
        &mut self,
        context: Context<'_>,
        finished: &mut Finished,
    ) -> Result<(), CallError> {
        if self.last_inspection.elapsed() < Deadline::TICK / 2 {
            return Ok(());
        }
        let (team, watched) = (context.0, self.watchlist.update());
        if !watched.is_empty() {
            team.refresh_deaths();
            context.1.pass_forfeited();
        }
        watched.iter().try_for_each(|position| self.check_peer(context, position, finished))?;
        let mut watchlist = std::mem::take(&mut self.watchlist);
        let checked = watchlist.check_deadlines(team, |position| {
            let &OpenMessage { message, number, .. } = watch::open(position);
            let moved = self.peers[&ContextRank(message.peer)].traffic.oldest_moved
                [message.direction as usize];
            moved.is_none_or(|oldest| oldest > number)
                && !self.waits_for_local_work(context, position)
        });
        let mut has_moved = false;
        for peer in self.peers.values_mut() {
            has_moved |= std::mem::take(&mut peer.traffic.oldest_moved) != [None; 2];
        }
        if has_moved {
            team.channel.note_movement();
        }
        (self.watchlist, self.last_inspection) = (watchlist, Instant::now());
        checked
    }

    /// Gives up on a message now, unless it waits for this rank's own work.
    pub fn expire(&self, context: Context<'_>, position: &StreamPosition) -> Result<(), CallError> {
        if watch::has_ended(position) || self.waits_for_local_work(context, position) {
            return Ok(());
        }
        let mut deadline = Deadline::new(&context.0.channel.timeout);
        deadline.expire();
        watch::check_message(context.0, position, &mut deadline)
    }

    /// The work on this rank that an earlier message waits for, which this one cannot overtake.
    pub fn local_wait(&self, context: Context<'_>, open: &OpenMessage) -> Option<StreamPosition> {
        self.first_local_wait(context, open.message, open.number)
    }

    pub fn first_local_wait(
        &self,
        context: Context<'_>,
        message: Message,
        number: u64,
    ) -> Option<StreamPosition> {
        self.peers.get(&ContextRank(message.peer))?.local_wait(context, message, number)
    }

    /// The next message with `tag` for which no receive has been issued, and its sender. Also returns
    /// whether more may have arrived than has been read.
    pub fn probe(
        &mut self,
        context: Context<'_>,
        (peer, tag): (Option<usize>, u32),
        finished: &mut Finished,
    ) -> Result<(Option<(usize, Data)>, bool), CallError> {
        let (size, start, mut has_moved) =
            (context.0.size(), peer.unwrap_or(self.next_probed), false);
        for member in (start..start + peer.map_or(size, |_| 1)).map(|member| member % size) {
            let (reading, queues) =
                (if tag == 0 { Reading::AsNeeded } else { Reading::Everything }, self.peer(member));
            has_moved |= queues.step(context, reading, finished)?;
            if let Some(data) = queues.unclaimed(context, tag) {
                self.next_probed = if peer.is_none() { member + 1 } else { self.next_probed };
                return Ok((Some((member, data)), has_moved));
            }
        }
        Ok((None, has_moved))
    }

    /// Reads the records of all peers that have sent any.
    pub fn read_everything(
        &mut self,
        context: Context<'_>,
        finished: &mut Finished,
    ) -> Result<(), CallError> {
        for member in context.0.members() {
            if context.0.peek(member, StreamKind::Tagged).is_some()
                || self.peers.contains_key(&member)
            {
                while self.peer(member.0).step(context, Reading::Everything, finished)? {}
            }
        }
        Ok(())
    }

    /// What `remove` waits for: the sends, and the receives whose messages have come or are coming.
    pub fn committed(&self, team: &Team) -> Vec<StreamPosition> {
        let all = self.peers.values().flat_map(|peer| peer.committed(team));
        all.map(|posted| posted.buffer.position().clone()).collect()
    }

    /// For each member that has sent messages which were not received, the first, with its tag.
    pub fn unreceived(&self, team: &Team) -> Vec<(ContextRank, Data, u32)> {
        let first = |member| {
            let (data, tag) = match self.peers.get(&member) {
                Some(peer) => peer.unreceived(team)?,
                None => (Data::decode(team.peek(member, StreamKind::Messages)?)?, 0),
            };
            Some((member, data, tag))
        };
        team.members().filter_map(first).collect()
    }
}
