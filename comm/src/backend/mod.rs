//! The interface between the API layer and the back ends, which carry operations out.

mod backlog;
mod ccl;
mod failure;
mod host;
mod host_call;
mod interface;
mod operation;
mod setup_exchange;
mod vec_call;

pub(crate) use backlog::Limited;
pub(crate) use ccl::{CclBackend, CclOptions, Watchdog};
pub(crate) use host::{HostAllocation, HostBackend, MessageThread};
pub(crate) use host_call::HostCall;
pub(crate) use interface::{Backend, InitArgs};
pub(crate) use operation::{Entry, GroupOperations, Operation};
pub(crate) use vec_call::{VecCall, VecTarget};
