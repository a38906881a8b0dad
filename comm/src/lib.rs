//! Collective communication in the style of NCCL: one lean context per rank, on a stream that the
//! caller chooses.
//!
//! Start the program once for each rank, with `mpirun`, `torchrun --no-python`, `srun` or
//! `leancomm run`. Started alone, it is a world of one.
//!
//! ```
//! use leancomm::{CommContextManager, HostBuffer, Place, ReduceOp, Stream};
//!
//! let manager = CommContextManager::from_env()?;
//! let comm = manager.create("world", Place::Cpu)?;
//!
//! let mut weights = vec![0.5f32; 1024];
//! comm.broadcast(&mut weights, 0)?; // borrowed memory: done on return
//!
//! let side = comm.on(&Stream::new(Place::Cpu)?); // same communicator, another stream
//! let mut grads = HostBuffer::from(vec![1.0f32; 1 << 20]);
//! side.allreduce(&mut grads, ReduceOp::Avg)?; // queued: compute goes on
//! side.sync_comm_stream()?;
//! assert_eq!(grads.read()?[0], 1.0);
//! # Ok::<(), leancomm::Error>(())
//! ```
//!
//! [`CommContextManager`] finds the peers and holds the contexts, [`CommContext`] has the
//! collectives and the messages, and [`Stream`] and [`HostBuffer`] overlap them with compute. Work
//! on different [slices](HostSlice) of a buffer is independent, an [`Event`] can be awaited, and
//! [`Typed`] gives bytes an element type at run time. By default every wait for a peer has a
//! deadline, and an [`Error`] names the ranks at fault.
//!
//! The feature `cuda` adds GPUs, through NCCL, and `cudarc-0_19` adds that crate's slices and
//! streams. The feature `bkcl` adds Kunlun's XPUs, through BKCL. All load their libraries at run
//! time. The feature `mpi` adds `from_mpi`, for programs that already use the `mpi` crate.

#![cfg_attr(docsrs, feature(doc_cfg))]
// The seam to the vendors is always built, and only with all of them is all of it in use.
#![cfg_attr(not(all(feature = "cudarc-0_19", feature = "bkcl")), allow(dead_code, unused_imports))]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("leancomm runs on 64-bit Linux only");

// The layers, from the top. Each imports only from those after it.
mod api;
mod interop;

mod backend;

mod bootstrap;
mod device;

mod team;

mod control;
mod trace;

mod transport;
mod vendor;

mod op;

mod os;

mod types;

#[doc(hidden)]
pub use api::launcher as __launcher;
pub use api::{
    CommContext, CommContextManager, ContextOptions, Group, ManagerBuilder, MessageInfo,
};
pub use device::{
    Buf, BufMut, DeviceBuffer, DeviceContext, DeviceContextPool, DeviceSlice, DeviceSliceMut,
    Event, EventFuture, HostBuffer, HostSlice, HostSliceMut, Stream, TaskBuffers, Typed, Workspace,
};
pub use half;
#[cfg(feature = "cuda")]
pub use interop::cuda::RawCudaBuffer;
#[cfg(feature = "bkcl")]
pub use interop::xpu::RawXpuBuffer;
pub use types::{DataType, Element, Error, ErrorKind, Footprint, Place, ReduceOp, Result};
