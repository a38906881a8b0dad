//! The interface between the API layer and the back ends, which carry operations out.

mod ccl;
mod failure;
mod host;
mod interface;
mod operation;

mod meeting;

pub(crate) use ccl::{CclBackend, CclOptions, Watchdog};
pub(crate) use host::HostBackend;
pub(crate) use interface::{Backend, Charter};
pub(crate) use operation::{Bundle, Entry, Operation};
