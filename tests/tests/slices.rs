//! Slices of host buffers: their order, their failures, and the calls that work in place.

use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::mpsc::channel;

use leancomm::ErrorKind::{Aborted, InvalidArgument, Mismatch};
use leancomm::{HostBuffer, Place, ReduceOp, Stream};
use leancomm_tests::{Gate, Job, LAYOUTS, assert_sums, fails, mentions, processes, world};

fn streams<const N: usize>() -> [Stream; N] {
    std::array::from_fn(|_| Stream::new(Place::Cpu).unwrap())
}

#[test]
fn work_on_slices_waits_only_where_they_overlap_and_one_writes() {
    processes(1, |_| {
        let [held, free, after_writer, after_reader] = streams();
        let (mut buffer, gate) = (HostBuffer::from(vec![1u32; 6]), Gate::on(&held));
        let (sender, seen) = channel();
        held.launch_on(&mut buffer.slice_mut(..2).unwrap(), |data| data.fill(2)).unwrap();
        held.launch_on(&buffer.slice(4..).unwrap(), move |data| sender.send(data[1]).unwrap())
            .unwrap();

        // It touches the held writer's range without overlapping it, and shares the held reader's.
        let (mut front, back) = buffer.split_at_mut(4).unwrap();
        let buffers = (&mut front.slice_mut(2..).unwrap(), &back);
        free.launch_on(buffers, |(middle, back)| middle.fill(back[0] + 2)).unwrap();
        assert_eq!(buffer.slice(2..).unwrap().read().unwrap(), [3, 3, 1, 1]);

        for (stream, range) in [(&after_writer, 1..3), (&after_reader, 5..6)] {
            let scale = |data: &mut [u32]| data.iter_mut().for_each(|value| *value *= 10);
            stream.launch_on(&mut buffer.slice_mut(range).unwrap(), scale).unwrap();
        }
        // Gives work that does not wait the time to show it.
        (0..1000).for_each(|_| std::thread::yield_now());
        buffer.slice_mut(3..4).unwrap().write().unwrap()[0] = 4;
        gate.open();
        assert_eq!((buffer.read().unwrap(), seen.recv()), (&[2, 20, 30, 4, 1, 10][..], Ok(1)));
    });
}

#[test]
fn a_slice_can_be_read_while_it_is_sent_and_another_is_reduced() {
    processes(2, |manager| {
        let comm = world(&manager);
        let mut buffer = HostBuffer::from(vec![comm.rank() as u32 + 1; 4]);
        let gate = Gate::on(comm.stream());
        let (mut front, mut back) = buffer.split_at_mut(2).unwrap();
        comm.allreduce(&mut back, ReduceOp::Sum).unwrap();
        if comm.rank() == 0 {
            comm.send(&front, 1).unwrap();
            assert_eq!(front.read().unwrap(), [1; 2]);
            gate.open();
            // Writing does wait for the send.
            front.write().unwrap().fill(9);
        } else {
            assert_eq!(front.read().unwrap(), [2; 2]);
            comm.recv(&mut front, 0).unwrap();
            gate.open();
        }
        assert_eq!(buffer.into_vec().unwrap(), [[9, 9, 3, 3], [1, 1, 3, 3]][comm.rank()]);
    });
}

#[test]
fn a_failed_task_poisons_only_the_ranges_that_it_writes() {
    let ([stream], mut buffer) = (streams(), HostBuffer::from(vec![1u32; 8]));
    let (mut front, back) = buffer.split_at_mut(6).unwrap();
    stream.launch_on((&mut front.slice_mut(2..5).unwrap(), &back), |_| panic!("torn")).unwrap();
    let poisoned = |buffer: &HostBuffer<u32>| -> Vec<usize> {
        (0..8).filter(|&index| buffer.slice(index..=index).unwrap().read().is_err()).collect()
    };
    assert_eq!(poisoned(&buffer), [2, 3, 4]);
    mentions(fails(buffer.read(), Aborted, &[]), "torn");

    // A task that reads one of them is skipped, which poisons its own target.
    let (front, mut back) = buffer.split_at_mut(7).unwrap();
    stream.launch_on((&front.slice(4..).unwrap(), &mut back), |_| std::process::abort()).unwrap();
    assert_eq!(poisoned(&buffer), [2, 3, 4, 7]);

    let mut middle = buffer.slice_mut(3..4).unwrap();
    fails(middle.write(), Aborted, &[]);
    assert_eq!(middle.write().unwrap(), [1]);
    assert_eq!(poisoned(&buffer), [2, 4, 7]);
}

#[test]
fn a_failed_call_poisons_its_slice_until_another_overwrites_it() {
    processes(2, |manager| {
        let (comm, other) = (world(&manager), manager.create("other", Place::Cpu).unwrap());
        let mut buffer = HostBuffer::from(vec![1u32; 4]);
        comm.allreduce(&mut buffer.slice_mut(..=comm.rank()).unwrap(), ReduceOp::Sum).unwrap();
        other.allreduce(&mut buffer.slice_mut(2..).unwrap(), ReduceOp::Sum).unwrap();
        let (mut front, back) = buffer.split_at_mut(2).unwrap();
        fails(front.read(), Mismatch, &[1]);
        other.allreduce_into(&back, &mut front, ReduceOp::Sum).unwrap();
        assert_eq!(buffer.read().unwrap(), [4, 4, 2, 2]);
    });
}

#[test]
fn a_task_gets_several_buffers_in_their_shape_after_their_earlier_work() {
    let [held, compute] = streams();
    let (mut scale, mut flat) = (HostBuffer::from(vec![0u8]), HostBuffer::from(vec![0u64; 5]));
    let (offsets, gate) = (HostBuffer::from(vec![1i16, 2, 3]), Gate::on(&held));
    held.launch_with(&mut scale, |scale| scale[0] = 10).unwrap();

    let (mut first, rest) = flat.split_at_mut(1).unwrap();
    let (mut second, mut third) = rest.into_split_at(2).unwrap();
    let buffers = (&scale, vec![&mut third, &mut first, &mut second], &offsets);
    let queued = compute.launch_on(buffers, |(scale, shards, offsets)| {
        for (shard, &offset) in shards.into_iter().zip(offsets) {
            shard.fill(u64::from(scale[0]) + offset as u64);
        }
    });
    queued.unwrap();
    gate.open();
    assert_eq!(flat.read().unwrap(), [12, 13, 13, 11, 11]);
}

#[test]
fn ranges_outside_the_buffer_or_the_slice_are_refused() {
    let mut buffer = HostBuffer::from(vec![0u32, 1, 2, 3]);
    for (range, text) in [
        ((Unbounded, Excluded(5)), "0..5 does not lie within 4 elements"),
        ((Included(5), Unbounded), "5..4"),
        ((Included(3), Excluded(2)), "3..2"),
        ((Included(4), Included(4)), "4..5"),
        // Its end in bytes wraps around to 4.
        ((Unbounded, Included(1 << 62)), "0..4611686018427387905"),
        ((Unbounded, Included(usize::MAX)), "0..18446744073709551616"),
        ((Excluded(usize::MAX), Unbounded), "18446744073709551616..4"),
    ] {
        mentions(fails(buffer.slice(range), InvalidArgument, &[]), text);
        mentions(fails(buffer.slice_mut(range), InvalidArgument, &[]), text);
    }
    fails(buffer.split_at_mut(5), InvalidArgument, &[]);

    let mut middle = buffer.slice_mut(1..3).unwrap();
    mentions(fails(middle.slice(..3), InvalidArgument, &[]), "within 2 elements");
    fails(middle.slice_mut(1..3), InvalidArgument, &[]);
    fails(middle.split_at_mut(3), InvalidArgument, &[]);
    assert_eq!(middle.slice(1..).unwrap().slice(..1).unwrap().read().unwrap(), [2]);
    fails(middle.into_split_at(usize::MAX), InvalidArgument, &[]);
    assert_eq!(buffer.read().unwrap(), [0, 1, 2, 3]);
}

#[test]
fn an_empty_slice_takes_part_in_calls_but_waits_for_nothing_and_poisons_nothing() {
    processes(2, |manager| {
        let (comm, [held, free]) = (world(&manager), streams());
        let (mut buffer, gate) = (HostBuffer::from(vec![1u32; 4]), Gate::on(&held));
        held.launch_with(&mut buffer, |data| data.fill(2)).unwrap();
        for at in [0, 2, 4] {
            let mut empty = buffer.slice_mut(at..at).unwrap();
            comm.allgather_in_place(&mut empty).and(comm.sync_comm_stream()).unwrap();
            free.launch_on(&mut empty, |data| panic!("{} elements", data.len())).unwrap();
            mentions(fails(free.synchronize(), Aborted, &[]), "0 elements");
            assert!(empty.is_empty() && empty.write().unwrap().is_empty());
        }
        gate.open();
        assert_eq!(buffer.read().unwrap(), [2; 4]);
    });
}

#[test]
fn a_length_that_the_ranks_do_not_divide_is_refused_in_place() {
    processes(3, |manager| {
        let (comm, own) = (world(&manager), manager.rank() as u32 + 1);
        let (mut data, mut owned) = ([own; 4], HostBuffer::from(vec![own; 6]));
        for outcome in [
            comm.allgather_in_place(&mut data),
            comm.reduce_scatter_in_place(&mut data, ReduceOp::Sum),
            comm.allgather_in_place(&mut owned.slice_mut(2..).unwrap()),
            comm.group()
                .allgather_in_place(&mut owned)
                .reduce_scatter_in_place(&mut data, ReduceOp::Sum)
                .launch(),
        ] {
            let error = fails(outcome, InvalidArgument, &[]);
            mentions(error, "buf has 4 elements, which 3 ranks cannot share evenly");
        }
        assert_eq!((data, owned.read().unwrap()), ([own; 4], &[own; 6][..]));
        assert_sums(&comm, 3);
    });
}

#[test]
fn a_group_works_in_place_on_slices_of_one_buffer() {
    for layout in LAYOUTS {
        Job::of(4).on(layout).run(|manager| {
            let (comm, own) = (world(&manager), manager.rank());
            for block in [1, 20_000] {
                let mut flat = HostBuffer::from(vec![own + 1; 8 * block + 2]);
                let inner = flat.slice_mut(1..=8 * block).unwrap();
                let (mut weights, mut gradients) = inner.into_split_at(4 * block).unwrap();
                let gate = Gate::on(comm.stream());
                let group = comm.group().allgather_in_place(&mut weights);
                group.reduce_scatter_in_place(&mut gradients, ReduceOp::Sum).launch().unwrap();
                gate.open();

                let reduced = (0..4).map(|rank| if rank == own { 10 } else { own + 1 });
                let blocks = (1..=4).chain(reduced).flat_map(|value| vec![value; block]);
                let expected = [own + 1].into_iter().chain(blocks).chain([own + 1]);
                assert!(flat.into_vec().unwrap().into_iter().eq(expected));
            }
        });
    }
}
