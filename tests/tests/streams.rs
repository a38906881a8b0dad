//! The promises about order and safety.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};

use leancomm::ErrorKind::{Aborted, InvalidArgument, Mismatch};
use leancomm::{CommContext, CommContextManager, HostBuffer, Place, ReduceOp, Result, Stream};
use leancomm_tests::{Gate, assert_sums, fails, mentions, processes, world};

fn stream() -> Stream {
    Stream::new(Place::Cpu).unwrap()
}

fn alone() -> CommContext {
    world(&CommContextManager::local(1).unwrap()[0])
}

/// Queues a task that sets the returned flag.
fn flag_on(stream: &Stream) -> Arc<AtomicBool> {
    let flag = Arc::new(AtomicBool::new(false));
    let set = flag.clone();
    stream.launch(move || set.store(true, SeqCst)).unwrap();
    flag
}

/// Runs `call` as a task on `stream`, and returns its outcome.
fn in_a_task(
    stream: &Stream,
    call: impl FnOnce() -> Result<()> + Send + 'static,
) -> mpsc::Receiver<Result<()>> {
    let (sender, outcome) = mpsc::channel();
    stream.launch(move || sender.send(call()).unwrap()).unwrap();
    outcome
}

#[test]
fn random_programs_give_the_results_of_running_in_issue_order() {
    const LEN: usize = 400;
    processes(3, |manager| {
        let contexts = ["a", "b"].map(|key| manager.create(key, Place::Cpu).unwrap());
        let streams = [stream(), stream(), stream(), contexts[0].stream().clone()];
        let mut buffers: Vec<_> =
            (0..4).map(|_| HostBuffer::from(vec![manager.rank() as u64; LEN])).collect();
        let mut model = [[0u64, 1, 2]; 4];
        let sum = |values: [u64; 3]| [values.into_iter().fold(0, u64::wrapping_add); 3];
        // All ranks run one program, but each picks its own streams.
        let mut program = fastrand::Rng::with_seed(7);
        let mut own = fastrand::Rng::with_seed(manager.rank() as u64);

        for step in 0..6000u64 {
            let (stream, rank) = (&streams[own.usize(..4)], manager.rank());
            let comm = contexts[program.usize(..2)].on(stream);
            let a = program.usize(..4);
            let b = (a + program.usize(1..4)) % 4;
            let [first, second] = buffers.get_disjoint_mut([a, b]).unwrap();
            match program.u8(..40) {
                0..12 => {
                    let scramble =
                        move |value: u64, rank: usize| value.rotate_left(7) ^ (step + rank as u64);
                    let dawdle = own.u8(..8) == 0;
                    let task = move |data: &mut [u64]| {
                        dawdle.then(std::thread::yield_now);
                        data.iter_mut().for_each(|value| *value = scramble(*value, rank));
                    };
                    stream.launch_with(first, task).unwrap();
                    model[a] = std::array::from_fn(|rank| scramble(model[a][rank], rank));
                }
                12..20 => {
                    comm.allreduce(first, ReduceOp::Sum).unwrap();
                    model[a] = sum(model[a]);
                }
                20..28 => {
                    comm.allreduce_into(first, second, ReduceOp::Sum).unwrap();
                    model[b] = sum(model[a]);
                }
                28..34 => {
                    comm.broadcast(first, b % 3).unwrap();
                    model[a] = [model[a][b % 3]; 3];
                }
                34..37 => stream.wait_stream(&streams[own.usize(..4)]).unwrap(),
                37 => {
                    let mut borrowed = [0; LEN];
                    comm.allreduce_into(first, &mut borrowed, ReduceOp::Sum).unwrap();
                    assert_eq!(borrowed, [sum(model[a])[rank]; LEN]);
                }
                38 => {
                    comm.allreduce_into(&[step; LEN], first, ReduceOp::Sum).unwrap();
                    model[a] = [3 * step; 3];
                }
                _ => assert_eq!(first.read().unwrap(), [model[a][rank]; LEN]),
            }
        }
        for (buffer, expected) in buffers.into_iter().zip(model) {
            assert_eq!(buffer.into_vec().unwrap(), [expected[manager.rank()]; LEN]);
        }
        // Only now is nothing left that the peers could need.
        streams.iter().for_each(|stream| stream.synchronize().unwrap());
    });
}

#[test]
fn an_operation_is_on_its_handles_stream_and_a_sync_waits_for_that_only() {
    processes(2, |manager| {
        let comm = world(&manager);
        let (side, _closed) = (comm.on(&stream()), Gate::on(comm.stream()));
        let mut buffer = HostBuffer::from(vec![1u32; 4]);
        side.allreduce(&mut buffer, ReduceOp::Sum).unwrap();
        side.sync_comm_stream().unwrap();
        assert_eq!(buffer.read().unwrap(), [2; 4]);
        assert_sums(&side, 4);
        assert!(!comm.stream().record().unwrap().is_done());
    });
}

#[test]
fn a_communicators_operations_keep_their_order_across_streams() {
    processes(2, |manager| {
        let (comm, other) = (world(&manager), manager.create("other", Place::Cpu).unwrap());
        let side = comm.on(&stream());
        let gate = (comm.rank() == 0).then(|| Gate::on(comm.stream()));
        let (mut first, mut second) = (HostBuffer::from(vec![1u32]), HostBuffer::from(vec![10u32]));
        comm.allreduce(&mut first, ReduceOp::Sum).unwrap();
        side.allreduce(&mut second, ReduceOp::Sum).unwrap();

        other.barrier().unwrap();
        assert!(!side.stream().record().unwrap().is_done());
        other.barrier().unwrap();
        drop(gate);
        assert_eq!((first.read().unwrap()[0], second.read().unwrap()[0]), (2, 20));
    });
}

#[test]
fn a_borrowed_call_waits_its_turn() {
    let comm = alone();
    let gate = Gate::on(comm.stream());
    let earlier = flag_on(comm.stream());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            comm.allreduce(&mut [1u8], ReduceOp::Sum).unwrap();
            assert!(earlier.load(SeqCst));
        });
        // Gives a call that does not wait the time to show it.
        (0..1000).for_each(|_| std::thread::yield_now());
        gate.open();
    });
}

#[test]
fn no_rank_leaves_a_barrier_before_all_have_entered() {
    let entered = [const { std::sync::atomic::AtomicUsize::new(0) }; 200];
    std::thread::scope(|scope| {
        for manager in CommContextManager::local(3).unwrap() {
            let entered = &entered;
            scope.spawn(move || {
                let comm = world(&manager);
                for count in entered {
                    count.fetch_add(1, SeqCst);
                    comm.barrier().unwrap();
                    assert_eq!(count.load(SeqCst), 3);
                }
            });
        }
    });
}

#[test]
fn waiting_for_an_event_orders_streams_without_blocking_the_caller() {
    let (first, second) = (stream(), stream());
    assert!(first.record().unwrap().is_done());
    let gate = Gate::on(&first);
    let (before, event) = (flag_on(&first), first.record().unwrap());
    let _later_work_is_not_waited_for = Gate::on(&first);

    second.wait_event(&event).unwrap();
    second.wait_stream(&second).unwrap();
    let after = flag_on(&second);
    (0..1000).for_each(|_| std::thread::yield_now());
    assert!(!event.is_done() && !after.load(SeqCst));
    gate.open();
    second.synchronize().unwrap();
    assert!(event.is_done() && before.load(SeqCst) && after.load(SeqCst));
}

#[test]
fn queued_work_outlives_dropped_and_forgotten_handles() {
    processes(2, |manager| {
        let comm = world(&manager);
        for forget in [false, true] {
            let side = comm.on(&stream());
            let gate = Gate::on(side.stream());
            // Large enough to be unmapped when freed, so that a late access would crash.
            let (mut src, mut dst) =
                (HostBuffer::from(vec![1u32; 9 << 20]), HostBuffer::from(vec![0u32; 9 << 20]));
            side.allreduce(&mut src, ReduceOp::Sum).unwrap();
            side.allreduce_into(&src, &mut dst, ReduceOp::Sum).unwrap();
            let (sender, seen) = mpsc::channel();
            side.stream()
                .launch_with(&mut dst, move |data| sender.send(data[data.len() - 1]).unwrap())
                .unwrap();

            let handles = (src, dst, side.stream().record().unwrap(), side);
            if forget {
                std::mem::forget(handles)
            } else {
                drop(handles)
            }
            gate.open();
            assert_eq!(seen.recv(), Ok(4));
        }
    });
}

#[test]
fn queued_work_outlives_forgotten_slices_and_is_still_waited_for() {
    const HALF: usize = 9 << 19;
    processes(2, |manager| {
        let (comm, compute) = (world(&manager), stream());
        for drops_buffer in [false, true] {
            let (gate, (sender, seen)) = (Gate::on(comm.stream()), mpsc::channel());
            // Large enough to be unmapped when freed, so that a late access would crash.
            let mut buffer = HostBuffer::from(vec![1u32; 2 * HALF]);
            let (front, mut back) = buffer.split_at_mut(HALF).unwrap();
            comm.allreduce_into(&front, &mut back, ReduceOp::Sum).unwrap();
            compute.launch_on(&back, move |data| sender.send(data[HALF - 1]).unwrap()).unwrap();
            #[expect(clippy::forget_non_drop, reason = "safety must never come to rest on a drop")]
            std::mem::forget((front, back));

            let kept = (!drops_buffer).then_some(buffer);
            gate.open();
            if let Some(mut buffer) = kept {
                assert_eq!(std::mem::take(&mut buffer.write().unwrap()[2 * HALF - 1]), 2);
            }
            assert_eq!(seen.recv(), Ok(2));
        }
    });
}

#[test]
fn a_panic_in_the_caller_leaves_queued_work_intact() {
    let (comm, (sender, seen)) = (alone(), mpsc::channel());
    let gate = Gate::on(comm.stream());
    let caller = std::panic::AssertUnwindSafe(|| {
        let mut buffer = HostBuffer::from(vec![5u32; 9 << 20]);
        comm.allreduce(&mut buffer, ReduceOp::Sum).unwrap();
        comm.stream().launch_with(&mut buffer, move |data| sender.send(data[0]).unwrap()).unwrap();
        panic!("the caller gives up");
    });
    assert!(std::panic::catch_unwind(caller).is_err());
    gate.open();
    assert_eq!(seen.recv(), Ok(5));
}

#[test]
fn a_task_that_panics_fails_the_next_sync_and_whatever_waits_for_it() {
    let (first, second) = (stream(), stream());
    let before = first.record().unwrap();
    first.launch(|| panic!("first {}", "trouble")).unwrap();
    first.launch(|| panic!("second trouble")).unwrap();
    let later = flag_on(&first);
    second.wait_stream(&first).unwrap();

    mentions(fails(first.synchronize(), Aborted, &[]), "a task panicked: first trouble");
    mentions(fails(second.synchronize(), Aborted, &[]), "first trouble");
    assert!(later.load(SeqCst));
    before.synchronize().and(first.synchronize()).and(second.synchronize()).unwrap();
}

#[test]
fn a_panic_whose_payload_panics_does_not_end_the_stream() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("again");
        }
    }
    let stream = stream();
    stream.launch(|| std::panic::panic_any(Bomb)).unwrap();
    let later = flag_on(&stream);
    fails(stream.synchronize(), Aborted, &[]);
    assert!(later.load(SeqCst));
}

#[test]
fn a_poisoned_buffer_is_never_taken_for_data() {
    processes(2, |manager| {
        let (comm, compute) = (world(&manager), stream());
        let mut buffer = HostBuffer::from(vec![1u32; 4]);
        let poison = |buffer: &mut HostBuffer<u32>| {
            compute.launch_with(buffer, |_| panic!("half done")).unwrap()
        };

        // On all ranks: the call is skipped, and the context goes on.
        poison(&mut buffer);
        compute.launch_with(&mut buffer, |_| std::process::abort()).unwrap();
        comm.allreduce(&mut buffer, ReduceOp::Sum).unwrap();
        mentions(fails(comm.sync_comm_stream(), Aborted, &[]), "half done");
        fails(buffer.read(), Aborted, &[]);
        comm.allreduce_into(&[3; 4], &mut buffer, ReduceOp::Sum).unwrap();
        assert_eq!(buffer.read().unwrap(), [6; 4]);

        // On one rank: the other is told, and does not wait.
        if comm.rank() == 1 {
            poison(&mut buffer);
        }
        comm.allreduce(&mut buffer, ReduceOp::Sum).unwrap();
        match comm.rank() {
            0 => mentions(
                fails(buffer.into_vec(), Mismatch, &[1]),
                "earlier work on its buffer had failed",
            ),
            _ => mentions(fails(buffer.into_vec(), Aborted, &[]), "half done"),
        }
    });
}

#[test]
fn a_task_that_waits_for_its_own_stream_gets_an_error() {
    let waits: [fn(&CommContext) -> Result<()>; 6] = [
        |comm| comm.sync_comm_stream(),
        |comm| comm.barrier(),
        |comm| comm.stream().record()?.synchronize(),
        |comm| {
            let mut buffer = HostBuffer::from(vec![1u8]);
            comm.allreduce(&mut buffer, ReduceOp::Sum)?;
            buffer.read().map(drop)
        },
        // Through the communicator's order.
        |comm| {
            comm.allreduce(&mut HostBuffer::from(vec![1u8]), ReduceOp::Sum)?;
            comm.on(&stream()).barrier()
        },
        // Through two other streams.
        |comm| {
            let (near, far) = (stream(), stream());
            near.wait_stream(comm.stream())?;
            far.wait_stream(&near)?;
            far.synchronize()
        },
    ];
    let comm = alone();
    for wait in waits {
        let in_task = comm.clone();
        let outcome = in_a_task(comm.stream(), move || wait(&in_task)).recv().unwrap();
        mentions(fails(outcome, InvalidArgument, &[]), "its own stream");
        assert_sums(&comm, 3);
        comm.sync_comm_stream().unwrap();
    }
}

#[test]
fn a_task_may_wait_for_another_stream() {
    let (comm, compute) = (alone(), stream());
    let gate = Gate::on(comm.stream());
    let outcome = in_a_task(&compute, move || comm.barrier());
    gate.open();
    outcome.recv().unwrap().unwrap();
}
