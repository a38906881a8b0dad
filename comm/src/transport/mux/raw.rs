//! The ring or socket that a connection runs over.

use crate::transport::shm::{Ring, SharedMemory};
use crate::transport::tcp::StripedSocket;
use crate::types::Result;

/// Small enough that the streams of a connection take turns.
const LARGEST_TCP_FRAME: usize = 512 << 10;

pub(super) enum RawConnection {
    Ring(Ring),
    Tcp(StripedSocket),
}

impl RawConnection {
    /// How much of `wanted` bytes `write` would take now, if it would take a frame at all. The body
    /// has `left` bytes in all.
    #[inline]
    pub fn room(
        &mut self,
        shm: &SharedMemory,
        wanted: usize,
        left: usize,
    ) -> Result<Option<usize>> {
        match self {
            Self::Ring(ring) => ring.room(shm, wanted, left),
            Self::Tcp(socket) => Ok(socket.flush().then_some(wanted.min(LARGEST_TCP_FRAME))),
        }
    }

    /// Takes a frame for which there is room. Returns the position for `StripedSocket::has_sent`.
    #[inline]
    pub fn write(&mut self, shm: &SharedMemory, header: &[u8], body: &[u8]) -> u64 {
        match self {
            Self::Ring(ring) => {
                ring.write(shm, header, body);
                0
            }
            Self::Tcp(socket) => socket.write(header, body),
        }
    }

    /// Reads what has arrived. `rest` is how much more the reader wants after this.
    #[inline]
    pub fn read(&mut self, shm: &SharedMemory, into: &mut [u8], rest: usize) -> usize {
        match self {
            Self::Ring(ring) => ring.read(shm, into, rest),
            Self::Tcp(socket) => socket.read(into),
        }
    }
}
