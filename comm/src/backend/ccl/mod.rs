//! The back end for buffers on a device: a vendor's library moves the data, and the host transports
//! carry the checks. The comments in this module say GPU and NCCL for any vendor's.
//!
//! NCCL has no deadlines and compares nothing between ranks. So each operation is also entered in a
//! *tracker*, which checks its signature, watches it to its end, and aborts NCCL on a failure.

mod abort;
mod allocation;
mod backend;
mod communicator;
mod hazards;
mod host_links;
mod pairs;
mod setup;
mod steps;
#[cfg(test)]
mod tests;
mod tracked_comm;
mod tracker;
mod watchdog;
mod windows;

pub(crate) use backend::CclBackend;
pub(crate) use communicator::CclOptions;
pub(crate) use watchdog::Watchdog;
