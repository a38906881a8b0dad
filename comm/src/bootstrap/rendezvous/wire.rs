//! The messages of the meeting.
//!
//! Each is one packet: a version, a tag, a count and that many numbers, all 32 bits, and then
//! text. Descriptors travel beside it.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use crate::link::shm::Credentials;
use crate::os::Patience;
use crate::vocabulary::{Error, ErrorKind, Result};

/// Of these messages and of the layout of shared memory.
const VERSION: u32 = 1;

/// Enough for the longest list of ranks, in numbers and again as text.
const MAX_PACKET_BYTES: usize = 16 << 10;

/// The kernel passes at most 253 descriptors in a packet.
pub(super) const CREDENTIALS_PER_PACKET: usize = 32;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(2 * CREDENTIALS_PER_PACKET));

#[derive(Debug)]
pub(super) enum Message {
    /// From a guest, with its credentials.
    Hello { rank: usize, size: usize, secret: String },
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
        let (tag, numbers, text) = match self {
            Self::Hello { rank, size, secret } => (0, vec![*rank, *size], secret.clone()),
            Self::Roll { hub, absent } => (1, [&[*hub], &absent[..]].concat(), String::new()),
            Self::Credentials => (2, Vec::new(), String::new()),
            Self::Received => (3, Vec::new(), String::new()),
            Self::Failed(error) => {
                (4, [&[error.kind().code() as usize], error.ranks()].concat(), error.to_string())
            }
        };
        let words = [VERSION, tag, numbers.len() as u32]
            .into_iter()
            .chain(numbers.iter().map(|&n| n as u32));
        words.flat_map(u32::to_le_bytes).chain(text.bytes()).collect()
    }

    fn decode(packet: &[u8]) -> Option<Self> {
        let words: Vec<usize> =
            packet.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word) as usize).collect();
        let [version, tag, count, rest @ ..] = &words[..] else { return None };
        if *version != VERSION as usize {
            let message = format!(
                "the ranks use different versions of leancomm (protocols {VERSION} and {version}); build all with one"
            );
            return Some(Self::Failed(Error::new(ErrorKind::Mismatch, message)));
        }
        let numbers = rest.get(..*count)?;
        let text = String::from_utf8_lossy(&packet[4 * (3 + count)..]).into_owned();
        Some(match (tag, numbers) {
            (0, &[rank, size]) => Self::Hello { rank, size, secret: text },
            (1, [hub, absent @ ..]) => Self::Roll { hub: *hub, absent: absent.to_vec() },
            (2, []) => Self::Credentials,
            (3, []) => Self::Received,
            (4, [kind, ranks @ ..]) => Self::Failed(Error::blaming(
                ErrorKind::from_code(*kind as u32)?,
                ranks.to_vec(),
                text,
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
    let _ = poll(&mut polled, Timespec::try_from(Patience::TICK).ok().as_ref());
    polled.iter().map(|socket| !socket.revents().is_empty()).collect()
}

#[test]
fn no_packet_makes_the_decoder_panic() {
    let hello = Message::Hello { rank: 1, size: 2, secret: "sésame".to_owned() }.encode();
    assert!(
        matches!(Message::decode(&hello), Some(Message::Hello { rank: 1, size: 2, secret }) if secret == "sésame")
    );
    let mut rng = fastrand::Rng::with_seed(7);
    let mut refused = 0;
    for _ in 0..10_000 {
        let mut packet = hello.clone();
        packet[rng.usize(4..hello.len())] = if rng.bool() { rng.u8(..) } else { rng.u8(..6) };
        packet.truncate(rng.usize(..=hello.len()));
        refused += usize::from(Message::decode(&packet).is_none());
    }
    assert!(refused > 5000);
}

#[test]
fn another_version_is_a_mismatch() {
    let mut packet = Message::Received.encode();
    packet[0] += 1;
    assert!(
        matches!(Message::decode(&packet), Some(Message::Failed(error)) if error.kind() == ErrorKind::Mismatch)
    );
}
