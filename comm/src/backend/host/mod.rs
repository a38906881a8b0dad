//! The back end for CPU buffers: algorithms over the host transports, ordered on CPU streams.

mod allocation;
mod collectives;
mod engine;
mod fused;
mod inter_node;
mod intra_node;
mod issue;
mod messages;
mod mismatch;
mod nonblocking;
mod posting;
mod probe;
mod select;
mod turnstile;

pub(crate) use allocation::HostAllocation;
pub(super) use collectives::CollectiveState;
pub(crate) use issue::HostBackend;
pub(crate) use nonblocking::MessageThread;
