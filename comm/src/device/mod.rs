//! Places and what lives on them: streams, buffers, and the pool of device contexts.

mod buffer;
pub(crate) mod cpu;
mod host_buffer;
mod pool;
mod stream;
mod workspace;

pub use buffer::{Buf, BufMut};
pub(crate) use buffer::{Source, Target};
pub use host_buffer::HostBuffer;
pub use pool::{DeviceContext, DeviceContextPool};
pub use stream::{Event, Stream};
pub use workspace::Workspace;
