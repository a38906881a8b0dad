//! `isend` and `irecv` on the CPU.
//!
//! Tag 0 shares the byte stream of `send` and `recv`, and the other tags have a protocol of their
//! own, in `tagged`. Nothing here waits: whoever holds the [`MessageQueues`] moves what can be moved.
//! That is the caller while it issues a message or spins for one, and otherwise the manager's
//! [`MessageThread`].

mod by_tag;
mod peer;
mod queues;
mod step;
mod tagged;
mod thread;
mod untagged;
mod watch;

pub(super) use queues::{MessageQueues, Nonblocking};
pub(super) use step::{Finished, Posted};
pub(crate) use thread::MessageThread;
pub(super) use thread::{Need, Tended};
pub(super) use watch::check_deadline;
