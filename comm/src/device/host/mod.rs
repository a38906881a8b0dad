//! Streams on the CPU.
//!
//! Each piece of work on a stream gets the next *ticket* on the stream's timeline, and a ticket on
//! a timeline serves as an *event*. Whatever else needs its work in order (a communicator, an owned
//! buffer) remembers the event of its last work in a [`Tail`], and new work waits for that too.

mod batch;
mod failures;

mod queue;
mod storage;
mod timeline;

pub(crate) use batch::{Access, Batch, Memory, Writing, launch_on, run_borrowed};
pub(crate) use queue::{CpuEvent, CpuStream};
pub(crate) use storage::Storage;
pub(crate) use timeline::Tail;
