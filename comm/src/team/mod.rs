//! One rank's end of one context on the host: its members, and the steps that algorithms are built from.
//!
//! A [`Team`] has all the members. Those on this rank's node share a [`Channel`], and one operation
//! on it is a [`Session`]. Every wait here has a deadline, and notices failed peers.

mod allgather;
mod channel;
mod members;
mod membership;
mod operation_log;
mod pull;
mod registrations;
mod session;
mod setup;
mod side_channel;
mod streaming;
mod transfer;
mod tree_exchange;
mod turns;

pub(crate) use channel::{Channel, Interrupt};
pub(crate) use members::Team;
pub(crate) use membership::{Lineage, Proposal, agree};
pub(crate) use operation_log::{LogCounter, LogEntry, OperationLog};
pub(crate) use pull::{Pulled, TAKEN, UntaggedPull};
pub(crate) use registrations::{Location, Registrations};
pub(crate) use session::{Cursor, Session};
pub(crate) use setup::Joining;
pub(crate) use side_channel::{SideChannel, SideMessage, Suspects};
pub(crate) use streaming::Streams;
pub(crate) use transfer::{EarlierMessages, Transfer, TransferHeader};
pub(crate) use turns::{Turn, Turns};
