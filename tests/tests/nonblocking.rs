//! `isend`, `irecv` and `probe` on the CPU: matching, progress, deadlines and the context's end.

use std::time::Duration;

use leancomm::ErrorKind::{Aborted, InvalidArgument, Mismatch, PeerLost, Timeout};
use leancomm::{CommContext, CommContextManager, ContextOptions, DataType, HostBuffer, Place};
use leancomm_tests::{Gate, Job, assert_sums, await_end_of, fails, mentions, pid_of, raise, world};
use rustix::process::Signal;

/// Far more than any buffer between two ranks holds.
const LARGE: usize = 6 << 20;

const TIMEOUT: Duration = Duration::from_millis(500);

/// Two ranks, for each way that a long message can take.
fn on_every_link() -> [Job; 3] {
    [Job::of(2), Job::of(2).env("LEANCOMM_SINGLE_COPY", "0"), Job::of(2).on("ab")]
}

fn filled(len: usize, byte: u8) -> HostBuffer<u8> {
    HostBuffer::from(vec![byte; len])
}

#[track_caller]
fn assert_filled(buffer: &HostBuffer<u8>, byte: u8) {
    assert!(buffer.read().unwrap() == vec![byte; buffer.len()], "it is not all {byte}");
}

fn impatient(manager: &CommContextManager, host: &CommContext) -> CommContext {
    host.barrier().unwrap();
    manager.create_with("impatient", ContextOptions::new(Place::Cpu).timeout(TIMEOUT)).unwrap()
}

#[test]
fn both_ranks_may_send_first_and_receive_the_tags_in_any_order() {
    for job in on_every_link() {
        job.run(|manager| {
            let (comm, peer) = (world(&manager), 1 - manager.rank());
            let lens = [0, 1, 20_000, 32 << 10, (32 << 10) + 1, LARGE];
            let tags = [0, 1, 7, u32::MAX];
            let byte = |rank, tag: u32, index| (rank * 100 + tag as usize % 10 * 10 + index) as u8;
            for (index, len) in lens.into_iter().enumerate() {
                for tag in tags {
                    comm.isend(&filled(len, byte(comm.rank(), tag, index)), peer, tag).unwrap();
                }
            }
            comm.sync_comm_stream().unwrap();
            assert_sums(&comm, 3);
            for tag in tags.into_iter().rev() {
                for (index, len) in lens.into_iter().enumerate() {
                    let mut buffer = filled(len, 255);
                    comm.irecv(&mut buffer, peer, tag).unwrap();
                    assert_filled(&buffer, byte(peer, tag, index));
                }
            }
            manager.remove("world").unwrap();
        });
    }
}

#[test]
fn tag_0_matches_send_and_recv_in_the_order_of_the_calls() {
    for job in on_every_link() {
        job.run(|manager| {
            let comm = world(&manager);
            let mut lens = fastrand::Rng::with_seed(1);
            let mut own = fastrand::Rng::with_seed(2 + comm.rank() as u64);
            let mut buffers = Vec::new();
            for number in 0..200 {
                let len = [0, 8, 5000, 70_000, 300_000][lens.usize(..5)];
                let mut buffer = filled(len, if comm.rank() == 0 { number } else { 255 });
                match (comm.rank(), own.bool()) {
                    (0, true) => comm.isend(&buffer, 1, 0).map(drop),
                    (0, false) => comm.send(&buffer, 1),
                    (_, true) => comm.irecv(&mut buffer, 0, 0).map(drop),
                    (_, false) => comm.recv(&mut buffer, 0),
                }
                .unwrap();
                buffers.push(buffer);
            }
            buffers.iter().zip(0..).for_each(|(buffer, number)| assert_filled(buffer, number));
            manager.remove("world").unwrap();
        });
    }
}

#[test]
fn a_message_waits_for_its_stream_and_its_buffer_and_holds_no_other_tag_up() {
    for job in on_every_link() {
        job.run(|manager| {
            let (comm, peer) = (world(&manager), 1 - manager.rank());
            let side = leancomm::Stream::new(Place::Cpu).unwrap();
            let [mut late, mut behind, mut ahead, mut first] = [0; 4].map(|_| filled(LARGE, 0));
            comm.irecv(&mut first, peer, 1).unwrap();
            let gate = Gate::on(&side);
            side.launch_with(&mut late, |bytes| bytes.fill(1)).unwrap();
            let sends =
                [comm.isend(&late, peer, 1), comm.on(&side).isend(&filled(LARGE, 2), peer, 2)];
            comm.isend(&filled(LARGE, 3), peer, 3).unwrap();
            comm.irecv(&mut ahead, peer, 3).and(comm.irecv(&mut behind, peer, 2)).unwrap();
            assert_filled(&ahead, 3);
            assert!(sends.iter().flatten().filter(|send| !send.is_done()).count() == 2);
            gate.open();
            assert_filled(&first, 1);
            assert_filled(&behind, 2);
            manager.remove("world").unwrap();
        });
    }
}

#[test]
fn a_posted_receive_moves_while_its_rank_is_elsewhere_or_busy_with_other_messages() {
    for job in on_every_link() {
        job.run(|manager| {
            let (comm, host) = (world(&manager), manager.create("host", Place::Cpu).unwrap());
            for is_busy in [false, true] {
                let (mut buffer, mut word) = (filled(LARGE, comm.rank() as u8), filled(1, 0));
                if comm.rank() == 0 {
                    comm.isend(&buffer, 1, 5).unwrap().synchronize().unwrap();
                    host.send(&word, 1).unwrap();
                    continue;
                }
                comm.irecv(&mut buffer, 0, 5).unwrap();
                host.recv(&mut word, 0).unwrap();
                let (told, mut own) = (host.stream().record().unwrap(), filled(1, 0));
                while is_busy && !told.is_done() {
                    comm.irecv(&mut own, 1, 9).and(comm.isend(&filled(1, 1), 1, 9)).unwrap();
                }
                told.synchronize().unwrap();
                assert_filled(&buffer, 0);
            }
            host.barrier().unwrap();
        });
    }
}

/// The sender never reads, and its credit is behind the receiver's records.
#[test]
fn short_messages_flow_one_way_for_ever() {
    for job in on_every_link() {
        job.run(|manager| {
            let (comm, host) = (world(&manager), manager.create("host", Place::Cpu).unwrap());
            for number in 0..250 {
                let mut buffer = filled(4096, if comm.rank() == 0 { number } else { 255 });
                match comm.rank() {
                    0 => comm.isend(&buffer, 1, 1),
                    _ => comm.irecv(&mut buffer, 0, 1),
                }
                .and_then(|event| event.synchronize())
                .unwrap();
                assert_filled(&buffer, number);
                host.barrier().unwrap();
            }
        });
    }
}

#[test]
fn a_send_gets_credit_from_behind_a_message_after_a_single_copy() {
    Job::of(2).run(|manager| {
        let (comm, mut long, mut short) = (world(&manager), vec![1u8; 1 << 20], [0u8; 8]);
        let mut owned = filled(long.len(), 2);
        if comm.rank() == 0 {
            comm.recv(&mut long, 1).and(comm.barrier()).unwrap();
            comm.send(&long, 1).and_then(|()| comm.recv(&mut short, 1)).unwrap();
            assert_eq!(short, [3; 8]);
        } else {
            comm.isend(&owned, 0, 0).and(comm.isend(&filled(8, 3), 0, 0)).unwrap();
            comm.barrier().and(comm.recv(&mut owned, 0)).unwrap();
            assert_filled(&owned, 2);
        }
    });
}

#[test]
fn more_empty_messages_than_a_receiver_holds_all_end() {
    for job in on_every_link() {
        job.run(|manager| {
            let (comm, host) = (world(&manager), manager.create("host", Place::Cpu).unwrap());
            let mut events = Vec::new();
            if comm.rank() == 0 {
                events.extend((0..10_000).map(|_| comm.isend(&filled(0, 0), 1, 1)));
                events.push(comm.isend(&filled(0, 0), 1, 2));
            } else {
                assert_eq!(comm.probe(Some(0), 2).unwrap().len(), 0);
                events.push(comm.irecv(&mut filled(0, 0), 0, 2));
                events.extend((0..10_000).map(|_| comm.irecv(&mut filled(0, 0), 0, 1)));
            }
            events.into_iter().try_for_each(|event| event?.synchronize()).unwrap();
            host.barrier().unwrap();
        });
    }
}

#[test]
fn probe_finds_each_sender_type_and_length_and_skips_what_has_a_receive() {
    for layout in ["aaa", "abb"] {
        Job::of(3).on(layout).run(|manager| {
            let comm = world(&manager);
            for tag in [0, 4] {
                if comm.rank() > 0 {
                    let words = HostBuffer::from(vec![comm.rank() as i16; 40_000 * comm.rank()]);
                    comm.isend(&filled(3, 1), 0, tag).and(comm.isend(&words, 0, tag)).unwrap();
                    continue;
                }
                for peer in [1, 2] {
                    comm.irecv(&mut filled(3, 0), peer, tag).unwrap();
                }
                let mut senders = [0, 0].map(|_| {
                    let found = comm.probe(None, tag).unwrap();
                    assert_eq!(
                        (found.len(), found.data_type()),
                        (40_000 * found.peer(), DataType::I16)
                    );
                    let mut words = HostBuffer::from(vec![0i16; found.len()]);
                    comm.irecv(&mut words, found.peer(), tag).unwrap();
                    assert!(
                        words.read().unwrap().iter().all(|&word| word as usize == found.peer())
                    );
                    found.peer()
                });
                senders.sort_unstable();
                assert_eq!(senders, [1, 2]);
            }
            comm.barrier().unwrap();
        });
    }
}

#[test]
fn probe_gives_credit_to_a_sender_that_has_used_up_all() {
    for job in on_every_link() {
        job.run(|manager| {
            let (comm, mut first) = (world(&manager), vec![0u8; (64 << 10) - 8]);
            if comm.rank() == 0 {
                comm.send(&first, 1).and(comm.barrier()).and(comm.send(&[1u8; 5], 1)).unwrap();
            } else {
                comm.barrier().and(comm.recv(&mut first, 0)).unwrap();
                assert_eq!(comm.probe(Some(0), 0).unwrap().len(), 5);
                comm.recv(&mut [0u8; 5], 0).unwrap();
            }
        });
    }
}

#[test]
fn a_deadline_runs_only_while_someone_waits_and_not_behind_local_work() {
    for layout in ["aa", "ab"] {
        Job::of(2).on(layout).run(|manager| {
            let host = world(&manager);
            let (comm, mut buffer) = (impatient(&manager, &host), filled(10, 1));
            if comm.rank() == 1 {
                comm.isend(&buffer, 0, 0).and(comm.isend(&filled(4, 0), 0, 0)).unwrap();
                host.barrier().unwrap();
                comm.isend(&filled(10, 2), 0, 1).unwrap();
                return host.barrier().unwrap();
            }
            let (gate, mut idle) = (Gate::on(comm.stream()), filled(10, 0));
            let side = leancomm::Stream::new(Place::Cpu).unwrap();
            comm.on(&side).irecv(&mut idle, 1, 1).and(comm.irecv(&mut buffer, 1, 0)).unwrap();
            std::thread::spawn(move || {
                std::thread::sleep(2 * TIMEOUT);
                gate.open();
            });
            assert_eq!(comm.probe(Some(1), 0).unwrap().len(), 4);
            host.barrier().unwrap();
            assert_filled(&idle, 2);

            comm.irecv(&mut idle, 1, 6).unwrap();
            mentions(fails(idle.read(), Timeout, &[1]), "tag 6");
            host.barrier().unwrap();
        });
    }
}

#[test]
fn a_dead_peer_is_named_by_a_wait_a_poll_a_probe_and_a_delayed_send() {
    for (layout, way) in ["aa", "ab"].into_iter().flat_map(|it| (0..5).map(move |way| (it, way))) {
        Job::of(2).on(layout).doomed(1).run(|manager| {
            let (comm, mut buffer) = (world(&manager), filled(LARGE, 0));
            let (peer, side) = (pid_of(&comm, 1), leancomm::Stream::new(Place::Cpu).unwrap());
            let gate = Gate::on(&side);
            let event = (comm.rank() == 0).then(|| match way {
                3 => comm.isend(&buffer, 1, 1).unwrap(),
                4 => comm.on(&side).isend(&filled(8, 0), 1, 1).unwrap(),
                _ => comm.irecv(&mut buffer, 1, 1).unwrap(),
            });
            comm.barrier().unwrap();
            let Some(event) = event else { return raise(Signal::KILL) };
            await_end_of(peer);
            match way {
                1 => {
                    while !event.is_done() {
                        std::thread::yield_now();
                    }
                }
                2 => _ = fails(comm.probe(None, 2), PeerLost, &[1]),
                4 => while comm.check().is_ok() {},
                _ => {}
            }
            gate.open();
            fails(event.synchronize(), PeerLost, &[1]);
        });
    }
}

#[test]
fn a_message_of_another_length_is_a_mismatch_that_spoils_its_buffer() {
    for (tag, len) in [(0, 5), (3, 5), (0, LARGE), (3, LARGE)] {
        Job::of(2).run(|manager| {
            let (comm, host) = (world(&manager), manager.create("host", Place::Cpu).unwrap());
            let mut buffer = filled(len + comm.rank(), 0);
            if comm.rank() == 0 {
                comm.isend(&buffer, 1, tag).unwrap();
            } else {
                comm.irecv(&mut buffer, 0, tag).unwrap();
                mentions(fails(buffer.read(), Mismatch, &[0]), &format!("{len} x u8"));
            }
            host.barrier().unwrap();
        });
    }
}

#[test]
fn borrowed_memory_and_a_peer_outside_the_context_are_refused_and_change_nothing() {
    Job::of(2).run(|manager| {
        let (comm, mut buffer) = (world(&manager), filled(4, 1));
        fails(comm.isend(&[1u8; 4], 1 - comm.rank(), 0), InvalidArgument, &[]);
        fails(comm.irecv(&mut vec![1u8; 4], 1 - comm.rank(), 0), InvalidArgument, &[]);
        fails(comm.irecv(&mut buffer, 2, 0), InvalidArgument, &[]);
        fails(comm.probe(Some(2), 0), InvalidArgument, &[]);
        comm.isend(&filled(4, 7), 1 - comm.rank(), 0).unwrap();
        comm.irecv(&mut buffer, 1 - comm.rank(), 0).unwrap();
        assert_filled(&buffer, 7);
    });
}

#[test]
fn remove_drains_sends_cancels_receives_and_warns_of_what_nobody_has_received() {
    let all_outputs = on_every_link().map(|job| {
        job.run(|manager| {
            let (comm, host) = (world(&manager), manager.create("host", Place::Cpu).unwrap());
            let (mut buffer, mut in_vain) = (filled(LARGE, 1 + comm.rank() as u8), filled(1, 0));
            if comm.rank() == 0 {
                comm.isend(&filled(3, 0), 1, 8).and(comm.isend(&buffer, 1, 1)).unwrap();
                let cancelled = [comm.irecv(&mut in_vain, 1, 1), comm.isend(&buffer, 0, 2)];
                manager.remove("world").and(host.barrier()).unwrap();
                for event in cancelled {
                    assert_eq!(event.unwrap().synchronize().unwrap_err().kind(), Aborted);
                }
            } else {
                comm.irecv(&mut buffer, 0, 1).unwrap();
                assert_filled(&buffer, 1);
                host.barrier().and(manager.remove("world")).unwrap();
            }
        })
    });
    for outputs in all_outputs {
        mentions(
            &outputs[0],
            &format!("never received, such as {LARGE} x u8 with tag 2 from rank 0"),
        );
        mentions(&outputs[1], "never received, such as 3 x u8 with tag 8 from rank 0");
    }
}

#[test]
fn max_queued_counts_sends_and_not_receives() {
    Job::of(2).run(|manager| {
        let comm =
            manager.create_with("world", ContextOptions::new(Place::Cpu).max_queued(2)).unwrap();
        let mut buffers = [0; 9].map(|_| filled(LARGE, comm.rank() as u8));
        if comm.rank() == 1 {
            buffers.iter_mut().for_each(|buffer| _ = comm.irecv(buffer, 0, 1).unwrap());
        }
        comm.barrier().unwrap();
        if comm.rank() == 0 {
            let mut sends = Vec::new();
            for buffer in &buffers {
                sends.push(comm.isend(buffer, 1, 1).unwrap());
                assert!(sends.iter().rev().skip(2).all(|send| send.is_done()));
            }
        }
        buffers.iter().for_each(|buffer| assert_filled(buffer, 0));
    });
}

/// Its sender may reuse the buffer as soon as the send has failed.
#[test]
fn a_single_copy_never_reads_a_buffer_that_was_given_back() {
    for tag in [0, 1] {
        Job::of(2).run(|manager| {
            let (comm, host) = (world(&manager), manager.create("host", Place::Cpu).unwrap());
            let mut buffer = filled(LARGE, 1);
            if comm.rank() == 0 {
                let sent = comm.isend(&buffer, 1, tag).unwrap();
                host.barrier().unwrap();
                comm.abort();
                fails(sent.synchronize(), Aborted, &[0]);
                buffer.write().unwrap().fill(2);
                host.barrier().and(host.barrier()).unwrap();
            } else {
                assert_eq!(comm.probe(Some(0), tag).unwrap().len(), LARGE);
                host.barrier().and(host.barrier()).unwrap();
                let received = comm.irecv(&mut buffer, 0, tag).and_then(|it| it.synchronize());
                fails(received, Aborted, &[0]);
                host.barrier().unwrap();
            }
        });
    }
}

#[test]
fn try_probe_sees_a_message_once_it_has_come_and_until_it_is_received() {
    for layout in ["aa", "ab"] {
        Job::of(2).on(layout).run(|manager| {
            let (comm, mut buffer) = (world(&manager), HostBuffer::from(vec![7u16; 100_000]));
            assert_eq!(comm.try_probe(None, 5).unwrap(), None);
            fails(comm.try_probe(Some(2), 5), InvalidArgument, &[]);
            comm.barrier().unwrap();
            if comm.rank() == 1 {
                return comm.isend(&buffer, 0, 5).unwrap().synchronize().unwrap();
            }
            let found =
                std::iter::repeat_with(|| comm.try_probe(None, 5).unwrap()).flatten().next();
            assert_eq!(found.map(|message| (message.peer(), message.len())), Some((1, 100_000)));
            assert_eq!(comm.try_probe(Some(1), 5).unwrap(), found);
            comm.irecv(&mut buffer, 1, 5).unwrap().synchronize().unwrap();
            assert_eq!(comm.try_probe(None, 5).unwrap(), None);
        });
    }
}
