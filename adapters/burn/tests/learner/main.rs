//! burn's `Learner` on real processes. Each rank has a folder of its own, as on separate hosts.

mod failures;
mod outputs;
mod support;

use std::sync::{Arc, Mutex};

use burn::data::dataset::InMemDataset;
use burn::tensor::Device;
use burn::train::metric::store::EventStoreClient;
use burn::train::{EarlyStoppingStrategy, Interrupter};
use leancomm_burn::DataParallel;
use leancomm_tests::{processes, world};
use tempfile::tempdir;

use crate::support::*;

/// A loader for one process, with the batches that the ranks have together.
fn as_one(samples: usize, batch: usize, ranks: usize) -> Loader {
    let mut rest = 0..samples;
    let slices: Vec<Vec<usize>> = (0..ranks)
        .map(|rank| rest.by_ref().take((samples + ranks - 1 - rank) / ranks).collect())
        .collect();
    let step = |step| slices.iter().filter_map(move |slice| slice.chunks(batch).nth(step));
    let order = (0..samples).flat_map(step).flatten().copied().collect();
    batches(batch * ranks, |_| {}).build(InMemDataset::new(order))
}

#[test]
fn weights_and_losses_are_those_of_burn_in_one_process() {
    processes(3, |manager| {
        let comm = world(&manager);
        // Even; one last batch; unequal ones, within an accumulation; a rank without samples.
        for (samples, accumulation) in [(18, 1), (19, 1), (23, 2), (19, 5), (2, 1)] {
            let (folder, (parallel, learner)) = (tempdir().unwrap(), learner(&comm));
            let together = training(folder.path(), loader(samples, 2), loader(samples + 1, 3));
            let result =
                parallel.launch(together.grads_accumulation(accumulation), learner).unwrap();
            assert!(result.interrupted.is_none() && result.error.is_none());
            assert_alike(&comm, &result.model.weights());
            if comm.rank() == 0 {
                let other = tempdir().unwrap();
                let alone =
                    training(other.path(), as_one(samples, 2, 3), as_one(samples + 1, 3, 3));
                let learner = learner_of(model(0, &Device::flex().autodiff()));
                let reference = alone.grads_accumulation(accumulation).launch(learner);
                assert_close(&result.model.weights(), &reference.model.weights());
                assert_close(&losses(folder.path()), &losses(other.path()));
            }
        }
    });
}

#[test]
fn shuffling_workers_see_each_sample_once_in_each_epoch() {
    processes(3, |manager| {
        let comm = world(&manager);
        for samples in [20, 2] {
            let seen = [(); 2].map(|()| Arc::new(Mutex::new(Vec::new())));
            let [train, valid] = seen.clone().map(|seen| {
                let builder = batches(3, move |batch| seen.lock().unwrap().extend(batch));
                builder.shuffle(7).num_workers(2).build(numbered(samples))
            });
            let (folder, (parallel, learner)) = (tempdir().unwrap(), learner(&comm));
            let result = parallel.launch(training(folder.path(), train, valid), learner).unwrap();
            assert_alike(&comm, &result.model.weights());
            for seen in seen {
                let mut all = comm.allgather_vec::<usize>(&seen.lock().unwrap()).unwrap().concat();
                all.sort_unstable();
                assert_eq!(all, Vec::from_iter((0..samples).flat_map(|sample| [sample; 3])));
            }
        }
    });
}

#[test]
fn only_rank_0_prints_and_writes() {
    let printed = processes(2, |manager| {
        let comm = world(&manager);
        let (folder, (parallel, learner)) = (tempdir().unwrap(), learner(&comm));
        let training = training(folder.path(), loader(9, 2), loader(5, 2)).summary();
        parallel.launch(training, learner).unwrap();
        for file in ["experiment.log", "valid/epoch-3/Loss.log", "checkpoint/optim-3.bpk"] {
            assert_eq!(folder.path().join(file).exists(), comm.rank() == 0, "{file}");
        }
    });
    for text in ["Starting training", "with 9 items", "Learner Summary"] {
        assert!(printed[0].contains(text) && !printed[1].contains(text), "{text}: {printed:?}");
    }
}

#[test]
fn a_resumed_run_ends_as_one_without_a_break() {
    processes(2, |manager| {
        let (comm, folder) = (world(&manager), tempdir().unwrap());
        let run = |epochs, checkpoint: Option<usize>| {
            let train = batches(2, |_| {}).shuffle(3).build(numbered(11));
            let mut training = training(folder.path(), train, loader(4, 2)).num_epochs(epochs);
            if let Some(epoch) = checkpoint {
                training = training.checkpoint(epoch);
            }
            let (parallel, learner) = learner(&comm);
            let model = parallel.launch(training, learner).unwrap().model;
            [model.weights(), model.norm.running_mean.value().to_data().iter().collect()].concat()
        };
        let unbroken = run(4, None);
        assert_alike(&comm, &unbroken);
        // All ranks ask for the checkpoint, or only the one that can see it.
        for checkpoint in [Some(2), (comm.rank() == 0).then_some(2)] {
            assert_ne!(run(2, None), unbroken);
            assert_eq!(run(4, checkpoint), unbroken);
        }
    });
}

#[test]
fn running_statistics_are_averaged_by_samples_and_frozen_weights_stay() {
    processes(3, |manager| {
        let (comm, folder) = (world(&manager), tempdir().unwrap());
        let own = model(comm.rank(), &Device::flex().autodiff().gradient_checkpointing());
        let (parallel, model) = DataParallel::new(&comm, own).unwrap();
        let training = training(folder.path(), loader(7, 3), loader(3, 1)).num_epochs(2);
        let model = parallel.launch(training, learner_of(model)).unwrap().model;
        // Each of the two steps moves it a tenth of the way to the mean of all seven inputs.
        let mean: Vec<f32> = model.norm.running_mean.value().to_data().iter().collect();
        assert_close(&mean, &[0.19 * 3.0 / 16.0]);
        assert_alike(&comm, &mean);
        assert!(model.frozen.to_data().iter::<f32>().eq([0.1, 0.7, 1.3]));
    });
}

#[derive(Clone)]
struct StopAfter(usize);

impl EarlyStoppingStrategy for StopAfter {
    fn should_stop(&mut self, epoch: usize, _: &EventStoreClient) -> bool {
        epoch == self.0
    }
}

#[test]
fn rank_0_decides_on_early_stopping() {
    processes(2, |manager| {
        let (comm, folder) = (world(&manager), tempdir().unwrap());
        let training = || training(folder.path(), loader(8, 2), loader(4, 2));
        let run = |training| {
            let (parallel, learner) = learner(&comm);
            parallel.launch(training, learner).unwrap()
        };
        let stopped = run(training().early_stopping(StopAfter(2 - comm.rank())));
        assert_eq!(stopped.interrupted, None);
        assert_eq!(stopped.model.weights(), run(training().num_epochs(2)).model.weights());
    });
}

#[test]
fn an_interrupt_on_one_rank_stops_all_at_the_same_step() {
    processes(3, |manager| {
        let (comm, folder, interrupter) = (world(&manager), tempdir().unwrap(), Interrupter::new());
        let (handle, fetched) = (interrupter.clone(), Arc::new(Mutex::new(0)));
        let count = fetched.clone();
        let train = batches(1, move |batch| {
            *count.lock().unwrap() += 1;
            if batch == [12] {
                handle.stop(Some("enough"));
            }
        });
        let training = training(folder.path(), train.build(numbered(15)), loader(3, 1));
        let (parallel, learner) = learner(&comm);
        let result = parallel.launch(training.with_interrupter(interrupter), learner).unwrap();
        assert_eq!(result.interrupted.unwrap().reason.as_deref(), Some("enough"));
        assert_eq!(*fetched.lock().unwrap(), 3);
        assert_alike(&comm, &result.model.weights());
        assert!(!folder.path().join("checkpoint/model-1.bpk").exists());
    });
}
