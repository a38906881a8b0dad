//! A TCP connection that never blocks, and takes whole messages even before it is connected.

use std::io::{IoSlice, IoSliceMut};
use std::net::{IpAddr, TcpStream};
use std::ops::Range;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags, sockopt};

use crate::os::{Backlog, ParentOnly};

/// A small frame arrives in one system call, with its header.
const READ_AHEAD_BYTES: usize = 8 << 10;

/// This many bytes go out at once, even on a new connection, so the kernel need not be asked.
const SENT_AT_ONCE: u64 = 4 << 10;

/// Firewalls and NATs forget a connection after a few idle minutes.
const KEEPALIVE: Duration = Duration::from_secs(20);

/// Unanswered probes for 15 minutes, which is as long as the kernel repeats data.
const KEEPALIVE_PROBES: u32 = 45;

#[derive(Default)]
pub(crate) struct Socket {
    stream: Option<ParentOnly<TcpStream>>,
    /// The kernel forgets it when the connection is reset.
    peer_ip: Option<IpAddr>,
    has_ended: bool,
    /// The end of its input is no orderly one, as when a send has taken the socket's error.
    is_end_a_break: bool,
    is_broken: bool,
    read_ahead: Vec<u8>,
    unread: Range<usize>,
    /// What the kernel has not taken yet, from `flushed` on.
    outbox: Vec<u8>,
    flushed: usize,
    /// Positions: all that was written, and all that is known to be on the network.
    written: u64,
    sent: u64,
    received: u64,
}

impl Socket {
    pub fn whose_end_is_a_break() -> Self {
        Self { is_end_a_break: true, ..Self::default() }
    }

    pub fn attach(&mut self, stream: ParentOnly<TcpStream>) {
        // Where a sandbox has no keepalive, the connection still works.
        let _ = sockopt::set_tcp_keepidle(&stream, KEEPALIVE)
            .and_then(|()| sockopt::set_tcp_keepintvl(&stream, KEEPALIVE))
            .and_then(|()| sockopt::set_tcp_keepcnt(&stream, KEEPALIVE_PROBES))
            .and_then(|()| sockopt::set_socket_keepalive(&stream, true));
        self.peer_ip = stream.peer_addr().ok().map(|address| address.ip());
        self.stream = Some(stream);
        self.read_ahead = vec![0; READ_AHEAD_BYTES];
        self.flush();
    }

    pub fn stream(&self) -> Option<&TcpStream> {
        self.stream.as_deref()
    }

    pub fn peer_ip(&self) -> Option<IpAddr> {
        self.peer_ip
    }

    /// The other side has closed, and all its bytes have been read.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// The connection was reset or has timed out, and all that has arrived has been read. The other
    /// side may have died, or may be well.
    pub fn is_broken(&self) -> bool {
        self.is_broken
    }

    /// The position up to which all is on the network.
    pub fn sent(&mut self) -> u64 {
        self.has_sent(u64::MAX);
        self.sent
    }

    /// How much of what was written up to `position` the other side's kernel has yet to acknowledge.
    pub fn unacknowledged_up_to(&mut self, position: u64) -> u64 {
        self.flush();
        let in_kernel = self.stream.as_ref().map_or(0, |stream| Backlog::Unacknowledged.of(stream));
        let backlog = (self.outbox.len() - self.flushed + in_kernel) as u64;
        position.saturating_sub(self.written.saturating_sub(backlog))
    }

    /// The bytes that have arrived at either end. It grows for as long as the link is alive and busy.
    pub fn traffic(&mut self) -> u64 {
        self.received + self.written - self.unacknowledged_up_to(self.written)
    }

    pub fn end(&mut self) {
        self.has_sent(u64::MAX);
        *self = Self { has_ended: true, written: self.written, sent: self.sent, ..Self::default() };
    }

    /// Returns the position after these bytes.
    #[inline]
    pub fn write(&mut self, head: &[u8], body: &[u8]) -> u64 {
        let parts = [IoSlice::new(head), IoSlice::new(body)];
        let taken =
            if self.flush() { send(&self.stream, &parts, &mut self.is_end_a_break) } else { 0 };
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
            let rest = [IoSlice::new(&self.outbox[self.flushed..])];
            self.flushed += send(&self.stream, &rest, &mut self.is_end_a_break);
            if self.flushed == self.outbox.len() {
                (self.outbox, self.flushed) = (Vec::new(), 0);
            }
        }
        self.outbox.is_empty() && self.stream.is_some()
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
        self.is_broken || self.unacknowledged_up_to(self.written) == 0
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
        self.received += received.unwrap_or(0) as u64;
        match received {
            Err(Errno::AGAIN | Errno::INTR) => known,
            Ok(0) if !self.is_end_a_break && !self.is_broken => {
                self.end();
                known
            }
            Ok(0) | Err(_) => {
                self.is_broken = true;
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

/// A broken connection takes nothing. Reading finds that out, after the peer's final bytes.
#[inline]
fn send(
    stream: &Option<ParentOnly<TcpStream>>,
    parts: &[IoSlice<'_>],
    has_error: &mut bool,
) -> usize {
    let Some(stream) = stream else { return 0 };
    let sent =
        net::sendmsg(stream, parts, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL);
    *has_error |= sent.is_err_and(|errno| errno != Errno::AGAIN && errno != Errno::INTR);
    sent.unwrap_or(0)
}
