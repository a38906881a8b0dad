//! What a server needs: futures, waits without a deadline, health checks, and a bounded backlog.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use leancomm::ErrorKind::{Aborted, InvalidArgument, Mismatch, PeerLost, Timeout};
use leancomm::{CommContext, ContextOptions, Error, HostBuffer, Place, ReduceOp, Stream};
use leancomm_tests::{Gate, Job, assert_sums, fails, mentions, processes, raise, usage, world};
use rustix::process::Signal;

fn on_one_thread(future: impl Future<Output = ()>) {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future);
}

#[test]
fn awaiting_events_blocks_no_thread_and_gives_their_outcome() {
    processes(2, |manager| {
        let comm = world(&manager);
        let (mut buffer, gate) = (HostBuffer::from(vec![1u32; 2]), Gate::on(comm.stream()));
        comm.allreduce(&mut buffer, ReduceOp::Sum).unwrap();
        let (event, threads) = (comm.stream().record().unwrap(), usage::threads());
        on_one_thread(async {
            let tasks: Vec<_> =
                (0..20).map(|_| tokio::spawn(event.clone().into_future())).collect();
            // It runs once the tasks before it are pending.
            assert_eq!(tokio::spawn(async { usage::threads() }).await.unwrap(), threads);
            assert!(!tasks.iter().any(|task| task.is_finished()));
            gate.open();
            for task in tasks {
                task.await.unwrap().unwrap();
            }
            assert!(event.is_done() && buffer.read().unwrap() == [2; 2]);

            comm.broadcast(&mut buffer, comm.rank()).unwrap();
            fails(comm.stream().record().unwrap().await, Mismatch, &[1]);
            event.await.unwrap();
        });
    });
}

#[test]
fn a_dropped_future_lets_go_of_its_waker_and_cancels_nothing() {
    struct Idle;
    impl Wake for Idle {
        fn wake(self: Arc<Self>) {}
    }
    processes(1, |_| {
        let (stream, idle) = (Stream::new(Place::Cpu).unwrap(), Arc::new(Idle));
        let gate = Gate::on(&stream);
        stream.launch(|| panic!("it has run")).unwrap();
        let [mut dropped, mut moved] = [(); 2].map(|()| stream.record().unwrap().into_future());
        for future in [&mut dropped, &mut moved] {
            let waker = Waker::from(idle.clone());
            assert!(Pin::new(future).poll(&mut Context::from_waker(&waker)).is_pending());
        }
        drop(dropped);
        on_one_thread(async {
            // The other future goes to another task, whose waker must replace the first.
            let task = tokio::spawn(moved);
            tokio::spawn(async {}).await.unwrap();
            assert_eq!(Arc::strong_count(&idle), 1);
            gate.open();
            mentions(fails(task.await.unwrap(), Aborted, &[]), "it has run");
        });
    });
}

#[test]
fn a_context_without_a_deadline_outwaits_the_managers_in_silence() {
    let outputs = Job::of(2).env("LEANCOMM_TIMEOUT", "2").run(|manager| {
        let options = ContextOptions::new(Place::Cpu).timeout(Duration::MAX);
        let (clock, patient) = (world(&manager), manager.create_with("idle", options).unwrap());
        if manager.rank() == 1 {
            assert_eq!(clock.barrier().unwrap_err().kind(), Timeout);
        }
        assert_sums(&patient, 3);
        manager.remove("idle").unwrap();
    });
    assert!(!outputs[0].contains("warning"), "{}", outputs[0]);
}

/// Rank 2 lives until both others have sent it a byte.
fn die_when_told(comm: &CommContext) {
    comm.recv(&mut [0u8], 0).and(comm.recv(&mut [0u8], 1)).unwrap();
    raise(Signal::KILL);
}

#[test]
fn without_a_deadline_a_peers_timeout_and_a_death_are_noticed_and_no_huge_time_is_printed() {
    let mut outputs = Vec::new();
    for (layout, setting) in [("aaa", " None\n"), ("abc", "INF ")] {
        let job = Job::of(3).on(layout).env("LEANCOMM_TIMEOUT", setting).doomed(2);
        outputs.extend(job.run(|manager| {
            let (comm, mut options) = (world(&manager), ContextOptions::new(Place::Cpu));
            if manager.rank() == 1 {
                options = options.timeout(Duration::from_secs(1));
            }
            let mixed = manager.create_with("mixed", options).unwrap();
            if manager.rank() == 2 {
                die_when_told(&comm);
            }
            let late = fails(mixed.recv(&mut [0u8], manager.rank() + 1), Timeout, &[2]);
            let lost = fails(comm.send(&[0u8], 2).and(comm.recv(&mut [0u8], 2)), PeerLost, &[2]);
            println!("{late}\n{lost}\n{}", manager.describe());
        }));
    }
    assert!(!outputs.concat().contains("1844674407"), "{outputs:#?}");
}

/// News from another host takes a moment.
fn first_complaint(comm: &CommContext) -> Error {
    loop {
        match comm.check() {
            Ok(()) => std::thread::yield_now(),
            Err(error) => return error,
        }
    }
}

#[test]
fn check_names_a_failed_or_dead_member_without_waiting_or_failing_the_context() {
    for layout in ["aaa", "aab"] {
        Job::of(3).on(layout).doomed(2).run(|manager| {
            let (comm, other) = (world(&manager), manager.create("other", Place::Cpu).unwrap());
            let (own, gate) = (manager.rank(), Gate::on(other.stream()));
            // News crosses hosts only between ranks that have exchanged data.
            other
                .alltoall(
                    &HostBuffer::from(vec![1u8; 3 << 16]),
                    &mut HostBuffer::from(vec![0; 3 << 16]),
                )
                .unwrap();
            other.check().unwrap();
            gate.open();
            other.sync_comm_stream().and(comm.check()).and(comm.barrier()).unwrap();

            if own == 2 {
                other.abort();
                die_when_told(&comm);
            }
            mentions(fails::<()>(Err(first_complaint(&other)), Aborted, &[2]), "\"other\"");
            comm.send(&[0u8], 2).unwrap();
            fails::<()>(Err(first_complaint(&comm)), PeerLost, &[2]);
            let mut received = [own];
            comm.group().send(&[own], 1 - own).recv(&mut received, 1 - own).launch().unwrap();
            assert_eq!(received, [1 - own]);
        });
    }
}

#[test]
fn calls_behind_a_slow_peer_count_in_the_footprint_until_they_end() {
    processes(2, |manager| {
        let (comm, other) = (world(&manager), manager.create("other", Place::Cpu).unwrap());
        let bytes = || [comm.footprint(), manager.footprint()].map(|it| it.host_bytes());
        let mut buffer = HostBuffer::from(vec![comm.rank()]);
        comm.barrier().and(other.barrier()).unwrap();
        let idle = bytes();
        if comm.rank() == 1 {
            other.barrier().unwrap();
        }
        (0..1000).for_each(|_| comm.allreduce(&mut buffer, ReduceOp::Max).unwrap());
        if comm.rank() == 0 {
            let queued = [0, 1].map(|index| bytes()[index] - idle[index]);
            assert!(
                queued[0] == queued[1] && (100_000..500_000).contains(&queued[0]),
                "{queued:?}"
            );
            other.barrier().unwrap();
        }
        assert_eq!((buffer.read().unwrap()[0], bytes()), (1, idle));
    });
}

#[test]
fn a_backlog_of_64_mib_warns_once() {
    let outputs = processes(1, |manager| {
        let comm = world(&manager);
        let (mut buffer, _closed) = (HostBuffer::from(vec![1u8]), Gate::on(comm.stream()));
        for mebibytes in [63, 65] {
            while comm.footprint().host_bytes() < mebibytes << 20 {
                (0..100).for_each(|_| comm.broadcast(&mut buffer, 0).unwrap());
            }
            eprintln!("past {mebibytes}");
        }
        comm.abort();
    });
    assert_eq!(outputs[0].matches("warning").count(), 1, "{}", outputs[0]);
    mentions(
        &outputs[0],
        "past 63\nleancomm: warning: context \"world\": its queued calls take 64 MiB",
    );
}

#[test]
fn a_call_past_max_queued_waits_for_the_oldest_only() {
    processes(1, |manager| {
        let limited = |calls| ContextOptions::new(Place::Cpu).max_queued(calls);
        mentions(fails(manager.create_with("k", limited(0)), InvalidArgument, &[]), "at least 1");
        let comm = manager.create_with("k", limited(2)).unwrap();
        let (mut buffer, first_gate) = (HostBuffer::from(vec![1u8]), Gate::on(comm.stream()));
        comm.allreduce(&mut buffer, ReduceOp::Sum).unwrap();
        let (oldest, second_gate) = (comm.stream().record().unwrap(), Gate::on(comm.stream()));
        comm.group().allreduce(&mut buffer, ReduceOp::Sum).launch().unwrap();

        let two_calls = comm.footprint().host_bytes();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                comm.allreduce_into(&HostBuffer::from(vec![5]), &mut buffer, ReduceOp::Sum)
                    .unwrap();
                assert!(oldest.is_done());
            });
            while comm.footprint().host_bytes() == two_calls {
                std::thread::yield_now();
            }
            // Gives a call that does not wait the time to show it.
            (0..1000).for_each(|_| std::thread::yield_now());
            first_gate.open();
        });
        second_gate.open();
        assert_eq!(buffer.read().unwrap(), [5]);
    });
}
