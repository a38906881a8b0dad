//! A rank's slice of a data loader.

use std::sync::Arc;

use burn::data::dataloader::{DataLoader, DataLoaderIterator, Progress};
use burn::tensor::Device;
use burn::train::Interrupter;
use leancomm::CommContext;

/// Where the ranks do not divide the samples, the first ones have one more.
pub struct Shard<I> {
    loader: Arc<dyn DataLoader<I>>,
    /// The samples of all ranks.
    pub total: usize,
}

impl<I> Shard<I> {
    pub fn new(comm: &CommContext, whole: Arc<dyn DataLoader<I>>, device: &Device) -> Self {
        let (total, size) = (whole.num_items(), comm.size());
        let start = |rank: usize| total / size * rank + rank.min(total % size);
        // A slice shuffles in another order, and one rank alone should do just what burn does.
        let own = match size {
            1 => whole,
            _ => whole.slice(start(comm.rank()), start(comm.rank() + 1)),
        };
        Self { loader: own.to_device(device), total }
    }

    pub fn pass(&self) -> Pass<'_, I> {
        let progress = Progress::new(0, self.total, Some("items".to_owned()));
        Pass { batches: Some(self.loader.iter()), own_samples: 0, steps: 0, progress }
    }
}

/// One epoch's way through a shard.
pub struct Pass<'a, I> {
    /// `None` once they have ended, which may be before the other ranks' have.
    batches: Option<Box<dyn DataLoaderIterator<I> + 'a>>,
    pub own_samples: usize,
    pub steps: usize,
    /// Of all ranks.
    pub progress: Progress,
}

impl<I> Pass<'_, I> {
    /// The next batch, and its number of samples. A loader's error goes to `interrupter`.
    pub fn fetch(&mut self, interrupter: &Interrupter) -> (Option<I>, usize) {
        let Some(mut batches) = self.batches.take() else { return (None, 0) };
        match batches.next() {
            Some(Ok(batch)) => {
                // Only the loader's progress tells the size. Without any, the batches count alike.
                let samples = batches.progress().items_processed.saturating_sub(self.own_samples);
                self.batches = Some(batches);
                return (Some(batch), samples.max(1));
            }
            Some(Err(error)) => interrupter.fail(error),
            None => {}
        }
        (None, 0)
    }

    /// Counts a step, with this rank's samples and those of all.
    pub fn advance(&mut self, own: usize, all: usize) {
        self.own_samples += own;
        self.steps += 1;
        self.progress.items_processed += all;
    }
}
