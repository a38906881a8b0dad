//! Ranks that die, stop or fork in the middle of any operation, on one host and across hosts.

use std::time::Duration;

use leancomm::ErrorKind::{Aborted, PeerLost, Timeout};
use leancomm::{CommContext, CommContextManager, ContextOptions, Place};
use leancomm_tests::suite::Program;
use leancomm_tests::{
    Job, LAYOUTS, assert_sums, await_end_of, fails, mentions, pid_of, raise, raise_soon, world,
};
use rustix::process::{Signal, kill_process};

/// A context with a short deadline. The barrier keeps a slow start from using it up.
fn impatient(
    manager: &CommContextManager,
    patient: &CommContext,
    key: &str,
    ranks: &[usize],
) -> Option<CommContext> {
    patient.barrier().unwrap();
    let options = ContextOptions::new(Place::Cpu)
        .ranks(ranks.iter().copied())
        .timeout(Duration::from_secs(3));
    ranks.contains(&manager.rank()).then(|| manager.create_with(key, options).unwrap())
}

#[test]
fn a_rank_that_is_killed_in_any_operation_is_named_by_all_and_the_rest_go_on() {
    for (seed, layout) in (0..48).zip(LAYOUTS.into_iter().cycle()) {
        let victim = seed / 4 % 4;
        Job::of(4).on(layout).doomed(victim).run(|manager| {
            let mut program = Program::new(&world(&manager), seed as u64, 300_000).unwrap();
            if manager.rank() == victim {
                raise_soon(Signal::KILL, seed as u64);
            }
            fails(program.run(usize::MAX), PeerLost, &[victim]);
            let survivors =
                ContextOptions::new(Place::Cpu).ranks((0..4).filter(|&rank| rank != victim));
            assert_sums(&manager.create_with("survivors", survivors).unwrap(), 100_000);
        });
    }
}

fn stop_one(layout: &str, victim: usize) {
    Job::of(4).on(layout).run(|manager| {
        let patient = world(&manager);
        let victims_pid = pid_of(&patient, victim);
        let comm = impatient(&manager, &patient, "dp", &[0, 1, 2, 3]).unwrap();
        let mut program = Program::new(&comm, victim as u64, 300_000).unwrap();
        let others = ContextOptions::new(Place::Cpu).ranks((0..4).filter(|&rank| rank != victim));
        let others =
            (comm.rank() != victim).then(|| manager.create_with("others", others).unwrap());
        if comm.rank() == victim {
            raise_soon(Signal::STOP, victim as u64);
        }
        fails(program.run(usize::MAX), Timeout, &[victim]);
        if let Some(others) = others {
            others.barrier().unwrap();
            kill_process(victims_pid, Signal::CONT).unwrap();
        }
        assert_sums(&patient, 300_000);
    });
}

#[test]
fn a_stopped_leader_is_named_alone_and_learns_of_it_later() {
    stop_one("aabb", 2);
}

#[test]
fn so_is_a_stopped_rank_behind_a_leader() {
    stop_one("abcb", 3);
}

#[test]
fn a_silent_rank_on_another_host_is_named_with_its_last_operation() {
    let outputs = Job::of(4).on("aabb").run(|manager| {
        let patient = world(&manager);
        let comm = impatient(&manager, &patient, "dp", &[0, 1, 2, 3]).unwrap();
        comm.broadcast(&mut [0u8; 3], 0).unwrap();
        if comm.rank() != 3 {
            mentions(
                fails(comm.barrier(), Timeout, &[3]),
                "rank 3 (last seen in operation 1, broadcast(root 0, 3 x u8)",
            );
        }
        patient.barrier().unwrap();
    });
    mentions(&outputs[1], "barrier: still waiting after 1.");
    mentions(&outputs[1], "(of 3s) for rank 3");
}

#[test]
fn blame_follows_a_wait_into_another_context() {
    for layout in ["aaa", "abc"] {
        Job::of(3).on(layout).run(|manager| {
            let patient = world(&manager);
            let (first, stuck) =
                (pid_of(&patient, 0), impatient(&manager, &patient, "dp", &[0, 1]));
            let pair = ContextOptions::new(Place::Cpu).ranks([1, 2]);
            match stuck {
                Some(stuck) if stuck.rank() == 0 => {
                    mentions(
                        fails(stuck.barrier(), Timeout, &[2]),
                        "and so for rank 1 (waiting in context \"tp\"",
                    );
                }
                Some(_) => manager.create_with("tp", pair).unwrap().barrier().unwrap(),
                None => {
                    let pair = manager.create_with("tp", pair).unwrap();
                    await_end_of(first);
                    pair.barrier().unwrap();
                }
            }
        });
    }
}

#[test]
fn abort_reaches_every_host() {
    for (layout, aborter) in LAYOUTS.into_iter().zip([0, 3, 1, 2]) {
        Job::of(4).on(layout).run(|manager| {
            let (comm, other) = (world(&manager), manager.create("other", Place::Cpu).unwrap());
            if comm.rank() == aborter {
                comm.abort();
            }
            fails(comm.barrier(), Aborted, &[aborter]);
            assert_sums(&other, 3);
        });
    }
}

#[test]
fn a_rank_that_dies_before_create_is_named_on_every_host() {
    for victim in 0..4 {
        Job::of(4).on("aabb").doomed(victim).run(|manager| {
            world(&manager).barrier().unwrap();
            if manager.rank() == victim {
                raise(Signal::KILL);
            }
            fails(manager.create("late", Place::Cpu), PeerLost, &[victim]);
        });
    }
}

#[test]
#[allow(unsafe_code)]
fn a_death_is_noticed_on_another_host_although_a_forked_child_lives_on() {
    Job::of(2).on("ab").doomed(1).run(|manager| {
        let comm = world(&manager);
        let survivor = pid_of(&comm, 0);
        if comm.rank() == 1 {
            // SAFETY: the child only sleeps, sends no signal, and ends.
            if unsafe { libc::fork() } == 0 {
                await_end_of(survivor);
                // SAFETY: it only ends the process.
                unsafe { libc::_exit(0) };
            }
            raise(Signal::KILL);
        }
        fails(comm.barrier(), PeerLost, &[1]);
    });
}

#[test]
fn a_death_reaches_other_hosts_while_its_leader_is_elsewhere() {
    Job::of(4).on("aabb").doomed(3).run(|manager| {
        let comm = world(&manager);
        let first = pid_of(&comm, 0);
        match comm.rank() {
            0 | 1 => _ = fails(comm.barrier(), PeerLost, &[3]),
            2 => await_end_of(first),
            _ => raise(Signal::KILL),
        }
    });
}

#[test]
fn the_local_peer_of_a_stopped_leader_tells_its_last_operation() {
    Job::of(3).on("abb").run(|manager| {
        let patient = world(&manager);
        let (first, leader) = (pid_of(&patient, 0), pid_of(&patient, 1));
        let comm = impatient(&manager, &patient, "dp", &[0, 1]);
        comm.iter().for_each(|comm| comm.broadcast(&mut [0u8; 3], 1).unwrap());
        match comm {
            Some(comm) if comm.rank() == 0 => {
                mentions(
                    fails(comm.barrier(), Timeout, &[1]),
                    "rank 1 (last seen in operation 1, broadcast(root 1, 3 x u8)",
                );
                kill_process(leader, Signal::CONT).unwrap();
            }
            Some(_) => {
                raise(Signal::STOP);
                await_end_of(first);
            }
            None => await_end_of(first),
        }
    });
}

#[test]
fn a_rank_that_gave_up_on_its_leader_and_exited_is_not_blamed_by_other_hosts() {
    Job::of(3).on("abb").run(|manager| {
        let patient = world(&manager);
        let (first, last) = (pid_of(&patient, 0), pid_of(&patient, 2));
        let comm = impatient(&manager, &patient, "dp", &[0, 1, 2]).unwrap();
        if comm.rank() == 1 {
            return await_end_of(first);
        } else if comm.rank() == 0 {
            await_end_of(last);
        }
        fails(comm.barrier(), Timeout, &[1]);
    });
}

/// The `late` ranks come to a barrier only once all the others have given up.
fn come_late(layout: &str, late: &[usize]) {
    Job::of(layout.len()).on(layout).run(|manager| {
        let patient = world(&manager);
        let comm = impatient(&manager, &patient, "dp", patient.world_ranks()).unwrap();
        let pids: Vec<_> = late.iter().map(|&rank| pid_of(&comm, rank)).collect();
        let punctual = (0..layout.len()).filter(|rank| !late.contains(rank));
        if late.contains(&comm.rank()) {
            raise(Signal::STOP);
            fails(comm.barrier(), Timeout, late);
        } else {
            let others = manager
                .create_with("others", ContextOptions::new(Place::Cpu).ranks(punctual))
                .unwrap();
            fails(comm.barrier(), Timeout, late);
            others.barrier().unwrap();
            pids.into_iter().for_each(|pid| kill_process(pid, Signal::CONT).unwrap());
        }
        patient.barrier().unwrap();
    });
}

#[test]
fn a_timeout_among_many_ranks_names_those_below_an_absent_one_too() {
    come_late(&"a".repeat(18), &[0, 5]);
}

#[test]
fn a_late_root_of_many_hosts_fails_as_the_others_have() {
    come_late("abcdefghijklmnopqrstuvwxy", &[0]);
}

#[test]
fn a_timeout_names_the_option_that_has_set_its_deadline() {
    Job::of(2).run(|manager| {
        let patient = world(&manager);
        let comm = impatient(&manager, &patient, "dp", &[0, 1]).unwrap();
        if comm.rank() == 0 {
            mentions(
                fails(comm.barrier(), Timeout, &[1]),
                "; ContextOptions::timeout sets this deadline",
            );
        }
        patient.barrier().unwrap();
    });
}
