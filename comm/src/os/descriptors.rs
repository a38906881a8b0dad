//! Passing descriptors between the processes of one host.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Result;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use super::ParentOnly;

/// An abstract datagram socket that never blocks. Anyone may send to it, so check what arrives.
pub(crate) struct DescriptorSocket(ParentOnly<OwnedFd>);

fn address(name: u128) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("leancomm-{name:032x}").as_bytes())
}

impl DescriptorSocket {
    /// Linux queues at least this many datagrams by default.
    pub const QUEUE: usize = 10;

    pub fn bind(name: u128) -> Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            ParentOnly::new(net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None)?);
        net::bind(&socket, &address(name)?).map(|()| Self(socket))
    }

    pub fn send(&self, to: u128, descriptor: &OwnedFd) -> Result<()> {
        let (mut space, descriptors) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [descriptor.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        net::sendmsg_addr(
            &self.0,
            &address(to)?,
            &[IoSlice::new(&[0])],
            &mut control,
            SendFlags::NOSIGNAL,
        )
        .map(drop)
    }

    /// The descriptor in the next datagram, if that has one. `AGAIN` if none has arrived.
    pub fn receive(&self) -> Result<Option<OwnedFd>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = net::recvmsg(
            &self.0,
            &mut [IoSliceMut::new(&mut [0])],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        let descriptor = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        if descriptor.is_none() && received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(rustix::io::Errno::MFILE);
        }
        Ok(descriptor)
    }
}
