//! Messages over TCP, each with its length in front as a little-endian `u32`.

use std::net::{IpAddr, TcpStream};

use rustix::event::{PollFd, PollFlags};

use super::protocol::{Incoming, RendezvousMessage, RendezvousSocket};
use crate::bootstrap::exchange::PEER_INFO_BYTES;
use crate::os::ParentOnly;
use crate::transport::tcp::Socket;
use crate::types::{MAX_RANKS, Result, decode};

/// `Gathered` for the largest job, with its tag and length.
const MAX_MESSAGE_BYTES: usize = MAX_RANKS * PEER_INFO_BYTES + 5;

pub(super) struct FramedSocket {
    socket: Socket,
    arrived: Vec<u8>,
}

impl FramedSocket {
    pub fn new(stream: ParentOnly<TcpStream>) -> Self {
        let mut socket = Socket::default();
        socket.attach(stream);
        Self { socket, arrived: Vec::new() }
    }

    /// Whether the kernel has taken all that was sent.
    pub fn flush(&mut self) -> bool {
        self.socket.flush()
    }

    /// This host's end, unless that is loopback.
    pub fn route(&self) -> Option<IpAddr> {
        let own = self.socket.stream()?.local_addr().ok()?.ip();
        (!own.is_loopback()).then_some(own)
    }

    pub fn event(&self, flags: PollFlags) -> Option<PollFd<'_>> {
        self.socket.stream().map(|stream| PollFd::new(stream, flags))
    }
}

impl RendezvousSocket for FramedSocket {
    fn send(&mut self, message: &[u8]) {
        self.socket.write(&(message.len() as u32).to_le_bytes(), message);
    }

    fn readable(&self) -> Option<PollFd<'_>> {
        self.event(PollFlags::IN)
    }

    /// Memory is taken only for bytes that have arrived.
    fn receive(&mut self) -> Result<Incoming> {
        self.socket.flush();
        let mut buffer = [0; 16 << 10];
        loop {
            let whole =
                4 + self.arrived.first_chunk().map_or(0, |len| u32::from_le_bytes(*len) as usize);
            if whole > 4 + MAX_MESSAGE_BYTES {
                return Ok(Incoming::Closed);
            }
            if self.arrived.len() == whole {
                let message = decode(&std::mem::take(&mut self.arrived)[4..]).filter(|message| {
                    !matches!(message, RendezvousMessage::Join { data, .. } if data.len() != PEER_INFO_BYTES)
                });
                return Incoming::of(message);
            }
            match self.socket.read(&mut buffer[..(whole - self.arrived.len()).min(16 << 10)]) {
                0 if self.socket.has_ended() || self.socket.is_broken() => {
                    return Ok(Incoming::Closed);
                }
                0 => return Ok(Incoming::NothingYet),
                bytes => self.arrived.extend_from_slice(&buffer[..bytes]),
            }
        }
    }
}
