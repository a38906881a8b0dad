//! Results, arguments and graphs.

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use leancomm::ErrorKind::{Backend, InvalidArgument};
use leancomm::half::{bf16, f16};
use leancomm::{
    CommContext, CommContextManager, DeviceBuffer, Element, HostBuffer, Place, RawCudaBuffer,
    ReduceOp, Stream,
};
use leancomm_tests::{Job, Simulator, fails, mentions, world};

use crate::support::*;

/// Small numbers with exact results, as NCCL promises no order of reduction. Integer types that
/// have a sign get a negative one, which tells them from those that have none.
fn check_type<T: Element + PartialEq + std::fmt::Debug>(
    comm: &CommContext,
    of: fn(f32) -> T,
    least: f32,
    is_float: bool,
) {
    let input = |rank: usize, index: usize| [least, 4.0, 6.0][(index + rank) % 3];
    for len in [0, 1, 1001] {
        let own: Vec<T> = (0..len).map(|index| of(input(comm.rank(), index))).collect();
        type Combine = fn(f32, f32) -> f32;
        let ops: [(_, Combine); 5] = [
            (ReduceOp::Sum, |a, b| a + b),
            (ReduceOp::Prod, |a, b| a * b),
            (ReduceOp::Min, f32::min),
            (ReduceOp::Max, f32::max),
            (ReduceOp::Avg, |a, b| (a + b) / 2.0),
        ];
        for (op, combine) in ops.into_iter().take(if is_float { 5 } else { 4 }) {
            let expected: Vec<T> =
                (0..len).map(|index| of(combine(input(0, index), input(1, index)))).collect();
            let mut src = DeviceBuffer::from_slice(comm.place(), &own).unwrap();
            let mut dst = DeviceBuffer::zeros(comm.place(), len).unwrap();
            comm.allreduce_into(&src, &mut dst, op).unwrap();
            comm.allreduce(&mut src, op).unwrap();
            assert_eq!([src.to_vec().unwrap(), dst.to_vec().unwrap()], [&expected[..]; 2], "{op}");
        }
        for root in 0..2 {
            let mut buffer = DeviceBuffer::from_slice(comm.place(), &own).unwrap();
            comm.broadcast(&mut buffer, root).unwrap();
            assert!(
                buffer
                    .to_vec()
                    .unwrap()
                    .into_iter()
                    .eq((0..len).map(|index| of(input(root, index))))
            );
        }
    }
}

everywhere! {
    fn every_type_and_op_has_its_result(job) {
        job().run(|manager| {
            let comm = &cold(&manager, "world");
            check_type(comm, f16::from_f32, -2.0, true);
            check_type(comm, bf16::from_f32, -2.0, true);
            check_type(comm, f32::from, -2.0, true);
            check_type(comm, f64::from, -2.0, true);
            check_type(comm, |value| value as i8, -2.0, false);
            check_type(comm, |value| value as i32, -2.0, false);
            check_type(comm, |value| value as i64, -2.0, false);
            check_type(comm, |value| value as u8, 2.0, false);
            check_type(comm, |value| value as u32, 2.0, false);
            check_type(comm, |value| value as u64, 2.0, false);

            let mut top_bit = DeviceBuffer::from_slice(comm.place(), &[1u64 << (63 * comm.rank())]).unwrap();
            comm.allreduce(&mut top_bit, ReduceOp::Max).unwrap();
            assert_eq!(top_bit.to_vec().unwrap(), [1 << 63]);
            manager.remove("world").unwrap();
        });
    }

    fn min_and_max_drop_a_nan(job) {
        fn check<T: Element + PartialEq + std::fmt::Debug>(comm: &CommContext, of: fn(f32) -> T) {
            for op in [ReduceOp::Min, ReduceOp::Max] {
                let own = [[f32::NAN, 1.0], [2.0, f32::NAN]][comm.rank()].map(of);
                let mut buffer = DeviceBuffer::from_slice(comm.place(), &own).unwrap();
                comm.allreduce(&mut buffer, op).unwrap();
                assert_eq!(buffer.to_vec().unwrap(), [2.0, 1.0].map(of), "{op}");
            }
        }
        job().run(|manager| {
            let comm = &cold(&manager, "world");
            check(comm, f16::from_f32);
            check(comm, bf16::from_f32);
            check(comm, f32::from);
            check(comm, f64::from);
        });
    }

    fn bad_arguments_are_refused_and_the_context_goes_on(job) {
        job().run(|manager| {
            let (comm, host) = (cold(&manager, "gpu"), world(&manager));
            let (mut buffer, cpu) = (filled(&comm, 7), Stream::new(Place::Cpu).unwrap());
            let mut lease = manager.pool().get(comm.place()).unwrap().workspace(8, comm.stream()).unwrap();
            for (outcome, reason) in [
                (comm.allreduce(&mut [1u32], ReduceOp::Sum), "a buffer is on cpu, but the context is on cuda:"),
                (comm.allreduce_into(&HostBuffer::from(vec![1; LEN]), &mut buffer, ReduceOp::Sum), "a buffer is on cpu"),
                (host.broadcast(&mut buffer, 0), "but the context is on cpu"),
                (comm.on(&cpu).broadcast(&mut buffer, 0), "the stream is on cpu"),
                (host.on(comm.stream()).barrier(), "the stream is on cuda:"),
                (comm.broadcast(&mut buffer, 2), "root must be below"),
                (comm.allreduce_into(&DeviceBuffer::zeros(comm.place(), 1).unwrap(), &mut buffer, ReduceOp::Sum), "needs 1, as src has"),
                (comm.stream().launch(|| ()), "needs a stream on the CPU"),
                (comm.stream().wait_stream(&cpu), "needs a stream on the CPU"),
                (cpu.wait_stream(comm.stream()), "needs a stream on a GPU"),
                (buffer.lend(&cpu, |_| ()), "needs a stream on a GPU"),
                (buffer.copy_from_slice(&[1]), "the slice has 1"),
                (buffer.copy_to_slice(&mut [1]), "the slice has 1"),
                (lease.write::<u8>().map(drop), "use lend"),
                (DeviceBuffer::<u8>::zeros(Place::Cpu, 1).map(drop), "use a HostBuffer"),
                (DeviceBuffer::<u64>::zeros(comm.place(), usize::MAX).map(drop), "1 TiB"),
                // SAFETY: it is refused.
                (unsafe { RawCudaBuffer::<f32>::new(comm.place(), 2, 1) }.map(drop), "not an address"),
            ] {
                mentions(fails(outcome, InvalidArgument, &[]), reason);
            }
            mentions(fails(DeviceBuffer::<u8>::zeros(comm.place(), 1 << 40), Backend, &[]), "allocating 1099511627776 bytes");
            assert_filled(&buffer, 7);
            assert_sums(&comm);
            host.barrier().unwrap();
        });
    }

    fn a_context_of_one_rank_copies(job) {
        job().run_bare(|_| {
            let comm = cold(&CommContextManager::local(1).unwrap()[0], "alone");
            let (mut src, mut dst) = (filled(&comm, 5), filled(&comm, 0));
            comm.allreduce(&mut src, ReduceOp::Prod).and(comm.broadcast(&mut src, 0)).unwrap();
            comm.allreduce_into(&src, &mut dst, ReduceOp::Sum).and(comm.barrier()).unwrap();
            assert_filled(&dst, 5);
        });
    }

    fn operations_can_be_captured_in_a_graph(job) {
        job().run(|manager| {
            let comm = warm(&manager, "world");
            let application = application(&comm);
            // SAFETY: each slice below is used on one stream only.
            unsafe { application.disable_event_tracking() };
            for stream in [application.new_stream().unwrap(), application.per_thread_stream()] {
                let on_stream = comm.on(&stream.clone().into());
                let (mut slice, mut owned) = (stream.clone_htod(&[1u32; LEN]).unwrap(), filled(&comm, 1));
                on_stream.allreduce(&mut slice, ReduceOp::Sum).and(on_stream.sync_comm_stream()).unwrap();

                // The watchdog has an operation to look after throughout the capture.
                let gate = Gate::on(&comm, comm.stream());
                comm.allreduce(&mut owned, ReduceOp::Sum).unwrap();
                stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
                on_stream.allreduce(&mut slice, ReduceOp::Sum).unwrap();
                std::thread::sleep(std::time::Duration::from_millis(200));
                fails(on_stream.allreduce(&mut owned, ReduceOp::Sum), InvalidArgument, &[]);
                fails(on_stream.barrier(), InvalidArgument, &[]);
                mentions(fails(comm.allreduce(&mut slice, ReduceOp::Sum), InvalidArgument, &[]), "own stream is capturing");
                drop(DeviceBuffer::<u8>::zeros(comm.place(), 64).unwrap());
                fails(on_stream.sync_comm_stream(), InvalidArgument, &[]);
                drop(gate);
                let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
                let graph = stream.end_capture(flags).unwrap().unwrap();

                comm.sync_comm_stream().unwrap();
                (0..3).for_each(|_| graph.launch().unwrap());
                assert_eq!(stream.clone_dtoh(&slice).unwrap(), [16; LEN]);
                assert_sums(&comm);
            }
        });
    }

    fn many_queued_operations_are_all_checked_and_run(job) {
        job().run(|manager| {
            let (comm, host) = (warm(&manager, "gpu"), world(&manager));
            let mut buffer = filled(&comm, comm.rank() as u32);
            // Rank 0 runs further ahead than the operation log is long, and is not held up by that.
            if comm.rank() == 1 {
                host.barrier().unwrap();
            }
            (0..120).for_each(|_| comm.allreduce(&mut buffer, ReduceOp::Max).unwrap());
            if comm.rank() == 0 {
                host.barrier().unwrap();
            }
            comm.sync_comm_stream().unwrap();
            assert_filled(&buffer, 1);
        });
    }
}

#[test]
fn more_ranks_work_too_in_processes_or_threads() {
    Job::simulated(5).run(|manager| warm(&manager, "world").barrier().unwrap());
    Job::simulated(1).run_bare(|_| {
        std::thread::scope(|scope| {
            for manager in CommContextManager::local(3).unwrap() {
                scope.spawn(move || {
                    assert_eq!(warm(&manager, "world").place(), Place::Cuda(manager.rank()))
                });
            }
        });
    });
}

/// The list in `docs/gpus.md`.
#[test]
fn a_warm_operation_makes_these_calls_and_no_others() {
    Job::simulated(2).run(|manager| {
        let comm = warm(&manager, "world");
        let (side, mut buffer, application) = (comm.on(&stream_on(&comm)), filled(&comm, 1), application(&comm));
        let mut slice = application.default_stream().clone_htod(&[1u32]).unwrap();
        let gate = Gate::on(&comm, comm.stream());
        (0..8).for_each(|_| comm.allreduce(&mut buffer, ReduceOp::Max).unwrap());
        drop(gate);
        comm.sync_comm_stream().unwrap();

        let start = "cuCtxGetCurrent cuStreamIsCapturing";
        let core = "cuEventRecord ncclAllReduce cuEventRecord";
        let mut on = |comm: &CommContext| Simulator::calls_in(|| comm.allreduce(&mut buffer, ReduceOp::Max).unwrap());
        assert_eq!(on(&comm), format!("{start} {core}"));
        assert_eq!(on(&side), format!("{start} cuStreamWaitEvent {core}"));
        assert_eq!(
            Simulator::calls_in(|| side.allreduce(&mut slice, ReduceOp::Max).unwrap()),
            format!("cuCtxGetCurrent {start} cuStreamIsCapturing cuEventRecord cuStreamWaitEvent {core} cuStreamWaitEvent cuCtxGetCurrent"),
        );
        side.sync_comm_stream().unwrap();
    });
}

#[test]
fn a_group_joins_each_stream_once() {
    Job::simulated(2).run(|manager| {
        let comm = warm(&manager, "world");
        let (application, compute) = (application(&comm), stream_on(&comm));
        // SAFETY: each slice is used on its own stream only.
        unsafe { application.disable_event_tracking() };
        let homes = [(); 2].map(|()| application.new_stream().unwrap());
        let mut slices: Vec<_> =
            (0..20).map(|index| homes[index % 2].clone_htod(&[1u32]).unwrap()).collect();
        let mut buffers: Vec<_> = (0..20).map(|_| filled(&comm, 0)).collect();
        // Neither the first in the group nor the last has the stream's latest work.
        for index in (10..20).chain(0..10) {
            buffers[index].lend(&compute, |pointer| set_bytes(&compute, pointer, 1)).unwrap();
        }

        let group = slices
            .iter_mut()
            .fold(comm.group(), |group, slice| group.allreduce(slice, ReduceOp::Sum));
        let group =
            buffers.iter_mut().fold(group, |group, buffer| group.allreduce(buffer, ReduceOp::Sum));
        let calls = Simulator::calls_in(|| group.launch().unwrap());
        let counts = ["cuStreamIsCapturing", "cuEventRecord", "cuStreamWaitEvent"]
            .map(|name| calls.matches(name).count());
        assert_eq!(counts, [1 + 2, 2 + 2, 1 + 2 * 2]);
        slices.iter().for_each(|slice| assert_eq!(slice.stream().clone_dtoh(slice).unwrap(), [2]));
        buffers.iter().for_each(|buffer| assert_filled(buffer, 2 * of_bytes(1)));
    });
}
