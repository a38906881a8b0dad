//! One byte stream over several TCP connections, which take turns with *stripes* of it.
//!
//! A byte's position decides its connection, so nothing is added to the stream. There is usually
//! only one connection.

use std::net::{IpAddr, TcpStream};
use std::ops::Range;
use std::time::{Duration, Instant};

use super::socket::Socket;
use crate::os::ParentOnly;

/// The most connections between two ranks.
pub(crate) const MAX_CONNECTIONS: usize = 16;

const STRIPE_BYTES: u64 = 64 << 10;

/// Once one connection has closed, how long each of the peer's last stripes may take on another.
const LAST_BYTES_WAIT: Duration = Duration::from_secs(1);

/// Its methods are those of a [`Socket`], unless they say more.
pub(crate) struct StripedSocket {
    sockets: Vec<Socket>,
    layout: Layout,
    written: u64,
    /// Since `layout.origin`.
    received: u64,
    /// When a connection closed, or when a stripe has last ended since.
    closing_since: Option<Instant>,
    has_stalled: bool,
}

#[derive(Clone, Copy)]
struct Layout {
    connections: u64,
    stripe: u64,
    /// The position of the first byte on these connections.
    origin: u64,
}

impl Layout {
    /// The connection for the byte at `offset` from the origin, and what is left of its stripe.
    #[inline]
    fn locate(self, offset: u64) -> (usize, usize) {
        (
            (offset / self.stripe % self.connections) as usize,
            (self.stripe - offset % self.stripe) as usize,
        )
    }

    /// How many of the bytes before `position` go on this connection.
    #[inline]
    fn share(self, index: usize, position: u64) -> u64 {
        let (offset, round) =
            (position.saturating_sub(self.origin), self.stripe * self.connections);
        offset / round * self.stripe
            + (offset % round).saturating_sub(index as u64 * self.stripe).min(self.stripe)
    }

    /// The position of the byte that follows a `share` of this connection.
    fn position(self, index: usize, share: u64) -> u64 {
        let stripes = share / self.stripe * self.connections + index as u64;
        self.origin + stripes * self.stripe + share % self.stripe
    }
}

impl StripedSocket {
    pub fn new(connections: usize, origin: u64) -> Self {
        // A peer that finds one connection broken closes the others, although it is alive.
        let (socket, stripe): (fn() -> Socket, _) = if connections == 1 {
            (Socket::default, 1 << 62)
        } else {
            (Socket::whose_end_is_a_break, STRIPE_BYTES)
        };
        Self {
            sockets: std::iter::repeat_with(socket).take(connections).collect(),
            layout: Layout { connections: connections as u64, stripe, origin },
            written: origin,
            received: 0,
            closing_since: None,
            has_stalled: false,
        }
    }

    pub fn attach(&mut self, index: usize, stream: ParentOnly<TcpStream>) {
        self.sockets[index].attach(stream);
    }

    /// Whether it has its first connection, and not yet this one.
    pub fn lacks(&self, index: usize) -> bool {
        self.stream().is_some()
            && self.sockets.get(index).is_some_and(|socket| socket.stream().is_none())
    }

    /// Of the first connection.
    pub fn stream(&self) -> Option<&TcpStream> {
        self.sockets[0].stream()
    }

    pub fn peer_ip(&self) -> Option<IpAddr> {
        self.sockets[0].peer_ip()
    }

    pub fn has_ended(&self) -> bool {
        self.sockets[0].has_ended()
    }

    pub fn is_broken(&self) -> bool {
        self.has_stalled || self.sockets.iter().any(Socket::is_broken)
    }

    /// Says that a connection has ended or cannot be made. Reading may never come to its turn. After
    /// an orderly end, the others end by themselves, however long their last bytes take.
    pub fn note_closing(&mut self, is_orderly: bool) {
        let has_all = self.sockets.iter().all(|socket| socket.stream().is_some());
        if self.sockets.len() > 1 && self.stream().is_some() && !(is_orderly && has_all) {
            self.closing_since.get_or_insert_with(Instant::now);
        }
    }

    /// Whether a later `read` may find it broken, with no further event.
    pub fn is_closing(&self) -> bool {
        self.closing_since.is_some()
    }

    /// Drops the connections and what they still hold, to take others. Returns the positions that
    /// were not sent.
    pub fn reset(&mut self) -> Range<u64> {
        let (layout, written) = (self.layout, self.written);
        let shares = self.sockets.iter_mut().map(Socket::sent).enumerate();
        let sent =
            shares.map(|(index, share)| layout.position(index, share)).fold(written, u64::min);
        *self = Self::new(self.sockets.len(), written);
        sent + 1..written + 1
    }

    pub fn position(&self) -> u64 {
        self.written
    }

    #[inline]
    fn shares(&mut self, position: u64) -> impl Iterator<Item = (&mut Socket, u64)> {
        let layout = self.layout;
        self.sockets
            .iter_mut()
            .enumerate()
            .map(move |(index, socket)| (socket, layout.share(index, position)))
    }

    pub fn unacknowledged_up_to(&mut self, position: u64) -> u64 {
        self.shares(position).map(|(socket, share)| socket.unacknowledged_up_to(share)).sum()
    }

    pub fn traffic(&mut self) -> u64 {
        self.layout.origin + self.sockets.iter_mut().map(Socket::traffic).sum::<u64>()
    }

    pub fn end(&mut self) {
        self.sockets.iter_mut().for_each(Socket::end);
        (self.closing_since, self.has_stalled) = (None, false);
    }

    #[inline]
    pub fn write(&mut self, mut head: &[u8], mut body: &[u8]) -> u64 {
        while !head.is_empty() || !body.is_empty() {
            let (index, room) = self.layout.locate(self.written - self.layout.origin);
            let (of_head, of_body);
            (of_head, head) = head.split_at(head.len().min(room));
            (of_body, body) = body.split_at(body.len().min(room - of_head.len()));
            self.sockets[index].write(of_head, of_body);
            self.written += (of_head.len() + of_body.len()) as u64;
        }
        self.written
    }

    #[inline]
    pub fn flush(&mut self) -> bool {
        self.sockets.iter_mut().map(Socket::flush).filter(|is_flushed| !is_flushed).count() == 0
    }

    #[inline]
    pub fn has_sent(&mut self, position: u64) -> bool {
        self.shares(position).all(|(socket, share)| socket.has_sent(share))
    }

    pub fn is_settled(&mut self) -> bool {
        self.is_broken() || self.sockets.iter_mut().all(Socket::is_settled)
    }

    pub fn has_read_ahead(&self) -> bool {
        self.sockets[self.layout.locate(self.received).0].has_read_ahead()
    }

    #[inline]
    pub fn read(&mut self, into: &mut [u8]) -> usize {
        let (mut filled, before) = (0, self.received);
        while filled < into.len() {
            let (index, room) = self.layout.locate(self.received);
            let wanted = room.min(into.len() - filled);
            let read = self.sockets[index].read(&mut into[filled..][..wanted]);
            (filled, self.received) = (filled + read, self.received + read as u64);
            if read < wanted {
                break;
            }
        }
        if let Some(since) = &mut self.closing_since {
            if self.received / self.layout.stripe > before / self.layout.stripe {
                *since = Instant::now();
            }
            self.has_stalled |= filled < into.len() && since.elapsed() > LAST_BYTES_WAIT;
        }
        filled
    }
}

#[test]
fn every_byte_has_one_place_on_one_connection() {
    for connections in 1..=4 {
        let (layout, mut shares) = (Layout { connections, stripe: 5, origin: 7 }, [0; 4]);
        for position in 7..99 {
            let (index, room) = layout.locate(position - 7);
            assert!(
                (0..connections as usize)
                    .all(|index| layout.share(index, position) == shares[index])
            );
            assert_eq!(layout.position(index, shares[index]), position);
            assert_eq!(room as u64, 5 - shares[index] % 5);
            shares[index] += 1;
        }
        assert_eq!(layout.share(0, 3), 0);
    }
}

#[test]
fn only_a_reset_or_a_missing_connection_limits_the_wait_for_the_last_bytes() {
    use std::io::Write;
    for (attached, is_orderly, stalls) in [(2, true, false), (2, false, true), (1, true, true)] {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let (mut socket, mut peers) = (StripedSocket::new(2, 0), Vec::new());
        for index in 0..attached {
            let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            socket.attach(index, ParentOnly::new(stream));
            peers.push(listener.accept().unwrap().0);
        }
        socket.note_closing(is_orderly);
        socket.closing_since.iter_mut().for_each(|since| *since -= 2 * LAST_BYTES_WAIT);
        // A trickle of small messages must not put the verdict off.
        peers[0].write_all(&[7]).unwrap();
        assert_eq!((socket.read(&mut [0; 2]), socket.is_broken()), (1, stalls));
    }
}
