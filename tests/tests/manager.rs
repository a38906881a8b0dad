//! Creating, finding and removing contexts.

use std::time::Duration;

use leancomm::ErrorKind::{Aborted, AlreadyExists, InvalidArgument, NotFound, PeerLost, Timeout};
use leancomm::{CommContextManager, ContextOptions, HostBuffer, Place, ReduceOp, Stream};
use leancomm_tests::{Gate, Job, assert_sums, fails, mentions, processes, world};

#[test]
fn handles_can_be_shared_and_buffers_sent() {
    fn handle<T: Clone + Send + Sync + std::fmt::Debug + 'static>() {}
    fn owned<T: Send + Sync + std::fmt::Debug + 'static>() {}
    handle::<(CommContextManager, leancomm::CommContext, Stream, leancomm::Event, leancomm::Error)>(
    );
    handle::<(leancomm::DeviceContextPool, leancomm::DeviceContext)>();
    owned::<(HostBuffer<f32>, leancomm::Workspace)>();
    owned::<(leancomm::DeviceBuffer<f32>, leancomm::RawCudaBuffer<f32>)>();
    let builder = CommContextManager::builder().secret("sesame");
    assert!(!format!("{builder:?}").contains("sesame"));
}

#[test]
fn a_key_names_one_context_until_it_is_removed() {
    processes(3, |manager| {
        fails(manager.get("world"), NotFound, &[]);
        fails(manager.remove("world"), NotFound, &[]);
        let comm = world(&manager);
        assert_eq!((comm.rank(), comm.size(), comm.key()), (manager.rank(), 3, "world"));
        assert_eq!((comm.place(), comm.world_ranks()), (Place::Cpu, &[0, 1, 2][..]));
        fails(manager.create("world", Place::Cpu), AlreadyExists, &[]);
        assert_sums(
            &if comm.rank() == 0 { manager.get("world").unwrap() } else { comm.clone() },
            5,
        );

        assert!(manager.has("world") && !manager.has("World"));
        manager.remove("world").unwrap();
        assert!(!manager.has("world"));
        let anew = world(&manager);
        fails(comm.barrier(), NotFound, &[]);
        assert_sums(&anew, 5);
    });
}

#[test]
fn any_text_is_a_key() {
    let longest = "é".repeat(128);
    let keys = ["a", "a\0", "a ", "../\"x\"\n", &longest[2..], &longest];
    processes(2, |manager| {
        // In opposite orders, so that two keys that were taken for one would pair up wrongly.
        let mut order: Vec<_> = keys.into_iter().enumerate().collect();
        if manager.rank() == 1 {
            order.reverse();
        }
        std::thread::scope(|scope| {
            for (index, key) in order {
                let manager = &manager;
                scope.spawn(move || assert_sums(&manager.create(key, Place::Cpu).unwrap(), index));
            }
        });
    });
}

#[test]
fn a_key_can_be_reused_as_fast_as_the_ranks_like() {
    processes(4, |manager| {
        std::thread::scope(|scope| {
            for key in ["a", "b"] {
                let manager = &manager;
                scope.spawn(move || {
                    for round in 0..1000 {
                        let comm = manager.create(key, Place::Cpu).unwrap();
                        if round % 3 > 0 {
                            assert_sums(&comm, round);
                        }
                        manager.remove(key).unwrap();
                    }
                });
            }
        });
    });
}

#[test]
fn the_number_of_contexts_has_a_stated_limit() {
    let manager = CommContextManager::local(1).unwrap().remove(0);
    (0..4096).for_each(|key| _ = manager.create(&key.to_string(), Place::Cpu).unwrap());
    mentions(fails(manager.create("more", Place::Cpu), InvalidArgument, &[]), "4096 contexts");
    manager.remove("7").unwrap();
    assert_sums(&manager.create("more", Place::Cpu).unwrap(), 1);
}

#[test]
fn a_blocked_create_or_operation_delays_no_other_context() {
    processes(2, |manager| {
        let (first, second) = (world(&manager), manager.create("second", Place::Cpu).unwrap());
        let blocking_calls = || {
            assert_sums(&first, 300_000);
            manager.create("late", Place::Cpu).unwrap();
        };
        // Rank 0 is in each of those while rank 1 still needs it for something else.
        std::thread::scope(|scope| {
            if manager.rank() == 0 {
                scope.spawn(|| assert_sums(&first, 300_000));
                scope.spawn(|| manager.create("late", Place::Cpu).unwrap());
            }
            for _ in 0..50 {
                assert_sums(&second, 300_000);
                manager.create("other", Place::Cpu).and_then(|_| manager.remove("other")).unwrap();
            }
            if manager.rank() == 1 {
                blocking_calls();
            }
        });
    });
}

#[test]
fn remove_drains_the_queued_work() {
    processes(2, |manager| {
        let comm = world(&manager);
        let mut buffer = HostBuffer::from(vec![1u64; 100_000]);
        (0..20).for_each(|_| comm.allreduce(&mut buffer, ReduceOp::Sum).unwrap());
        manager.remove("world").unwrap();
        assert!(buffer.read().unwrap().iter().all(|&sum| sum == 1 << 20));
    });
}

#[test]
fn remove_gives_up_at_the_deadline() {
    let manager = CommContextManager::local(1).unwrap().remove(0);
    let options = ContextOptions::new(Place::Cpu).timeout(Duration::from_millis(50));
    let comm = manager.create_with("world", options).unwrap();
    let gate = Gate::on(comm.stream());
    let mut buffer = HostBuffer::from(vec![1u8]);
    comm.allreduce(&mut buffer, ReduceOp::Sum).unwrap();

    fails(manager.remove("world"), Timeout, &[]);
    assert_sums(&world(&manager), 1);
    gate.open();
    fails(buffer.read(), Aborted, &[]);
}

#[test]
fn dropping_the_last_handle_abandons_work_without_waiting_for_peers() {
    processes(2, |manager| {
        let (comm, side) = (world(&manager), world(&CommContextManager::from_env().unwrap()));
        if manager.rank() == 0 {
            let mut buffers = [1, 500_000].map(|len| HostBuffer::from(vec![1u8; len]));
            buffers.iter_mut().for_each(|buffer| comm.allreduce(buffer, ReduceOp::Sum).unwrap());
            drop((comm, manager));
            buffers.iter().for_each(|buffer| _ = fails(buffer.read(), Aborted, &[]));
            side.barrier().unwrap();
        } else {
            side.barrier().unwrap();
            // Rank 0 may have got as far as posting its first inline message.
            let first = comm.allreduce(&mut [1u8], ReduceOp::Sum);
            fails(
                first.and_then(|()| comm.allreduce(&mut vec![1u8; 500_000], ReduceOp::Sum)),
                PeerLost,
                &[0],
            );
            mentions(
                fails(manager.create("more", Place::Cpu), PeerLost, &[0]),
                "dropped the manager",
            );
        }
        side.barrier().unwrap();
    });
}

#[test]
fn what_a_rank_has_finished_reaches_the_others_after_it_exits() {
    for len in [1, 1000, 1_000_000] {
        processes(8, |manager| {
            let comm = world(&manager);
            // The context outlives its manager.
            drop(manager);
            assert_sums(&comm, len);
        });
    }
}

fn check_set_timeout(manager: &CommContextManager, place: Place) {
    let (other, comm) = (world(manager), manager.create("dp", place).unwrap());
    fails(comm.set_timeout(Duration::ZERO), InvalidArgument, &[]);
    if comm.rank() == 0 {
        comm.clone().set_timeout(Duration::from_millis(200)).unwrap();
        let error = fails(comm.barrier(), Timeout, &[1]);
        mentions(&error, "waited 200ms");
        mentions(&error, "set_timeout sets this deadline");
    }
    other.barrier().unwrap();
}

#[test]
fn a_contexts_timeout_can_be_changed() {
    Job::of(2).on("ab").run(|manager| check_set_timeout(&manager, Place::Cpu));
    Job::simulated(2).run(|manager| check_set_timeout(&manager, Place::Cuda(manager.rank())));
}
