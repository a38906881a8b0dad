//! Kernels that never end, as the old SDK has no abort.

use leancomm::ErrorKind::Aborted;
use leancomm::ReduceOp::Sum;
use leancomm::{CommContext, CommContextManager, ContextOptions, DeviceBuffer, Stream};
use leancomm_tests::{Simulator, fails, mentions, world};

use crate::support::*;

/// Runs `body` on rank 0, with a context in which rank 1 makes no call. Both ranks have `other`.
fn beside_a_silent_rank(body: fn(&CommContext, &CommContext)) {
    Sdk::Old.job(2).run(|manager| {
        let (host, comm, other) = (world(&manager), warm(&manager, "xpu"), warm(&manager, "other"));
        if comm.rank() == 0 {
            body(&comm, &other);
        }
        host.barrier().unwrap();
    });
}

#[test]
#[ignore = "needs the stand-in SDKs of ci/xpu"]
fn no_wait_hangs_behind_a_stuck_kernel_on_any_stream() {
    beside_a_silent_rank(|comm, _| {
        let (mut buffer, mut bystander, before) =
            (filled(comm, 1), filled(comm, 2), filled(comm, 3));
        let [second, third, apart] = [0; 3].map(|_| stream_on(comm));
        // SAFETY: the context keeps its stream.
        let twin =
            unsafe { Stream::from_raw_xpu(comm.place(), comm.stream().as_raw_xpu().unwrap()) };
        let early = comm.stream().record().unwrap();
        comm.allreduce(&mut buffer, Sum).unwrap();
        // Through a second handle, which knows nothing of the operation.
        second.wait_stream(&twin.unwrap()).and(third.wait_stream(&second)).unwrap();
        bystander.lend(&third, |_| ()).and(apart.wait_event(&early)).unwrap();
        let event = third.record().unwrap();
        comm.abort();

        mentions(fails(third.synchronize(), Aborted, &[0]), "its kernel has not ended");
        assert!(event.is_done());
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        fails(runtime.block_on(event.clone().into_future()), Aborted, &[0]);
        fails(bystander.to_vec(), Aborted, &[0]);
        fails(buffer.copy_from_slice(&[0; LEN]), Aborted, &[0]);
        fails(apart.wait_event(&event), Aborted, &[0]);
        fails(filled(comm, 0).lend(&second, |_| ()), Aborted, &[0]);
        apart.synchronize().and(early.synchronize()).unwrap();
        assert_filled(&before, 3);

        // Neither the memory nor the communicator is freed under the kernel.
        let frees = Simulator::count("cuMemFree_v2");
        drop((buffer, bystander, second, third));
        assert_eq!(["cuMemFree_v2", "ncclCommDestroy"].map(Simulator::count), [frees, 0]);
    });
}

#[test]
#[ignore = "needs the stand-in SDKs of ci/xpu"]
fn a_context_that_is_queued_behind_one_fails_and_tells_its_peers() {
    Sdk::Old.job(2).run(|manager| {
        let (host, comm, other) = (world(&manager), warm(&manager, "xpu"), warm(&manager, "other"));
        let (mut first, mut second) = (filled(&comm, 1), filled(&comm, 1));
        if comm.rank() == 0 {
            comm.allreduce(&mut first, Sum).unwrap();
        }
        other.allreduce(&mut second, Sum).and(host.barrier()).unwrap();
        if comm.rank() == 0 {
            comm.abort();
        } else {
            fails(other.sync_comm_stream(), Aborted, &[0]);
        }
        host.barrier().unwrap();
        fails(other.check(), Aborted, &[0]);
    });
}

#[test]
#[ignore = "needs the stand-in SDKs of ci/xpu"]
fn a_later_operation_does_not_overtake_one_that_is_stuck() {
    Sdk::Old.job(2).run(|manager| {
        let create = |key| {
            let options = ContextOptions::new(manager.local_xpu_place().unwrap()).concurrent(true);
            manager.create_with(key, options).inspect(assert_sums).unwrap()
        };
        let (host, comm, other) = (world(&manager), create("xpu"), create("other"));
        let mut buffers = [1, 2, 3, 4].map(|value| filled(&comm, value));
        let [first, second, third, fourth] = &mut buffers;
        if comm.rank() == 0 {
            // The first stays open, so that the tracker does not look at the one behind it.
            other.allreduce(first, Sum).and(comm.allreduce(second, Sum)).unwrap();
            other.on(comm.stream()).allreduce(third, Sum).unwrap();
            comm.abort();
            fails(other.on(&stream_on(&comm)).allreduce(fourth, Sum), Aborted, &[0]);
            fails(other.check(), Aborted, &[0]);
        }
        host.barrier().unwrap();
    });
}

#[test]
#[ignore = "needs the stand-in SDKs of ci/xpu"]
fn a_stuck_buffer_is_refused_and_other_work_goes_on_at_once() {
    Sdk::Old.job(2).run(|manager| {
        let (comm, other, host) = (warm(&manager, "xpu"), warm(&manager, "other"), world(&manager));
        let (source, mut target) = (filled(&comm, 1), filled(&comm, 1));
        if comm.rank() == 0 {
            comm.allreduce_into(&source, &mut target, Sum).unwrap();
            comm.abort();
        }
        // Within the grace period.
        assert_sums(&other);
        if comm.rank() == 0 {
            let alone = cold(&CommContextManager::local(1).unwrap()[0], "alone");
            fails(alone.allreduce_into(&filled(&comm, 1), &mut target, Sum), Aborted, &[0]);
            assert_sums(&alone);
        }
        host.barrier().unwrap();
    });
}

#[test]
#[ignore = "needs the stand-in SDKs of ci/xpu"]
fn a_copy_that_waits_for_its_stream_does_not_hang() {
    beside_a_silent_rank(|comm, _| {
        let (mut buffer, source) = (filled(comm, 1), filled(comm, 1));
        let mut all = DeviceBuffer::zeros(comm.place(), 2 * LEN).unwrap();
        comm.allreduce(&mut buffer, Sum).unwrap();
        let recorded = Simulator::count("cuEventRecord");
        std::thread::scope(|scope| {
            scope.spawn(|| {
                Simulator::await_count("cuEventRecord", recorded + 2);
                comm.abort();
            });
            fails(comm.gather(&source, &mut all, 0), Aborted, &[0]);
        });
    });
}

#[test]
#[ignore = "needs the stand-in SDKs of ci/xpu"]
fn a_kernel_that_ends_after_all_gives_its_buffer_and_stream_back() {
    Sdk::Old.job(2).run(|manager| {
        let (host, comm) = (world(&manager), warm(&manager, "xpu"));
        let mut buffer = filled(&comm, 1);
        let gate = (comm.rank() == 1).then(|| Gate::on(comm.stream()));
        comm.allreduce(&mut buffer, Sum).and(host.barrier()).unwrap();
        if comm.rank() == 0 {
            comm.abort();
            fails(buffer.copy_from_slice(&[7; LEN]), Aborted, &[0]);
        }
        host.barrier().unwrap();
        drop(gate);
        while buffer.copy_from_slice(&[7; LEN]).is_err() {
            std::thread::yield_now();
        }
        let again = comm.shrink("again", &[]).unwrap();
        again.on(comm.stream()).allreduce(&mut buffer, Sum).unwrap();
        assert_filled(&buffer, 14);
    });
}

#[test]
#[ignore = "needs the stand-in SDKs of ci/xpu"]
fn beside_a_stuck_kernel_any_wait_has_a_deadline() {
    Sdk::Old.job(2).run(|manager| {
        let host = world(&manager);
        let comm = impatient(&manager, &host).inspect(assert_sums).unwrap();
        if comm.rank() == 0 {
            let (mut buffer, unrelated) = (filled(&comm, 1), stream_on(&comm));
            comm.allreduce(&mut buffer, Sum).unwrap();
            comm.abort();
            // As a hardware queue that both streams share would.
            let _gate = Gate::on(&unrelated);
            mentions(fails(unrelated.synchronize(), Aborted, &[0]), "may hold up all work");
        }
        host.barrier().unwrap();
    });
}

#[test]
#[ignore = "needs the stand-in SDKs of ci/xpu"]
fn a_context_keeps_its_own_order_when_a_stuck_launch_leaves_the_devices() {
    Sdk::Old.job(2).run(|manager| {
        let options = ContextOptions::new(manager.local_xpu_place().unwrap()).concurrent(true);
        let doomed = manager.create_with("doomed", options).inspect(assert_sums).unwrap();
        let (host, behind, healthy) =
            (world(&manager), warm(&manager, "behind"), warm(&manager, "healthy"));
        let [mut first, mut second, mut third, mut fourth] =
            [1, 2, 3, 4].map(|value| filled(&healthy, value));
        let mut sum_twice = |between: &mut dyn FnMut()| {
            healthy.allreduce(&mut second, Sum).unwrap();
            between();
            healthy.on(&stream_on(&healthy)).allreduce(&mut fourth, Sum).unwrap();
        };
        if host.rank() == 0 {
            doomed.allreduce(&mut first, Sum).unwrap();
            sum_twice(&mut || {
                behind.on(doomed.stream()).allreduce(&mut third, Sum).unwrap();
                doomed.abort();
            });
            host.barrier().unwrap();
        } else {
            host.barrier().unwrap();
            sum_twice(&mut || ());
        }
        assert_filled(&second, 4);
        assert_filled(&fourth, 8);
    });
}
