//! The back end for CPU buffers: algorithms over the host transports, ordered on CPU streams.

mod collectives;
mod engine;
mod fused;
mod inter_node;
mod intra_node;
mod issue;
mod messages;
mod mismatch;
mod select;

pub(super) use collectives::CollectiveState;
pub(crate) use issue::HostBackend;
