//! `recover`: who goes on after a failure, and who must not.

use std::time::Duration;

use leancomm::ErrorKind::{InvalidArgument, Mismatch, PeerLost, Timeout, Unavailable};
use leancomm::{CommContext, CommContextManager, ContextOptions, Place, Result};
use leancomm_tests::suite::Program;
use leancomm_tests::{
    Job, LAYOUTS, assert_sums, await_end_of, fails, mentions, pid_of, raise, sabotage, world,
};
use rustix::process::{Signal, kill_process};

/// The context "dp", with a short deadline. The barrier keeps a slow start from using it up.
fn impatient(manager: &CommContextManager, patient: &CommContext) -> CommContext {
    patient.barrier().unwrap();
    let options = ContextOptions::new(Place::Cpu).timeout(Duration::from_secs(3));
    manager.create_with("dp", options).unwrap()
}

/// The manual's loop.
fn barrier_of_survivors(mut comm: CommContext) -> Result<CommContext> {
    while let Err(error) = comm.barrier() {
        comm = comm.recover(comm.key(), &error)?;
    }
    Ok(comm)
}

#[test]
fn the_survivors_of_one_loss_after_another_go_on_in_their_order() {
    for layout in LAYOUTS {
        Job::of(4).on(layout).doomed(0).doomed(3).run(|manager| {
            let options = ContextOptions::new(Place::Cpu).ranks([3, 2, 0, 1]);
            let mut comm = manager.create_with("dp", options).unwrap();
            for (victim, rest) in [(0, &[3, 2, 1][..]), (3, &[2, 1])] {
                if manager.rank() == victim {
                    raise(Signal::KILL);
                }
                while comm.world_ranks() != rest {
                    comm = comm.recover("dp", &comm.barrier().unwrap_err()).unwrap();
                    // All have this context before the next rank dies.
                    comm.allgather_vec(&[0u8]).unwrap();
                }
            }
            assert_sums(&manager.get("dp").unwrap(), 100_000);
        });
    }
}

#[test]
fn only_its_own_host_can_attest_that_a_rank_has_exited() {
    for (layout, may_go_on) in [("aa", true), ("ab", false), ("aa tcp", false)] {
        Job::of(2).on(layout).doomed(0).run(|manager| {
            let comm = world(&manager);
            if comm.rank() == 0 {
                raise(Signal::KILL);
            }
            match barrier_of_survivors(comm) {
                rest if may_go_on => assert_eq!(rest.unwrap().world_ranks(), [1]),
                rest => mentions(fails(rest, Unavailable, &[0]), "nobody has seen rank 0 exit"),
            }
            assert_eq!(manager.has("world"), may_go_on);
        });
    }
}

#[test]
fn other_errors_and_deadlocks_come_back_unchanged() {
    for layout in ["aa", "ab"] {
        Job::of(2).on(layout).run(|manager| {
            let patient = world(&manager);
            let refused = patient.broadcast(&mut [0u8], 2).unwrap_err();
            fails(patient.recover("world", &refused), InvalidArgument, &[]);

            let comm = impatient(&manager, &patient);
            let deadlock = comm.recv(&mut [0u8], 1 - comm.rank()).unwrap_err();
            let returned = fails(comm.recover("dp", &deadlock), Timeout, deadlock.ranks());
            mentions(returned, "waiting for each other");
            assert!(manager.has("dp"));
            patient.barrier().unwrap();
        });
    }
}

#[test]
fn a_blamed_rank_stays_if_it_comes_in_time() {
    for (layout, late) in [("aaa", 0), ("abc", 0), ("aba", 2)] {
        Job::of(3).on(layout).run(|manager| {
            let patient = world(&manager);
            let comm = impatient(&manager, &patient);
            // It comes once the others have given up on it.
            while comm.rank() == late && comm.check().is_ok() {
                std::thread::sleep(Duration::from_millis(10));
            }
            let error = fails(comm.barrier(), Timeout, &[late]);
            assert_eq!(comm.recover("dp", &error).unwrap().world_ranks(), [0, 1, 2]);
        });
    }
}

#[test]
fn a_rank_that_wakes_up_too_late_learns_that_it_is_excluded() {
    for layout in ["aaa", "abc"] {
        Job::of(3).on(layout).run(|manager| {
            let patient = world(&manager);
            let (first, comm) = (pid_of(&patient, 0), impatient(&manager, &patient));
            if comm.rank() == 0 {
                raise(Signal::STOP);
                mentions(fails(barrier_of_survivors(comm), Mismatch, &[0]), "excluded this rank");
            } else {
                assert_eq!(barrier_of_survivors(comm).unwrap().world_ranks(), [1, 2]);
                let _ = kill_process(first, Signal::CONT);
                await_end_of(first);
            }
        });
    }
}

#[test]
fn a_second_host_that_falls_silent_on_the_way_is_left_out_too() {
    Job::of(7).on("abbcdee").doomed(0).doomed(3).run(|manager| {
        let patient = world(&manager);
        let silent = [0, 3].map(|rank| pid_of(&patient, rank));
        let comm = impatient(&manager, &patient);
        if comm.rank() == 3 {
            std::thread::spawn(|| {
                std::thread::sleep(Duration::from_millis(1500));
                raise(Signal::STOP);
            });
        } else if comm.rank() == 0 {
            raise(Signal::STOP);
        }
        let rest = barrier_of_survivors(comm).unwrap();
        assert_eq!(rest.world_ranks(), [1, 2, 4, 5, 6]);
        assert_sums(&rest, 100_000);
        silent.into_iter().for_each(|pid| _ = kill_process(pid, Signal::KILL));
    });
}

#[test]
fn of_the_sides_of_a_partition_only_a_majority_goes_on() {
    for layout in ["abb", "aabb"] {
        let flags = tempfile::tempdir().unwrap();
        Job::of(layout.len()).on(layout).env("FLAGS", flags.path().to_str().unwrap()).run(
            |manager| {
                let (flags, size) =
                    (std::path::PathBuf::from(std::env::var("FLAGS").unwrap()), layout.len());
                let barrier = |name: &str| {
                    std::fs::write(flags.join(format!("{name}{}", manager.rank())), "").unwrap();
                    while !(0..size).all(|rank| flags.join(format!("{name}{rank}")).exists()) {
                        std::thread::sleep(Duration::from_millis(5));
                    }
                };
                let comm = impatient(&manager, &world(&manager));
                barrier("created");
                sabotage::cut_network();
                barrier("cut");
                let outcome = barrier_of_survivors(comm);
                if layout == "abb" && manager.rank() > 0 {
                    assert_eq!(outcome.unwrap().world_ranks(), [1, 2]);
                } else {
                    assert_eq!(outcome.unwrap_err().kind(), Unavailable);
                }
                barrier("done");
                sabotage::mend_network();
            },
        );
    }
}

#[test]
fn after_a_reset_the_pair_connects_anew_and_all_go_on() {
    let cases = [(0, "1"), (2, "1"), (3, "1"), (4, "1"), (0, "3"), (4, "3")];
    for (seed, (rank, connections)) in cases.into_iter().enumerate() {
        Job::of(6).on("aabbcc").env("LEANCOMM_CONNECTIONS", connections).run(|manager| {
            let comm = world(&manager);
            let mut program = Program::new(&comm, seed as u64, 40_000).unwrap();
            program.run(1).unwrap();
            if comm.rank() == rank {
                assert!(sabotage::reset_connection(seed));
            }
            let error = fails(program.run(usize::MAX), PeerLost, &[]);
            mentions(&error, "broke, although both are alive");
            drop(program);
            let again = comm.recover("world", &error).unwrap();
            assert_eq!(again.size(), 6);
            Program::new(&again, 9, 40_000).unwrap().run(1).unwrap();
        });
    }
}
