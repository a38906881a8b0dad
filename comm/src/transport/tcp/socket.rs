//! A TCP connection that never blocks, and takes whole messages even before it is connected.

use std::io::{IoSlice, IoSliceMut};
use std::net::TcpStream;
use std::ops::Range;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags};

use crate::os::{Backlog, ParentOnly};

/// A small frame arrives in one system call, with its header.
const READ_AHEAD_BYTES: usize = 8 << 10;

/// This many bytes go out at once, even on a new connection, so the kernel need not be asked.
const SENT_AT_ONCE: u64 = 4 << 10;

#[derive(Default)]
pub(crate) struct Socket {
    stream: Option<ParentOnly<TcpStream>>,
    has_ended: bool,
    read_ahead: Vec<u8>,
    unread: Range<usize>,
    /// What the kernel has not taken yet, from `flushed` on.
    outbox: Vec<u8>,
    flushed: usize,
    /// Positions: all that was written, and all that is known to be on the network.
    written: u64,
    sent: u64,
}

impl Socket {
    pub fn attach(&mut self, stream: ParentOnly<TcpStream>) {
        self.stream = Some(stream);
        self.read_ahead = vec![0; READ_AHEAD_BYTES];
        self.flush();
    }

    pub fn stream(&self) -> Option<&TcpStream> {
        self.stream.as_deref()
    }

    /// The other side has closed, and all its bytes have been read.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub fn end(&mut self) {
        self.has_sent(u64::MAX);
        *self = Self { has_ended: true, written: self.written, sent: self.sent, ..Self::default() };
    }

    /// Returns the position after these bytes.
    #[inline]
    pub fn write(&mut self, head: &[u8], body: &[u8]) -> u64 {
        let taken =
            if self.flush() { self.send(&[IoSlice::new(head), IoSlice::new(body)]) } else { 0 };
        if taken < head.len() + body.len() && !self.has_ended {
            self.outbox.extend_from_slice(&head[taken.min(head.len())..]);
            self.outbox.extend_from_slice(&body[taken.saturating_sub(head.len())..]);
        }
        self.written += (head.len() + body.len()) as u64;
        self.written
    }

    /// Returns whether it is connected and the kernel has taken everything.
    #[inline]
    pub fn flush(&mut self) -> bool {
        if !self.outbox.is_empty() {
            self.flushed += self.send(&[IoSlice::new(&self.outbox[self.flushed..])]);
            if self.flushed == self.outbox.len() {
                (self.outbox, self.flushed) = (Vec::new(), 0);
            }
        }
        self.outbox.is_empty() && self.stream.is_some()
    }

    /// A broken connection takes nothing. Reading finds that out, after the peer's final bytes.
    #[inline]
    fn send(&self, parts: &[IoSlice<'_>]) -> usize {
        let send = |stream| {
            net::sendmsg(stream, parts, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)
                .ok()
        };
        self.stream.as_ref().and_then(send).unwrap_or(0)
    }

    /// Whether all up to `position` is on the network. What the kernel still holds is lost if this
    /// process ends with unread input, since that resets the connection.
    #[inline]
    pub fn has_sent(&mut self, position: u64) -> bool {
        if position <= self.sent {
            return true;
        }
        self.flush();
        let Some(stream) = &self.stream else { return false };
        let taken = self.written - (self.outbox.len() - self.flushed) as u64;
        if position <= taken && position - self.sent <= SENT_AT_ONCE {
            return true;
        }
        self.sent = taken.saturating_sub(Backlog::Unsent.of(stream) as u64);
        position <= self.sent
    }

    /// Whether the other side's kernel has acknowledged everything, or never will.
    pub fn is_settled(&mut self) -> bool {
        self.flush();
        self.outbox.is_empty()
            && self.stream.as_ref().is_none_or(|stream| Backlog::Unacknowledged.of(stream) == 0)
    }

    pub fn has_read_ahead(&self) -> bool {
        !self.unread.is_empty()
    }

    /// Returns how much has arrived of `into`.
    #[inline]
    pub fn read(&mut self, into: &mut [u8]) -> usize {
        let known = self.take_read_ahead(into);
        let (Some(stream), into @ [_, ..]) = (&self.stream, &mut into[known..]) else {
            return known;
        };
        let is_direct = into.len() >= READ_AHEAD_BYTES;
        let received = if is_direct {
            // With the next frame's header.
            let parts = &mut [IoSliceMut::new(into), IoSliceMut::new(&mut self.read_ahead[..64])];
            net::recvmsg(stream, parts, &mut Default::default(), RecvFlags::empty())
                .map(|received| received.bytes)
        } else {
            net::recv(stream, &mut self.read_ahead[..], RecvFlags::empty()).map(|(bytes, _)| bytes)
        };
        match received {
            Err(Errno::AGAIN | Errno::INTR) => known,
            Ok(0) | Err(_) => {
                self.end();
                known
            }
            Ok(bytes) if is_direct => {
                self.unread = 0..bytes.saturating_sub(into.len());
                known + bytes.min(into.len())
            }
            Ok(bytes) => {
                self.unread = 0..bytes;
                known + self.take_read_ahead(into)
            }
        }
    }

    #[inline]
    fn take_read_ahead(&mut self, into: &mut [u8]) -> usize {
        let bytes = into.len().min(self.unread.len());
        into[..bytes].copy_from_slice(&self.read_ahead[self.unread.start..][..bytes]);
        self.unread.start += bytes;
        bytes
    }
}
