//! Streams and memory on an accelerator, over any vendor's driver.
//!
//! As on the CPU, whatever needs its work in order remembers an *event* after its last work, and
//! new work waits for that event. Here the events are the driver's.
//!
//! Each line that orders one piece of work after another ends in a comment that starts with
//! "edge". `ci/mutants` removes them one by one, and expects a test to fail each time.

#![allow(unsafe_code)]

mod causes;
mod device;
mod event;
mod latest_events;
mod memory;
mod operand;
mod pending;
mod position;
mod registry;
mod stream;
mod stuck;
mod view;
mod waiters;
mod window;

pub(crate) use causes::{Causes, Outcomes};
pub(crate) use device::{Device, SharedEvent};
pub(crate) use event::StreamEvent;
pub(crate) use latest_events::LatestEvents;
pub(crate) use memory::{DeviceMemory, MemoryState, Owner};
pub(crate) use operand::{BorrowedSlice, DeviceOperand, HazardTracking};
pub(crate) use pending::PendingEvent;
pub(crate) use registry::{Helper, LastLaunch};
pub(crate) use stream::{DeviceEvent, DeviceStream};
pub(crate) use stuck::{AbandonedKernels, Kernel};
pub(crate) use view::{DeviceView, DeviceViewMut};
pub(crate) use window::Window;
