//! The two strategies by which burn hands the training over: that of rank 0, and that of the others.

use std::sync::{Arc, Mutex, OnceLock};

use burn::tensor::Device;
use burn::train::{
    EventProcessorTraining, InferenceStep, Learner, LearnerModel, LearningResult,
    SupervisedLearningStrategy, SupervisedTrainingEventProcessor, TrainLoader, TrainStep,
    TrainingComponents, ValidLoader,
};
use leancomm::Error;
use leancomm_training::Plan;

use super::GatherOutput;
use super::epochs::Epochs;

pub struct Shared {
    pub plan: Plan,
    pub device: Device,
    /// burn's result has no room for leancomm's error.
    pub failure: OnceLock<Error>,
}

pub struct Root(pub Arc<Shared>);

impl<M> SupervisedLearningStrategy<M> for Root
where
    M: LearnerModel + TrainStep<Output: GatherOutput> + InferenceStep<Output: GatherOutput>,
{
    fn fit(
        &self,
        components: TrainingComponents<M>,
        learner: Learner<M>,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        first_epoch: usize,
    ) -> (M, SupervisedTrainingEventProcessor<M>) {
        let Shared { plan, device, failure } = &*self.0;
        let mut epochs = Epochs { plan, device, components, learner };
        if let Err(error) = epochs.run(train, valid, first_epoch) {
            failure.get_or_init(|| error);
        }
        (epochs.learner.model(), epochs.components.event_processor)
    }
}

/// It runs the same epochs, without the events that burn puts around them.
pub struct Peer<M: LearnerModel> {
    shared: Arc<Shared>,
    /// The user's. burn is given a stand-in, into which it may load a checkpoint.
    learner: Mutex<Option<Learner<M>>>,
}

impl<M: LearnerModel> Peer<M> {
    pub fn new(shared: Arc<Shared>, learner: Learner<M>) -> Self {
        Self { shared, learner: Mutex::new(Some(learner)) }
    }
}

impl<M> SupervisedLearningStrategy<M> for Peer<M>
where
    M: LearnerModel + TrainStep<Output: GatherOutput> + InferenceStep<Output: GatherOutput>,
{
    fn train(
        &self,
        stand_in: Learner<M>,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        components: TrainingComponents<M>,
    ) -> LearningResult<M> {
        let learner = self.learner.lock().ok().and_then(|mut own| own.take()).unwrap_or(stand_in);
        let interrupter = components.interrupter.clone();
        // Only rank 0's first epoch counts.
        let (model, events) = self.fit(components, learner, train, valid, 1);
        LearningResult {
            model: model.valid(),
            renderer: events.renderer(),
            interrupted: interrupter.interruption(),
            error: interrupter.error(),
        }
    }

    fn fit(
        &self,
        components: TrainingComponents<M>,
        learner: Learner<M>,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        first_epoch: usize,
    ) -> (M, SupervisedTrainingEventProcessor<M>) {
        Root(self.shared.clone()).fit(components, learner, train, valid, first_epoch)
    }
}
