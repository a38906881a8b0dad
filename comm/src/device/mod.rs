//! Places and what lives on them: streams, buffers, and the pool of device contexts.

#[cfg(feature = "cuda")]
pub(crate) mod accel;
mod buffer;
#[cfg(feature = "cudarc-0_19")]
mod cudarc_0_19;
#[cfg(feature = "cuda")]
mod device_buffer;
pub(crate) mod host;
mod host_buffer;
mod pool;
mod stream;
mod workspace;

pub use buffer::{Buf, BufMut};
pub(crate) use buffer::{Operands, Source, Target};
#[cfg(feature = "cuda")]
pub use device_buffer::{DeviceBuffer, RawCudaBuffer};
pub use host_buffer::HostBuffer;
pub use pool::{DeviceContext, DeviceContextPool};
pub use stream::{Event, Stream};
pub use workspace::Workspace;
