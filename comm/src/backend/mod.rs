//! The interface between the API layer and the back ends, which carry operations out.

mod ccl;
mod failure;
mod host;
mod interface;
mod operation;

mod setup_exchange;

pub(crate) use ccl::{CclBackend, CclOptions, Watchdog};
pub(crate) use host::HostBackend;
pub(crate) use interface::{Backend, InitArgs};
pub(crate) use operation::{Entry, GroupOperations, Operation};
