//! What a connection runs over.

use crate::link::Link;
use crate::link::shm::Ring;
use crate::link::tcp::Socket;
use crate::types::Result;

/// Small enough that the pipes of a connection take turns.
const LARGEST_TCP_FRAME: usize = 512 << 10;

pub(super) enum Wire {
    Ring(Ring),
    Tcp(Socket),
}

impl Wire {
    /// How much of `wanted` bytes `write` would take now, if it would take a frame at all. The body has
    /// `left` bytes in all.
    #[inline]
    pub fn room(&mut self, link: &Link, wanted: usize, left: usize) -> Result<Option<usize>> {
        match self {
            Self::Ring(ring) => ring.room(&link.host, wanted, left),
            Self::Tcp(socket) => Ok(socket.flush().then_some(wanted.min(LARGEST_TCP_FRAME))),
        }
    }

    /// Takes a frame for which there is room. Returns the position for `Socket::has_sent`.
    #[inline]
    pub fn write(&mut self, link: &Link, head: &[u8], body: &[u8]) -> u64 {
        match self {
            Self::Ring(ring) => {
                ring.write(&link.host, head, body);
                0
            }
            Self::Tcp(socket) => socket.write(head, body),
        }
    }

    /// Reads what has arrived. `rest` is how much more the reader wants after this.
    #[inline]
    pub fn read(&mut self, link: &Link, into: &mut [u8], rest: usize) -> usize {
        match self {
            Self::Ring(ring) => ring.read(&link.host, into, rest),
            Self::Tcp(socket) => socket.read(into),
        }
    }
}
