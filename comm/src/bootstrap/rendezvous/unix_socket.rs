//! One message to a packet, after the protocol number. Descriptors travel beside it.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::{Deserialize, Serialize};

use super::protocol::{Incoming, RendezvousMessage, RendezvousSocket};
use crate::os::{Deadline, ParentOnly};
use crate::transport::shm::Credentials;
use crate::types::{Error, PROTOCOL, RemoteError, Result, decode, other_protocol};

/// Enough for the longest list of ranks.
const MAX_PACKET_BYTES: usize = 16 << 10;

/// The kernel passes at most 253 descriptors in a packet.
pub(super) const CREDENTIALS_PER_PACKET: usize = 32;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(2 * CREDENTIALS_PER_PACKET));

/// The data of a client's `Join`, by which the server admits it.
#[derive(Serialize, Deserialize)]
pub(super) struct JoinInfo<'a> {
    pub rank: usize,
    pub wants_tcp: bool,
    pub secret: &'a str,
}

fn to_packet(message: &[u8]) -> Vec<u8> {
    [&PROTOCOL.to_le_bytes(), message].concat()
}

fn from_packet(packet: &[u8]) -> Option<RendezvousMessage> {
    let (version, message) = packet.split_first_chunk()?;
    match u32::from_le_bytes(*version) {
        PROTOCOL => decode(message),
        theirs => Some(RendezvousMessage::Failed(RemoteError::verbatim(&other_protocol(theirs)))),
    }
}

pub(super) struct PacketSocket {
    socket: ParentOnly<OwnedFd>,
    /// All that have arrived beside the messages.
    pub credentials: Vec<Credentials>,
}

impl PacketSocket {
    pub fn new(socket: ParentOnly<OwnedFd>) -> Self {
        Self { socket, credentials: Vec::new() }
    }

    /// Sends a message with credentials, calling `wait` for as long as the kernel has no room.
    /// If the other side has gone, the next `receive` says so.
    pub fn send_with(
        &self,
        message: &[u8],
        credentials: &[Credentials],
        mut wait: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let descriptors: Vec<_> = credentials.as_flattened().iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(&descriptors)));
        let packet = to_packet(message);
        loop {
            match net::sendmsg(
                &self.socket,
                &[IoSlice::new(&packet)],
                &mut control,
                SendFlags::NOSIGNAL,
            ) {
                Ok(_) | Err(Errno::PIPE | Errno::CONNRESET) => return Ok(()),
                // `ulimit -n` also caps the descriptors that a user's processes have in flight.
                Err(Errno::AGAIN | Errno::TOOMANYREFS | Errno::INTR) => wait()?,
                Err(errno) => return Err(Error::io("hand descriptors to another rank", errno)),
            }
            std::thread::sleep(Deadline::TICK);
        }
    }
}

impl RendezvousSocket for PacketSocket {
    fn send(&mut self, message: &[u8]) {
        let _ = net::send(&self.socket, &to_packet(message), SendFlags::NOSIGNAL);
    }

    fn readable(&self) -> Option<PollFd<'_>> {
        Some(PollFd::new(&self.socket, PollFlags::IN))
    }

    fn receive(&mut self) -> Result<Incoming> {
        let failed = |errno| Error::io("take descriptors from another rank", errno);
        let mut packet = vec![0; MAX_PACKET_BYTES];
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC;
        let received = match net::recvmsg(
            &self.socket,
            &mut [IoSliceMut::new(&mut packet)],
            &mut control,
            flags,
        ) {
            Ok(received) => received,
            // A reset is reported once, ahead of any final packets that are still queued.
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNRESET) => {
                return Ok(Incoming::NothingYet);
            }
            Err(errno) => return Err(failed(errno)),
        };
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(failed(Errno::MFILE));
        }
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(mut descriptors) = message {
                self.credentials.extend(std::iter::from_fn(|| {
                    Some([descriptors.next()?, descriptors.next()?])
                }));
            }
        }
        Incoming::of(from_packet(&packet[..received.bytes]))
    }
}

#[test]
fn no_packet_makes_the_decoder_panic() {
    use crate::types::{encode, fuzz};
    let data = encode(&JoinInfo { rank: 1, wants_tcp: true, secret: "sésame" });
    let join = to_packet(&encode(&RendezvousMessage::Join { size: 2, data }));
    let parse = |packet: &[u8]| match from_packet(packet) {
        Some(RendezvousMessage::Join { data, .. }) => {
            decode::<JoinInfo<'_>>(&data).is_some_and(|info| info.secret == "sésame")
        }
        _ => false,
    };
    assert!(fuzz(&[join], parse) > 5000);
}

#[test]
fn another_version_is_a_mismatch() {
    let error = Incoming::of(from_packet(&(PROTOCOL + 1).to_le_bytes())).err().unwrap();
    assert_eq!(error.kind(), crate::ErrorKind::Mismatch);
}
