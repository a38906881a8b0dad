//! leancomm's collectives on burn's tensors, and data-parallel training of any burn module, across
//! processes and hosts.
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
//! On a CPU context, the tensors of any back end go through host memory. With the feature `cuda`,
//! a CUDA context gives the tensors on its GPU to NCCL. The feature `train` adds
//! `DataParallel::launch`, for burn's `Learner`.
//!
//! [`allreduce`], [`allgather`] and the like take tensors of any kind, layout and type but a
//! quantized one, and return when the result is complete. The ranks check each other's element
//! types and counts, but not shapes. These calls have no gradient, and so refuse to read a tensor
//! that autodiff tracks.

mod averaging;
mod broadcast;
mod collectives;
mod error;
mod inventory;
#[cfg(feature = "train")]
mod learner;
mod transfer;

use burn::module::Module;
use burn::optim::GradientsParams;
pub use collectives::{
    allgather, allgatherv, allreduce, alltoall, alltoallv, broadcast, gather, recv, reduce,
    reduce_scatter, scatter, send, sendrecv,
};
use leancomm::{CommContext, Result};
use leancomm_training::Plan;
pub use leancomm_training::{ExactSharding, Sharding, weighted_mean};
#[cfg(feature = "train")]
pub use learner::{GatherOutput, OutputReader, OutputWriter};

/// Trains one module on all ranks of a context, each with its own part of the batch.
#[derive(Clone, Debug)]
pub struct DataParallel {
    plan: Plan,
}

impl DataParallel {
    /// Checks that all ranks' modules have the same names, shapes and types, and returns this one
    /// with the values of rank 0. It is a collective.
    ///
    /// The context is on the CPU or, with the feature `cuda`, on the GPU that holds the module.
    pub fn new<M: Module>(comm: &CommContext, module: M) -> Result<(Self, M)> {
        transfer::check_place(comm)?;
        let comm = comm.labelled("DataParallel::new");
        let plan = Plan::new(&comm, &inventory::parameters(&module))?;
        Ok((Self { plan }, broadcast::run(&comm, module, 0)?))
    }

    /// The module with the values of `root`, such as running statistics or a loaded checkpoint.
    pub fn broadcast<M: Module>(&self, module: M, root: usize) -> Result<M> {
        broadcast::run(&self.plan.comm().labelled("DataParallel::broadcast"), module, root)
    }

    /// Replaces each parameter's gradient with the mean over all ranks. One that only some ranks have
    /// counts as zero on the others, and one that none has stays absent. After a failure some
    /// gradients are missing.
    pub fn average<M: Module>(&self, module: &M, gradients: &mut GradientsParams) -> Result<()> {
        averaging::run(&self.plan.labelled("DataParallel::average"), module, gradients, None)
    }

    /// As [`average`](Self::average), where this rank's gradients have `weight`, such as the number
    /// of samples of which its loss is the mean.
    ///
    /// A rank without a batch passes 0, and any gradients or none. A weight that is negative or not
    /// finite is `InvalidArgument` on all ranks.
    pub fn average_weighted<M: Module>(
        &self,
        module: &M,
        gradients: &mut GradientsParams,
        weight: f64,
    ) -> Result<()> {
        let plan = self.plan.labelled("DataParallel::average_weighted");
        averaging::run(&plan, module, gradients, Some(weight))
    }
}

#[cfg(all(doctest, feature = "train"))]
#[doc = include_str!("../../../docs/burn.md")]
struct Guide;
