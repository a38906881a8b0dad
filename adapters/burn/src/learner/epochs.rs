//! The training loop. All ranks run it, and make the same collective calls.

use std::collections::BTreeSet;

use burn::module::{Module, ModuleVisitor, Param};
use burn::optim::{GradientsAccumulator, GradientsParams};
use burn::tensor::{Device, Tensor};
use burn::train::{
    EventProcessorTraining, InferenceStep, Learner, LearnerEvent, LearnerModel, TrainLoader,
    TrainStep, TrainingComponents, TrainingItem, ValidLoader,
};
use leancomm::Result;
use leancomm_training::{Plan, agree};

use super::output::{self, GatherOutput};
use super::shard::{Pass, Shard};
use super::status::{Status, Verdict};
use super::{replicas, resume, running};
use crate::averaging;

pub struct Epochs<'a, M: LearnerModel> {
    pub plan: &'a Plan,
    pub device: &'a Device,
    pub components: TrainingComponents<M>,
    pub learner: Learner<M>,
}

/// This rank's batch, if it has one, and how many samples each rank has.
struct Step<I> {
    batch: Option<I>,
    samples: Vec<usize>,
}

impl<M> Epochs<'_, M>
where
    M: LearnerModel + TrainStep<Output: GatherOutput> + InferenceStep<Output: GatherOutput>,
{
    pub fn run(
        &mut self,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        first_epoch: usize,
    ) -> Result<()> {
        let comm = self.plan.comm();
        let settings = [
            format!("{} training samples", train.num_items()),
            format!("{} validation samples", valid.num_items()),
            format!("{} epochs", self.components.num_epochs),
            format!("gradients accumulated over {} steps", self.accumulation()),
        ];
        agree(comm, "the training's settings", &settings.join("\n"))?;
        let first_epoch = resume::join(comm, &mut self.learner, &self.components, first_epoch)?;
        replicas::check(comm, &self.learner.model())?;

        let device = self.device.clone().autodiff();
        let train = Shard::new(comm, train, &device);
        let valid = Shard::new(comm, valid, &device.clone().without_autodiff());
        self.learner.fork(&device);
        // A loader shuffles anew for each pass. This way a resumed run goes on in the same order.
        for _ in 1..first_epoch.min(self.components.num_epochs.saturating_add(1)) {
            drop((train.pass(), valid.pass()));
        }

        for epoch in first_epoch..=self.components.num_epochs {
            self.train(&train, epoch)?;
            if self.share(0)?.is_none() {
                break;
            }
            self.validate(&valid, epoch)?;
            let has_converged = self.end_epoch(epoch);
            if self.share(has_converged.into())?.is_none_or(|ranks| ranks[0] == 1) {
                break;
            }
        }
        self.finish_writing()
    }

    /// burn's dashboard forgets an error when the training ends, so the last writes end before that.
    fn finish_writing(&mut self) -> Result<()> {
        drop(self.components.checkpointer.take());
        if self.is_root() {
            let flushed = self.components.event_processor.flush();
            self.components.interrupter.fail_on_error(flushed);
        }
        self.share(0).map(drop)
    }

    fn accumulation(&self) -> usize {
        self.components.grad_accumulation.unwrap_or(1)
    }

    fn is_root(&self) -> bool {
        self.plan.comm().rank() == 0
    }

    /// All ranks' numbers, or `None` if any rank has been interrupted.
    fn share(&self, number: usize) -> Result<Option<Vec<usize>>> {
        let interrupter = &self.components.interrupter;
        match Status::of(interrupter, number).share(self.plan.comm())? {
            Verdict::Continue(numbers) => Ok(Some(numbers)),
            Verdict::Stop(interruption) => {
                interrupter.stop(interruption.reason.as_deref());
                Ok(None)
            }
        }
    }

    /// `None` if no rank has a batch left, or any has been interrupted.
    fn next<I>(&self, pass: &mut Pass<'_, I>) -> Result<Option<Step<I>>> {
        let (batch, own) = pass.fetch(&self.components.interrupter);
        let samples = self.share(own)?.filter(|all| all.iter().any(|&len| len > 0));
        Ok(samples.map(|samples| {
            pass.advance(own, samples.iter().sum());
            Step { batch, samples }
        }))
    }

    fn train(&mut self, shard: &Shard<<M as TrainStep>::Input>, epoch: usize) -> Result<()> {
        let comm = self.plan.comm();
        self.report_train(LearnerEvent::StartSplit {
            epoch_number: epoch,
            total_items: shard.total,
        });
        let (mut pass, mut accumulator, mut pending) =
            (shard.pass(), GradientsAccumulator::new(), 0);
        let mut per_sample = BTreeSet::new();
        while let Some(Step { batch, samples }) = self.next(&mut pass)? {
            let output = batch.map(|batch| {
                let (model, output) = (self.learner.model(), self.learner.train_step(batch));
                // Weighted here, as the steps of one accumulation may differ in their weights.
                let factor = (samples[comm.rank()] * comm.size()) as f64
                    / samples.iter().sum::<usize>() as f64;
                accumulator.accumulate(&model, scaled(&model, output.grads, factor));
                output.item
            });
            pending += 1;
            if pending == self.accumulation() || pass.progress.is_completed() {
                self.optimize(accumulator.grads())?;
                pending = 0;
                // Once in an epoch. With another rate, a rank's weights would drift off unnoticed.
                if pass.steps <= self.accumulation() {
                    agree(
                        comm,
                        "the learning rate",
                        &format!("{:?}", self.learner.lr_current().base()),
                    )?;
                }
            }
            for output in output::gather(comm, output, &samples, self.device, &mut per_sample)? {
                let (progress, rate) = (pass.progress.clone(), self.learner.lr_current());
                let item = TrainingItem::new(output, progress, Some(pass.steps), Some(rate));
                self.report_train(LearnerEvent::ProcessedItem(item));
            }
        }
        // A loader may end before its count of samples, as by dropping a short batch.
        if pending > 0 && self.share(0)?.is_some() {
            self.optimize(accumulator.grads())?;
        }
        self.report_train(LearnerEvent::EndSplit(epoch));
        running::average(self.plan, self.learner.model(), pass.own_samples as f64)
    }

    fn optimize(&mut self, mut gradients: GradientsParams) -> Result<()> {
        averaging::run(self.plan, &self.learner.model(), &mut gradients, None)?;
        self.learner.lr_step();
        self.learner.optimizer_step(gradients);
        Ok(())
    }

    fn validate(&mut self, shard: &Shard<<M as InferenceStep>::Input>, epoch: usize) -> Result<()> {
        self.report_valid(LearnerEvent::StartSplit {
            epoch_number: epoch,
            total_items: shard.total,
        });
        let (model, mut pass) = (self.learner.model().valid(), shard.pass());
        let mut per_sample = BTreeSet::new();
        while let Some(Step { batch, samples }) = self.next(&mut pass)? {
            let output = batch.map(|batch| InferenceStep::step(&model, batch));
            for output in
                output::gather(self.plan.comm(), output, &samples, self.device, &mut per_sample)?
            {
                let item = TrainingItem::new(output, pass.progress.clone(), Some(pass.steps), None);
                self.report_valid(LearnerEvent::ProcessedItem(item));
            }
        }
        self.report_valid(LearnerEvent::EndSplit(epoch));
        Ok(())
    }

    /// Saves a checkpoint, and says whether to stop early. Only rank 0 has the metrics for both.
    fn end_epoch(&mut self, epoch: usize) -> bool {
        self.report_train(LearnerEvent::EndEpoch(epoch));
        if !self.is_root() {
            return false;
        }
        let TrainingComponents {
            interrupter,
            event_processor,
            event_store,
            checkpointer,
            early_stopping,
            ..
        } = &mut self.components;
        interrupter.fail_on_error(event_processor.flush());
        if interrupter.should_stop() {
            return false;
        }
        if let Some(checkpointer) = checkpointer {
            checkpointer.checkpoint(&self.learner, epoch, event_store);
        }
        early_stopping.as_mut().is_some_and(|rule| rule.should_stop(epoch, event_store))
    }

    fn report_train(&mut self, event: LearnerEvent<<M as TrainStep>::Output>) {
        if self.is_root() {
            let outcome = self.components.event_processor.process_train(event);
            self.components.interrupter.fail_on_error(outcome);
        }
    }

    fn report_valid(&mut self, event: LearnerEvent<<M as InferenceStep>::Output>) {
        if self.is_root() {
            let outcome = self.components.event_processor.process_valid(event);
            self.components.interrupter.fail_on_error(outcome);
        }
    }
}

fn scaled(module: &impl Module, gradients: GradientsParams, factor: f64) -> GradientsParams {
    if factor == 1.0 {
        return gradients;
    }
    let mut scale = Scale { from: gradients, to: GradientsParams::new(), factor };
    module.visit(&mut scale);
    scale.to
}

/// Moves a module's gradients from one set to another, and multiplies them on the way.
struct Scale {
    from: GradientsParams,
    to: GradientsParams,
    factor: f64,
}

impl ModuleVisitor for Scale {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if let Some(gradient) = self.from.remove::<D>(param.id) {
            self.to.register(param.id, gradient.mul_scalar(self.factor));
        }
    }
}
