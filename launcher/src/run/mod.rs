//! `leancomm run`.
//!
//! It is two processes, so that either can clean up when the other is killed. The *front* is the
//! one that the user started: it takes signals and passes them down a pipe. Its child, the
//! *supervisor*, starts and watches the ranks in a session of its own, and kills all that is left
//! when that pipe closes.

mod binding;
mod blame;
mod children;
mod front;
mod hosts;
mod job;
mod nodes;
mod options;
mod output;
mod program;
mod ranks;
mod routing;
mod signals;
mod supervisor;
mod torchrun;

pub use front::launch;
pub use options::{Options, rank_count, with_torchrun_defaults};
