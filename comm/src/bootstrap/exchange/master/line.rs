//! The messages between rank 0 and a rank that it has admitted. Each has its length in front.

use std::net::TcpStream;

use rustix::event::{PollFd, PollFlags};

use crate::bootstrap::exchange::CARD_BYTES;
use crate::os::ParentOnly;
use crate::transport::tcp::Socket;
use crate::types::{MAX_RANKS, Reader, Report, Writer};

const MAX_MESSAGE_BYTES: usize = MAX_RANKS * CARD_BYTES + 1;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Message {
    Card {
        world_size: usize,
        card: Vec<u8>,
    },
    /// From rank 0, now and then while ranks are arriving.
    Absent(Vec<usize>),
    All(Vec<u8>),
    Failed(Report),
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        let writer = Writer::default();
        let writer = match self {
            Self::Card { world_size, card } => writer.byte(0).small(*world_size).raw(card),
            Self::Absent(ranks) => writer.byte(1).ranks(ranks, 1024),
            Self::All(cards) => writer.byte(2).raw(cards),
            Self::Failed(report) => report.write(writer.byte(3)),
        };
        writer.0
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let reader = &mut Reader(bytes);
        Some(match reader.byte()? {
            0 => Self::Card { world_size: reader.small()?, card: reader.raw(CARD_BYTES)?.to_vec() },
            1 => Self::Absent(reader.ranks()?),
            2 => Self::All(reader.0.to_vec()),
            3 => Self::Failed(Report::read(reader)?),
            _ => return None,
        })
    }
}

pub(super) struct Line {
    socket: Socket,
    arrived: Vec<u8>,
}

/// The other side has gone, or does not speak our language.
pub(super) struct Closed;

impl Line {
    pub fn new(stream: ParentOnly<TcpStream>) -> Self {
        let mut socket = Socket::default();
        socket.attach(stream);
        Self { socket, arrived: Vec::new() }
    }

    pub fn send(&mut self, encoded: &[u8]) {
        self.socket.write(&(encoded.len() as u32).to_le_bytes(), encoded);
    }

    /// Whether the kernel has taken all that was sent.
    pub fn flush(&mut self) -> bool {
        self.socket.flush()
    }

    pub fn event(&self, flags: PollFlags) -> Option<PollFd<'_>> {
        self.socket.stream().map(|stream| PollFd::new(stream, flags))
    }

    /// Memory is taken only for bytes that have arrived.
    pub fn receive(&mut self) -> Result<Option<Message>, Closed> {
        self.socket.flush();
        let mut buffer = [0; 16 << 10];
        loop {
            let whole = Reader(&self.arrived).small().map_or(4, |len| 4 + len);
            if whole > 4 + MAX_MESSAGE_BYTES {
                return Err(Closed);
            }
            if self.arrived.len() == whole {
                return Message::decode(&std::mem::take(&mut self.arrived)[4..])
                    .map(Some)
                    .ok_or(Closed);
            }
            match self.socket.read(&mut buffer[..(whole - self.arrived.len()).min(16 << 10)]) {
                0 if self.socket.has_ended() => return Err(Closed),
                0 => return Ok(None),
                bytes => self.arrived.extend_from_slice(&buffer[..bytes]),
            }
        }
    }
}

#[test]
fn messages_survive_the_trip_and_any_damage() {
    let messages = [
        Message::Card { world_size: 3, card: vec![7; CARD_BYTES] },
        Message::Absent(vec![1, 2, 9]),
        Message::All(vec![1, 2]),
        Message::Failed(Report::of(&crate::Error::invalid("no"), 0, 0)),
    ];
    let samples = messages.each_ref().map(Message::encode);
    assert_eq!(samples.each_ref().map(|bytes| Message::decode(bytes).unwrap()), messages);
    assert!(crate::types::fuzz(&samples, |bytes| Message::decode(bytes).is_some()) > 5000);
}
