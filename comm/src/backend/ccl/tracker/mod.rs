//! The operation tracker: the outcome of a context's operations, and the context's failure and end.
//!
//! An operation has succeeded once its kernel has ended, all ranks have made the same call, and no
//! peer has aborted it. Callers, syncs and the watchdog all advance the open operations.
//!
//! The tracker's lock is never held across a driver call, so the watchdog can always take it.

mod capture;
mod collectives;
mod compare;
mod family;
mod lifecycle;
mod messages;
mod mismatch;
mod open;
mod poller;
mod relay;
mod teardown;
mod watch;

pub(super) use collectives::{Stage, check_peers, suspects_on_any_node};
pub(super) use family::Family;
pub(super) use lifecycle::{Role, Tracker, attribute};
pub(super) use poller::{Awaited, OperationEvents, Poller};
pub(super) use watch::Watch;
