//! Streams on the CPU.
//!
//! Each piece of work on a stream gets the next *ticket* on the stream's timeline, and a ticket on
//! a timeline serves as an *event*. A communicator remembers the event of its last work in a
//! [`Tail`], and an owned buffer has its hazards. New work waits for those too.

mod batch;
mod detached;
mod failures;
mod queue;
mod storage;
mod timeline;
mod wakers;

pub(crate) use batch::{Access, Batch, Memory, Writing, launch_on, run_borrowed, run_task};
pub(crate) use detached::{Detached, MessageBuffer};
pub(crate) use queue::{CpuEvent, CpuStream};
pub(crate) use storage::{Storage, View, ViewMut};
pub(crate) use timeline::{OpenMessage, Progress, StreamPosition, Tail};
pub(crate) use wakers::{WakerKey, wake};
