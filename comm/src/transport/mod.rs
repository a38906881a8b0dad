//! How bytes and signals get from one rank to another.
//!
//! Ranks that share memory form a *node*, and use `shm`. Any two ranks can also open byte streams
//! through `mux`, which runs over a ring in shared memory or over `tcp`. Control frames go to a
//! handler, so nothing here knows about communicators.

mod endpoint;
pub(crate) mod mux;
mod progress;
mod scratch;
pub(crate) mod shm;
mod status;
pub(crate) mod tcp;

pub(crate) use endpoint::Transport;
pub(crate) use progress::ProgressThread;
pub(crate) use scratch::Scratch;
pub(crate) use status::PeerStatus;
