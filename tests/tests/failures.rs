//! Ranks that die, leave, fall silent or fork.

#![allow(unsafe_code)]

use std::time::Duration;

use leancomm::ErrorKind::{Aborted, InvalidArgument, Mismatch, PeerLost, Timeout};
use leancomm::{
    CommContext, CommContextManager, ContextOptions, HostBuffer, Place, ReduceOp, Result,
};
use leancomm_tests::{
    Job, assert_sums, await_end_of, fails, mentions, pid_of, processes, raise, raise_soon, world,
};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

/// A context with a short deadline. The barrier keeps a slow start from using it up.
fn impatient(
    manager: &CommContextManager,
    patient: &CommContext,
    key: &str,
) -> Result<CommContext> {
    patient.barrier().unwrap();
    manager.create_with(key, ContextOptions::new(Place::Cpu).timeout(Duration::from_secs(2)))
}

/// Calls one collective until it fails. Every success must have the right data.
fn repeat_until_failure(comm: &CommContext, broadcast: bool, len: usize) -> Result<()> {
    let mut data = vec![0; len];
    for round in 0usize.. {
        data.fill((round + comm.rank()) as u64);
        let expected = if broadcast {
            comm.broadcast(&mut data, round % comm.size())?;
            round + round % comm.size()
        } else {
            comm.allreduce(&mut data, ReduceOp::Max)?;
            round + comm.size() - 1
        };
        assert!(data.iter().all(|&element| element == expected as u64));
    }
    unreachable!()
}

#[test]
fn a_rank_that_is_killed_at_any_moment_is_named_by_all() {
    for seed in 0..24 {
        let (victim, broadcast, len) =
            (seed % 4, seed / 4 % 2 == 1, [2, 2000, 1_000_000][seed / 8]);
        Job::of(4).doomed(victim).run(|manager| {
            let comm = world(&manager);
            if comm.rank() == victim {
                raise_soon(Signal::KILL, seed as u64);
            }
            fails(repeat_until_failure(&comm, broadcast, len), PeerLost, &[victim]);
            fails(comm.barrier(), PeerLost, &[victim]);
            manager.remove("world").unwrap();
        });
    }
}

#[test]
fn a_death_is_reported_while_another_rank_is_merely_late() {
    Job::of(3).doomed(2).run(|manager| {
        let comm = world(&manager);
        let first = pid_of(&comm, 0);
        match comm.rank() {
            0 => _ = fails(comm.barrier(), PeerLost, &[2]),
            1 => await_end_of(first),
            _ => raise(Signal::KILL),
        }
    });
}

#[test]
fn a_rank_that_dies_before_create_is_named() {
    Job::of(2).doomed(0).run(|manager| {
        if manager.rank() == 0 {
            raise(Signal::KILL);
        }
        let error = fails(manager.create("world", Place::Cpu), PeerLost, &[0]);
        mentions(error, "creating context \"world\": rank 0 exited or died");
        assert!(!manager.has("world"));
    });
}

#[test]
fn a_rank_that_removes_a_context_is_lost_to_that_one_only() {
    processes(3, |manager| {
        let (comm, other) = (world(&manager), manager.create("other", Place::Cpu).unwrap());
        if comm.rank() != 1 {
            fails(comm.allreduce(&mut vec![0f32; 100_000], ReduceOp::Sum), PeerLost, &[1]);
        }
        manager.remove("world").unwrap();
        assert_sums(&other, 100_000);
        assert_sums(&world(&manager), 100_000);
    });
}

#[test]
fn a_silent_rank_is_named_in_a_warning_then_in_a_timeout_and_learns_of_it_later() {
    let outputs = processes(3, |manager| {
        let patient = world(&manager);
        let comm = impatient(&manager, &patient, "dp").unwrap();
        comm.broadcast(&mut [0u8; 3], 0).unwrap();
        if comm.rank() == 1 {
            patient.barrier().unwrap();
        }
        let error = fails(comm.allreduce(&mut [1f32], ReduceOp::Sum), Timeout, &[1]);
        mentions(&error, "context \"dp\", operation 2, allreduce(sum, 1 x f32)");
        println!("{error}");
        if comm.rank() != 1 {
            patient.barrier().unwrap();
        }
    });
    let all = outputs.concat();
    mentions(
        &all,
        "leancomm: warning: context \"dp\", operation 2, allreduce(sum, 1 x f32): still waiting",
    );
    mentions(&all, "waited 2s for rank 1 (last seen in operation 1, broadcast(root 0, 3 x u8);");
    mentions(&outputs[1], "gave up waiting for rank 1");
}

#[test]
fn a_rank_that_creates_another_key_is_named_with_that_key() {
    processes(2, |manager| {
        let patient = world(&manager);
        if manager.rank() == 0 {
            let error = fails(impatient(&manager, &patient, "modle"), Timeout, &[1]);
            mentions(error, "rank 1 (creating context \"model\")");
        } else {
            patient.barrier().unwrap();
        }
        assert_sums(&manager.create("model", Place::Cpu).unwrap(), 3);
    });
}

#[test]
fn a_rank_that_is_stopped_within_an_operation_is_named_alone() {
    for (victim, broadcast) in [(0, false), (1, true), (2, true)] {
        processes(3, |manager| {
            let patient = world(&manager);
            let victims_pid = pid_of(&patient, victim);
            let comm = impatient(&manager, &patient, "dp").unwrap();
            let untouched = manager.footprint().host_bytes();
            if comm.rank() == victim {
                raise_soon(Signal::STOP, victim as u64);
            }
            fails(repeat_until_failure(&comm, broadcast, 2_000_000), Timeout, &[victim]);

            // The victim wakes up in the middle of this.
            if comm.rank() == (victim + 1) % 3 {
                kill_process(victims_pid, Signal::CONT).unwrap();
            }
            assert_sums(&patient, 2_000_000);
            // Whatever was set aside for it has come back, and one staging buffer is in use.
            assert_eq!(manager.footprint().host_bytes(), untouched + (512 << 10));
        });
    }
}

#[test]
fn staging_is_set_aside_while_a_late_peer_could_still_use_it() {
    Job::of(2).env("LEANCOMM_STAGING_BYTES", "64K").run(|manager| {
        let patient = world(&manager);
        let comm = impatient(&manager, &patient, "dp").unwrap();
        let untouched = manager.footprint().host_bytes();
        let late_call =
            || fails(comm.allreduce(&mut vec![1u8; 100_000], ReduceOp::Sum), Timeout, &[1]);
        if comm.rank() == 0 {
            late_call();
        }
        assert_sums(&patient, 100_000);
        if comm.rank() == 0 {
            assert_eq!(manager.footprint().host_bytes(), untouched + 2 * (64 << 10));
        }
        patient.barrier().unwrap();
        if comm.rank() == 1 {
            late_call();
        }
        assert_sums(&patient, 100_000);
        assert_eq!(manager.footprint().host_bytes(), untouched + (64 << 10));
    });
}

#[test]
fn remove_names_the_silent_rank_and_loses_no_failure() {
    processes(3, |manager| {
        let patient = world(&manager);
        let comm = impatient(&manager, &patient, "dp").unwrap();
        match comm.rank() {
            0 => {
                comm.allreduce(&mut HostBuffer::from(vec![1u8]), ReduceOp::Sum).unwrap();
                fails(manager.remove("dp"), Timeout, &[2]);
            }
            1 => _ = fails(comm.allreduce(&mut [1u8], ReduceOp::Sum), Timeout, &[2]),
            _ => {}
        }
        patient.barrier().unwrap();

        patient
            .allreduce(&mut HostBuffer::from(vec![1u8; 1 + comm.rank() / 2]), ReduceOp::Sum)
            .unwrap();
        while !patient.stream().record().unwrap().is_done() {
            std::thread::yield_now();
        }
        fails(manager.remove("world"), Mismatch, &[2]);
    });
}

#[test]
fn create_can_be_tried_again_after_a_timeout() {
    processes(6, |manager| {
        let patient = world(&manager);
        if manager.rank() == 5 {
            (0..2).for_each(|_| patient.barrier().unwrap());
        } else {
            fails(impatient(&manager, &patient, "dp"), Timeout, &[5]);
        }
        // The others are back in `create` while some have not yet given the first attempt up.
        std::thread::scope(|scope| {
            if manager.rank() != 5 {
                scope.spawn(|| patient.barrier().unwrap());
            }
            assert_sums(&manager.create("dp", Place::Cpu).unwrap(), 3);
        });
    });
}

#[test]
fn a_rank_that_left_because_of_another_is_not_blamed() {
    let [first, second, third] = CommContextManager::local(3).unwrap().try_into().unwrap();
    drop(third);
    fails(first.create("world", Place::Cpu), PeerLost, &[2]);
    drop(first);
    fails(second.create("world", Place::Cpu), PeerLost, &[2]);
}

#[test]
fn a_reader_that_has_finished_a_broadcast_may_leave() {
    processes(6, |manager| {
        for root in (0..6).cycle().take(300) {
            world(&manager).broadcast(&mut vec![0u8; 600_000], root).unwrap();
            manager.remove("world").unwrap();
        }
    });
}

#[test]
fn abort_frees_a_blocked_call_and_tells_the_peers() {
    processes(3, |manager| {
        let (comm, other) = (world(&manager), manager.create("other", Place::Cpu).unwrap());
        std::thread::scope(|scope| {
            if comm.rank() == 1 {
                scope.spawn(|| comm.abort());
            }
            if comm.rank() != 2 {
                mentions(fails(comm.barrier(), Aborted, &[1]), "rank 1 aborted the context");
            }
        });
        other.barrier().unwrap();
        fails(comm.barrier(), Aborted, &[1]);
        manager.remove("world").unwrap();
    });
}

/// Returns the child in the parent, and `None` in the child.
fn fork() -> Option<Pid> {
    // SAFETY: the children below only call into leancomm, allocate, read a pipe and `_exit`.
    Pid::from_raw(unsafe { libc::fork() })
}

fn exit_child(success: bool) -> ! {
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(i32::from(!success)) }
}

#[test]
fn a_forked_child_gets_errors_and_leaves_its_parent_unharmed() {
    processes(2, |manager| {
        let comm = world(&manager);
        let mut buffer = HostBuffer::from(vec![1u32; 100_000]);
        comm.allreduce(&mut buffer, ReduceOp::Sum).unwrap();
        let event = comm.stream().record().unwrap();
        let device = manager.pool().get(Place::Cpu).unwrap();
        let mut lease = device.workspace(8, device.stream()).unwrap();

        let Some(child) = fork() else {
            let outcomes = [
                comm.barrier(),
                comm.allreduce(&mut buffer, ReduceOp::Sum),
                comm.sync_comm_stream(),
                comm.stream().launch(|| ()),
                event.synchronize(),
                buffer.read().map(drop),
                lease.write::<u8>().map(drop),
                manager.create("child", Place::Cpu).map(drop),
                manager.remove("world"),
                manager.pool().get(Place::Cpu).map(drop),
            ];
            let refused = outcomes.iter().all(|outcome| {
                outcome.as_ref().is_err_and(|error| error.kind() == InvalidArgument)
            });
            let empty = !manager.has("world") && manager.footprint().host_bytes() == 0;
            drop((comm, manager, buffer, event, lease, device));
            exit_child(refused && empty);
        };
        assert_eq!(
            waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(),
            Some(0)
        );
        assert_eq!(buffer.read().unwrap()[0], 2);
        assert_sums(&comm, 100_000);
    });
}

#[test]
fn a_death_is_noticed_although_a_forked_child_lives_on() {
    Job::of(2).doomed(1).run(|manager| {
        let comm = world(&manager);
        let survivor = pid_of(&comm, 0);
        if comm.rank() == 1 {
            if fork().is_none() {
                await_end_of(survivor);
                exit_child(true);
            }
            raise(Signal::KILL);
        }
        fails(comm.barrier(), PeerLost, &[1]);
    });
}
