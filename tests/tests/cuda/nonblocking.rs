//! `isend`, `irecv` and futures, and the other messages of a concurrent context.

use std::pin::pin;
use std::task::{Context, Waker};
use std::time::Duration;

use leancomm::ErrorKind::{Aborted, InvalidArgument, Mismatch, PeerLost, Timeout};
use leancomm::{CommContext, CommContextManager, ContextOptions, DeviceBuffer, ReduceOp::Sum};
use leancomm_tests::{Job, Simulator, await_end_of, fails, mentions, pid_of, raise, world};
use rustix::process::Signal;

use crate::support::*;

/// More than NCCL buffers for a receiver.
const LARGE: usize = 4 << 20;

const TIMEOUT: Duration = Duration::from_secs(2);

/// A concurrent context in which each rank has exchanged a message with every other.
fn paired(manager: &CommContextManager, timeout: Option<Duration>) -> CommContext {
    let options = ContextOptions::new(manager.local_cuda_place().unwrap()).concurrent(true);
    let options = timeout.into_iter().fold(options, ContextOptions::timeout);
    let comm = manager.create_with("paired", options).unwrap();
    assert_sums(&comm);
    for peer in (0..comm.size()).filter(|&peer| peer != comm.rank()) {
        let (own, mut theirs) = (filled(&comm, comm.rank() as u32), filled(&comm, 9));
        comm.irecv(&mut theirs, peer, 0).and(comm.isend(&own, peer, 0)).unwrap();
        assert_filled(&theirs, peer as u32);
    }
    comm.barrier().unwrap();
    comm
}

everywhere! {
    fn receives_posted_ahead_hold_up_neither_sends_nor_collectives(job) {
        job().run(|manager| {
            let (comm, peer) = (paired(&manager, None), 1 - manager.rank());
            let buffer = |value| DeviceBuffer::from_slice(comm.place(), &vec![value as u32; LARGE / 4]).unwrap();
            let (own, mut theirs) = ([1, 2, 3].map(|it| buffer(10 * it + comm.rank())), [0; 3].map(buffer));
            let mut sum = filled(&comm, 2);
            theirs.iter_mut().zip(5..).for_each(|(it, tag)| _ = comm.irecv(it, peer, tag).unwrap());
            comm.allreduce(&mut sum, Sum).and(comm.sync_comm_stream()).unwrap();
            own.iter().zip(5..).for_each(|(it, tag)| _ = comm.isend(it, peer, tag).unwrap());
            for (buffer, number) in theirs.iter().zip(1..) {
                assert!(buffer.to_vec().unwrap() == vec![10 * number + peer as u32; LARGE / 4]);
            }
            assert_filled(&sum, 4);
            manager.remove("paired").unwrap();
        });
    }

    fn a_first_message_needs_no_call_of_its_peer(job) {
        job().run(|manager| {
            let options = ContextOptions::new(manager.local_cuda_place().unwrap()).concurrent(true);
            let (host, comm) = (world(&manager), manager.create_with("gpu", options).unwrap());
            let mut buffer = filled(&comm, 1 + comm.rank() as u32);
            if comm.rank() == 0 {
                comm.irecv(&mut buffer, 1, 0).unwrap();
            }
            host.barrier().unwrap();
            if comm.rank() == 1 {
                comm.send(&buffer, 0).unwrap();
            }
            assert_filled(&buffer, 2);
        });
    }

    fn messages_keep_the_order_of_their_stream_and_their_context(job) {
        job().run(|manager| {
            let comm = paired(&manager, None);
            let (application, stream) = (application(&comm), stream_on(&comm));
            let (side, memory) = (comm.on(&stream), application.default_stream().alloc_zeros::<u32>(LEN).unwrap());
            let pointer = cudarc::driver::DevicePtr::device_ptr(&memory, memory.stream()).0;
            application.synchronize().unwrap();
            // SAFETY: the memory outlives the work, which only streams and the context order.
            let mut bare = unsafe { leancomm::RawCudaBuffer::<u32>::new(comm.place(), pointer, LEN) }.unwrap();
            let mut result = filled(&comm, 0);
            set_bytes(&stream, pointer, 1 + comm.rank() as u8);
            match comm.rank() {
                0 => side.send(&bare, 1).unwrap(),
                _ => side.recv(&mut bare, 0).unwrap(),
            }
            comm.allreduce_into(&bare, &mut result, Sum).unwrap();
            assert_filled(&result, of_bytes(2));

            set_bytes(&stream, pointer, 3 + comm.rank() as u8);
            let message = if comm.rank() == 0 { side.isend(&bare, 1, 0) } else { side.irecv(&mut bare, 0, 0) };
            comm.stream().wait_event(&message.unwrap()).unwrap();
            comm.allreduce_into(&bare, &mut result, Sum).unwrap();
            assert_filled(&result, of_bytes(6));
        });
    }

    fn events_are_futures(job) {
        job().run(|manager| {
            let (comm, peer) = (paired(&manager, None), 1 - manager.rank());
            let (own, mut theirs) = (filled(&comm, 1 + comm.rank() as u32), filled(&comm, 0));
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            runtime.block_on(async {
                let received = comm.irecv(&mut theirs, peer, 0).unwrap();
                comm.isend(&own, peer, 0).unwrap().await.and(received.await).unwrap();
                comm.allreduce(&mut theirs, Sum).unwrap();
                comm.stream().record().unwrap().await.unwrap();
            });
            assert_filled(&theirs, 3);
        });
    }
}

#[test]
fn a_deadline_runs_only_while_someone_waits() {
    for way in ["sync", "queued work", "future"] {
        Job::simulated(2).run(|manager| {
            let host = world(&manager);
            let (comm, waiter) = (paired(&manager, Some(TIMEOUT)), pid_of(&host, 0));
            if comm.rank() == 1 {
                return await_end_of(waiter);
            }
            let (mut buffer, side) = (filled(&comm, 0), stream_on(&comm));
            let event = comm.irecv(&mut buffer, 1, 3).unwrap();
            let polled =
                pin!(event.clone().into_future()).poll(&mut Context::from_waker(Waker::noop()));
            assert!(polled.is_pending());
            if way == "sync" {
                std::thread::sleep(TIMEOUT + TIMEOUT / 4);
                comm.check().unwrap();
            }
            let outcome = match way {
                "sync" => event.synchronize(),
                "queued work" => side.wait_event(&event).and_then(|()| side.synchronize()),
                _ => {
                    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
                    runtime.block_on(event.into_future())
                }
            };
            mentions(fails(outcome, Timeout, &[1]), "tag 3");
        });
    }
}

#[test]
fn a_death_ends_a_receive_that_nobody_waits_for_but_a_removal_only_one_that_is_polled() {
    for dies in [true, false] {
        let job = Job::simulated(2);
        if dies { job.doomed(1) } else { job }.run(|manager| {
            let (host, comm) = (world(&manager), paired(&manager, None));
            let (mut buffer, peer) = (filled(&comm, 0), pid_of(&host, 1));
            let event = (comm.rank() == 0).then(|| comm.irecv(&mut buffer, 1, 0).unwrap());
            host.barrier().unwrap();
            let Some(event) = event else {
                return if dies { raise(Signal::KILL) } else { manager.remove("paired").unwrap() };
            };
            await_end_of(peer);
            if dies {
                application(&comm).synchronize().unwrap();
            } else {
                // Gives the watchdog the time to do wrong.
                std::thread::sleep(Duration::from_millis(100));
                comm.sync_comm_stream().unwrap();
                while !event.is_done() {
                    std::thread::sleep(Duration::from_millis(1));
                }
            }
            fails(event.synchronize(), PeerLost, &[1]);
        });
    }
}

#[test]
fn a_driver_call_that_waits_for_a_receive_starts_its_deadline() {
    Job::simulated(2).env("SIM_DRIVER_LOCK", "1").run(|manager| {
        let host = world(&manager);
        let (comm, waiter) = (paired(&manager, Some(TIMEOUT)), pid_of(&host, 0));
        if comm.rank() == 1 {
            return await_end_of(waiter);
        }
        let (mut buffer, call) = (filled(&comm, 0), crate::stuck::blocking_call(&comm, 1));
        comm.irecv(&mut buffer, 1, 0).unwrap();
        call();
        fails(comm.check(), Timeout, &[1]);
    });
}

/// The abort of one communicator lets another's kernel run.
#[test]
fn what_a_failed_receive_leaves_is_never_passed_on_as_good() {
    for by_message in [true, false] {
        Job::simulated(3).env("SIM_NO_DELAYS", "1").doomed(0).run(|manager| {
            let (host, comm) = (world(&manager), paired(&manager, None));
            let others = host.split("others", (comm.rank() > 0).then_some(0), 0).unwrap();
            let mut buffer = filled(&comm, 1);
            if comm.rank() == 1 {
                comm.irecv(&mut buffer, 0, 0).unwrap();
            }
            match (comm.rank(), by_message) {
                (1, true) => comm.send(&buffer, 2).unwrap(),
                (2, true) => comm.recv(&mut buffer, 1).unwrap(),
                (_, true) => {}
                (_, false) => comm.broadcast(&mut buffer, 1).unwrap(),
            }
            host.barrier().unwrap();
            let Some(others) = others else { return raise(Signal::KILL) };
            fails(buffer.to_vec(), PeerLost, &[0]);
            fails(comm.allreduce(&mut filled(&comm, 1), Sum), PeerLost, &[0]);
            others.barrier().unwrap();
        });
    }
}

#[test]
fn another_contexts_failure_spoils_only_the_message_that_sent_its_result() {
    Job::simulated(2).run(|manager| {
        let (host, comm, other) =
            (world(&manager), paired(&manager, None), warm(&manager, "other"));
        let (mut spoiled, mut good) = (filled(&comm, 1), filled(&comm, 1 + comm.rank() as u32));
        if comm.rank() == 0 {
            other.allreduce(&mut spoiled, Sum).unwrap();
            let sent = comm.isend(&spoiled, 1, 0).unwrap();
            other.abort();
            fails(sent.synchronize(), Aborted, &[0]);
            comm.isend(&good, 1, 0).unwrap().synchronize().unwrap();
        } else {
            comm.irecv(&mut spoiled, 0, 0).and(comm.irecv(&mut good, 0, 0)).unwrap();
        }
        assert_filled(&good, 1);
        host.barrier().unwrap();
    });
}

#[test]
fn tags_are_checked() {
    Job::simulated(2).run(|manager| {
        let (host, comm) = (world(&manager), paired(&manager, None));
        let mut buffer = filled(&comm, 1);
        let event = if comm.rank() == 0 {
            comm.isend(&buffer, 1, 4)
        } else {
            comm.irecv(&mut buffer, 0, 5)
        };
        let outcome = event.and_then(|event| event.synchronize());
        if comm.rank() == 1 {
            mentions(fails(outcome, Mismatch, &[0]), "tag 4");
        }
        host.barrier().unwrap();
    });
}

#[test]
fn remove_cancels_receives_and_warns_of_what_nobody_has_received() {
    let outputs = Job::simulated(3).run(|manager| {
        let (host, comm) = (world(&manager), paired(&manager, Some(Duration::MAX)));
        let mut buffer = filled(&comm, 1);
        let event = match comm.rank() {
            0 => comm.isend(&buffer, 1, 6).unwrap(),
            rank => comm.irecv(&mut buffer, 3 - rank, 0).unwrap(),
        };
        host.barrier().unwrap();
        if comm.rank() == 0 {
            // The simulator buffers nothing, so the send needs its receiver.
            fails(manager.remove("paired"), PeerLost, &[1]);
        } else {
            manager.remove("paired").unwrap();
            assert_eq!(event.synchronize().unwrap_err().kind(), Aborted);
        }
    });
    mentions(&outputs[1], "never received, such as 256 x u32 with tag 6 from rank 0");
}

#[test]
fn a_drop_ends_an_open_receive_before_it_frees_anything() {
    Job::simulated(2).env("SIM_NO_POOLS", "1").env("SIM_DRIVER_LOCK", "1").run(|manager| {
        let (host, comm) = (world(&manager), paired(&manager, None));
        let (mut buffer, dropper) = (filled(&comm, 1), pid_of(&host, 0));
        if comm.rank() == 1 {
            return await_end_of(dropper);
        }
        comm.irecv(&mut buffer, 1, 0).unwrap();
        drop((comm, manager));
        assert_eq!(buffer.to_vec().unwrap_err().kind(), Aborted);
    });
}

#[test]
fn a_rank_that_drains_in_remove_still_answers_a_first_message() {
    Job::simulated(2).run(|manager| {
        let options = ContextOptions::new(manager.local_cuda_place().unwrap()).concurrent(true);
        let comm = manager.create_with("gpu", options).unwrap();
        assert_sums(&comm);
        let (mut sum, mut in_vain) = (filled(&comm, 1), filled(&comm, 0));
        if comm.rank() == 0 {
            comm.irecv(&mut in_vain, 1, 0).unwrap();
        }
        comm.allreduce(&mut sum, Sum).and(manager.remove("gpu")).unwrap();
        assert_filled(&sum, 2);
    });
}

#[test]
fn a_first_message_hears_that_a_peer_it_has_never_spoken_to_has_quit() {
    for kind in [Aborted, PeerLost] {
        // Only the leaders, ranks 0 and 2, have a connection.
        on_hosts("aabb").run(|manager| {
            let options = ContextOptions::new(manager.local_cuda_place().unwrap()).concurrent(true);
            let (host, comm) = (world(&manager), manager.create_with("gpu", options).unwrap());
            host.barrier().unwrap();
            match (comm.rank(), kind) {
                (1, Aborted) => comm.abort(),
                (1, _) => manager.remove("gpu").unwrap(),
                _ => {}
            }
            host.barrier().unwrap();
            if comm.rank() == 3 {
                fails(comm.isend(&filled(&comm, 1), 1, 0), kind, &[1]);
            }
            host.barrier().unwrap();
        });
    }
}

#[test]
fn what_would_hold_up_other_work_is_refused_with_the_remedy() {
    Job::simulated(2).run(|manager| {
        let (plain, comm, peer) =
            (warm(&manager, "plain"), paired(&manager, None), 1 - manager.rank());
        let mut buffer = filled(&comm, 1);
        let slice = application(&comm).default_stream().alloc_zeros::<u32>(LEN).unwrap();
        let calls = Simulator::count("ncclSend") + Simulator::count("ncclRecv");
        mentions(fails(plain.irecv(&mut buffer, peer, 0), InvalidArgument, &[]), "concurrent");
        mentions(fails(comm.isend(&buffer, comm.rank(), 0), InvalidArgument, &[]), "one group");
        mentions(fails(comm.isend(&slice, peer, 0), InvalidArgument, &[]), "try_from");
        mentions(fails(comm.probe(None, 0), InvalidArgument, &[]), "CPU");
        assert_eq!(Simulator::count("ncclSend") + Simulator::count("ncclRecv"), calls);
        assert_sums(&comm);
    });
    Job::simulated(2).env_of(1, "NCCL_LAUNCH_ORDER_IMPLICIT", "1").run(|manager| {
        let options = ContextOptions::new(manager.local_cuda_place().unwrap()).concurrent(true);
        let comm = manager.create_with("gpu", options).unwrap();
        let refused = comm.isend(&filled(&comm, 1), 1 - comm.rank(), 0);
        mentions(fails(refused, InvalidArgument, &[]), "unset NCCL_LAUNCH_ORDER_IMPLICIT");
    });
}
