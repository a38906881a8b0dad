//! The messages of the meeting.
//!
//! Each is one packet, which starts with the version. Descriptors travel beside it.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use crate::os::{Patience, await_events};
use crate::transport::shm::Credentials;
use crate::types::{Error, ErrorKind, PROTOCOL, Reader, Result, Writer, other_protocol};

/// Enough for the longest list of ranks, in numbers and again as text.
const MAX_PACKET_BYTES: usize = 16 << 10;

/// The kernel passes at most 253 descriptors in a packet.
pub(super) const CREDENTIALS_PER_PACKET: usize = 32;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(2 * CREDENTIALS_PER_PACKET));

#[derive(Debug)]
pub(super) enum Message {
    /// From a guest, with its credentials.
    Hello { rank: usize, size: usize, wants_tcp: bool, secret: String },
    /// From the hub, whenever a rank has arrived.
    Roll { hub: usize, absent: Vec<usize> },
    /// From the hub, with the credentials of the next ranks.
    Credentials,
    /// From a guest, for each packet of credentials.
    Received,
    /// From either side: the meeting is over for this reason.
    Failed(Error),
}

impl Message {
    fn encode(&self) -> Vec<u8> {
        let writer = Writer::default().small(PROTOCOL as usize);
        let writer = match self {
            Self::Hello { rank, size, wants_tcp, secret } => writer
                .byte(0)
                .small(*rank)
                .small(*size)
                .byte((*wants_tcp).into())
                .text(secret, 4096),
            Self::Roll { hub, absent } => writer.byte(1).small(*hub).ranks(absent, 1024),
            Self::Credentials => writer.byte(2),
            Self::Received => writer.byte(3),
            Self::Failed(error) => writer
                .byte(4)
                .byte(error.kind().code())
                .ranks(error.ranks(), 1024)
                .text(&error.to_string(), 8192),
        };
        writer.0
    }

    fn decode(packet: &[u8]) -> Option<Self> {
        let reader = &mut Reader(packet);
        let version = reader.small()? as u32;
        if version != PROTOCOL {
            return Some(Self::Failed(other_protocol(version)));
        }
        Some(match reader.byte()? {
            0 => Self::Hello {
                rank: reader.small()?,
                size: reader.small()?,
                wants_tcp: reader.byte()? != 0,
                secret: reader.text()?,
            },
            1 => Self::Roll { hub: reader.small()?, absent: reader.ranks()? },
            2 => Self::Credentials,
            3 => Self::Received,
            4 => Self::Failed(Error::blaming(
                ErrorKind::from_code(reader.byte()?)?,
                reader.ranks()?,
                reader.text()?,
            )),
            _ => return None,
        })
    }
}

pub(super) enum Incoming {
    Message(Message, Vec<Credentials>),
    NothingYet,
    /// The other side has gone, or does not speak our language.
    Closed,
}

/// A connected socket that never blocks.
pub(super) struct Connection(pub OwnedFd);

impl Connection {
    /// Sends a message that may be lost, because the other side is gone or not reading.
    pub fn tell(&self, message: &Message) {
        let _ = net::send(&self.0, &message.encode(), SendFlags::NOSIGNAL);
    }

    /// Sends a message with credentials, calling `wait` for as long as the kernel has no room.
    /// If the other side has gone, the next `receive` says so.
    pub fn send(
        &self,
        message: &Message,
        credentials: &[Credentials],
        mut wait: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let descriptors: Vec<_> = credentials.as_flattened().iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(&descriptors)));
        let packet = message.encode();
        loop {
            match net::sendmsg(&self.0, &[IoSlice::new(&packet)], &mut control, SendFlags::NOSIGNAL)
            {
                Ok(_) | Err(Errno::PIPE | Errno::CONNRESET) => return Ok(()),
                // `ulimit -n` also caps the descriptors that a user's processes have in flight.
                Err(Errno::AGAIN | Errno::TOOMANYREFS | Errno::INTR) => wait()?,
                Err(errno) => return Err(Error::io("hand descriptors to another rank", errno)),
            }
            std::thread::sleep(Patience::TICK);
        }
    }

    pub fn receive(&self) -> Result<Incoming> {
        let failed = |errno| Error::io("take descriptors from another rank", errno);
        let mut packet = vec![0; MAX_PACKET_BYTES];
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC;
        let received =
            match net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut packet)], &mut control, flags) {
                Ok(received) => received,
                // A reset is reported once, ahead of any last words that are still queued.
                Err(Errno::AGAIN | Errno::INTR | Errno::CONNRESET) => {
                    return Ok(Incoming::NothingYet);
                }
                Err(errno) => return Err(failed(errno)),
            };
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(failed(Errno::MFILE));
        }
        let mut credentials = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(mut descriptors) = message {
                credentials.extend(std::iter::from_fn(|| {
                    Some([descriptors.next()?, descriptors.next()?])
                }));
            }
        }
        let message = Message::decode(&packet[..received.bytes]);
        Ok(message.map_or(Incoming::Closed, |message| Incoming::Message(message, credentials)))
    }
}

/// Waits one tick at most for something to read. Returns which of the sockets have something.
pub(super) fn await_input<'a>(sockets: impl IntoIterator<Item = &'a OwnedFd>) -> Vec<bool> {
    let mut polled: Vec<_> =
        sockets.into_iter().map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
    await_events(&mut polled, Patience::TICK);
    polled.iter().map(|socket| !socket.revents().is_empty()).collect()
}

#[test]
fn no_packet_makes_the_decoder_panic() {
    let hello =
        Message::Hello { rank: 1, size: 2, wants_tcp: true, secret: "sésame".to_owned() }.encode();
    assert!(
        matches!(Message::decode(&hello), Some(Message::Hello { rank: 1, size: 2, wants_tcp: true, secret }) if secret == "sésame")
    );
    let samples = [
        hello,
        Message::Roll { hub: 0, absent: vec![1, 3] }.encode(),
        Message::Failed(crate::bootstrap::setbacks::lost(3)).encode(),
    ];
    assert!(crate::types::fuzz(&samples, |packet| Message::decode(packet).is_some()) > 5000);
}

#[test]
fn another_version_is_a_mismatch() {
    let mut packet = Message::Received.encode();
    packet[0] += 1;
    assert!(
        matches!(Message::decode(&packet), Some(Message::Failed(error)) if error.kind() == ErrorKind::Mismatch)
    );
}
