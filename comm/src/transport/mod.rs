//! How bytes and signals get from one rank to another.
//!
//! Ranks that share memory form a *node*, and use `shm`. Any two ranks can also open byte streams
//! through `mux`, which runs over a ring in shared memory or over `tcp`. Control frames go to a
//! handler, so nothing here knows about communicators.

mod dialer;
mod endpoint;
pub(crate) mod mux;
#[allow(missing_docs)] // Only the command sees its public types.
mod observer;
mod progress;
mod scratch;
pub(crate) mod shm;
mod status;
pub(crate) mod tcp;

pub(crate) use dialer::NETWORK_SETTINGS;
pub(crate) use endpoint::Transport;
pub use observer::{JobSnapshot, Reach, observe};
pub(crate) use progress::ProgressThread;
pub(crate) use scratch::Scratch;
pub(crate) use status::PeerStatus;
