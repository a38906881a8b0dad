//! An allgather through one rank, the server, for ranks that have no transport yet.
//!
//! Each client sends `Join`. The server says who is still absent, and at last sends everyone what it
//! has gathered. A rank that gives up sends its error, which the server passes on. That much is in
//! `protocol` and `gather`; `unix` and `tcp` add their sockets and their ways to admit a client.

mod gather;
mod master;
mod protocol;
mod tcp;
mod tcp_client;
mod tcp_socket;
mod unix;
mod unix_socket;

pub(super) use master::MasterAddress;
pub(super) use tcp::{MasterRendezvous, Role};
pub(super) use unix::NodeRendezvous;
