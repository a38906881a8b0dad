//! Collectives that go by their caller's name.

use std::time::Duration;

use leancomm::ErrorKind::{Mismatch, Timeout};
use leancomm::ReduceOp::Sum;
use leancomm::{
    CommContext, CommContextManager, ContextOptions, DeviceBuffer, HostBuffer, Place, Result,
};
use leancomm_tests::{Job, LAYOUTS, assert_sums, fails, mentions, processes, suite, world};

type Call = fn(&CommContext) -> Result<()>;

const ON_THE_CPU: [Call; 6] = [
    |comm| comm.allreduce(&mut [1u32; 3], Sum),
    |comm| comm.broadcast(&mut vec![1u8; 1 << 20], 1),
    |comm| comm.barrier(),
    |comm| comm.allgather_vec(&[1u8]).map(drop),
    |comm| comm.group().allreduce(&mut [1u32], Sum).broadcast(&mut [0u8], 0).launch(),
    |comm| comm.allreduce(&mut HostBuffer::from(vec![1u32]), Sum).and(comm.sync_comm_stream()),
];

const ON_A_GPU: [Call; 2] = [
    |comm| {
        let mut buffer = DeviceBuffer::from_slice(comm.place(), &[1u32])?;
        comm.allreduce(&mut buffer, Sum).and_then(|()| comm.sync_comm_stream())
    },
    |comm| comm.allgather_vec(&[1u8]).map(drop),
];

/// Only the odd rank has ever used its label.
fn check_mismatches(manager: &CommContextManager, place: Place, calls: &[Call]) {
    for (case, call) in calls.iter().enumerate() {
        let comm = manager.create(&case.to_string(), place).unwrap();
        call(&comm.labelled("Model::sync")).unwrap();
        let label = if comm.rank() == 2 { "Model::save\nall" } else { "Model::sync" };
        let error = fails(call(&comm.labelled(label)), Mismatch, &[2]).to_string();
        let lines: Vec<_> = error.lines().collect();
        assert!(lines[1].ends_with(" Model::sync"), "{error}");
        assert!(lines[2].ends_with(" Model::save all"), "{error}");
    }
}

#[test]
fn equal_calls_with_different_labels_are_a_mismatch() {
    for layout in LAYOUTS {
        Job::of(4).on(layout).run(|manager| check_mismatches(&manager, Place::Cpu, &ON_THE_CPU));
    }
}

#[test]
fn so_they_are_on_simulated_gpus() {
    Job::simulated(3)
        .run(|manager| check_mismatches(&manager, Place::Cuda(manager.rank()), &ON_A_GPU));
}

#[test]
fn the_operation_is_shown_where_the_label_is_the_same() {
    processes(3, |manager| {
        let (comm, len) = (world(&manager).labelled("step"), 1 + manager.rank() / 2);
        let error = fails(comm.allreduce(&mut [1u32; 2][..len], Sum), Mismatch, &[2]);
        mentions(error, "step, in allreduce(sum, 2 x u32)");
    });
}

#[test]
fn a_timeout_names_the_label() {
    processes(2, |manager| {
        let options = ContextOptions::new(Place::Cpu).timeout(Duration::from_secs(1));
        let (other, comm) = (world(&manager), manager.create_with("dp", options).unwrap());
        if comm.rank() == 0 {
            let error = fails(comm.labelled("step").barrier(), Timeout, &[1]);
            mentions(error, "context \"dp\", operation 1, step: ");
        }
        other.barrier().unwrap();
    });
}

#[test]
fn the_suite_passes_under_a_label() {
    Job::of(3).on("aab").run(|manager| {
        let comm = world(&manager);
        suite::Program::new(&comm.labelled("step"), 1, 400_000).unwrap().run(2).unwrap();
        assert_sums(&if comm.rank() == 0 { comm.labelled("step").labelled("") } else { comm }, 3);
    });
}
