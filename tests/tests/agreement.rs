//! Ranks that pass wrong arguments, or disagree, in the operations on blocks, in groups and in lists.

use std::time::Duration;

use leancomm::ErrorKind::{AlreadyExists, InvalidArgument, Mismatch};
use leancomm::ReduceOp::{Avg, Max, Sum};
use leancomm::{CommContext, CommContextManager, ContextOptions, Place, Result};
use leancomm_tests::{Job, LAYOUTS, assert_sums, fails, mentions, processes, world};

/// A call on 12 elements, as most ranks make it or as the odd one does, and what the error shows.
type Case = (fn(&CommContext, &mut [u32], bool) -> Result<()>, &'static str);

fn either<T>(is_odd: bool, usual: T, odd: T) -> T {
    if is_odd { odd } else { usual }
}

const CASES: [Case; 13] = [
    (
        |comm, buf, odd| comm.allreduce(&mut buf[..either(odd, 12, 0)], Sum),
        "allreduce(sum, 0 x u32)",
    ),
    (|comm, buf, odd| comm.broadcast(buf, either(odd, 0, 3)), "broadcast(root 3, 12 x u32)"),
    (|comm, buf, odd| comm.reduce(buf, either(odd, Sum, Max), 1), "reduce(max, root 1, 12 x u32)"),
    (|comm, buf, odd| if odd { comm.barrier() } else { comm.allgather(&[5; 3], buf) }, " barrier"),
    (
        |comm, buf, odd| {
            if odd {
                comm.allgather(&[5i32; 3], &mut [0; 12])
            } else {
                comm.allgather(&[5; 3], buf)
            }
        },
        "3 x i32 each",
    ),
    (
        |comm, buf, odd| comm.reduce_scatter(&[5; 48], buf, either(odd, Sum, Max)),
        "reduce_scatter(max, 12 x u32 each)",
    ),
    (
        |comm, buf, odd| {
            comm.alltoall(&[5; 12][..either(odd, 12, 4)], &mut buf[..either(odd, 12, 4)])
        },
        "alltoall(1 x u32 each)",
    ),
    (|comm, buf, odd| comm.gather(&[5; 3], buf, either(odd, 0, 2)), "gather(root 2, 3 x u32 each)"),
    (
        |comm, buf, odd| comm.scatter(&[5; 48], buf, either(odd, 1, 2)),
        "scatter(root 2, 12 x u32 each)",
    ),
    (
        |comm, buf, odd| comm.allgatherv(&[5; 3], buf, &either(odd, [3; 4], skewed(comm))),
        "allgatherv(u32, counts [3, 3, 3, 3])",
    ),
    (
        |comm, buf, odd| comm.alltoallv(&[5; 12], &[3; 4], buf, &either(odd, [3; 4], skewed(comm))),
        ", which expects 6",
    ),
    (
        |comm, buf, odd| {
            comm.group().allreduce(buf, Sum).broadcast(&mut [0u8; 2], either(odd, 0, 1)).launch()
        },
        "a group whose collective 2 is broadcast(root 1, 2 x u8)",
    ),
    (
        |comm, buf, odd| {
            comm.group()
                .allreduce(buf, Sum)
                .alltoallv(&[5; 12], &[3; 4], &mut [0; 12], &either(odd, [3; 4], skewed(comm)))
                .launch()
        },
        ", which expects 0",
    ),
];

/// Counts with the usual sum, and the usual count for this rank.
fn skewed(comm: &CommContext) -> [usize; 4] {
    std::array::from_fn(|rank| [3, 6, 0, 3][(rank + 4 - comm.rank()) % 4])
}

#[test]
fn every_rank_names_the_one_that_differs_before_any_buffer_changes() {
    for layout in LAYOUTS {
        Job::of(4).on(layout).run(|manager| {
            for ((call, shown), odd) in
                CASES.into_iter().flat_map(|case| (0..4).map(move |odd| (case, odd)))
            {
                let (comm, mut buffer) = (world(&manager), [9; 12]);
                mentions(
                    fails(call(&comm, &mut buffer, comm.rank() == odd), Mismatch, &[odd]),
                    shown,
                );
                assert_eq!(buffer, [9; 12]);
                fails(comm.barrier(), Mismatch, &[odd]);
                manager.remove("world").unwrap();
            }
        });
    }
}

#[test]
fn so_they_do_for_large_buffers_and_after_a_refusal() {
    for layout in LAYOUTS {
        Job::of(4).on(layout).run(|manager| {
            let (comm, mut buffer) = (world(&manager), vec![9u32; 1 << 20]);
            fails(comm.allreduce(&mut buffer[comm.rank() / 3..], Sum), Mismatch, &[3]);
            assert!(buffer.iter().all(|&element| element == 9));

            let comm = manager.create("other", Place::Cpu).unwrap();
            if comm.rank() == 2 {
                fails(
                    comm.group().send(&[1u8], 0).reduce(&mut [1u8], Sum, 4).launch(),
                    InvalidArgument,
                    &[],
                );
            }
            mentions(fails(comm.barrier(), Mismatch, &[2]), "barrier as operation 2");
        });
    }
}

#[test]
fn bad_arguments_are_refused_and_the_context_goes_on() {
    processes(2, |manager| {
        let (comm, own) = (world(&manager), manager.rank());
        let (two, three, four) = (&[1u8; 2], &[1u8; 3], &mut [7u8; 4]);
        for (outcome, reason) in [
            (comm.reduce(four, Sum, 2), "the root must be below the size, 2"),
            (comm.reduce(four, Avg, 0), "avg is for floating point only"),
            (comm.allgather(three, four), "dst has 4 elements, but needs 6, a block for each rank"),
            (
                comm.allgatherv(two, four, &[4]),
                "counts has 1 entries, but needs one for each of the 2 ranks",
            ),
            (
                comm.allgatherv(two, four, &[usize::MAX, 5]),
                "but needs 18446744073709551620, the sum of its counts",
            ),
            (comm.allgatherv(two, four, &[3, 1]), "this rank's count"),
            (comm.reduce_scatter(two, four, Sum), "src has 2 elements, but needs 8"),
            (comm.alltoall(three, &mut four[..3]), "3 elements, which 2 ranks cannot share evenly"),
            (comm.alltoall(two, four), "dst has 4 elements, but needs 2"),
            (comm.alltoallv(two, &[1, 2], four, &[2, 2]), "src has 2 elements, but needs 3"),
            (
                comm.alltoallv(two, &[1, 1], four, &[2, 2]),
                "sends 1 elements to itself, but expects 2",
            ),
            (comm.gather(three, four, own), "dst has 4 elements, but needs 6"),
            (comm.scatter(three, four, own), "src has 3 elements, but needs 8"),
            (comm.scatter(three, four, usize::MAX), "the root must be below"),
            (comm.send(two, 2), "the peer must be below the size, 2"),
            (comm.recv(four, own), "in one group"),
            (comm.group().send(two, own).launch(), "in one group"),
            (comm.group().send(two, own).recv(four, own).launch(), "the same type and length"),
            (comm.group().allreduce(four, Sum).send(two, 9).launch(), "the peer must be below"),
        ] {
            mentions(fails(outcome, InvalidArgument, &[]), reason);
        }
        assert_eq!(*four, [7; 4]);
        assert_sums(&comm, 3);
    });
}

#[test]
fn a_message_that_differs_fails_its_receiver_and_then_its_sender() {
    for (layout, len) in [("aa", 0), ("aa", 1 << 20), ("ab", 3), ("ab", 1 << 20)] {
        Job::of(2).on(layout).run(|manager| {
            let (comm, mut buffer) = (world(&manager), [9u32; 2]);
            let outcome = match comm.rank() {
                0 => comm.send(&vec![1u32; len], 1).and_then(|()| comm.recv(&mut buffer, 1)),
                _ => comm.recv(&mut buffer, 0),
            };
            mentions(
                fails(outcome, Mismatch, &[0]),
                &format!("rank 0: send({len} x u32)\n  rank 1: recv(2 x u32)"),
            );
            assert_eq!(buffer, [9; 2]);
        });
    }
}

fn create(manager: &CommContextManager, ranks: &[usize]) -> Result<CommContext> {
    manager.create_with("sub", ContextOptions::new(Place::Cpu).ranks(ranks.iter().copied()))
}

#[test]
fn a_bad_list_of_ranks_is_refused() {
    let manager = CommContextManager::local(3).unwrap().remove(1);
    for (ranks, reason) in [
        (&[][..], "leave out this rank, 1"),
        (&[0, 2], "leave out"),
        (&[1, 3], "rank 3, but the job has only 3"),
        (&[1, 0, 1], "rank 1 twice"),
    ] {
        mentions(fails(create(&manager, ranks), InvalidArgument, &[]), reason);
    }
    fails(
        manager.create_with("sub", ContextOptions::new(Place::Cpu).ranks(0..)),
        InvalidArgument,
        &[],
    );
    assert_eq!(create(&manager, &[1]).unwrap().world_ranks(), [1]);
}

#[test]
fn members_that_differ_on_the_list_all_hear_of_it_and_can_try_again() {
    for (layout, odd_list) in
        LAYOUTS.into_iter().flat_map(|layout| [(layout, &[0, 1, 3, 2][..]), (layout, &[0, 1, 3])])
    {
        Job::of(4).on(layout).run(|manager| {
            let all = world(&manager);
            all.barrier().unwrap();
            let error =
                create(&manager, if manager.rank() == 3 { odd_list } else { &[0, 1, 2, 3] })
                    .unwrap_err();
            assert_eq!(error.kind(), Mismatch, "{error}");
            mentions(&error, &format!("create(cpu) with the ranks {odd_list:?}"));
            assert!(error.ranks().contains(&3), "{error}");
            all.barrier().unwrap();
            assert_sums(&create(&manager, &[3, 2, 1, 0]).unwrap(), 3);
        });
    }
}

#[test]
fn one_key_serves_different_lists_side_by_side_and_in_turn() {
    for layout in LAYOUTS {
        Job::of(4).on(layout).run(|manager| {
            let mut rng = fastrand::Rng::with_seed(1);
            for _ in 0..100 {
                let mut ranks = [0, 1, 2, 3];
                rng.shuffle(&mut ranks);
                let (left, right) = ranks.split_at(rng.usize(..4));
                let own = if left.contains(&manager.rank()) { left } else { right };
                let comm = create(&manager, own).unwrap();
                assert_eq!((comm.world_ranks(), own[comm.rank()]), (own, manager.rank()));
                assert_sums(&comm, 3);
                manager.remove("sub").unwrap();
            }
        });
    }
}

#[test]
fn split_orders_its_ranks_and_is_checked_like_any_collective() {
    for layout in LAYOUTS {
        Job::of(4).on(layout).run(|manager| {
            let options = ContextOptions::new(Place::Cpu)
                .ranks([3, 2, 1, 0])
                .timeout(Duration::from_secs(90));
            let (parent, rank) = (manager.create_with("parent", options).unwrap(), manager.rank());
            let child = parent
                .split("child", (rank != 1).then_some(u32::MAX), [i64::MIN, 0, 5, 5][rank])
                .unwrap();
            assert_eq!(
                child.as_ref().map(CommContext::world_ranks),
                (rank != 1).then_some(&[0, 3, 2][..])
            );
            assert_eq!(manager.has("child"), rank != 1);
            child.iter().for_each(|child| assert_sums(child, 3));

            fails(parent.split("parent", Some(0), 0), AlreadyExists, &[]);
            fails(
                parent.split(if rank == 2 { "one" } else { "other" }, Some(0), 0),
                Mismatch,
                &[2],
            );
            assert!(!manager.has("other"));
            drop(manager);
            mentions(
                fails(parent.split("late", Some(0), 0), InvalidArgument, &[]),
                "manager was dropped",
            );
        });
    }
}

#[test]
fn split_with_takes_its_own_options_and_refuses_bad_ones_before_it_starts() {
    Job::of(3).run(|manager| {
        let parent = manager.create("parent", Place::Cpu).unwrap();
        let options = ContextOptions::new(Place::Cpu);
        for (bad, reason) in [
            (options.clone().ranks([0, 1, 2]), "must list none"),
            (options.clone().timeout(Duration::ZERO), "above zero"),
            (options.clone().max_ctas(0), "max_ctas"),
        ] {
            mentions(fails(parent.split_with("child", None, 0, bad), InvalidArgument, &[]), reason);
        }
        // On the CPU the ranks may even differ in it.
        let options = options.concurrent(parent.rank() == 0).timeout(Duration::from_secs(2));
        let child =
            parent.split_with("child", (parent.rank() < 2).then_some(0), 0, options).unwrap();
        child.iter().for_each(|child| assert_sums(child, 3));
        if parent.rank() == 0 {
            mentions(
                fails(child.unwrap().barrier(), leancomm::ErrorKind::Timeout, &[1]),
                "waited 2s",
            );
        }
        parent.barrier().unwrap();
    });
}

#[test]
fn two_hosts_that_differ_on_the_list_can_try_again_at_once() {
    Job::of(2).on("ab").run(|manager| {
        for late in [0, 1].repeat(4) {
            // Long enough for a join request.
            std::thread::sleep(Duration::from_millis(if manager.rank() == late { 80 } else { 0 }));
            assert_eq!(
                create(&manager, &[manager.rank(), 1 - manager.rank()]).unwrap_err().kind(),
                Mismatch
            );
            assert_sums(&create(&manager, &[0, 1]).unwrap(), 3);
            manager.remove("sub").unwrap();
        }
    });
}
