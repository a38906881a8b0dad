//! The watchdog: every failure ends in an error that names the rank and the operation.

use leancomm::ErrorKind::{Aborted, Backend, Mismatch, NotFound, PeerLost, Timeout};
use leancomm::{DeviceBuffer, ReduceOp::Max, ReduceOp::Sum};
use leancomm_tests::{Job, Simulator, fails, mentions, usage, world};
use rustix::process::{Pid, Signal, getpid, kill_process};

use crate::support::*;

fn sum_and_sync(comm: &leancomm::CommContext) -> leancomm::Result<()> {
    comm.allreduce(&mut filled(comm, 1), Sum).and_then(|()| comm.sync_comm_stream())
}

everywhere! {
    fn ranks_that_disagree_get_a_mismatch_and_no_data(job) {
        job().run(|manager| {
            // The first would give wrong data, and the others would hang.
            for case in 0..4 {
                let comm = warm(&manager, "world");
                let (mut buffer, mut copy) = (filled(&comm, 1), filled(&comm, 1));
                let issued = match (comm.rank(), case) {
                    (0, _) => comm.allreduce(&mut buffer, Sum),
                    (_, 0) => comm.allreduce(&mut buffer, Max),
                    (_, 1) => comm.allreduce(&mut DeviceBuffer::<u32>::zeros(comm.place(), 9).unwrap(), Sum),
                    (_, 2) => comm.allreduce(&mut DeviceBuffer::<u32>::zeros(comm.place(), 0).unwrap(), Sum),
                    _ => comm.barrier(),
                };
                let error = fails(issued.and_then(|()| comm.sync_comm_stream()), Mismatch, &[1]);
                mentions(&error, "context \"world\", operation 2");
                mentions(&error, "rank 0: allreduce(sum, 256 x u32)");
                if comm.rank() == 0 {
                    fails(buffer.to_vec(), Mismatch, &[1]);
                }
                fails(comm.allreduce(&mut copy, Sum), Mismatch, &[1]);
                assert_filled(&copy, 1);
                manager.remove("world").unwrap();
            }
        });
    }

    fn a_sync_through_another_handle_of_the_stream_has_the_mismatch_too(job) {
        job().run(|manager| {
            let comm = warm(&manager, "world");
            let stream = application(&comm).new_stream().unwrap();
            let (on_stream, mut slice) = (|| comm.on(&stream.clone().into()), stream.clone_htod(&[1u32]).unwrap());
            let issued = on_stream().allreduce(&mut slice, [Sum, Max][comm.rank()]);
            fails(issued.and_then(|()| on_stream().sync_comm_stream()), Mismatch, &[1]);
        });
    }

    fn a_failure_follows_the_data_until_it_is_overwritten(job) {
        job().run(|manager| {
            let (broken, sound) = (warm(&manager, "broken"), warm(&manager, "sound"));
            let (mut first, mut second, waiter) = (filled(&sound, 1), filled(&sound, 1), stream_on(&sound));
            let host = world(&manager);
            // Rank 1 aborts only once rank 0's calls are queued.
            if broken.rank() == 1 {
                host.barrier().unwrap();
                broken.abort();
                return host.barrier().unwrap();
            }
            broken.allreduce(&mut first, Sum).and(waiter.wait_stream(broken.stream())).unwrap();
            let alone = cold(&leancomm::CommContextManager::local(1).unwrap()[0], "alone");
            alone.allreduce_into(&first, &mut second, Sum).unwrap();
            host.barrier().unwrap();

            fails(second.to_vec(), Aborted, &[1]);
            fails(alone.sync_comm_stream(), Aborted, &[1]);
            fails(waiter.synchronize(), Aborted, &[1]);
            waiter.synchronize().unwrap();
            fails(alone.allreduce(&mut first, Sum), Aborted, &[1]);
            fails(first.lend(&waiter, |_| ()), Aborted, &[1]);
            first.copy_from_slice(&[4; LEN]).and(alone.allreduce_into(&first, &mut second, Sum)).unwrap();
            assert_filled(&second, 4);
            host.barrier().unwrap();
        });
    }

    fn a_dead_rank_frees_a_caller_who_waits_in_the_driver(job) {
        for job in [job(), job().env("NCCL_COMM_BLOCKING", "1")] {
            job.doomed(0).run(|manager| {
                let (comm, host) = (warm(&manager, "gpu"), world(&manager));
                let mut buffer = filled(&comm, 1);
                if comm.rank() == 0 {
                    host.barrier().unwrap();
                    kill_process(getpid(), Signal::KILL).unwrap();
                }
                comm.allreduce(&mut buffer, Sum).and(host.barrier()).unwrap();
                application(&comm).synchronize().unwrap();
                mentions(fails(buffer.to_vec(), PeerLost, &[0]), "operation 2, allreduce(sum, 256 x u32)");
                fails(comm.sync_comm_stream(), PeerLost, &[0]);
                manager.remove("gpu").unwrap();
            });
        }
    }

    fn a_rank_that_never_connects_ends_the_first_call(job) {
        job().run(|manager| {
            let host = world(&manager);
            let comm = impatient(&manager, &host).unwrap();
            if comm.rank() == 0 {
                let mut buffer = filled(&comm, 1);
                let outcome = comm.allreduce(&mut buffer, Sum);
                drop(buffer);
                let error = fails(outcome.and_then(|()| comm.sync_comm_stream()), Timeout, &[1]);
                mentions(error, "for rank 1 to make this call");
            }
            host.barrier().unwrap();
            fails(sum_and_sync(&comm), Timeout, &[1]);
        });
    }

    fn a_rank_whose_gpu_is_stuck_is_named(job) {
        let outputs = job().run(|manager| {
            let host = world(&manager);
            let comm = impatient(&manager, &host).unwrap();
            assert_sums(&comm);
            let mut buffer = filled(&comm, 1);
            let gate = (comm.rank() == 1).then(|| Gate::on(&comm, comm.stream()));
            comm.allreduce(&mut buffer, Sum).unwrap();
            if comm.rank() == 0 {
                mentions(fails(manager.remove("impatient"), Timeout, &[1]), "held up by earlier work on its device");
            }
            host.barrier().unwrap();
            drop(gate);
            fails(buffer.to_vec(), Timeout, &[1]);
        });
        mentions(&outputs[0], "leancomm: warning: context \"impatient\", operation 2");
    }

    fn abort_frees_a_blocked_sync_and_other_contexts_go_on(job) {
        job().run(|manager| {
            let (comm, other) = (warm(&manager, "world"), warm(&manager, "other"));
            if comm.rank() == 1 {
                let mut buffer = filled(&comm, 1);
                comm.allreduce(&mut buffer, Sum).unwrap();
                std::thread::scope(|scope| {
                    scope.spawn(|| comm.abort());
                    mentions(fails(comm.sync_comm_stream(), Aborted, &[1]), "rank 1 aborted the context");
                });
            }
            assert_sums(&other);
            fails(sum_and_sync(&comm), Aborted, &[1]);
        });
    }

    fn a_survivor_shrinks_and_goes_on_with_the_same_buffer(job) {
        job().doomed(0).run(|manager| {
            let comm = warm(&manager, "gpu");
            world(&manager).barrier().unwrap();
            if comm.rank() == 0 {
                kill_process(getpid(), Signal::KILL).unwrap();
            }
            let mut buffer = filled(&comm, 1);
            let error = fails(comm.allreduce(&mut buffer, Sum).and_then(|()| comm.sync_comm_stream()), PeerLost, &[0]);
            let rest = comm.shrink("rest", error.ranks()).unwrap();
            assert_eq!((rest.world_ranks(), rest.place()), (&[1][..], comm.place()));
            buffer.copy_from_slice(&[5; LEN]).and(rest.allreduce(&mut buffer, Sum)).unwrap();
            assert_filled(&buffer, 5);
        });
    }

    fn shrinking_a_context_that_was_aborted_makes_a_new_communicator(job) {
        job().run(|manager| {
            let comm = warm(&manager, "gpu");
            world(&manager).barrier().unwrap();
            if comm.rank() == 1 {
                comm.abort();
            }
            fails(sum_and_sync(&comm), Aborted, &[1]);
            assert_sums(&comm.shrink("again", &[]).unwrap());
        });
    }

    fn dropping_abandons_work_and_removing_drains_it(job) {
        job().run(|manager| {
            let host = world(&leancomm::CommContextManager::from_env().unwrap());
            let (drained, dropped) = (warm(&manager, "drained"), warm(&manager, "dropped"));
            let mut buffer = filled(&drained, 1);
            (0..10).for_each(|_| drained.allreduce(&mut buffer, Sum).unwrap());
            manager.remove("drained").unwrap();
            fails(drained.barrier(), NotFound, &[]);
            assert_filled(&buffer, 1 << 10);

            if host.rank() == 0 {
                dropped.allreduce(&mut buffer, Sum).unwrap();
                drop((dropped, manager));
                fails(buffer.to_vec(), Aborted, &[]);
                host.barrier().unwrap();
            } else {
                host.barrier().unwrap();
                fails(sum_and_sync(&dropped), PeerLost, &[0]);
            }
            host.barrier().unwrap();
        });
    }
}

#[test]
fn a_kernel_that_ends_on_an_aborted_peers_rubbish_has_failed() {
    Job::simulated(2).run(|manager| {
        let host = world(&manager);
        // Many times, because the watchdog sometimes sees the abort before the kernel does.
        for round in 1..=15 {
            let comm = warm(&manager, "gpu");
            let mut buffer = filled(&comm, 1);
            let gate = (comm.rank() == 1).then(|| Gate::on(&comm, comm.stream()));
            comm.allreduce(&mut buffer, Sum).and(host.barrier()).unwrap();
            if let Some(gate) = gate {
                comm.abort();
                Simulator::await_count("aborted", round);
                drop(gate);
            }
            fails(buffer.to_vec(), Aborted, &[1]);
            // `remove` reports a peer's abort, but not a rank's own.
            assert_eq!(manager.remove("gpu").is_err(), comm.rank() == 0);
        }
    });
}

#[test]
fn an_error_in_nccl_is_blamed_on_its_rank_by_all() {
    for (fault, mode) in
        ["launch", "async"].into_iter().flat_map(|fault| MODES.map(|mode| (fault, mode)))
    {
        Job::simulated(3).env(MODE, mode).env_of(2, "SIM_FAULT", fault).run(|manager| {
            let comm = warm(&manager, "world");
            let error = fails(sum_and_sync(&comm), Backend, &[2]);
            mentions(&error, "operation 2, allreduce");
            mentions(
                &error,
                if comm.rank() == 2 { "simulated failure (code" } else { "on rank 2: NCCL" },
            );
        });
    }
}

#[test]
fn a_stall_within_nccl_has_a_deadline_and_a_stopped_process_is_named() {
    for stops in [false, true] {
        Job::simulated(2).env_of(1, "SIM_FAULT", "stall").run(|manager| {
            let host = world(&manager);
            let mut pid = [std::process::id() as i32];
            host.broadcast(&mut pid, 1).unwrap();
            let comm = impatient(&manager, &host).unwrap();
            assert_sums(&comm);
            comm.allreduce(&mut filled(&comm, 1), Sum).and(host.barrier()).unwrap();

            let signal = |signal| {
                (stops && comm.rank() == 0)
                    .then(|| kill_process(Pid::from_raw(pid[0]).unwrap(), signal).unwrap())
            };
            signal(Signal::STOP);
            let error = fails(comm.sync_comm_stream(), Timeout, if stops { &[1] } else { &[] });
            signal(Signal::CONT);
            mentions(error, if stops { "rank 1" } else { "NCCL" });
        });
    }
}

#[test]
fn contexts_leave_no_communicator_stream_or_thread_behind() {
    Job::simulated(2).run(|manager| {
        let live = |create, destroy| Simulator::count(create) - Simulator::count(destroy);
        let churn = |rounds| {
            for _ in 0..rounds {
                warm(&manager, "world");
                manager.remove("world").unwrap();
            }
            [
                live("communicators", "freed"),
                live("cuStreamCreateWithPriority", "cuStreamDestroy_v2"),
            ]
        };
        // The three streams are the GPU's, for allocations, copies and frees.
        assert_eq!(churn(1), [0, 3]);
        let threads = usage::threads();
        assert_eq!(churn(20), [0, 3]);
        assert!(live("cuEventCreate", "cuEventDestroy_v2") < 12);
        while usage::threads() > threads {
            std::thread::yield_now();
        }
    });
}
