//! A caller inside NCCL, which connects in a call: blocking, in a capture, or after the check.

use std::time::Duration;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use leancomm::ErrorKind::{Aborted, Mismatch, PeerLost, Timeout};
use leancomm::{CommContext, ContextOptions, DeviceBuffer, Place, ReduceOp::Max, ReduceOp::Sum};
use leancomm_tests::{Job, Simulator, fails, mentions, raise, suite, world};
use rustix::process::Signal;

use crate::support::*;

const CHECK: &str = "LEANCOMM_CHECK_BEFORE_LAUNCH";

/// Captures an allreduce, or else a receive from `sender`, and returns that call's outcome.
fn capture(comm: &CommContext, sender: Option<usize>) -> leancomm::Result<()> {
    let application = application(comm);
    // SAFETY: the slice is used on one stream only.
    unsafe { application.disable_event_tracking() };
    let stream = application.new_stream().unwrap();
    let (comm, mut slice) = (comm.on(&stream.clone().into()), stream.clone_htod(&[1u32]).unwrap());
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    let outcome = match sender {
        Some(sender) => comm.recv(&mut slice, sender),
        None => comm.allreduce(&mut slice, Sum),
    };
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    drop(stream.end_capture(flags));
    outcome
}

everywhere! {
    fn a_death_frees_a_caller_that_is_connecting_a_further_algorithm(job) {
        job().doomed(1).run(|manager| {
            let (comm, host) = (warm(&manager, "gpu"), world(&manager));
            let mut large = DeviceBuffer::<f32>::zeros(comm.place(), 1 << 22).unwrap();
            host.barrier().unwrap();
            if comm.rank() == 1 {
                raise(Signal::KILL);
            }
            fails(comm.allreduce(&mut large, Sum).and_then(|()| comm.sync_comm_stream()), PeerLost, &[1]);
            manager.remove("gpu").unwrap();
        });
    }

    fn a_captured_message_that_cannot_connect_has_a_deadline(job) {
        job().run(|manager| {
            let host = world(&manager);
            let comm = impatient(&manager, &host).unwrap();
            if comm.rank() == 0 {
                mentions(fails(capture(&comm, Some(1)), Timeout, &[1]), "rank 1 to capture its part");
            }
            host.barrier().unwrap();
        });
    }

    fn with_the_check_first_a_mismatch_changes_no_buffer(job) {
        job().env(CHECK, "1").run(|manager| {
            let (comm, host) = (warm(&manager, "gpu"), world(&manager));
            let mut buffer = filled(&comm, 3);
            // The same size, so that the kernels would run.
            fails(comm.allreduce(&mut buffer, [Sum, Max][comm.rank()]), Mismatch, &[1]);
            assert_filled(&buffer, 3);

            let comm = warm(&manager, "messages");
            let mut short = DeviceBuffer::from_slice(comm.place(), &[7u32]).unwrap();
            if comm.rank() == 0 {
                let _ = comm.send(&buffer, 1);
            } else {
                fails(comm.recv(&mut short, 0), Mismatch, &[0]);
                assert_eq!(short.to_vec().unwrap(), [7]);
            }
            host.barrier().unwrap();
        });
    }
}

#[test]
fn with_the_check_first_all_operations_work_and_nccl_never_sees_a_mismatch() {
    for layout in ["aaa", "aabb"] {
        on_hosts(layout).env(CHECK, "1").run(|manager| {
            suite::run(&manager, manager.local_cuda_place().unwrap(), 1, 2000);
            let (comm, host) = (warm(&manager, "odd"), world(&manager));
            let (before, len) = (Simulator::count("ncclAllReduce"), 1 + comm.rank() % 3 / 2);
            let mut buffer = DeviceBuffer::<u8>::zeros(comm.place(), len).unwrap();
            fails(comm.allreduce(&mut buffer, Sum), Mismatch, &[2]);
            assert_eq!(Simulator::count("ncclAllReduce"), before);
            host.barrier().unwrap();
        });
    }
}

#[test]
fn a_captured_collective_names_the_rank_that_died_or_never_came() {
    for (layout, mode, victim) in
        [("aaa", MODES[0], 1), ("aaa", MODES[1], 2), ("aabb", MODES[0], 3)]
    {
        let job = || on_hosts(layout).env(MODE, mode);
        job().doomed(victim).run(|manager| {
            let comm = cold(&manager, "gpu");
            world(&manager).barrier().unwrap();
            if comm.rank() == victim {
                raise(Signal::KILL);
            }
            fails(capture(&comm, None), PeerLost, &[victim]);
            manager.remove("gpu").unwrap();
        });
        job().run(|manager| {
            let host = world(&manager);
            let comm = impatient(&manager, &host).unwrap();
            if comm.rank() != victim {
                mentions(
                    fails(capture(&comm, None), Timeout, &[victim]),
                    "allreduce(sum, 1 x u32)",
                );
            }
            host.barrier().unwrap();
        });
    }
}

#[test]
fn a_captured_message_hears_that_a_peer_it_has_never_spoken_to_has_quit() {
    // Only the leaders, ranks 0 and 2, have a connection.
    on_hosts("aabb").run(|manager| {
        let (host, comm) = (world(&manager), cold(&manager, "gpu"));
        host.barrier().unwrap();
        if comm.rank() == 1 {
            manager.remove("gpu").unwrap();
        }
        host.barrier().unwrap();
        if comm.rank() == 3 {
            fails(capture(&comm, Some(1)), PeerLost, &[1]);
        }
        host.barrier().unwrap();
    });
}

#[test]
fn a_rank_that_waits_in_a_capture_is_described_by_that_call() {
    Job::simulated(2).run(|manager| {
        let (host, comm) = (world(&manager), cold(&manager, "gpu"));
        let options = ContextOptions::new(Place::Cpu).timeout(Duration::from_secs(2));
        host.barrier().unwrap();
        let short = manager.create_with("short", options).unwrap();
        if comm.rank() == 0 {
            fails(capture(&comm, Some(1)), Aborted, &[1]);
        } else {
            let error = fails(short.recv(&mut [0u8], 0), Timeout, &[0]);
            comm.abort();
            mentions(error, "waiting in context \"gpu\", recv(1 x u32, from 1)");
        }
        host.barrier().unwrap();
    });
}

#[test]
fn calls_start_no_thread_unless_a_rank_asks_for_the_other_mode() {
    for (name, value, threads, communicators) in [
        (MODE, "", 0, 2),
        ("NCCL_COMM_BLOCKING", "1", 0, 2),
        (MODE, "nonblocking", 1, 1),
        ("NCCL_COMM_BLOCKING", "0", 1, 1),
        // The parent's abort would not reach the child.
        ("NCCL_COMM_SPLIT_SHARE_RESOURCES", "0", 1, 1),
    ] {
        Job::simulated(2).env_of(1, name, value).run(|manager| {
            let comm = warm(&manager, "world");
            let before = Simulator::count("threads");
            assert_sums(&comm);
            assert_eq!(Simulator::count("threads") - before, threads);
            assert_eq!(Simulator::count("communicators"), communicators);
        });
    }
}
