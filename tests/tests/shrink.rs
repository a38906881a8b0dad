//! Going on without some ranks.

use std::time::Duration;

use leancomm::ErrorKind::{AlreadyExists, InvalidArgument, Mismatch, PeerLost, Timeout};
use leancomm::{ContextOptions, Place};
use leancomm_tests::{
    Job, LAYOUTS, assert_sums, await_end_of, fails, mentions, pid_of, processes, raise, raise_soon,
    world,
};
use rustix::process::Signal;

#[test]
fn the_survivors_keep_their_order_and_the_old_context_is_untouched() {
    for layout in LAYOUTS {
        Job::of(4).on(layout).run(|manager| {
            let comm = manager
                .create_with("all", ContextOptions::new(Place::Cpu).ranks([3, 0, 2, 1]))
                .unwrap();
            if manager.rank() != 2 {
                let rest = comm.shrink(&"é".repeat(128), &[2, 2]).unwrap();
                assert_eq!(rest.world_ranks(), [3, 0, 1]);
                assert_sums(&manager.get(rest.key()).unwrap(), 100_000);
                // An error may name a rank that the context never had.
                assert_eq!(rest.shrink("same", &[2]).unwrap().world_ranks(), [3, 0, 1]);
            }
            assert_sums(&comm, 3);
        });
    }
}

#[test]
fn bad_arguments_are_refused_without_a_wait() {
    processes(2, |manager| {
        let (comm, own) = (world(&manager), manager.rank());
        if own == 0 {
            mentions(
                fails(comm.shrink("rest", &[own]), InvalidArgument, &[]),
                "excludes this rank, 0",
            );
            mentions(fails(comm.shrink("rest", &[2]), InvalidArgument, &[]), "the job has only 2");
            fails(comm.shrink("", &[1]), InvalidArgument, &[]);
            fails(comm.shrink("world", &[1]), AlreadyExists, &[]);
        }
        assert_sums(&comm, 3);
    });
}

#[test]
fn survivors_that_know_of_different_losses_agree() {
    for layout in ["aaaaaa", "aabbcc", "abcabc", "aaaaaa tcp"] {
        Job::of(6).on(layout).doomed(0).doomed(3).run(|manager| {
            let comm = world(&manager);
            comm.barrier().unwrap();
            // Rank 4 lives, and only rank 2 wants it out.
            let (last, exclude): (_, &[usize]) =
                (pid_of(&comm, 5), [&[][..], &[3], &[4], &[], &[], &[0]][comm.rank()]);
            match comm.rank() {
                0 | 3 => raise(Signal::KILL),
                4 => return await_end_of(last),
                _ => {}
            }
            let rest = comm.shrink("rest", exclude).unwrap();
            assert_eq!(rest.world_ranks(), [1, 2, 5]);
            assert_sums(&rest, 100_000);
        });
    }
}

#[test]
fn a_silent_rank_that_nobody_excludes_is_named_and_the_next_try_does_without_it() {
    for (layout, silent) in [("aaaa", 2), ("aabb", 0)] {
        Job::of(4).on(layout).run(|manager| {
            let patient = world(&manager);
            let others =
                patient.split("others", (patient.rank() != silent).then_some(0), 0).unwrap();
            let first = pid_of(&patient, 1);
            let comm = manager
                .create_with("dp", ContextOptions::new(Place::Cpu).timeout(Duration::from_secs(3)))
                .unwrap();
            let Some(others) = others else { return await_end_of(first) };
            let error = fails(comm.shrink("rest", &[]), Timeout, &[silent]);
            others.barrier().unwrap();
            assert_sums(&comm.shrink("rest", error.ranks()).unwrap(), 3);
        });
    }
}

#[test]
fn a_whole_host_that_dies_takes_one_shrink() {
    Job::of(5).on("aabbb").doomed(2).doomed(3).doomed(4).run(|manager| {
        let comm = world(&manager);
        comm.barrier().unwrap();
        if comm.rank() >= 2 {
            raise(Signal::KILL);
        }
        let error = comm.barrier().unwrap_err();
        assert_eq!(error.kind(), PeerLost);
        manager.remove("world").unwrap();
        assert_eq!(comm.shrink("world", error.ranks()).unwrap().world_ranks(), [0, 1]);
    });
}

#[test]
fn a_coordinator_that_dies_anywhere_in_the_membership_agreement_leaves_the_others_together() {
    for seed in 0..12 {
        Job::of(4).on("aabb").doomed(0).run(|manager| {
            let order = [[0, 1, 2, 3], [0, 3, 2, 1]][seed % 2];
            let mut comm =
                manager.create_with("dp", ContextOptions::new(Place::Cpu).ranks(order)).unwrap();
            if manager.rank() == 0 {
                raise_soon(Signal::KILL, seed as u64);
            }
            while comm.size() == 4 {
                manager.remove("dp").unwrap();
                comm = comm.shrink("dp", &[]).unwrap();
            }
            assert_sums(&comm, 3);
        });
    }
}

#[test]
fn a_live_rank_that_only_one_excludes_gets_a_mismatch() {
    for layout in LAYOUTS {
        Job::of(4).on(layout).run(|manager| {
            let comm = world(&manager);
            let rest = comm.shrink("rest", if comm.rank() == 2 { &[0] } else { &[] });
            match comm.rank() {
                0 => mentions(fails(rest, Mismatch, &[0]), "excluded this rank, 0"),
                _ => assert_eq!(rest.unwrap().world_ranks(), [1, 2, 3]),
            }
            assert_sums(&comm, 3);
        });
    }
}

#[test]
fn any_exclusions_end_in_a_context_that_honours_them_or_in_a_mismatch() {
    for layout in ["aaaaa", "abcab"] {
        Job::of(5).on(layout).run(|manager| {
            let (patient, own) = (world(&manager), manager.rank());
            for seed in 0..60 {
                let rng = &mut fastrand::Rng::with_seed(seed);
                let odds = rng.u8(3..20);
                let mut choose =
                    |rank| (0..5).filter(|&other| other != rank && rng.u8(..odds) == 0).collect();
                let exclusions: Vec<Vec<usize>> = (0..5).map(&mut choose).collect();
                // Only a rank that all the others exclude waits for the deadline.
                let options = ContextOptions::new(Place::Cpu).timeout(Duration::from_secs(4));
                patient.barrier().unwrap();
                let comm = manager.create_with("all", options).unwrap();
                std::thread::sleep(Duration::from_micros(
                    fastrand::Rng::with_seed(seed << 3 | own as u64).u64(..3000),
                ));

                let members = match comm.shrink("rest", &exclusions[own]) {
                    Ok(rest) => {
                        assert_sums(&rest, 3);
                        manager.remove("rest").unwrap();
                        rest.world_ranks().to_vec()
                    }
                    outcome => {
                        fails(outcome, Mismatch, &[own]);
                        Vec::new()
                    }
                };
                let is_excluded_by =
                    |rank, by: &[usize]| by.iter().any(|&by| exclusions[by].contains(&rank));
                assert!(
                    members.iter().all(|&rank| !is_excluded_by(rank, &members)),
                    "{exclusions:?}"
                );
                assert!(
                    !members.is_empty() || is_excluded_by(own, &[0, 1, 2, 3, 4]),
                    "{exclusions:?}"
                );
                manager.remove("all").unwrap();
            }
        });
    }
}

#[test]
fn a_rank_that_all_exclude_may_be_early_for_the_next_shrink() {
    for layout in LAYOUTS {
        Job::of(4).on(layout).run(|manager| {
            let comm = world(&manager);
            for left_out in (0..12).map(|round| round % 4).filter(|&rank| rank != comm.rank()) {
                let rest = comm.shrink("rest", &[left_out]).unwrap();
                assert_eq!(
                    rest.world_ranks(),
                    Vec::from_iter((0..4).filter(|&rank| rank != left_out))
                );
                assert_sums(&rest, 1000);
                manager.remove("rest").unwrap();
            }
            comm.barrier().unwrap();
        });
    }
}

#[test]
fn a_rank_that_was_excluded_once_is_in_the_next_shrink_of_the_same_context() {
    for layout in LAYOUTS {
        Job::of(4).on(layout).run(|manager| {
            let comm = world(&manager);
            for excluded in (0..40).map(|round| round % 4) {
                let is_against = comm.rank() == (excluded + 3) % 4;
                let rest = comm.shrink("rest", &Vec::from_iter(is_against.then_some(excluded)));
                match comm.rank() == excluded {
                    true => _ = fails(rest, Mismatch, &[excluded]),
                    false => assert_eq!(
                        rest.and_then(|rest| manager.remove("rest").map(|()| rest.size())).unwrap(),
                        3
                    ),
                }
                comm.barrier().unwrap();
                assert_eq!(comm.shrink("rest", &[]).unwrap().size(), 4);
                manager.remove("rest").unwrap();
                comm.barrier().unwrap();
            }
        });
    }
}
