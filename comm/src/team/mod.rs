//! One rank's end of one context on the host: its members, and the steps that algorithms are built from.
//!
//! A [`Team`] has all the members. Those on this rank's node share a [`Channel`], and one operation
//! on it is a [`Session`]. Every wait here has a deadline, and notices failed peers.

mod allgather;
mod beside;
mod channel;
mod journal;
mod members;
mod session;
mod setup;
mod traffic;
mod tree_exchange;

pub(crate) use beside::{Note, Notes, Suspects};
pub(crate) use channel::{Channel, Interrupt};
pub(crate) use journal::{Journal, Posting, Tally};
pub(crate) use members::Team;
pub(crate) use session::{Cursor, Session};
pub(crate) use traffic::{Head, Transfer};
