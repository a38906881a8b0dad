//! Resuming from a checkpoint that only rank 0 reads.

use std::sync::{Arc, Mutex};

use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::Module;
use burn::nn::Linear;
use burn::optim::{OptimizerRecord, SgdConfig};
use burn::tensor::Bytes;
use burn::train::checkpoint::{
    AsyncCheckpointer, Checkpoint, Checkpointer, CheckpointerError, KeepLastNCheckpoints,
};
use burn::train::{
    Learner, LearnerModel, LearningCheckpointer, SupervisedTraining, TrainingComponents,
};
use leancomm::{CommContext, Result};

use crate::error::burn_failed;

/// A checkpointer that holds one record, until that is restored.
struct InMemory<R>(Arc<Mutex<Option<R>>>);

impl<R> InMemory<R> {
    fn new(record: Option<R>) -> Self {
        Self(Arc::new(Mutex::new(record)))
    }

    fn take(&self) -> Option<R> {
        self.0.lock().ok()?.take()
    }
}

impl<R: Checkpoint> InMemory<R> {
    fn for_burn(&self) -> AsyncCheckpointer<R> {
        AsyncCheckpointer::new(Self(self.0.clone()))
    }
}

impl<R: Checkpoint> Checkpointer<R> for InMemory<R> {
    fn save(&self, _: usize, record: R) -> Result<(), CheckpointerError> {
        if let Ok(mut slot) = self.0.lock() {
            *slot = Some(record);
        }
        Ok(())
    }

    fn delete(&self, _: usize) -> Result<(), CheckpointerError> {
        Ok(())
    }

    fn restore(&self, _: usize) -> Result<R, CheckpointerError> {
        self.take().ok_or_else(|| CheckpointerError::Unknown("there is no record".to_owned()))
    }
}

/// burn loads a checkpoint before it calls a strategy, and that cannot be turned off. So this makes
/// it load records that hold nothing, into a learner that stands in for the user's.
pub fn without_loading<M: LearnerModel>(
    training: SupervisedTraining<M>,
    model: M,
) -> (SupervisedTraining<M>, Learner<M>) {
    let scheduler = ModuleLrScheduler::from(0.0);
    let training = training.with_custom_checkpointers(
        InMemory::new(Some(None::<Linear>.into_record().allow_partial(true))),
        InMemory::new(Some(OptimizerRecord::default())),
        InMemory::new(Some(scheduler.to_record())),
    );
    (training, Learner::new(model, SgdConfig::new().init(), scheduler))
}

/// Gives all ranks the checkpoint that rank 0 has loaded, if any. Returns rank 0's first epoch.
pub fn join<M: LearnerModel>(
    comm: &CommContext,
    learner: &mut Learner<M>,
    components: &TrainingComponents<M>,
    first_epoch: usize,
) -> Result<usize> {
    let has_loaded = components.checkpoint.is_some() && components.checkpointer.is_some();
    let mut roots = vec![first_epoch, has_loaded.into()];
    comm.broadcast_vec(&mut roots, 0)?;
    if roots[1] == 0 || comm.size() == 1 {
        return Ok(roots[0]);
    }

    let (model, optimizer, scheduler) =
        (InMemory::new(None), InMemory::new(None), InMemory::new(None));
    if comm.rank() == 0 {
        // Only a checkpointer can see a learner's optimizer. Dropping it waits for the records.
        let always = Box::new(KeepLastNCheckpoints::new(1));
        LearningCheckpointer::new(
            model.for_burn(),
            optimizer.for_burn(),
            scheduler.for_burn(),
            always,
        )
        .checkpoint(learner, 1, &components.event_store);
    }
    // The model's record also brings rank 0's ids, by which the optimizer's state goes.
    if let Some(record) = from_root(comm, model.take())? {
        learner.load_model(record);
    }
    if let Some(record) = from_root(comm, optimizer.take())? {
        learner.load_optim(record);
    }
    if let Some(record) = from_root(comm, scheduler.take())? {
        learner.load_scheduler(record);
    }
    Ok(roots[0])
}

/// Rank 0 passes its record, and the others get it.
fn from_root<R: Checkpoint>(comm: &CommContext, record: Option<R>) -> Result<Option<R>> {
    let failed = |cause| burn_failed(comm, "pass a checkpoint on", cause);
    let bytes = record.map(R::checkpoint_into_bytes).transpose().map_err(failed)?;
    let mut bytes = bytes.map_or_else(Vec::new, |bytes| bytes.to_vec());
    comm.broadcast_vec(&mut bytes, 0)?;
    if comm.rank() == 0 {
        return Ok(None);
    }
    R::checkpoint_from_bytes(Bytes::from_bytes_vec(bytes)).map(Some).map_err(failed)
}
