//! Contexts whose kernels overlap, and the GPU's one order without that option.

use leancomm::ErrorKind::{InvalidArgument, Mismatch, Timeout};
use leancomm::{CommContext, CommContextManager, ContextOptions, ReduceOp::Sum};
use leancomm_tests::{Job, Simulator, await_end_of, fails, mentions, pid_of, world};

use crate::support::*;

fn concurrent(manager: &CommContextManager) -> ContextOptions {
    ContextOptions::new(manager.local_cuda_place().unwrap()).concurrent(true)
}

/// Two contexts that have connected for an allreduce, and for a message from rank 1 to rank 0.
fn connected(manager: &CommContextManager, options: ContextOptions) -> [CommContext; 2] {
    ["first", "second"].map(|key| {
        let comm = manager.create_with(key, options.clone()).unwrap();
        assert_sums(&comm);
        let mut buffer = filled(&comm, 1);
        match comm.rank() {
            0 => comm.recv(&mut buffer, 1).unwrap(),
            1 => comm.send(&buffer, 0).unwrap(),
            _ => {}
        }
        comm.barrier().unwrap();
        comm
    })
}

everywhere! {
    fn an_allreduce_overtakes_a_late_peer_and_a_posted_recv(job) {
        job().env("NCCL_LAUNCH_ORDER_IMPLICIT", "1").run(|manager| {
            let [slow, fast] = connected(&manager, concurrent(&manager));
            for is_message in [false, true] {
                let (mut early, mut late) = (filled(&slow, 1 + slow.rank() as u32), filled(&fast, 5));
                let mut start_slow = || match (is_message, slow.rank()) {
                    (false, _) => slow.allreduce(&mut early, Sum).unwrap(),
                    (true, 0) => slow.recv(&mut early, 1).unwrap(),
                    (true, _) => slow.send(&early, 0).unwrap(),
                };
                if slow.rank() == 0 {
                    start_slow();
                }
                fast.allreduce(&mut late, Sum).and(fast.sync_comm_stream()).unwrap();
                if slow.rank() == 1 {
                    start_slow();
                }
                slow.barrier().unwrap();
                assert_filled(&late, 10);
                assert_filled(&early, if is_message { 2 } else { 3 });
            }
        });
    }
}

everywhere! {
    on_all_gpus:

    fn concurrent_contexts_from_a_split_keep_their_own_and_their_buffers_order(job) {
        job().env("NCCL_LAUNCH_ORDER_IMPLICIT", "1").run(|manager| {
            let (host, size) = (world(&manager), manager.world_size() as u32);
            let split = |key, color| host.split_with(key, Some(color), 0, concurrent(&manager)).unwrap().unwrap();
            let contexts = [split("all", 0), split("pair", manager.rank() as u32 / 2)];
            assert_eq!(contexts[0].size() as u32, size);
            let streams = [stream_on(&contexts[0]), stream_on(&contexts[0])];
            let (mut buffers, mut model) = ([1, 1].map(|one| filled(&contexts[0], one)), [1u32; 2]);
            let (mut program, mut own) = (fastrand::Rng::with_seed(3), fastrand::Rng::with_seed(manager.rank() as u64));
            for _ in 0..100 {
                let (comm, which) = (contexts[program.usize(..2)].on(&streams[own.usize(..2)]), program.usize(..2));
                // A last rank without a partner would fall out of step with the model.
                if size % 2 == 0 || comm.key() == "all" {
                    comm.allreduce(&mut buffers[which], Sum).unwrap();
                    model[which] = model[which].wrapping_mul(comm.size() as u32);
                }
                if model[which] > 1 << 20 {
                    assert_filled(&buffers[which], model[which]);
                    (buffers[which], model[which]) = (filled(&comm, 1), 1);
                }
            }
            buffers.iter().zip(model).for_each(|(buffer, expected)| assert_filled(buffer, expected));
        });
    }
}

/// The simulator ends a process whose kernels have neither the GPU's order nor NCCL's.
#[test]
fn nccls_launch_order_is_on_without_its_variable_and_a_shrunk_context_keeps_the_option() {
    Job::simulated(2).run(|manager| {
        let [first, second] = connected(&manager, concurrent(&manager));
        let third = first.shrink("third", &[]).unwrap();
        assert_sums(&third);
        let mut buffers = [1, 2, 3].map(|value| filled(&first, value));
        for (comm, buffer) in [&first, &second, &third].into_iter().zip(&mut buffers) {
            let calls = Simulator::calls_in(|| comm.allreduce(buffer, Sum).unwrap());
            assert!(!calls.contains("cuStreamWaitEvent cuStreamWaitEvent"), "{calls}");
        }
        buffers.iter().zip([2, 4, 6]).for_each(|(buffer, sum)| assert_filled(buffer, sum));
        assert!(std::env::var_os("NCCL_LAUNCH_ORDER_IMPLICIT").is_none());
    });
}

/// The limit that the manual states.
#[test]
fn a_second_operation_behind_a_late_peer_holds_other_contexts_up() {
    Job::simulated(2).run(|manager| {
        let (host, [slow, fast]) = (world(&manager), connected(&manager, concurrent(&manager)));
        let (mut early, mut late) = (filled(&slow, 1), filled(&fast, 1));
        let gate = (slow.rank() == 1).then(|| Gate::on(&slow, slow.stream()));
        slow.allreduce(&mut early, Sum).and(slow.allreduce(&mut early, Sum)).unwrap();
        fast.allreduce(&mut late, Sum).unwrap();
        let event = fast.stream().record().unwrap();
        // Gives a kernel that does not wait the time to show it.
        std::thread::sleep(std::time::Duration::from_millis(100));
        assert!(!event.is_done());
        host.barrier().unwrap();
        drop(gate);
        assert_filled(&late, 2);
    });
}

#[test]
fn a_deadline_that_the_gpus_one_order_has_caused_names_the_option() {
    for layout in ["aa", "ab"] {
        // Whichever of the two deadlines comes first.
        for (first, second) in [(2, 100), (100, 2)] {
            on_hosts(layout).run(|manager| {
                let (host, place) = (world(&manager), manager.local_cuda_place().unwrap());
                let [slow, fast] = [("slow", first), ("fast", second)].map(|(key, seconds)| {
                    host.barrier().unwrap();
                    let timeout = std::time::Duration::from_secs(seconds);
                    manager.create_with(key, ContextOptions::new(place).timeout(timeout)).unwrap()
                });
                let (mut message, mut sum) = (filled(&slow, 1), filled(&fast, 1));
                let mut pass = || match slow.rank() {
                    0 => slow.recv(&mut message, 1),
                    _ => slow.send(&message, 0),
                };
                pass().and(slow.sync_comm_stream()).unwrap();
                assert_sums(&fast);

                if slow.rank() == 0 {
                    pass().unwrap();
                }
                fast.allreduce(&mut sum, Sum).unwrap();
                let waiter = if first < second { (0, &slow) } else { (1, &fast) };
                if manager.rank() == waiter.0 {
                    let error = fails(waiter.1.sync_comm_stream(), Timeout, &[1 - waiter.0]);
                    mentions(&error, "on rank 0 an operation waits behind another context's");
                    mentions(&error, "ContextOptions::concurrent");
                }
                host.barrier().unwrap();
            });
        }
    }
}

#[test]
fn a_peer_that_is_only_late_is_not_put_down_to_the_order() {
    Job::simulated(2).run(|manager| {
        let host = world(&manager);
        let (late, other) = (impatient(&manager, &host).unwrap(), warm(&manager, "other"));
        assert_sums(&late);
        let waiter = pid_of(&host, 0);
        if late.rank() == 0 {
            late.allreduce(&mut filled(&late, 1), Sum).unwrap();
            other.allreduce(&mut filled(&late, 1), Sum).unwrap();
            let error = fails(late.sync_comm_stream(), Timeout, &[1]);
            assert!(!error.to_string().contains("concurrent"), "{error}");
        } else {
            await_end_of(waiter);
        }
    });
}

#[test]
fn members_agree_on_the_option_and_a_split_refuses_ranks() {
    Job::simulated(3).run(|manager| {
        let host = world(&manager);
        let options = concurrent(&manager).concurrent(manager.rank() != 1);
        let error = fails(manager.create_with("gpu", options), Mismatch, &[1]);
        mentions(error, "ranks 0, 2: concurrent(true)");
        host.barrier().unwrap();

        let comm = warm(&manager, "gpu");
        let listed = concurrent(&manager).ranks(0..3);
        fails(comm.split_with("part", Some(0), 0, listed), InvalidArgument, &[]);
        assert_sums(&comm.split_with("part", Some(0), 0, concurrent(&manager)).unwrap().unwrap());
    });
}
