//! Data-parallel training of any burn module, across processes and hosts.
//!
//! ```
//! use burn::nn::LinearConfig;
//! use burn::optim::{GradientsParams, SgdConfig};
//! use burn::tensor::{Device, Tensor};
//! use leancomm::{CommContextManager, Place};
//! use leancomm_burn::DataParallel;
//!
//! let comm = CommContextManager::from_env()?.create("dp", Place::Cpu)?;
//! let device = Device::flex().autodiff();
//! let (parallel, model) = DataParallel::new(&comm, LinearConfig::new(4, 1).init(&device))?;
//!
//! let loss = model.forward(Tensor::<2>::ones([8, 4], &device)).square().mean();
//! let mut gradients = GradientsParams::from_grads(loss.backward(), &model);
//! parallel.average(&model, &mut gradients)?;
//! let model = SgdConfig::new().init().step(0.1, model, gradients);
//! # Ok::<(), leancomm::Error>(())
//! ```
//!
//! **On every back end, tensors go through host memory,** so the context is on the CPU. On a GPU
//! each gradient is copied to the host and back in each step, and NCCL is not used.

mod averaging;
mod broadcast;
mod inventory;

use burn::module::Module;
use burn::optim::GradientsParams;
use burn::tensor::{DType, Device, Tensor, TensorData};
use leancomm::{CommContext, Error, ErrorKind, Place, Result};
use leancomm_training::Plan;
pub use leancomm_training::Sharding;

/// Trains one module on all ranks of a context, each with its own part of the batch.
#[derive(Clone, Debug)]
pub struct DataParallel {
    plan: Plan,
}

impl DataParallel {
    /// Checks that all ranks' modules have the same names, shapes and types, and returns this one
    /// with the values of rank 0. It is a collective, on a CPU context.
    pub fn new<M: Module>(comm: &CommContext, module: M) -> Result<(Self, M)> {
        if comm.place() != Place::Cpu {
            let message = format!(
                "context {:?} is on {}, but burn's tensors go through host memory; create it on the CPU",
                comm.key(),
                comm.place()
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let this = Self { plan: Plan::new(comm, &inventory::parameters(&module))? };
        let module = this.broadcast(module, 0)?;
        Ok((this, module))
    }

    /// The module with the values of `root`, such as running statistics or a loaded checkpoint.
    pub fn broadcast<M: Module>(&self, module: M, root: usize) -> Result<M> {
        broadcast::run(self.plan.comm(), module, root)
    }

    /// Replaces each parameter's gradient with the mean over all ranks. One that only some ranks have
    /// counts as zero on the others, and one that none has stays absent. After a failure some
    /// gradients are missing.
    pub fn average<M: Module>(&self, module: &M, gradients: &mut GradientsParams) -> Result<()> {
        averaging::run(&self.plan, module, gradients)
    }
}

/// The peers cannot go on without this rank's tensor, so they are told.
fn on_host(
    comm: &CommContext,
    read: std::result::Result<TensorData, impl std::fmt::Display>,
) -> Result<TensorData> {
    read.map_err(|cause| {
        comm.abort();
        Error::new(ErrorKind::Backend, format!("burn could not copy a tensor to the host: {cause}"))
    })
}

/// The GPU back ends take no data in `Flex32`, which has the bits of `F32`.
fn on_device<const D: usize>(data: TensorData, device: &Device) -> Tensor<D> {
    let (bytes, shape, dtype) = data.into_parts();
    let stored = if dtype == DType::Flex32 { DType::F32 } else { dtype };
    let tensor =
        Tensor::<D>::from_data(TensorData::from_bytes(bytes, shape, stored), (device, stored));
    if stored == dtype { tensor } else { tensor.cast(dtype) }
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/burn.md")]
struct Guide;
