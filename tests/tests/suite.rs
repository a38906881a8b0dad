//! The suite on the CPU, over every transport. `cuda` runs it on GPUs, and `hosts` on real
//! networks.

use leancomm::{CommContextManager, Place};
use leancomm_tests::suite::{self, KINDS, Program};
use leancomm_tests::{Job, WIDE_LAYOUTS, world};

fn run(job: Job, rounds: usize, largest: usize) {
    job.run(|manager| suite::run(&manager, Place::Cpu, rounds, largest));
}

#[test]
fn on_one_host() {
    for ranks in [1, 2, 3, 4, 7] {
        run(Job::of(ranks), 48 / ranks, 2_400_000 / ranks);
    }
}

#[test]
fn across_hosts() {
    for layout in ["ab", "aabb", "abcb", "baaab", "abcde"] {
        run(Job::of(layout.len()).on(layout), 24 / layout.len(), 4_000_000 / layout.len());
    }
}

/// The bits are still those that the hosts give.
#[test]
fn with_tcp_between_all_ranks() {
    for layout in ["aaa tcp", "abab tcp"] {
        run(Job::of(layout.len() - 4).on(layout), 8, 600_000);
    }
}

#[test]
fn over_several_connections_for_each_pair() {
    for (layout, connections) in [("ab", "16"), ("abcb", "3")] {
        run(
            Job::of(layout.len()).on(layout).env_of(1, "LEANCOMM_CONNECTIONS", connections),
            5,
            1_000_000,
        );
    }
}

/// Wherever it can run, whatever the size. The bits must not change.
#[test]
fn with_each_algorithm_forced() {
    let within_a_node = ["inline", "sharded-inline", "staged", "registered"]
        .map(|name| (name, ["aa", "aaaaa", "aabb"]));
    let between_nodes =
        ["direct", "scatter-gather", "chain", "ring", "tree", "double-tree", "pipeline"]
            .map(|name| (name, ["abc", "abcb", "abcde"]));
    for (algorithm, layouts) in within_a_node.into_iter().chain(between_nodes) {
        for layout in layouts {
            run(Job::of(layout.len()).on(layout).env("_LEANCOMM_ALGORITHM", algorithm), 3, 100_000);
        }
    }
}

/// So it meets the limits of inline messages without knowing them.
#[test]
fn at_every_small_size() {
    Job::of(3).run(|manager| {
        let mut program = Program::new(&world(&manager), 1, 1).unwrap();
        for bytes in (0..1400).step_by(4) {
            (0..KINDS).for_each(|kind| program.step_of_size(kind, bytes).unwrap());
        }
    });
}

#[test]
fn with_tiny_staging_or_none() {
    for (layout, staging) in [
        ("aa", "0"),
        ("aaa", "0"),
        ("aaaaa", "4K"),
        ("aaa", "12K"),
        ("aabb", "0"),
        ("abcbb", "40K"),
    ] {
        run(
            Job::of(layout.len()).on(layout).env_of(1, "LEANCOMM_STAGING_BYTES", staging),
            4,
            200_000,
        );
    }
}

#[test]
fn on_several_threads_that_share_the_transport_and_one_staging_buffer() {
    for layout in ["aaa", "aab"] {
        Job::of(3).on(layout).env("LEANCOMM_STAGING_BYTES", "64K").run(|manager| {
            std::thread::scope(|scope| {
                for seed in 0..3 {
                    let manager = &manager;
                    scope.spawn(move || {
                        let comm = manager.create(&seed.to_string(), Place::Cpu).unwrap();
                        Program::new(&comm, seed, 400_000).unwrap().run(4).unwrap();
                    });
                }
            });
        });
    }
}

/// More ranks than an inline message has parts for.
#[test]
fn with_150_ranks_in_one_process() {
    std::thread::scope(|scope| {
        for manager in CommContextManager::local(150).unwrap() {
            scope.spawn(move || {
                for largest in [9, 40] {
                    let mut program = Program::new(
                        &manager.get("world").unwrap_or_else(|_| world(&manager)),
                        1,
                        largest,
                    )
                    .unwrap();
                    (0..=KINDS).for_each(|kind| program.step(kind).unwrap());
                }
            });
        }
    });
}

#[test]
fn through_the_trees_of_many_ranks_and_of_many_hosts() {
    for layout in WIDE_LAYOUTS {
        let ranks = layout.len();
        run(Job::of(ranks).on(layout).env("LEANCOMM_STAGING_BYTES", "32K"), 2, 9000);
        run(Job::of(ranks).on(&format!("{layout} tcp")), 1, 300);
    }
    run(Job::of(19), 3, 20_000);
}
