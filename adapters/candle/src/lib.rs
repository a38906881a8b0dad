//! leancomm's collectives on candle's tensors, and data-parallel, sharded, tensor-parallel and
//! pipeline training.
//!
//! ```
//! use candle_core::{Device, Tensor};
//! use leancomm::{CommContextManager, Place, ReduceOp};
//!
//! let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
//! let loss = Tensor::new(0.25f32, &Device::Cpu)?;
//! let mean = leancomm_candle::allreduce(&comm, &loss, ReduceOp::Avg)?;
//! assert_eq!(mean.to_scalar::<f32>()?, 0.25);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Tensors are on the context's place, and may have any element type and layout. The ranks check each
//! other's types and counts, and with [`compare_shapes`] their shapes. The feature `cuda` adds GPUs,
//! where a call is queued, and `sync_comm_stream` says whether it has ended well.
//!
//! The gradients of [`allreduce`], [`allgather`], [`reduce_scatter`] and the like are those of the
//! *sum* of all ranks' losses. Where all ranks compute one and the same loss, use [`tensor_parallel`].
//! candle orders a backward pass by its graph, so all ranks must build the same graph around them.
//! Passes that meet in different calls are a `Mismatch`.

mod backward_order;
mod buckets;
mod bytes;
mod call;
mod collectives;
mod data_parallel;
mod error;
mod hook;
mod in_place;
mod messages;
pub mod pipeline;
mod shapes;
mod sharded;
mod staging;
mod storage;
pub mod tensor_parallel;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use collectives::{
    allgather, allgatherv, allreduce, alltoall, alltoallv, gather, reduce_scatter, scatter,
};
pub use data_parallel::{DataParallel, Overlapped};
pub use error::cause;
pub use in_place::{allreduce_in_place, broadcast_in_place, reduce_in_place};
pub use leancomm_training::{ExactSharding, Sharding, weighted_mean};
pub use messages::{recv_in_place, send, sendrecv};
pub use shapes::compare_shapes;
pub use sharded::{Layer, ShardedAdamW, ShardedOptions};

/// candle's device for the context's place.
///
/// On a GPU each call makes another, which candle does not take for the same. So clone the first.
pub fn device(comm: &leancomm::CommContext) -> candle_core::Result<candle_core::Device> {
    match comm.place() {
        leancomm::Place::Cpu => Ok(candle_core::Device::Cpu),
        leancomm::Place::Cuda(ordinal) => candle_core::Device::new_cuda(ordinal),
        other => candle_core::bail!("candle has no device for {other}"),
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/candle.md")]
struct Guide;
