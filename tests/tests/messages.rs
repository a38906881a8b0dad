//! `send`, `recv` and groups: order, deadlocks, and peers that leave.

use std::time::Duration;

use leancomm::ErrorKind::{Aborted, PeerLost, Timeout};
use leancomm::{ContextOptions, HostBuffer, Place, ReduceOp};
use leancomm_tests::{Gate, Job, LAYOUTS, assert_sums, fails, mentions, processes, world};

/// Far more than any buffer between two ranks holds.
const LARGE: usize = 12 << 20;

#[test]
fn messages_keep_their_order_and_are_numbered_apart_from_collectives() {
    for layout in ["aaa", "abb"] {
        Job::of(3).on(layout).run(|manager| {
            let comm = world(&manager);
            for (number, len) in (0..3000u32).zip([0, 1, 7, 300, 20_000].into_iter().cycle()) {
                let mut message = vec![0; len];
                match comm.rank() {
                    0 => comm.send(&vec![number; len], 2).unwrap(),
                    1 => continue,
                    _ => comm
                        .recv(&mut message, 0)
                        .map(|()| assert!(message.iter().all(|&got| got == number)))
                        .unwrap(),
                }
            }
            assert_sums(&comm, 3);
        });
    }
}

#[test]
fn a_group_exchanges_large_messages_with_everyone_and_itself() {
    for layout in LAYOUTS {
        Job::of(4).on(layout).run(|manager| {
            let comm = world(&manager);
            let (own, mut theirs) = (
                HostBuffer::from(vec![comm.rank() as u8; LARGE]),
                [(); 4].map(|()| HostBuffer::from(vec![9; LARGE])),
            );
            let sends = (0..4).fold(comm.group(), |group, peer| group.send(&own, peer));
            theirs
                .iter_mut()
                .enumerate()
                .fold(sends, |group, (peer, buffer)| group.recv(buffer, peer))
                .launch()
                .unwrap();
            for (peer, buffer) in theirs.iter().enumerate() {
                assert!(buffer.read().unwrap() == vec![peer as u8; LARGE]);
            }
        });
    }
}

#[test]
fn a_groups_message_does_not_wait_for_its_others() {
    for layout in ["aaa", "abc"] {
        Job::of(3).on(layout).run(|manager| {
            let (comm, mut buffer) = (world(&manager), vec![1u8; LARGE]);
            match comm.rank() {
                0 => comm.group().send(&buffer, 1).send(&buffer, 2).launch(),
                1 => comm.recv(&mut buffer, 2).and_then(|()| comm.recv(&mut buffer, 0)),
                _ => comm.recv(&mut buffer, 0).and_then(|()| comm.send(&buffer, 1)),
            }
            .unwrap();
        });
    }
}

#[test]
fn a_send_that_is_not_received_holds_no_other_context_up() {
    for layout in ["aa", "ab"] {
        Job::of(2).on(layout).run(|manager| {
            let (stuck, other) = (world(&manager), manager.create("other", Place::Cpu).unwrap());
            let (mut held, mut passing) = (
                HostBuffer::from(vec![stuck.rank() as u8; LARGE]),
                vec![stuck.rank() as u8; LARGE],
            );
            if stuck.rank() == 0 {
                stuck.send(&held, 1).and_then(|()| other.send(&passing, 1)).unwrap();
            } else {
                other.recv(&mut passing, 0).and_then(|()| stuck.recv(&mut held, 0)).unwrap();
            }
            stuck.sync_comm_stream().unwrap();
            assert!(passing.iter().chain(held.read().unwrap()).all(|&byte| byte == 0));
        });
    }
}

#[test]
fn a_message_arrives_after_its_sender_has_exited() {
    for (layout, len) in [("aa", 1000), ("ab", 1000), ("aa", LARGE), ("ab", LARGE)] {
        Job::of(2).on(layout).run(|manager| {
            let (comm, mut buffer) = (world(&manager), vec![manager.rank() as u8; len]);
            let sender = leancomm_tests::pid_of(&comm, 0);
            if comm.rank() == 0 {
                comm.send(&buffer, 1).unwrap();
                // As with `process::exit`, nothing is dropped.
                return std::mem::forget((comm, manager));
            }
            if len < LARGE {
                leancomm_tests::await_end_of(sender);
            }
            comm.recv(&mut buffer, 0).unwrap();
            assert!(buffer.iter().all(|&byte| byte == 0));
            fails(comm.recv(&mut buffer, 0), PeerLost, &[0]);
        });
    }
}

#[test]
fn a_peer_that_removes_or_aborts_is_named_even_by_a_rank_that_never_spoke_to_it() {
    for layout in LAYOUTS {
        Job::of(4).on(layout).run(|manager| {
            let (all, removed, aborted) = (
                world(&manager),
                manager.create("removed", Place::Cpu).unwrap(),
                manager.create("aborted", Place::Cpu).unwrap(),
            );
            if all.rank() == 3 {
                aborted.abort();
                manager.remove("removed").unwrap();
            } else {
                fails(removed.recv(&mut [0u8], 3), PeerLost, &[3]);
                fails(aborted.send(&vec![0u8; LARGE], 3), Aborted, &[3]);
            }
            assert_sums(&all, 3);
        });
    }
}

#[test]
fn two_ranks_that_both_send_first_are_told_to_use_a_group() {
    let outputs = ["aa", "ab"].map(|layout| {
        Job::of(2).on(layout).run(|manager| {
            let patient = world(&manager);
            let comm = manager
                .create_with("dp", ContextOptions::new(Place::Cpu).timeout(Duration::from_secs(2)))
                .unwrap();
            let error = comm.send(&vec![0u8; LARGE], 1 - comm.rank()).unwrap_err();
            assert_eq!(error.kind(), Timeout);
            println!("{error}");
            patient.barrier().unwrap();
        })
    });
    for outputs in outputs {
        mentions(
            outputs.concat(),
            "waiting for each other, and a group can send and receive at once",
        );
    }
}

#[test]
fn a_group_starts_nothing_before_its_launch_and_keeps_the_order_of_its_buffers() {
    processes(2, |manager| {
        let (comm, compute) = (world(&manager), leancomm::Stream::new(Place::Cpu).unwrap());
        let [mut first, mut second] = [(); 2].map(|()| HostBuffer::from(vec![1u32; 100]));
        std::mem::forget(
            comm.group().allreduce(&mut first, ReduceOp::Sum).send(&[1u8], 1 - comm.rank()),
        );
        comm.group().launch().unwrap();

        let gate = Gate::on(&compute);
        compute.launch_with(&mut second, |data| data.fill(5)).unwrap();
        comm.group()
            .allreduce(&mut first, ReduceOp::Sum)
            .allreduce(&mut second, ReduceOp::Sum)
            .launch()
            .unwrap();
        compute.launch_with(&mut first, |data| data[0] += 1).unwrap();
        drop(gate);
        assert_eq!([first.read().unwrap()[0], second.read().unwrap()[0]], [3, 10]);
    });
}

#[test]
fn a_message_whose_buffer_is_poisoned_fails_its_receiver_at_once() {
    processes(2, |manager| {
        let (comm, mut buffer) = (world(&manager), HostBuffer::from(vec![1u8]));
        if comm.rank() == 0 {
            leancomm::Stream::new(Place::Cpu)
                .unwrap()
                .launch_with(&mut buffer, |_| panic!("no data"))
                .unwrap();
            fails(comm.send(&buffer, 1).and_then(|()| comm.sync_comm_stream()), Aborted, &[]);
        } else {
            mentions(
                fails(comm.recv(&mut [0u8], 0), Aborted, &[0]),
                "on rank 0: a task panicked: no data",
            );
        }
    });
}

#[test]
fn a_lone_collective_may_be_in_a_group_on_some_ranks_only() {
    for layout in ["aaa", "abc"] {
        Job::of(3).on(layout).run(|manager| {
            let comm = world(&manager);
            for len in [0, 300_000u32] {
                let mut data: Vec<_> = (0..len).collect();
                match comm.rank() {
                    0 => comm.group().allreduce(&mut data, ReduceOp::Sum).send(&[1u8], 1).launch(),
                    1 => comm
                        .allreduce(&mut data, ReduceOp::Sum)
                        .and_then(|()| comm.recv(&mut [0u8], 0)),
                    _ => comm.allreduce(&mut data, ReduceOp::Sum),
                }
                .unwrap();
                assert!(data.into_iter().eq((0..len).map(|element| 3 * element)));
            }
        });
    }
}

#[test]
fn a_sender_that_never_waits_still_notices_a_death() {
    Job::of(2).doomed(1).run(|manager| {
        let comm = world(&manager);
        let receiver = leancomm_tests::pid_of(&comm, 1);
        if comm.rank() == 1 {
            comm.recv(&mut [0u8], 0).unwrap();
            leancomm_tests::raise(rustix::process::Signal::KILL);
        }
        comm.send(&[0u8], 1).unwrap();
        leancomm_tests::await_end_of(receiver);
        // The promise is 100 ms.
        std::thread::sleep(Duration::from_millis(100));
        fails(comm.send(&[0u8], 1), PeerLost, &[1]);
    });
}

#[test]
fn a_failure_outlives_its_context_for_a_peer_that_asks_late() {
    Job::of(4).on("aabb").run(|manager| {
        let (all, comm) = (world(&manager), manager.create("dp", Place::Cpu).unwrap());
        match comm.rank() {
            0 => comm.abort(),
            1 => _ = (fails(comm.recv(&mut [0u8], 0), Aborted, &[0]), manager.remove("dp")),
            _ => {}
        }
        all.barrier().unwrap();
        if comm.rank() == 3 {
            fails(comm.recv(&mut [0u8], 1), Aborted, &[0]);
        }
        all.barrier().unwrap();
    });
}

#[test]
fn bursts_in_either_direction_and_exchanges_keep_their_bytes() {
    for staging in ["4M", "16K"] {
        Job::of(2).env("LEANCOMM_STAGING_BYTES", staging).run(|manager| {
            let (comm, mut rng) = (world(&manager), fastrand::Rng::with_seed(3));
            let (own, peer) = (comm.rank(), 1 - comm.rank());
            for round in 0..1500 {
                let (bits, sender) = (rng.usize(..22), rng.usize(..3));
                let len = rng.usize(..=1 << bits);
                let from = |rank: usize| {
                    (0..len).map(move |index| ((index + round + 9 * rank) % 251) as u8)
                };
                let (sent, mut got) = (Vec::from_iter(from(own)), vec![255; len]);
                match sender {
                    2 => comm.group().send(&sent, peer).recv(&mut got, peer).launch(),
                    _ if sender == own => comm.send(&sent, peer),
                    _ => comm.recv(&mut got, peer),
                }
                .unwrap();
                assert!(sender == own || got.into_iter().eq(from(peer)), "round {round}");
            }
        });
    }
}
