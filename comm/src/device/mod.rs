//! Places and what lives on them: streams, buffers, and the pool of device contexts.

pub(crate) mod accel;
mod buffer;
mod device_buffer;
mod device_slice;
mod event;
mod hazards;
pub(crate) mod host;
mod host_buffer;
mod host_slice;
mod pool;
mod span;
mod stream;
mod task_buffers;
mod typed;
mod workspace;

pub use buffer::{Buf, BufMut};
pub(crate) use buffer::{Operands, Readable, Source, Target, Writable};
pub use device_buffer::DeviceBuffer;
pub use device_slice::{DeviceSlice, DeviceSliceMut};
pub(crate) use event::EventInner;
pub use event::{Event, EventFuture};
pub(crate) use hazards::Usage;
pub use host_buffer::HostBuffer;
pub use host_slice::{HostSlice, HostSliceMut};
pub use pool::{DeviceContext, DeviceContextPool};
pub use stream::Stream;
pub use task_buffers::TaskBuffers;
pub use typed::Typed;
pub use workspace::Workspace;
