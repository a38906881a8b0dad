//! The outcome of each operation of one context, and the context's failure and end.
//!
//! An operation has ended well once its kernel has ended, all ranks have made the same call, and no
//! peer has broken it off. Callers, syncs and the watchdog all move the book on.
//!
//! The book's lock is never held across a call of the driver, so the watchdog can always take it.

mod book;
mod capture;
mod collectives;
mod compare;
mod dispute;
mod lifecycle;
mod messages;
mod poller;
mod relay;
mod watch;

pub(super) use collectives::{Stage, check_peers, local_suspects};
pub(crate) use lifecycle::{Tracker, attribute};
pub(super) use poller::{Awaited, Marks, Poller};
pub(super) use watch::Watch;
