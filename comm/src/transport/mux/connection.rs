//! The frames between this rank and one other. Nothing here waits.
//!
//! A frame starts with its stream's key (8 bytes), its length (4) and the receiver's new credit
//! (4).

use std::collections::BTreeMap;
use std::sync::Arc;

use super::flow::Flow;
use super::handler::{ControlHandler, MAX_CONTROL_BYTES};
use super::raw::RawConnection;
use super::state::{Breaks, ControlBuffers, Owed};
use super::{StreamId, StreamSet};
use crate::transport::shm::{Ring, SharedMemory};
use crate::transport::status::PeerStatus;
use crate::transport::tcp::{Network, StripedSocket};
use crate::types::{Error, ErrorKind, Result};

pub(super) const HEADER_BYTES: usize = 16;

/// The most that `send` may put in front of a body.
pub(super) const MAX_PREFIX_BYTES: usize = 24;

const LONGEST_CHEAP_TO_BUFFER: usize = 8 << 10;

pub(crate) struct Connection<H> {
    pub(super) peer: usize,
    pub(super) shm: Arc<SharedMemory>,
    pub(super) network: Option<Arc<Network>>,
    pub handler: H,
    pub(super) raw: RawConnection,
    pub(super) flows: BTreeMap<StreamId, Flow>,
    /// The most requested bytes that the peer may have in flight on one stream.
    pub(super) window: u32,
    header: [u8; HEADER_BYTES],
    pub(super) header_len: usize,
    /// The frame that is arriving, and how much of it is still to come.
    pub(super) arriving: (StreamId, usize),
    pub(super) control: ControlBuffers,
    pub(super) breaks: Breaks,
    pub(super) owed: Owed,
    /// What has come of dialing the peer so far, for as long as that has not succeeded.
    pub dial_account: Option<String>,
    /// Why the connection cannot be made, or has been given up.
    pub(super) fault: Option<Error>,
    pub(super) is_requested: bool,
    /// A caller has read from the connection since the progress thread's last check.
    pub is_attended: bool,
}

impl<H: ControlHandler> Connection<H> {
    pub fn new(
        peer: usize,
        shm: Arc<SharedMemory>,
        network: Option<Arc<Network>>,
        handler: H,
    ) -> Self {
        let ring = shm.index_of(peer).map(|index| Ring::new(&shm, index));
        let over_tcp = network.as_ref().filter(|_| ring.is_none());
        let (cap, connections) =
            over_tcp.map_or((0, 1), |network| (network.staging_cap, network.striping.connections));
        Self {
            window: Flow::window_within(cap),
            peer,
            shm,
            network,
            handler,
            raw: ring.map_or_else(
                || RawConnection::Tcp(StripedSocket::new(connections, 0)),
                RawConnection::Ring,
            ),
            flows: BTreeMap::new(),
            header: [0; HEADER_BYTES],
            header_len: 0,
            arriving: (StreamId::CONTROL, 0),
            control: ControlBuffers::default(),
            breaks: Breaks::default(),
            owed: Owed::default(),
            dial_account: None,
            fault: None,
            is_requested: false,
            is_attended: false,
        }
    }

    /// Sends `prefix` whole and some of `body`, or nothing. Returns how much of both it has sent.
    #[inline]
    pub fn send(&mut self, stream: StreamId, prefix: &[u8], body: &[u8]) -> Result<usize> {
        self.request();
        let sent = self.put(stream, prefix, body)?;
        if sent > 0 {
            return Ok(sent);
        }
        // Credit may be waiting behind other frames, except those that this caller is about to
        // take.
        self.is_attended = true;
        let is_receiving = self.flows.get(&stream).is_some_and(|flow| flow.ahead > 0);
        let until = if is_receiving { stream } else { StreamId::CONTROL };
        self.read_until(until, &mut [], StreamSet::EMPTY);
        self.put(stream, prefix, body)
    }

    /// As `send`, for a caller that knows which streams it is about to read: the `spared` ones, whose
    /// frames it would be a wasted copy to buffer.
    #[inline]
    pub fn send_beside(
        &mut self,
        stream: StreamId,
        prefix: &[u8],
        body: &[u8],
        spared: StreamSet,
    ) -> Result<usize> {
        self.request();
        let sent = self.put(stream, prefix, body)?;
        if sent > 0 {
            return Ok(sent);
        }
        self.is_attended = true;
        self.read_until(StreamId::CONTROL, &mut [], spared);
        self.put(stream, prefix, body)
    }

    #[inline]
    fn put(&mut self, stream: StreamId, prefix: &[u8], body: &[u8]) -> Result<usize> {
        if self.breaks.has_cut(stream.context()) {
            return Ok(0);
        }
        let flow = self.flows.entry(stream).or_insert_with_key(Flow::new);
        let Some(credit) = flow.credit().checked_sub(prefix.len()) else { return Ok(0) };
        if credit == 0 && !body.is_empty() {
            return Ok(0);
        }
        let Some(room) = self.raw.room(&self.shm, body.len().min(credit), body.len())? else {
            return Ok(0);
        };
        let bytes = prefix.len() + room;
        let mut header = [0; HEADER_BYTES + MAX_PREFIX_BYTES];
        header[..HEADER_BYTES].copy_from_slice(&frame_header(
            stream,
            bytes,
            flow.grant(self.window),
        ));
        header[HEADER_BYTES..][..prefix.len()].copy_from_slice(prefix);
        let position =
            self.raw.write(&self.shm, &header[..HEADER_BYTES + prefix.len()], &body[..room]);
        if bytes > 0 {
            flow.note_sent(bytes);
            flow.socket_position = position;
        }
        Ok(bytes)
    }

    /// Whether all that was sent on the stream would arrive even if this process ended now.
    #[inline]
    pub fn has_delivered(&mut self, stream: StreamId) -> bool {
        self.end_of(stream).is_none_or(|position| self.has_delivered_up_to(position))
    }

    /// The socket's position after the stream's last frame. `None` on a ring, which delivers at once.
    #[inline]
    pub fn end_of(&self, stream: StreamId) -> Option<u64> {
        let RawConnection::Tcp(_) = &self.raw else { return None };
        Some(self.flows.get(&stream)?.socket_position)
    }

    #[inline]
    pub fn has_delivered_up_to(&mut self, position: u64) -> bool {
        !self.breaks.has_lost(position)
            && self.socket().is_none_or(|socket| socket.has_sent(position))
    }

    /// Says that the next `bytes` are wanted, so that the peer may send them.
    #[inline]
    pub fn expect(&mut self, stream: StreamId, bytes: usize) {
        self.flows.entry(stream).or_insert_with_key(Flow::new).expect(bytes);
    }

    /// Takes back `expect`, for bytes that have come another way.
    pub fn expect_nothing(&mut self, stream: StreamId) {
        self.flows.entry(stream).and_modify(|flow| flow.ahead = 0);
    }

    /// Fills `into` as far as bytes have arrived. Returns how far.
    #[inline]
    pub fn receive(&mut self, stream: StreamId, into: &mut [u8]) -> Result<usize> {
        self.receive_beside(stream, into, StreamSet::EMPTY)
    }

    /// As `receive`, but it stops at a frame of one of the `spared` streams.
    #[inline]
    pub fn receive_beside(
        &mut self,
        stream: StreamId,
        into: &mut [u8],
        spared: StreamSet,
    ) -> Result<usize> {
        self.request();
        self.is_attended = true;
        let flow = self.flows.entry(stream).or_insert_with_key(Flow::new);
        flow.expect(into.len());
        let unpacked = flow.unpack(into);
        if flow.owes_credit(self.window)
            || !flow.is_known && matches!(self.raw, RawConnection::Tcp(_))
        {
            self.put(stream, &[], &[])?;
        }
        if unpacked == into.len() {
            return Ok(unpacked);
        }
        let read = self.read_until(stream, &mut into[unpacked..], spared);
        Ok(unpacked + read)
    }

    /// Connects, lets the peer know that this rank wants to hear of the context's end, and gives it
    /// the credit to begin a message.
    pub fn announce_interest(&mut self, stream: StreamId) {
        self.request();
        let flow = self.flows.get(&stream);
        let is_known = flow.is_some_and(|flow| flow.is_known);
        if flow.is_some_and(|flow| flow.owes_credit(self.window))
            || !is_known && matches!(self.raw, RawConnection::Tcp(_))
        {
            // Only a ring can fail here.
            let _ = self.put(stream, &[], &[]);
        }
    }

    /// The stream's next word if it has arrived, which stays there for `receive`.
    pub fn peek(&mut self, stream: StreamId) -> Option<u64> {
        self.read_until(StreamId::CONTROL, &mut [], StreamSet::EMPTY);
        let (inbox, mut word) = (&self.flows.get(&stream)?.inbox, [0; 8]);
        word.iter_mut().zip(inbox).for_each(|(byte, arrived)| *byte = *arrived);
        (inbox.len() >= word.len()).then(|| u64::from_ne_bytes(word))
    }

    /// Reads until `into` is full of the stream's bytes, or one of its frames has ended with more
    /// to come, or nothing more has arrived. Other frames are buffered. Returns the bytes in
    /// `into`.
    #[inline]
    fn read_until(&mut self, stream: StreamId, into: &mut [u8], spared: StreamSet) -> usize {
        while self.arriving.1 > 0 || self.begin_frame() {
            let (arriving, left) = self.arriving;
            if left == 0 {
            } else if arriving == stream && stream != StreamId::CONTROL {
                let len = left.min(into.len());
                let rest = into.len() - len;
                let read = self.raw.read(&self.shm, &mut into[..len], rest);
                self.arriving.1 -= read;
                self.flows.entry(stream).and_modify(|flow| flow.note_consumed(read));
                return read;
            } else if spared.has(arriving) || !self.buffer_frame() {
                break;
            }
        }
        0
    }

    /// Returns whether a frame's header has arrived whole.
    #[inline]
    fn begin_frame(&mut self) -> bool {
        self.header_len += self.raw.read(&self.shm, &mut self.header[self.header_len..], 0);
        if self.header_len < HEADER_BYTES || self.fault.is_some() {
            return false;
        }
        self.header_len = 0;
        let header = u128::from_le_bytes(self.header);
        let (stream, bytes, limit) =
            (StreamId(header as u64), (header >> 64) as u32 as usize, (header >> 96) as u32);
        self.arriving = (stream, bytes);
        if self.breaks.has_cut(stream.context()) {
            self.arriving.0 = StreamId::DISCARDED;
            return true;
        }
        let is_proper = match self.flows.get_mut(&stream) {
            Some(flow) => flow.admit(bytes, limit),
            None if stream == StreamId::CONTROL || stream == StreamId::LONG_CONTROL => {
                (1..=MAX_CONTROL_BYTES).contains(&bytes)
            }
            None => self.begin_stream(stream).is_none_or(|flow| flow.admit(bytes, limit)),
        };
        if !is_proper {
            self.protocol_error();
        } else if bytes == 0 {
            // The credit may be for a thread that sleeps.
            self.shm.doorbell().ring();
        }
        is_proper
    }

    /// `None` if the handler refuses the stream.
    #[cold]
    fn begin_stream(&mut self, stream: StreamId) -> Option<&mut Flow> {
        let (is_accepted, reply) = self.handler.on_new_stream(stream.context());
        if let Some(reply) = reply {
            self.send_control_if_connected(&reply);
        }
        is_accepted.then(|| self.flows.entry(stream).or_insert_with_key(Flow::new))
    }

    /// Buffers more of the arriving frame from the ring or socket. Returns whether there was any.
    fn buffer_frame(&mut self) -> bool {
        let (stream, left) = self.arriving;
        let mut buffer = [0; 16 << 10];
        let buffer = &mut buffer[..left.min(16 << 10)];
        let read = self.raw.read(&self.shm, buffer, 0);
        self.arriving.1 -= read;
        if stream == StreamId::CONTROL {
            self.take_control(&buffer[..read], read == left);
        } else if stream == StreamId::LONG_CONTROL {
            self.take_long_control(&buffer[..read]);
        } else if let Some(flow) = self.flows.get_mut(&stream) {
            flow.inbox.extend(&buffer[..read]);
        }
        if read > 0 {
            self.shm.doorbell().ring();
        }
        read > 0
    }

    #[cold]
    pub(super) fn protocol_error(&mut self) {
        let message = format!("rank {} sent bytes that are not leancomm's protocol", self.peer);
        self.give_up(Error::blaming(ErrorKind::Io, vec![self.peer], message));
    }

    /// Hands the kernel what it had no room for.
    #[inline]
    pub fn flush(&mut self) {
        self.socket().map(StripedSocket::flush);
    }

    /// Sends what is waiting, and buffers all that has arrived.
    pub fn drain(&mut self) {
        self.request();
        self.flush();
        self.flush_long_control();
        self.read_until(StreamId::CONTROL, &mut [], StreamSet::EMPTY);
    }

    /// As `drain`, but it stops at a long frame that a caller has asked for. It then returns the
    /// stream's position, which changes once the caller reads.
    pub fn drain_up_to_awaited(&mut self) -> Option<(StreamId, u32)> {
        self.request();
        self.flush();
        self.flush_long_control();
        while self.arriving.1 > 0 || self.begin_frame() {
            let (stream, left) = self.arriving;
            let flow = self.flows.get(&stream).filter(|_| left > LONGEST_CHEAP_TO_BUFFER);
            if let Some(position) = flow.and_then(Flow::awaited_position) {
                return Some((stream, position));
            } else if left > 0 && !self.buffer_frame() {
                break;
            }
        }
        None
    }

    /// As `drain`, but only if the socket has bytes in its read-ahead buffer.
    #[inline]
    pub fn drain_what_is_read(&mut self) {
        if self.socket().is_some_and(|socket| socket.has_read_ahead()) {
            self.read_until(StreamId::CONTROL, &mut [], StreamSet::EMPTY);
        }
    }

    /// Drops a context's streams. Returns whether it had any.
    pub fn close_streams(&mut self, context: u64) -> bool {
        let before = self.flows.len();
        self.breaks.forget(context);
        self.flows.retain(|stream, _| stream.context() != context);
        self.flows.len() < before
    }

    /// For a rank on another node, as of the last read. It says nothing of a connection that has
    /// broken: see `status_in`.
    pub fn status(&self) -> PeerStatus {
        match (&self.fault, &self.raw) {
            (Some(error), _) => PeerStatus::Unreachable(error.clone()),
            (_, RawConnection::Tcp(socket)) if socket.has_ended() => PeerStatus::Dead,
            _ => PeerStatus::Active,
        }
    }

    /// The peer's address, for an error message.
    pub fn address(&mut self) -> String {
        let known = self.socket().and_then(|socket| socket.stream()?.peer_addr().ok());
        let listed = self.network.iter().flat_map(|network| &network.peers[self.peer].addresses);
        let addresses: Vec<_> = listed
            .filter(|&&listed| known.is_none_or(|known| known.ip() == listed.ip()))
            .map(ToString::to_string)
            .collect();
        known
            .filter(|_| addresses.is_empty())
            .map_or(addresses.join(" or "), |known| known.to_string())
    }

    #[inline]
    pub fn socket(&mut self) -> Option<&mut StripedSocket> {
        match &mut self.raw {
            RawConnection::Tcp(socket) => Some(socket),
            RawConnection::Ring(_) => None,
        }
    }

    #[inline]
    pub(super) fn request(&mut self) {
        if !self.is_requested && matches!(self.raw, RawConnection::Tcp(_)) {
            self.is_requested = true;
            if let Some(network) = &self.network {
                network.request(self.peer);
            }
        }
    }

    /// Whether it has no socket yet, and could take one.
    pub fn is_vacant(&mut self) -> bool {
        self.socket().is_some_and(|socket| socket.stream().is_none() && !socket.has_ended())
    }

    pub fn give_up(&mut self, error: Error) {
        self.fault = Some(error);
        self.arriving.1 = 0;
        self.socket().into_iter().for_each(StripedSocket::end);
    }
}

#[inline]
pub(crate) fn frame_header(stream: StreamId, bytes: usize, limit: u32) -> [u8; HEADER_BYTES] {
    (u128::from(stream.0) | (bytes as u128) << 64 | u128::from(limit) << 96).to_le_bytes()
}
