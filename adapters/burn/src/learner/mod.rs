//! Data-parallel training within burn's `Learner`.
//!
//! Rank 0 has burn's whole apparatus: metrics, renderer, logs, checkpoints and early stopping. The
//! other ranks compute steps, send it their outputs, and give burn no events.

mod epochs;
mod output;
mod replicas;
mod resume;
mod running;
mod shard;
mod status;
mod strategy;

use std::sync::{Arc, OnceLock};

use burn::train::renderer::CliMetricsRenderer;
use burn::train::{
    InferenceStep, Learner, LearnerModel, LearningResult, SupervisedTraining, TrainStep,
    TrainingStrategy,
};
use leancomm::{CommContext, Result};
pub use output::{GatherOutput, OutputReader, OutputWriter};

use self::status::{Status, Verdict};
use self::strategy::{Peer, Root, Shared};
use crate::DataParallel;
use crate::error::invalid;

/// A thread that panics may leave its process alive, and the peers would wait for it.
struct AbortOnPanic<'a>(&'a CommContext);

impl Drop for AbortOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.abort();
        }
    }
}

impl DataParallel {
    /// Takes the place of `training.launch(learner)`, and of any training strategy. It is a
    /// collective, and the learner has the module that [`new`](Self::new) has returned.
    ///
    /// - All ranks' loaders have the whole data sets, and each rank takes one slice of each. A step's
    ///   batch is all ranks' batches together, and a step's loss must be a mean over its samples.
    /// - Rank 0 computes the metrics, over all ranks' outputs. It alone renders, writes files, loads
    ///   a checkpoint and decides on early stopping.
    /// - An interrupt on any rank stops all at the same step, and all return the same model.
    ///
    /// # Errors
    ///
    /// If a data set, a metric or a checkpointer fails on any rank, all get a `Backend` that names
    /// the rank and the cause. So the `error` of a returned result is `None`. Ranks that differ in
    /// their weights, numbers of samples or epochs, accumulation or learning rate get a `Mismatch`.
    ///
    /// # Panics
    ///
    /// Where burn does, such as on a checkpoint that it cannot load. The peers then get `Aborted`.
    pub fn launch<M>(
        &self,
        training: SupervisedTraining<M>,
        learner: Learner<M>,
    ) -> Result<LearningResult<M>>
    where
        M: LearnerModel + TrainStep<Output: GatherOutput> + InferenceStep<Output: GatherOutput>,
    {
        let plan = self.plan.labelled("DataParallel::launch");
        let comm = plan.comm().clone();
        let _guard = AbortOnPanic(&comm);
        let Some(device) = learner.model().devices().into_iter().next() else {
            comm.abort();
            return Err(invalid(&comm, "the learner's model has no tensors"));
        };

        let shared = Arc::new(Shared { plan, device, failure: OnceLock::new() });
        let mut result = if comm.rank() == 0 {
            let strategy = TrainingStrategy::Custom(Arc::new(Root(shared.clone())));
            training.with_training_strategy(strategy).launch(learner)
        } else {
            let (training, stand_in) = resume::without_loading(training, learner.model());
            let strategy = TrainingStrategy::Custom(Arc::new(Peer::new(shared.clone(), learner)));
            training
                .with_training_strategy(strategy)
                .with_application_logger(None)
                // Without events it prints nothing, whereas a dashboard would take the terminal.
                .renderer(Box::new(CliMetricsRenderer::new()))
                .launch(stand_in)
        };
        if let Some(failure) = shared.failure.get() {
            return Err(failure.clone());
        }

        // Only now have rank 0's last metrics and checkpoint been written, or failed.
        let status = Status::new(result.error.as_deref(), result.interrupted.take(), 0);
        if let Verdict::Stop(interruption) = status.share(&comm)? {
            result.interrupted = Some(interruption);
        }
        Ok(result)
    }
}
