//! Places and what lives on them: streams, buffers, and the pool of device contexts.

pub(crate) mod accel;
mod buffer;
mod device_buffer;
pub(crate) mod host;
mod host_buffer;
mod pool;
mod stream;
mod workspace;

pub use buffer::{Buf, BufMut};
pub(crate) use buffer::{Operands, Readable, Source, Target, Writable};
pub use device_buffer::DeviceBuffer;
pub(crate) use device_buffer::device_for_buffer;
pub use host_buffer::HostBuffer;
pub use pool::{DeviceContext, DeviceContextPool};
pub use stream::{Event, Stream};
pub use workspace::Workspace;
