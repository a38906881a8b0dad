//! Whatever fails on one rank, the others get an error that names it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::data::dataset::{Dataset, DatasetError};
use leancomm::ErrorKind::{Aborted, Backend, Mismatch, PeerLost};
use leancomm_tests::{Job, assert_sums, fails, mentions, processes, world};
use tempfile::tempdir;

use crate::support::*;

struct Damaged;

impl Dataset<usize> for Damaged {
    fn get(&self, index: usize) -> Result<usize, DatasetError> {
        match index {
            6 => Err(DatasetError::new(std::io::Error::other("sample 6 is damaged"))),
            _ => Ok(index),
        }
    }

    fn len(&self) -> usize {
        12
    }
}

#[test]
fn a_damaged_sample_fails_all_ranks_and_spares_the_context() {
    processes(3, |manager| {
        let (comm, folder) = (world(&manager), tempdir().unwrap());
        let (sound, damaged) = (loader(12, 2), batches(2, |_| {}).build(Damaged));
        for (train, valid) in [(damaged.clone(), sound.clone()), (sound, damaged)] {
            let (parallel, learner) = learner(&comm);
            let outcome = parallel.launch(training(folder.path(), train, valid), learner);
            mentions(fails(outcome, Backend, &[1]), "sample 6 is damaged");
            assert!(!folder.path().join("checkpoint/model-1.bpk").exists());
            assert_sums(&comm, 3);
        }
    });
}

#[test]
fn a_last_checkpoint_that_cannot_be_written_fails_all_ranks() {
    processes(2, |manager| {
        let (comm, folder) = (world(&manager), tempdir().unwrap());
        std::fs::create_dir_all(folder.path().join("checkpoint/scheduler-3.bpk/taken")).unwrap();
        let (parallel, learner) = learner(&comm);
        let outcome = parallel.launch(training(folder.path(), loader(4, 2), loader(4, 2)), learner);
        mentions(fails(outcome, Backend, &[0]), "Checkpoint error");
    });
}

#[test]
fn a_rank_with_another_learning_rate_is_named() {
    processes(3, |manager| {
        let (comm, folder) = (world(&manager), tempdir().unwrap());
        let (parallel, learner) = learner(&comm);
        let optimizer = burn::optim::SgdConfig::new().init();
        let rate = if comm.rank() == 1 { 0.25 } else { 0.125 };
        let learner = burn::train::Learner::new(learner.model(), optimizer, rate);
        let outcome = parallel.launch(training(folder.path(), loader(6, 2), loader(4, 2)), learner);
        mentions(fails(outcome, Mismatch, &[1]), "the learning rate");
    });
}

#[test]
fn a_rank_with_other_settings_is_named() {
    processes(3, |manager| {
        let (comm, folder) = (world(&manager), tempdir().unwrap());
        let odd = usize::from(comm.rank() == 2);
        let usual = |samples| training(folder.path(), loader(samples, 2), loader(4, 2));
        for (training, text) in [
            (usual(8 + odd), "rank 2: 9 training samples"),
            (usual(8).num_epochs(1 + odd), "rank 2: 2 epochs"),
            (usual(8).grads_accumulation(1 + odd), "rank 2: gradients accumulated over 2"),
        ] {
            let (parallel, learner) = learner(&comm);
            mentions(fails(parallel.launch(training, learner), Mismatch, &[2]), text);
        }
    });
}

#[test]
fn a_rank_whose_learner_has_other_weights_is_named() {
    processes(3, |manager| {
        let (comm, folder) = (world(&manager), tempdir().unwrap());
        let (parallel, mut learner) = learner(&comm);
        if comm.rank() == 1 {
            learner = learner_of(model(1, &burn::tensor::Device::flex().autodiff()));
        }
        let outcome = parallel.launch(training(folder.path(), loader(4, 2), loader(4, 2)), learner);
        mentions(fails(outcome, Mismatch, &[1]), "the learner's weights");
    });
}

#[test]
fn a_rank_that_dies_in_an_epoch_is_named() {
    Job::of(3).exiting(1, 9).run(|manager| {
        let (comm, folder) = (world(&manager), tempdir().unwrap());
        let own_folder = folder.path().to_owned();
        let train = batches(1, move |batch| {
            if batch == [6] {
                std::fs::remove_dir_all(&own_folder).unwrap();
                std::process::exit(9);
            }
        });
        let training = training(folder.path(), train.build(numbered(12)), loader(3, 1));
        let (parallel, learner) = learner(&comm);
        mentions(fails(parallel.launch(training, learner), PeerLost, &[1]), "DataParallel::launch");
    });
}

#[test]
fn a_missing_checkpoint_on_which_burn_panics_frees_the_others() {
    processes(2, |manager| {
        let (comm, folder) = (world(&manager), tempdir().unwrap());
        let other = manager.create("other", leancomm::Place::Cpu).unwrap();
        let training = training(folder.path(), loader(4, 2), loader(4, 2)).checkpoint(1);
        let (parallel, learner) = learner(&comm);
        other.barrier().unwrap();
        match catch_unwind(AssertUnwindSafe(|| parallel.launch(training, learner))) {
            Ok(outcome) => _ = fails(outcome, Aborted, &[0]),
            Err(_) => assert_eq!(comm.rank(), 0),
        }
        // Rank 0 lives on, so its exit is not what has freed the other.
        other.barrier().unwrap();
    });
}
