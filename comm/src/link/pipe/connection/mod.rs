//! The frames between this rank and one other. Nothing here waits.
//!
//! A frame starts with its pipe's key (8 bytes), its length (4) and the receiver's new credit (4).

mod shortcut;

use std::collections::{BTreeMap, BTreeSet};
use std::net::TcpStream;

use super::control::MAX_CONTROL_BYTES;
use super::flow::Flow;
use super::wire::Wire;
use super::{Control, Key};
use crate::link::Link;
use crate::link::blame::Standing;
use crate::link::shm::Ring;
use crate::link::tcp::Socket;
use crate::os::{ParentOnly, lock};
use crate::types::{Error, ErrorKind, Report, Result};

const HEAD_BYTES: usize = 16;

/// The most that `send` may put in front of a body.
const MAX_PREFIX_BYTES: usize = 24;

pub(crate) struct Connection {
    peer: usize,
    wire: Wire,
    flows: BTreeMap<Key, Flow>,
    head: [u8; HEAD_BYTES],
    head_len: usize,
    /// The frame that is arriving, and how much of it is still to come.
    arriving: (Key, usize),
    control: Vec<u8>,
    /// The open contexts that the peer has left, with its report if it has failed there.
    endings: BTreeMap<u64, Option<Report>>,
    /// Why the connection cannot be made, or has been given up.
    fault: Option<Error>,
    is_requested: bool,
    /// A caller has read it since the service's last look.
    pub is_attended: bool,
    pub first_loss: Option<usize>,
    /// The ranks beside the peer whose end it has told of.
    pub dead_neighbours: BTreeSet<usize>,
}

impl Connection {
    pub(in crate::link) fn new(link: &Link, peer: usize) -> Self {
        let ring = link.host.index_of(peer).map(|index| Ring::new(&link.host, index));
        Self {
            peer,
            wire: ring.map_or_else(|| Wire::Tcp(Socket::default()), Wire::Ring),
            flows: BTreeMap::new(),
            head: [0; HEAD_BYTES],
            head_len: 0,
            arriving: (Key::CONTROL, 0),
            control: Vec::new(),
            endings: BTreeMap::new(),
            fault: None,
            is_requested: false,
            is_attended: false,
            first_loss: None,
            dead_neighbours: BTreeSet::new(),
        }
    }

    /// Sends `prefix` whole and some of `body`, or nothing. Returns how much of both it has sent.
    #[inline]
    pub(in crate::link) fn send(
        &mut self,
        link: &Link,
        key: Key,
        prefix: &[u8],
        body: &[u8],
    ) -> Result<usize> {
        self.request(link);
        let sent = self.put(link, key, prefix, body)?;
        if sent > 0 {
            return Ok(sent);
        }
        // Credit may be waiting behind other frames, except those that this caller is about to take.
        self.is_attended = true;
        let is_receiving = self.flows.get(&key).is_some_and(|flow| flow.ahead > 0);
        self.read_until(link, if is_receiving { key } else { Key::CONTROL }, &mut []);
        self.put(link, key, prefix, body)
    }

    #[inline]
    fn put(&mut self, link: &Link, key: Key, prefix: &[u8], body: &[u8]) -> Result<usize> {
        let flow = self.flows.entry(key).or_insert_with_key(Flow::new);
        let Some(credit) = flow.credit().checked_sub(prefix.len()) else { return Ok(0) };
        if credit == 0 && !body.is_empty() {
            return Ok(0);
        }
        let Some(room) = self.wire.room(link, body.len().min(credit), body.len())? else {
            return Ok(0);
        };
        let bytes = prefix.len() + room;
        let mut head = [0; HEAD_BYTES + MAX_PREFIX_BYTES];
        head[..HEAD_BYTES].copy_from_slice(&frame_head(key, bytes, flow.grant()));
        head[HEAD_BYTES..][..prefix.len()].copy_from_slice(prefix);
        let mark = self.wire.write(link, &head[..HEAD_BYTES + prefix.len()], &body[..room]);
        if bytes > 0 {
            flow.note_sent(bytes);
            flow.wire_mark = mark;
        }
        Ok(bytes)
    }

    /// Whether all that was sent on the pipe would arrive even if this process ended now.
    #[inline]
    pub(in crate::link) fn has_delivered(&mut self, key: Key) -> bool {
        let Wire::Tcp(socket) = &mut self.wire else { return true };
        self.flows.get(&key).is_none_or(|flow| socket.has_sent(flow.wire_mark))
    }

    /// Says that the next `bytes` are wanted, so that the peer may send them.
    #[inline]
    pub(in crate::link) fn expect(&mut self, key: Key, bytes: usize) {
        self.flows.entry(key).or_insert_with_key(Flow::new).expect(bytes);
    }

    /// Fills `into` as far as bytes have arrived. Returns how far.
    #[inline]
    pub(in crate::link) fn receive(
        &mut self,
        link: &Link,
        key: Key,
        into: &mut [u8],
    ) -> Result<usize> {
        self.request(link);
        self.is_attended = true;
        let flow = self.flows.entry(key).or_insert_with_key(Flow::new);
        flow.expect(into.len());
        let unpacked = flow.unpack(into);
        if flow.owes_credit() || !flow.is_known && matches!(self.wire, Wire::Tcp(_)) {
            self.put(link, key, &[], &[])?;
        }
        if unpacked == into.len() {
            return Ok(unpacked);
        }
        let read = self.read_until(link, key, &mut into[unpacked..]);
        Ok(unpacked + read)
    }

    /// Reads until `into` is full of the pipe's bytes, or one of its frames has ended with more to
    /// come, or nothing more has arrived. Other frames are put aside. Returns the bytes in `into`.
    #[inline]
    fn read_until(&mut self, link: &Link, key: Key, into: &mut [u8]) -> usize {
        while self.arriving.1 > 0 || self.begin_frame(link) {
            let (arriving, left) = self.arriving;
            if left == 0 {
            } else if arriving == key && key != Key::CONTROL {
                let len = left.min(into.len());
                let rest = into.len() - len;
                let read = self.wire.read(link, &mut into[..len], rest);
                self.arriving.1 -= read;
                self.flows.entry(key).and_modify(|flow| flow.note_consumed(read));
                return read;
            } else if !self.put_aside(link) {
                break;
            }
        }
        0
    }

    /// Returns whether a frame's head has arrived whole.
    #[inline]
    fn begin_frame(&mut self, link: &Link) -> bool {
        self.head_len += self.wire.read(link, &mut self.head[self.head_len..], 0);
        if self.head_len < HEAD_BYTES || self.fault.is_some() {
            return false;
        }
        self.head_len = 0;
        let head = u128::from_le_bytes(self.head);
        let (key, bytes, limit) =
            (Key(head as u64), (head >> 64) as u32 as usize, (head >> 96) as u32);
        self.arriving = (key, bytes);
        let is_proper = match self.flows.get_mut(&key) {
            Some(flow) => flow.admit(bytes, limit),
            None if key == Key::CONTROL => (1..=MAX_CONTROL_BYTES).contains(&bytes),
            None => self.begin_pipe(link, key).is_none_or(|flow| flow.admit(bytes, limit)),
        };
        if !is_proper {
            self.refuse_junk();
        } else if bytes == 0 {
            // The credit may be for a thread that sleeps.
            link.host.post_bell().ring();
        }
        is_proper
    }

    /// `None` if the context is closed. The peer is told so, or of its failure.
    #[cold]
    fn begin_pipe(&mut self, link: &Link, key: Key) -> Option<&mut Flow> {
        let context = key.context();
        // In this order: an invitation goes only once its pipes are open.
        let is_invited = link.has_invitation(context);
        let state =
            lock(&link.pipes.contexts).get(&context).cloned().or(is_invited.then_some(None));
        if state != Some(None) {
            let closed = || {
                lock(&link.pipes.last_failures)
                    .iter()
                    .find(|(id, _)| *id == context)
                    .map(|(_, report)| report.clone())
            };
            self.tell_if_connected(
                link,
                &Control::Notice { context, report: state.clone().unwrap_or_else(closed) },
            );
        }
        state.map(|_| self.flows.entry(key).or_insert_with_key(Flow::new))
    }

    /// Takes more of the arriving frame off the wire. Returns whether there was any.
    fn put_aside(&mut self, link: &Link) -> bool {
        let (key, left) = self.arriving;
        let mut buffer = [0; 16 << 10];
        let buffer = &mut buffer[..left.min(16 << 10)];
        let read = self.wire.read(link, buffer, 0);
        self.arriving.1 -= read;
        if key == Key::CONTROL {
            self.control.extend_from_slice(&buffer[..read]);
            if read == left {
                match Control::decode(&std::mem::take(&mut self.control)) {
                    Some(message) => self.obey(link, message),
                    None => self.refuse_junk(),
                }
            }
        } else if let Some(flow) = self.flows.get_mut(&key) {
            flow.inbox.extend(&buffer[..read]);
        }
        if read > 0 {
            link.host.post_bell().ring();
        }
        read > 0
    }

    fn obey(&mut self, link: &Link, message: Control) {
        match message {
            Control::Invite(invitation) => link.file_invitation(self.peer, invitation),
            Control::Notice { context, report } => {
                link.withdraw_invitation(self.peer, context, &report);
                if let Some(Report { kind: ErrorKind::PeerLost, culprits, .. }) = &report {
                    self.first_loss = self.first_loss.or(culprits.first().copied());
                }
                if lock(&link.pipes.contexts).contains_key(&context) {
                    self.endings.entry(context).or_insert(report);
                } else {
                    self.forget(context);
                }
            }
            Control::Death { rank } => _ = self.dead_neighbours.insert(rank),
            Control::Ask { question, about, key, freshness } => {
                let testimonies = link.testimonies_from(about, &key, freshness);
                self.tell(link, &Control::Answer { question, testimonies });
            }
            Control::Answer { question, testimonies } => {
                lock(&link.pipes.answers)
                    .entry(question)
                    .and_modify(|answers| answers.extend(testimonies));
            }
        }
    }

    #[cold]
    fn refuse_junk(&mut self) {
        let message = format!("rank {} sent bytes that are not leancomm's protocol", self.peer);
        self.give_up(Error::blaming(ErrorKind::Io, vec![self.peer], message));
    }

    /// Sends what is waiting, and puts aside all that has arrived.
    pub fn drain(&mut self, link: &Link) {
        self.request(link);
        self.socket().map(Socket::flush);
        self.read_until(link, Key::CONTROL, &mut []);
    }

    /// As `drain`, but only if that is known to find something.
    #[inline]
    pub fn drain_what_is_read(&mut self, link: &Link) {
        if self.socket().is_some_and(|socket| socket.has_read_ahead()) {
            self.read_until(link, Key::CONTROL, &mut []);
        }
    }

    /// Queues a message for a rank across the network.
    pub(in crate::link) fn tell(&mut self, link: &Link, message: &Control) {
        self.request(link);
        if let Some(socket) = self.socket() {
            let bytes = message.encode();
            socket.write(&frame_head(Key::CONTROL, bytes.len(), 0), &bytes);
        }
    }

    pub(in crate::link) fn tell_if_connected(&mut self, link: &Link, message: &Control) {
        if self.is_requested {
            self.tell(link, message);
        }
    }

    /// Drops all that belongs to a context. Returns whether the peer may be waiting in it.
    pub(in crate::link) fn forget(&mut self, context: u64) -> bool {
        let before = self.flows.len();
        self.flows.retain(|key, _| key.context() != context);
        self.endings.remove(&context).is_none() && self.flows.len() < before
    }

    /// For a rank across the network, as of the last read.
    pub(in crate::link) fn standing(&self, context: Option<u64>) -> Standing {
        match (context.and_then(|context| self.endings.get(&context)), &self.fault, &self.wire) {
            (Some(Some(report)), ..) => Standing::Failed(report.clone()),
            (Some(None), ..) => Standing::Left,
            (_, Some(error), _) => Standing::Unreachable(error.clone()),
            (.., Wire::Tcp(socket)) if socket.has_ended() => Standing::Dead,
            _ => Standing::Active,
        }
    }

    /// Where the peer is, for a message.
    pub fn address(&mut self, link: &Link) -> String {
        let known = self.socket().and_then(|socket| socket.stream()?.peer_addr().ok());
        let listed = link.network.iter().flat_map(|network| &network.peers[self.peer].addresses);
        let addresses: Vec<_> = listed
            .filter(|&&listed| known.is_none_or(|known| known.ip() == listed.ip()))
            .map(ToString::to_string)
            .collect();
        known
            .filter(|_| addresses.is_empty())
            .map_or(addresses.join(" or "), |known| known.to_string())
    }

    #[inline]
    pub fn socket(&mut self) -> Option<&mut Socket> {
        match &mut self.wire {
            Wire::Tcp(socket) => Some(socket),
            Wire::Ring(_) => None,
        }
    }

    #[inline]
    fn request(&mut self, link: &Link) {
        if !self.is_requested && matches!(self.wire, Wire::Tcp(_)) {
            self.is_requested = true;
            link.network.iter().for_each(|network| network.request(self.peer));
        }
    }

    /// Whether it has no socket yet, and could take one.
    pub fn is_vacant(&mut self) -> bool {
        self.socket().is_some_and(|socket| socket.stream().is_none() && !socket.has_ended())
    }

    pub fn connect(&mut self, stream: ParentOnly<TcpStream>) {
        self.is_requested = true;
        self.socket().into_iter().zip([stream]).for_each(|(socket, stream)| socket.attach(stream));
    }

    pub fn give_up(&mut self, error: Error) {
        self.fault = Some(error);
        self.arriving.1 = 0;
        self.socket().into_iter().for_each(Socket::end);
    }
}

#[inline]
fn frame_head(key: Key, bytes: usize, limit: u32) -> [u8; HEAD_BYTES] {
    (u128::from(key.0) | (bytes as u128) << 64 | u128::from(limit) << 96).to_le_bytes()
}

#[cfg(test)]
mod tests;
