//! The transport between nodes: TCP.
//!
//! Callers read and write the sockets themselves. A *progress thread* makes the connections, and
//! reads whatever no caller is reading, so that a busy rank still answers its peers.

mod dial;
mod handshake;
mod interfaces;
mod listener;
mod network;
mod socket;
mod striped;

pub(crate) use dial::{ConnectError, Dial, Dialled};
pub(crate) use handshake::{Hello, JobKey, sign};
pub(crate) use interfaces::{InterfaceChoice, InterfaceNames, Interfaces, MAX_ADDRESSES, is_local};
pub(crate) use listener::Listener;
pub(crate) use network::{Network, Peer, Striping};
pub(crate) use socket::Socket;
pub(crate) use striped::{MAX_CONNECTIONS, StripedSocket};
