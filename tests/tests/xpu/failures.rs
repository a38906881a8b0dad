//! Every failure ends in an error that names the rank, whether or not the SDK can abort.

use std::time::Duration;

use leancomm::ErrorKind::{Aborted, Backend, Mismatch, PeerLost, Timeout};
use leancomm::ReduceOp::{Max, Sum};
use leancomm::{DeviceBuffer, RawXpuBuffer};
use leancomm_sys::xpu::Shim;
use leancomm_tests::{Simulator, fails, mentions, pid_of, raise, world};
use rustix::process::{Signal, kill_process};

use crate::support::*;

everywhere! {
    fn ranks_that_disagree_get_a_mismatch_and_no_data(sdk) {
        sdk.job(2).run(|manager| {
            // The first would give wrong data, and the others would hang.
            for case in 0..4 {
                let comm = warm(&manager, "world");
                let mut buffer = filled(&comm, 1);
                let zeros = |len| DeviceBuffer::<i32>::zeros(comm.place(), len).unwrap();
                let issued = match (comm.rank(), case) {
                    (0, _) => comm.allreduce(&mut buffer, Sum),
                    (_, 0) => comm.allreduce(&mut buffer, Max),
                    (_, 1) => comm.allreduce(&mut zeros(9), Sum),
                    (_, 2) => comm.allreduce(&mut zeros(0), Sum),
                    _ => comm.barrier(),
                };
                let error = fails(issued.and_then(|()| comm.sync_comm_stream()), Mismatch, &[1]);
                mentions(&error, "rank 0: allreduce(sum, 256 x i32)");
                if comm.rank() == 0 {
                    fails(buffer.to_vec(), Mismatch, &[1]);
                }
                manager.remove("world").unwrap();
            }
        });
    }

    fn survivors_name_the_dead_rank_shrink_and_go_on(sdk) {
        sdk.whole_job().doomed(1).run(|manager| {
            let comm = warm(&manager, "xpu");
            let (mut buffer, host) = (filled(&comm, 1), world(&manager));
            if comm.rank() != 1 {
                comm.allreduce(&mut buffer, Sum).unwrap();
            }
            let _ = host.barrier();
            if comm.rank() == 1 {
                raise(Signal::KILL);
            }
            let error = fails(comm.sync_comm_stream(), PeerLost, &[1]);
            mentions(&error, "operation 2, allreduce(sum, 256 x i32)");
            fails(buffer.to_vec(), PeerLost, &[1]);
            let rest = comm.shrink("rest", error.ranks()).unwrap();
            assert_sums(&rest);
            // Only an abort gives the buffer and the stream back.
            assert_eq!(buffer.copy_from_slice(&[5; LEN]).is_ok(), can_abort());
            assert_eq!(sum_and_sync(&rest.on(comm.stream())).is_ok(), can_abort());
        });
    }

    fn a_rank_that_makes_no_call_is_named_at_the_deadline(sdk) {
        for is_warm in [true, false] {
            sdk.job(2).run(|manager| {
                let host = world(&manager);
                let comm = impatient(&manager, &host).unwrap();
                if is_warm {
                    assert_sums(&comm);
                }
                if comm.rank() == 0 {
                    mentions(fails(sum_and_sync(&comm), Timeout, &[1]), "for rank 1 to make this call");
                }
                host.barrier().unwrap();
                fails(sum_and_sync(&comm), Timeout, &[1]);
                let _ = manager.remove("impatient");
                warm(&manager, "next");
            });
        }
    }

    fn abort_frees_a_blocked_sync_and_other_contexts_go_on(sdk) {
        sdk.job(2).run(|manager| {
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

    fn a_message_of_another_type_fails_its_receiver(sdk) {
        sdk.job(2).run(|manager| {
            let (host, comm) = (world(&manager), warm(&manager, "xpu"));
            if comm.rank() == 0 {
                let _ = comm.send(&filled(&comm, 1), 1).and_then(|()| comm.sync_comm_stream());
            } else {
                let mut floats = DeviceBuffer::<f32>::zeros(comm.place(), LEN).unwrap();
                fails(comm.recv(&mut floats, 0).and_then(|()| floats.to_vec()), Mismatch, &[0]);
            }
            host.barrier().unwrap();
        });
    }

    fn dropping_abandons_work_and_removing_drains_it(sdk) {
        sdk.job(2).run(|manager| {
            let host = world(&leancomm::CommContextManager::from_env().unwrap());
            let (drained, dropped) = (warm(&manager, "drained"), warm(&manager, "dropped"));
            let mut buffer = filled(&drained, 1);
            (0..10).for_each(|_| drained.allreduce(&mut buffer, Sum).unwrap());
            manager.remove("drained").unwrap();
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

on_stand_ins! {
    fn across_hosts_all_name_the_rank_that_died_and_recover(sdk) {
        for victim in [0, 3] {
            sdk.on_hosts("aabb").doomed(victim).run(|manager| {
                let comm = warm(&manager, "xpu");
                let _ = world(&manager).barrier();
                if comm.rank() == victim {
                    raise(Signal::KILL);
                }
                let error = fails(sum_and_sync(&comm), PeerLost, &[victim]);
                assert_sums(&comm.recover("rest", &error).unwrap());
            });
        }
    }

    fn an_error_in_bkcl_is_blamed_on_its_rank_by_all(sdk) {
        sdk.job(3).env_of(2, "SIM_FAULT", "launch").run(|manager| {
            let (comm, mut buffer) = (warm(&manager, "world"), DeviceBuffer::<i32>::zeros(manager.local_xpu_place().unwrap(), LEN).unwrap());
            let outcome = comm.allreduce(&mut buffer, Sum).and_then(|()| comm.sync_comm_stream());
            mentions(fails(outcome, Backend, &[2]), "bkcl_all_reduce failed: BKCL_RUNTIME_ERROR");
            if comm.rank() == 2 {
                // It has launched nothing, so it loses nothing.
                manager.remove("world").unwrap();
                buffer.lend(&stream_on(&comm), |_| ()).unwrap_err();
                buffer.copy_from_slice(&[2; LEN]).and(buffer.lend(comm.stream(), |_| ())).unwrap();
                assert_eq!(Simulator::count("freed"), 1);
            }
        });
    }

    fn an_error_that_bkcl_keeps_to_itself_ends_at_the_deadline(sdk) {
        for stops in [false, true] {
            sdk.job(2).env_of(1, "SIM_FAULT", "async").run(|manager| {
                let host = world(&manager);
                let (pid, comm) = (pid_of(&host, 1), impatient(&manager, &host).unwrap());
                assert_sums(&comm);
                let mut buffer = filled(&comm, 1);
                comm.allreduce(&mut buffer, Sum).and(host.barrier()).unwrap();
                let signal = |signal| (stops && comm.rank() == 0).then(|| kill_process(pid, signal).unwrap());
                signal(Signal::STOP);
                let error = fails(comm.sync_comm_stream(), Timeout, if stops { &[1] } else { &[] });
                signal(Signal::CONT);
                mentions(error, if stops { "rank 1" } else { "BKCL_DEBUG" });
            });
        }
    }

    fn a_caller_whose_peer_dies_while_bkcl_connects_gets_its_error(sdk) {
        let outputs = sdk.job(2).doomed(1).run(|manager| {
            let (comm, host) = (warm(&manager, "xpu"), world(&manager));
            if comm.rank() == 1 {
                host.barrier().unwrap();
                raise(Signal::KILL);
            }
            let mut memory = filled(&comm, 1);
            let pointer = memory.lend(comm.stream(), |pointer| pointer).unwrap();
            // SAFETY: the memory is leaked.
            let raw = unsafe { RawXpuBuffer::<i32>::new(comm.place(), pointer, LEN) }.unwrap();
            std::mem::forget(memory);
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    Simulator::await_count("ncclSend", 1);
                    let _ = host.barrier();
                });
                fails(comm.send(&raw, 1), PeerLost, &[1]);
            });
            // The send may still come, so its stream takes no more work.
            let rest = comm.shrink("rest", &[1]).unwrap();
            fails(sum_and_sync(&rest.on(comm.stream())), PeerLost, &[1]);
            assert_sums(&rest);
        });
        outputs.first().inspect(|output| mentions(output, "warning: a call is still inside BKCL after the abort"));
    }

    fn survivors_go_on_if_the_failed_kernel_had_not_started(sdk) {
        sdk.job(3).doomed(2).run(|manager| {
            let (comm, host) = (warm(&manager, "xpu"), world(&manager));
            let (mut buffer, gate) = (filled(&comm, 1), Gate::on(comm.stream()));
            comm.allreduce(&mut buffer, Sum).unwrap();
            let _ = host.barrier();
            if comm.rank() == 2 {
                raise(Signal::KILL);
            }
            while comm.allreduce(&mut buffer, Sum).is_ok() {
                std::thread::sleep(Duration::from_millis(10));
            }
            let rest = comm.shrink("rest", &[2]).unwrap();
            std::thread::scope(|scope| {
                scope.spawn(|| assert_sums(&rest));
                // The survivors' first call finds that kernel still queued.
                std::thread::sleep(Duration::from_millis(100));
                drop(gate);
            });
        });
    }

    fn a_peer_may_be_later_than_the_drivers_own_timeout(sdk) {
        sdk.job(2).run(|manager| {
            let comm = warm(&manager, "xpu");
            std::thread::sleep(Duration::from_millis(1400 * comm.rank() as u64));
            assert_sums(&comm);
        });
    }

    fn a_launch_that_comes_after_the_error_is_aborted_if_it_can_be(sdk) {
        sdk.job(2).run(|manager| {
            let (comm, host) = (warm(&manager, "xpu"), world(&manager));
            let mut longer = DeviceBuffer::<i32>::zeros(comm.place(), 2 * LEN).unwrap();
            if comm.rank() == 0 {
                Simulator::hold("launch", true);
                std::thread::scope(|scope| {
                    scope.spawn(|| {
                        Simulator::await_count("ncclAllReduce", 2);
                        comm.abort();
                    });
                    fails(comm.allreduce(&mut longer, Sum), Aborted, &[0]);
                });
                Simulator::hold("launch", false);
                Simulator::await_count("kernels", 2);
                Simulator::await_count("freed", can_abort().into());
                fails(longer.copy_from_slice(&[0; 2 * LEN]), Aborted, &[0]);
                drop(longer);
                assert_eq!(Simulator::count("ncclCommDestroy"), 0);
            }
            host.barrier().unwrap();
        });
    }

    fn a_call_that_was_refused_before_its_launch_leaves_nothing_stuck(sdk) {
        sdk.job(2).env("LEANCOMM_CHECK_BEFORE_LAUNCH", "1").run(|manager| {
            let comm = warm(&manager, "world");
            let mut buffer = filled(&comm, 1);
            fails(comm.allreduce(&mut buffer, [Sum, Max][comm.rank()]), Mismatch, &[1]);
            assert_filled(&buffer, 1);
            assert_sums(&comm.shrink("again", &[]).unwrap().on(comm.stream()));
        });
    }

    fn a_device_that_fails_ends_the_wait_for_it(sdk) {
        sdk.job(1).run(|manager| {
            let stream = stream_on(&cold(&manager, "world"));
            // SAFETY: the library is loaded already, and that is the function's type.
            unsafe {
                let runtime = libloading::Library::new(&Shim::load().unwrap().libraries[0]).unwrap();
                runtime.get::<extern "C" fn()>("stand_in_break_device").unwrap()();
            }
            let event = stream.record().unwrap();
            while !event.is_done() {
                std::thread::yield_now();
            }
            mentions(fails(stream.synchronize(), Backend, &[]), "xpu_event_wait failed");
        });
    }
}
