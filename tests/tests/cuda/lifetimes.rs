//! No memory is freed under a kernel, and contexts end promptly. The simulator fails a test at any
//! free that is not ordered after the memory's work.

use leancomm::ErrorKind::{Aborted, Backend};
use leancomm::{DeviceBuffer, ReduceOp::Sum};
use leancomm_tests::{Job, Simulator, fails, mentions, world};

use crate::support::*;

#[test]
fn a_nonblocking_call_leaks_owned_memory_to_a_launch_that_is_stuck() {
    Job::simulated(2).env(MODE, "nonblocking").run(|manager| {
        let (comm, host) = (warm(&manager, "gpu"), world(&manager));
        if comm.rank() == 0 {
            let (src, mut dst) = (filled(&comm, 1), filled(&comm, 0));
            let side = comm.on(&stream_on(&comm));
            Simulator::hold("launch", true);
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    Simulator::await_count("ncclAllReduce", 2);
                    comm.abort();
                });
                fails(side.allreduce_into(&src, &mut dst, Sum), Aborted, &[0]);
            });
            assert_filled(&src, 1);
            fails(dst.copy_from_slice(&[2; LEN]), Aborted, &[0]);
            let frees = Simulator::count("cuMemFreeAsync");
            drop((src, dst, side));
            assert_eq!(Simulator::count("cuMemFreeAsync"), frees);
            Simulator::hold("launch", false);
            Simulator::await_count("freed", 1);
        }
        host.barrier().unwrap();
    });
}

#[test]
fn a_nonblocking_call_returns_while_nccl_is_slow_to_free() {
    let outputs = Job::simulated(2).env(MODE, "nonblocking").run(|manager| {
        let (comm, host) = (cold(&manager, "gpu"), world(&manager));
        if comm.rank() == 0 {
            let mut slice = application(&comm).new_stream().unwrap().clone_htod(&[1u32]).unwrap();
            Simulator::hold("free", true);
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    Simulator::await_count("ncclAllReduce", 1);
                    comm.abort();
                });
                fails(comm.allreduce(&mut slice, Sum), Aborted, &[0]);
                assert_eq!(Simulator::count("kernels"), 1, "it has returned before the launch");
            });
            Simulator::hold("free", false);
        }
        host.barrier().unwrap();
    });
    assert!(outputs.iter().all(|output| !output.contains("still inside NCCL")));
}

#[test]
fn memory_outlives_its_kernel_whichever_call_of_the_driver_fails() {
    for mode in MODES {
        Job::simulated(2).env(MODE, mode).run(|manager| {
            let host = world(&manager);
            let functions = ["cuEventRecord", "cuStreamWaitEvent"];
            for (function, is_per_thread) in
                functions.into_iter().flat_map(|name| [(name, false), (name, true)])
            {
                // Up to the first round in which there is no such call left to fail.
                for successes in 0.. {
                    let comm = warm(&manager, "gpu");
                    let application = application(&comm);
                    // SAFETY: the slice is used on its own stream only.
                    unsafe { application.disable_event_tracking() };
                    let src = application.new_stream().unwrap().clone_htod(&[1u32; LEN]).unwrap();
                    let (mut dst, per_thread) = (filled(&comm, 0), application.per_thread_stream());
                    let side =
                        if is_per_thread { comm.on(&per_thread.into()) } else { comm.clone() };
                    host.barrier().unwrap();
                    if comm.rank() == 0 {
                        Simulator::fail(function, successes);
                    }
                    let mut has_failed =
                        [u8::from(side.allreduce_into(&src, &mut dst, Sum).is_err())];
                    Simulator::fail("", 0);
                    drop((src, dst));
                    host.broadcast(&mut has_failed, 0).unwrap();
                    if has_failed == [1] && comm.rank() == 0 {
                        mentions(fails(side.sync_comm_stream(), Backend, &[0]), function);
                    }
                    let _ = manager.remove("gpu");
                    if has_failed == [0] {
                        assert!(successes >= 3);
                        break;
                    }
                }
            }
        });
    }
}

#[test]
fn so_it_does_outside_an_operation() {
    Job::simulated(1).run(|manager| {
        let comm = cold(&manager, "alone");
        let mut buffer = filled(&comm, 1);
        Simulator::fail("cuEventRecord", 0);
        fails(DeviceBuffer::<u32>::zeros(comm.place(), LEN), Backend, &[]);
        Simulator::fail("cuEventRecord", 0);
        fails(
            buffer.lend(comm.stream(), |pointer| set_bytes(comm.stream(), pointer, 1)),
            Backend,
            &[],
        );
        drop(buffer);

        let slice = application(&comm).new_stream().unwrap().clone_htod(&[1u32; LEN]).unwrap();
        let mut taken_over = DeviceBuffer::try_from(slice).unwrap();
        taken_over.lend(comm.stream(), |pointer| set_bytes(comm.stream(), pointer, 1)).unwrap();
        let frees = Simulator::count("cuMemFreeAsync");
        Simulator::fail("cuStreamWaitEvent", 0);
        drop(taken_over);
        assert_eq!(Simulator::count("cuMemFreeAsync"), frees);
    });
}

#[test]
fn contexts_that_are_dropped_together_end_in_parallel() {
    for manager_goes_first in [false, true] {
        Job::simulated(2).run(|manager| {
            let contexts = ["a", "b", "c"].map(|key| warm(&manager, key));
            Simulator::hold("free", true);
            std::thread::spawn(|| {
                // No free ends until all have begun.
                Simulator::await_count("freeing", 3);
                Simulator::hold("free", false);
            });
            let mut manager = Some(manager);
            drop(manager.take_if(|_| manager_goes_first));
            let start = std::time::Instant::now();
            drop((contexts, manager));
            // One after the other, each would have given up on NCCL after 5 s.
            assert!(start.elapsed().as_secs() < 10);
            assert_eq!(Simulator::count("freed"), 6);
        });
    }
}
