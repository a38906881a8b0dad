//! The transport between nodes: TCP.
//!
//! Callers read and write the sockets themselves. A *progress thread* makes the connections, and
//! reads whatever no caller is reading, so that a busy rank still answers its peers.

mod admission;
mod dial;
mod door;
mod interfaces;
mod network;
mod socket;

pub(crate) use admission::{Pass, sign};
pub(crate) use dial::{Dial, Dialled, Setback};
pub(crate) use door::Door;
pub(crate) use interfaces::{Interfaces, MAX_ADDRESSES, is_local};
pub(crate) use network::{Network, Peer};
pub(crate) use socket::Socket;
