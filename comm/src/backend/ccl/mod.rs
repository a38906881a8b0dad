//! The back end for GPU buffers: NCCL moves the data, and the host transports carry the checks.
//!
//! NCCL has no deadlines and compares nothing between ranks. So each operation is also entered in a
//! *tracker*, which checks its signature, watches it to its end, and aborts NCCL on a failure.

mod abort;
mod communicator;
mod hazards;
mod issue;
mod setup;
mod steps;
#[cfg(test)]
mod tests;
mod tracker;
mod watchdog;

pub(crate) use communicator::CclOptions;
pub(crate) use issue::CclBackend;
pub(crate) use watchdog::Watchdog;
