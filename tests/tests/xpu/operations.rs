//! Results, capabilities, streams and buffers.

use std::ptr::null_mut;

use leancomm::ErrorKind::{Backend, InvalidArgument};
use leancomm::ReduceOp::{Avg, BitOr, Max, Min, Prod, Sum};
use leancomm::half::{bf16, f16};
use leancomm::{
    CommContext, CommContextManager, ContextOptions, DeviceBuffer, Element, Place, RawCudaBuffer,
    RawXpuBuffer, Stream,
};
use leancomm_sys::xpu::Direction;
use leancomm_tests::{Simulator, fails, mentions, suite, world};

use crate::support::*;

fn run_suite(manager: CommContextManager) {
    suite::run(&manager, manager.local_xpu_place().unwrap(), 3, 20_000);
}

/// Two ranks reduce numbers that tell each type and op from all others. Returns the ops that the
/// SDK has for this type.
fn reductions_of<T: Element + PartialEq + std::fmt::Debug>(
    comm: &CommContext,
    of: fn(f32) -> T,
    least: f32,
) -> String {
    let (inputs, mut known) = ([[least, 6.0], [4.0, least]], Vec::new());
    type Combine = fn(f32, f32) -> f32;
    let ops: [(_, Combine); 5] = [
        (Sum, |a, b| a + b),
        (Prod, |a, b| a * b),
        (Min, f32::min),
        (Max, f32::max),
        (Avg, |a, b| (a + b) / 2.0),
    ];
    let own = || DeviceBuffer::from_slice(comm.place(), &inputs[comm.rank()].map(of)).unwrap();
    for (op, combine) in ops {
        let mut buffer = own();
        let expected = match comm.allreduce(&mut buffer, op) {
            Ok(()) => {
                known.push(op.to_string());
                [0, 1].map(|index| combine(inputs[0][index], inputs[1][index]))
            }
            refused => {
                fails(refused, InvalidArgument, &[]);
                inputs[comm.rank()]
            }
        };
        assert_eq!(buffer.to_vec().unwrap(), expected.map(of), "{op}");
    }
    let mut moved = own();
    comm.broadcast(&mut moved, 1).unwrap();
    assert_eq!(moved.to_vec().unwrap(), inputs[1].map(of));
    known.join(" ")
}

everywhere! {
    fn every_operation_gives_its_result(sdk) {
        sdk.whole_job().run(run_suite);
    }

    fn a_reduction_is_right_or_refused_and_every_type_moves(sdk) {
        sdk.job(2).run(|manager| {
            let comm = &cold(&manager, "world");
            let found = [
                reductions_of(comm, f16::from_f32, -2.0),
                reductions_of(comm, bf16::from_f32, -2.0),
                reductions_of(comm, f32::from, -2.0),
                reductions_of(comm, f64::from, -2.0),
                reductions_of(comm, |value| value as i8, -2.0),
                reductions_of(comm, |value| value as u8, 2.0),
                reductions_of(comm, |value| value as i16, -2.0),
                reductions_of(comm, |value| value as i32, -2.0),
                reductions_of(comm, |value| value as u32, 2.0),
                reductions_of(comm, |value| value as i64, -2.0),
                reductions_of(comm, |value| value as u64, 2.0),
            ];
            let (four, five) = ("sum prod min max", "sum prod min max avg");
            match sdk {
                Sdk::Old => assert_eq!(found, [four, "", four, four, "", four, "", four, "", four, ""]),
                Sdk::New => assert_eq!(found, [five, five, five, five, four, four, "", four, four, four, four]),
                Sdk::Real => mentions(&found[2], "sum"),
            }
            let mut narrow = DeviceBuffer::<i16>::zeros(comm.place(), 1).unwrap();
            mentions(comm.allreduce(&mut narrow, Sum).unwrap_err(), "BKCL of one of the context's ranks has no sum of i16");
            mentions(comm.allreduce(&mut filled(comm, 1), BitOr).unwrap_err(), "use the CPU");
            assert_sums(comm);
        });
    }

    fn a_group_may_send_to_one_peer_many_times(sdk) {
        sdk.job(2).run(|manager| {
            let comm = cold(&manager, "world");
            let (own, peer) = (comm.rank(), 1 - comm.rank());
            let counts = [3, 2];
            let sent: Vec<_> = (0..counts[own]).map(|index| filled(&comm, 10 * own as i32 + index)).collect();
            let mut received: Vec<_> = (0..counts[peer]).map(|_| filled(&comm, -1)).collect();
            let group = received.iter_mut().fold(comm.group(), |group, buffer| group.recv(buffer, peer));
            sent.iter().fold(group, |group, buffer| group.send(buffer, peer)).launch().unwrap();
            received.iter().zip(10 * peer as i32..).for_each(|(buffer, value)| assert_filled(buffer, value));
        });
    }

    fn the_applications_own_streams_and_memory_work(sdk) {
        sdk.job(2).run(|manager| {
            let (comm, table, bytes) = (cold(&manager, "world"), table(), 4 * LEN as u64);
            let (mut own_stream, mut pointer, mut data) = (null_mut(), null_mut(), [1i32; LEN]);
            // SAFETY: the handles are used as the SDK declares them, and only after their syncs.
            unsafe {
                assert_eq!((table.set_device)(ordinal_of(comm.place()) as i32), 0);
                assert_eq!([(table.stream_create)(&mut own_stream), (table.allocate)(&mut pointer, bytes)], [0; 2]);
                assert_eq!((table.copy)(pointer, data.as_mut_ptr().cast(), bytes, Direction::Upload), 0);
                let mut buffer = RawXpuBuffer::<i32>::new(comm.place(), pointer as u64, LEN).unwrap();
                for raw in [own_stream, null_mut()] {
                    let stream = Stream::from_raw_xpu(comm.place(), raw).unwrap();
                    assert_eq!(stream.as_raw_xpu().unwrap(), raw);
                    let on_it = comm.on(&stream);
                    on_it.allreduce(&mut buffer, Sum).and_then(|()| on_it.sync_comm_stream()).unwrap();
                }
                assert_eq!((table.copy)(data.as_mut_ptr().cast(), pointer, bytes, Direction::Download), 0);
            }
            assert_eq!(data, [4; LEN]);
        });
    }

    fn the_pool_has_a_workspace_and_a_context_has_no_device_memory(sdk) {
        sdk.job(2).run(|manager| {
            let comm = warm(&manager, "world");
            assert!(comm.footprint().host_bytes() <= 12 << 10 && comm.footprint().device_bytes() == 0);
            let device = manager.pool().get(comm.place()).unwrap();
            let pointer = || device.workspace(4096, device.stream()).unwrap().lend(|pointer| pointer).unwrap();
            assert_eq!(pointer(), pointer());
            assert_eq!(manager.footprint().device_bytes(), 4096);
            // More than one upload of zeros.
            let zeros = DeviceBuffer::<u8>::zeros(comm.place(), (4 << 20) + 3).unwrap();
            assert!(zeros.to_vec().unwrap() == vec![0; zeros.len()]);
        });
    }
}

on_stand_ins! {
    fn so_they_do_across_hosts_and_with_each_call_on_a_thread(sdk) {
        for layout in ["a", "aabb", "abcb"] {
            sdk.on_hosts(layout).run(run_suite);
        }
        sdk.job(3).env("LEANCOMM_NCCL_MODE", "nonblocking").run(run_suite);
    }

    fn a_context_takes_one_stream_one_communicator_and_no_memory(sdk) {
        sdk.job(2).run(|manager| {
            let mut buffer = DeviceBuffer::<f32>::zeros(manager.local_xpu_place().unwrap(), LEN).unwrap();
            let counts = || ["cuStreamCreate", "communicators", "cuMemAlloc_v2"].map(Simulator::count);
            let before = counts();
            for round in 1..=5 {
                let comm = cold(&manager, "world");
                comm.allreduce(&mut buffer, Sum).and(comm.broadcast(&mut buffer, 0)).and(comm.barrier()).unwrap();
                assert_eq!(counts(), [before[0] + round, round, before[2]]);
                manager.remove("world").unwrap();
                assert_eq!(["ncclCommDestroy", "ncclCommAbort"].map(Simulator::count), [round, 0]);
            }
            Simulator::await_count("cuStreamDestroy_v2", 5);
        });
    }

    fn only_a_call_that_may_connect_leaves_the_callers_thread(sdk) {
        sdk.job(2).run(|manager| {
            let comm = cold(&manager, "world");
            let is_inline = |len| {
                let mut buffer = DeviceBuffer::<f32>::zeros(comm.place(), len).unwrap();
                Simulator::calls_in(|| comm.allreduce(&mut buffer, Sum).unwrap()).contains("ncclAllReduce")
            };
            assert_eq!([200, 256, 257, 512, 129].map(is_inline), [false, true, false, true, true]);
        });
    }

    fn work_is_queued_and_ordered_across_streams(sdk) {
        sdk.job(2).run(|manager| {
            let (comm, host) = (warm(&manager, "xpu"), world(&manager));
            let (side, mut buffer) = (comm.on(&stream_on(&comm)), filled(&comm, 1));
            let gate = Gate::on(comm.stream());
            // More than a waiter's backlog, and than the waits that are kept unpruned.
            for call in 0..300 {
                [&comm, &side][call % 2].allreduce(&mut buffer, if call < 4 { Sum } else { Max }).unwrap();
            }
            let event = side.stream().record().unwrap();
            assert!(!event.is_done());
            host.barrier().unwrap();
            drop(gate);
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            runtime.block_on(event.clone().into_future()).unwrap();
            assert!(event.is_done());
            assert_filled(&buffer, 16);
        });
    }

    fn the_callers_device_is_kept(sdk) {
        sdk.job(2).run(|manager| {
            let mut device = 5;
            // SAFETY: there is such a device.
            unsafe { (table().set_device)(device) };
            warm(&manager, "world").sync_comm_stream().unwrap();
            // SAFETY: it writes one integer.
            unsafe { (table().current_device)(&mut device) };
            assert_eq!(device, 5);
        });
    }

    fn what_an_xpu_lacks_is_refused_and_the_context_goes_on(sdk) {
        sdk.job(2).run(|manager| {
            let options = ContextOptions::new(manager.local_xpu_place().unwrap()).concurrent(true);
            let comm = manager.create_with("world", options).unwrap();
            let (place, gpu, mut buffer) = (comm.place(), Place::Cuda(comm.rank()), filled(&comm, 1));
            let (on_gpu, on_other) = (Stream::new(gpu).unwrap(), Stream::new(Place::Xpu(7)).unwrap());
            // SAFETY: each unsafe call is refused.
            let refusals = unsafe {
                [
                    (comm.isend(&buffer, 1 - comm.rank(), 0).map(drop), "use send and recv"),
                    (comm.irecv(&mut buffer, 1 - comm.rank(), 0).map(drop), "with BKCL"),
                    (comm.broadcast(&mut DeviceBuffer::<u8>::zeros(gpu, 1).unwrap(), 0), "but the context is on xpu:"),
                    (comm.stream().wait_stream(&on_gpu), "cannot wait for one on cuda:"),
                    (on_gpu.wait_stream(comm.stream()), "cannot wait for one on xpu:"),
                    (comm.stream().wait_stream(&on_other), "cannot wait for one on xpu:7"),
                    (buffer.lend(&on_gpu, |_| ()), "cannot be lent"),
                    (comm.stream().as_raw_cuda().map(drop), "a CUDA stream cannot be on xpu:"),
                    (on_gpu.as_raw_xpu().map(drop), "an XPUStream cannot be on cuda:"),
                    (Stream::from_raw_xpu(gpu, null_mut()).map(drop), "cannot be on cuda:"),
                    (RawCudaBuffer::<u8>::new(place, 8, 1).map(drop), "cannot be on xpu:"),
                    (RawXpuBuffer::<u8>::new(gpu, 8, 1).map(drop), "cannot be on cuda:"),
                    (RawXpuBuffer::<f32>::new(place, 2, 1).map(drop), "not an address"),
                ]
            };
            for (outcome, reason) in refusals {
                mentions(fails(outcome, InvalidArgument, &[]), reason);
            }
            let error = fails(DeviceBuffer::<u8>::zeros(place, 1 << 40), Backend, &[]);
            mentions(error, if sdk == Sdk::Old { "xpu_malloc failed: out of memory" } else { "xpu_malloc failed: unknown error (code 15)" });
            assert_sums(&comm);
        });
    }
}
