//! The suite on GPUs, and what can go wrong with messages, groups and hosts there.

use leancomm::ErrorKind::{Aborted, Mismatch, PeerLost, Timeout};
use leancomm::{CommContext, CommContextManager, DeviceBuffer, ReduceOp};
use leancomm_tests::{fails, mentions, suite, world};

use crate::support::{Gate, LEN, assert_filled, filled, impatient, on_hosts, stream_on, warm};

fn run_suite(manager: CommContextManager) {
    suite::run(&manager, manager.local_cuda_place().unwrap(), 3, 20_000);
}

everywhere! {
    on_all_gpus:

    fn every_operation_gives_its_result(job) {
        job().run(run_suite);
    }

    fn all_name_the_rank_that_differs_and_then_the_one_that_died(job) {
        job().doomed(1).run(|manager| {
            let (host, first, second) = (world(&manager), warm(&manager, "first"), warm(&manager, "second"));
            let reduce = |comm: &CommContext, op| comm.allreduce(&mut filled(comm, 1), op).and_then(|()| comm.sync_comm_stream());
            fails(reduce(&first, if first.rank() == 1 { ReduceOp::Max } else { ReduceOp::Sum }), Mismatch, &[1]);
            host.barrier().unwrap();
            if first.rank() == 1 {
                leancomm_tests::raise(rustix::process::Signal::KILL);
            }
            fails(reduce(&second, ReduceOp::Sum), PeerLost, &[1]);
            crate::support::assert_sums(&second.shrink("rest", &[1]).unwrap());
        });
    }
}

everywhere! {
    fn a_message_of_another_type_fails_its_receiver(job) {
        job().run(|manager| {
            let (host, comm) = (world(&manager), warm(&manager, "gpu"));
            if comm.rank() == 0 {
                let _ = comm.send(&filled(&comm, 1), 1).and_then(|()| comm.sync_comm_stream());
            } else {
                let mut floats = DeviceBuffer::<f32>::zeros(comm.place(), LEN).unwrap();
                let error = fails(comm.recv(&mut floats, 0).and_then(|()| floats.to_vec()), Mismatch, &[0]);
                mentions(error, "rank 0: send(256 x u32)\n  rank 1: recv(256 x f32)");
            }
            host.barrier().unwrap();
        });
    }
}

#[test]
fn so_they_do_on_more_gpus_and_across_hosts() {
    for layout in ["a", "aaa", "aabb", "abcb"] {
        on_hosts(layout).run(run_suite);
    }
}

#[test]
fn across_hosts_all_name_the_rank_that_differs() {
    for (layout, odd, len) in [("aabb", 2, LEN), ("aabb", 3, 1), ("abc", 0, 1)] {
        on_hosts(layout).run(|manager| {
            let (host, comm) = (world(&manager), warm(&manager, "gpu"));
            let (op, own_len) =
                if comm.rank() == odd { (ReduceOp::Max, len) } else { (ReduceOp::Sum, LEN) };
            let mut buffer = DeviceBuffer::<u32>::zeros(comm.place(), own_len).unwrap();
            let error = fails(
                comm.allreduce(&mut buffer, op).and_then(|()| comm.sync_comm_stream()),
                Mismatch,
                &[odd],
            );
            mentions(error, &format!("allreduce(max, {len} x u32)"));
            host.barrier().unwrap();
        });
    }
}

#[test]
fn across_hosts_all_name_the_rank_that_died_or_is_silent() {
    for victim in 0..4 {
        on_hosts("aabb").doomed(victim).run(|manager| {
            let comm = warm(&manager, "gpu");
            world(&manager).barrier().unwrap();
            if comm.rank() == victim {
                leancomm_tests::raise(rustix::process::Signal::KILL);
            }
            fails(
                comm.allreduce(&mut filled(&comm, 1), ReduceOp::Sum)
                    .and_then(|()| comm.sync_comm_stream()),
                PeerLost,
                &[victim],
            );
        });
    }
    on_hosts("aabb").run(|manager| {
        let host = world(&manager);
        let comm = impatient(&manager, &host).unwrap();
        if comm.rank() != 3 {
            fails(comm.barrier(), Timeout, &[3]);
        }
        host.barrier().unwrap();
    });
}

/// The victim's kernel starts only after its abort, and so sends rubbish.
fn send_rubbish(host: &CommContext, comm: &CommContext, call: impl FnOnce(&CommContext)) {
    let stream = stream_on(comm);
    let gate = Gate::on(comm, &stream);
    call(&comm.on(&stream));
    host.barrier().unwrap();
    let before = leancomm_tests::Simulator::count("aborted");
    comm.abort();
    leancomm_tests::Simulator::await_count("aborted", before + 1);
    drop(gate);
}

/// Many times, because the watchdog often sees the abort before the kernel does.
fn again_and_again(layout: &str, body: fn(&CommContext, &CommContext)) {
    on_hosts(layout).run(|manager| {
        let host = world(&manager);
        for _ in 0..20 {
            body(&host, &warm(&manager, "gpu"));
            host.barrier().unwrap();
            let _ = manager.remove("gpu");
        }
    });
}

#[test]
fn a_message_from_a_sender_that_aborted_has_failed() {
    for layout in ["aa", "ab"] {
        again_and_again(layout, |host, comm| {
            let mut buffer = filled(comm, 1);
            if comm.rank() == 1 {
                return send_rubbish(host, comm, |comm| comm.send(&buffer, 0).unwrap());
            }
            comm.recv(&mut buffer, 1).and(host.barrier()).unwrap();
            fails(buffer.to_vec(), Aborted, &[1]);
        });
    }
}

#[test]
fn across_hosts_no_result_counts_from_a_rank_that_aborted() {
    again_and_again("abb", |host, comm| {
        let mut buffer = filled(comm, 1);
        if comm.rank() == 2 {
            return send_rubbish(host, comm, |comm| {
                comm.allreduce(&mut buffer, ReduceOp::Sum).unwrap()
            });
        }
        comm.allreduce(&mut buffer, ReduceOp::Sum).and(host.barrier()).unwrap();
        fails(buffer.to_vec(), Aborted, &[2]);
    });
}

#[test]
fn a_message_of_another_length_fails_also_if_only_the_watchdog_checks() {
    on_hosts("aa").run(|manager| {
        let (host, comm) = (world(&manager), warm(&manager, "gpu"));
        let mut buffer = DeviceBuffer::<u8>::zeros(comm.place(), 1 + comm.rank()).unwrap();
        if comm.rank() == 0 {
            // After the receiver has begun to connect.
            std::thread::sleep(std::time::Duration::from_millis(50));
            let _ = comm.send(&buffer, 1);
        } else {
            let issued = comm.recv(&mut buffer, 0);
            leancomm_tests::Simulator::await_count("aborted", 1);
            fails(issued.and_then(|()| comm.sync_comm_stream()), Mismatch, &[0]);
        }
        host.barrier().unwrap();
    });
}

#[test]
fn a_barrier_across_hosts_waits_for_every_stream() {
    on_hosts("abb").run(|manager| {
        let host = world(&manager);
        let comm = impatient(&manager, &host).unwrap();
        let gate = (comm.rank() == 2).then(|| Gate::on(&comm, comm.stream()));
        std::thread::scope(|scope| {
            let barrier = scope.spawn(|| fails(comm.barrier(), Timeout, &[2]));
            if gate.is_none() {
                barrier.join().unwrap();
            }
            host.barrier().unwrap();
            drop(gate);
        });
    });
}

#[test]
fn a_message_needs_only_its_two_ranks_and_names_the_other() {
    on_hosts("aab").run(|manager| {
        let host = world(&manager);
        let (comm, mut buffer) = impatient(&manager, &host)
            .map(|comm| (comm.clone(), filled(&comm, comm.rank() as u32)))
            .unwrap();
        match comm.rank() {
            0 => comm.send(&buffer, 2).and_then(|()| manager.remove("impatient")).unwrap(),
            1 => {}
            _ => {
                comm.recv(&mut buffer, 0).unwrap();
                assert_filled(&buffer, 0);
                fails(
                    comm.recv(&mut buffer, 1).and_then(|()| comm.sync_comm_stream()),
                    Timeout,
                    &[1],
                );
            }
        }
        host.barrier().unwrap();
    });
}

#[test]
fn ranks_that_differ_in_their_lists_are_named_with_them() {
    for (layout, odd, way) in
        [("aaa", 0, 0), ("aab", 1, 0), ("abb", 2, 1), ("aaa", 1, 1), ("abc", 0, 2), ("aab", 2, 3)]
    {
        on_hosts(layout).run(|manager| {
            let (host, comm) = (world(&manager), warm(&manager, "gpu"));
            let mut counts = if comm.rank() == odd { [0, 3, 0] } else { [1; 3] };
            counts.rotate_right(odd);
            let zeros = |len| DeviceBuffer::<u8>::zeros(comm.place(), len).unwrap();
            let (own, mut dst, mut other) =
                (zeros(counts[comm.rank()]), zeros(3), zeros(counts[odd]));
            comm.alltoall(&zeros(3), &mut dst)
                .and_then(|()| comm.sync_comm_stream())
                .and(host.barrier())
                .unwrap();
            let (issued, text) = match way {
                0 => {
                    let mut sent = [1; 3];
                    sent[comm.rank()] = counts[comm.rank()];
                    (
                        comm.alltoallv(&zeros(sent.iter().sum()), &sent, &mut dst, &counts),
                        "which expects 3",
                    )
                }
                1 => (comm.allgatherv(&own, &mut dst, &counts), "allgatherv(u8, counts [1, 1, 1])"),
                2 => (
                    comm.group().broadcast(&mut dst, 0).broadcast(&mut other, 1).launch(),
                    "a group whose collective 2 is broadcast(root 1, 0 x u8)",
                ),
                _ if comm.rank() == odd => (comm.broadcast(&mut dst, 0), "rank 2:     broadcast"),
                _ => (comm.allgatherv(&own, &mut dst, &counts), "allgatherv(u8, counts [1, 1, 1])"),
            };
            mentions(fails(issued.and_then(|()| comm.sync_comm_stream()), Mismatch, &[odd]), text);
            host.barrier().unwrap();
        });
    }
}

#[test]
fn a_message_that_crosses_a_gather_is_not_taken_for_its_data() {
    on_hosts("aa").run(|manager| {
        let (host, comm) = (world(&manager), warm(&manager, "gpu"));
        let (src, mut all) =
            (filled(&comm, 1), DeviceBuffer::zeros(comm.place(), 2 * LEN).unwrap());
        if comm.rank() == 1 {
            comm.send(&filled(&comm, 7), 0).unwrap();
        }
        mentions(
            fails(
                comm.gather(&src, &mut all, 0).and_then(|()| comm.sync_comm_stream()),
                Mismatch,
                &[],
            ),
            "mix the two up",
        );
        host.barrier().unwrap();
    });
}
