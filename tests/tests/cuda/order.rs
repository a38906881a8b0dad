//! The promises about order and safety. The simulator fails a test at any unordered access.

use cudarc::driver::{CudaContext, DevicePtr, sys};
use leancomm::{ContextOptions, DeviceBuffer, Place, RawCudaBuffer, ReduceOp::Sum, Stream};
use leancomm_tests::{Job, Simulator, world};

use crate::support::*;

everywhere! {
    fn random_programs_give_the_results_of_running_in_issue_order(job) {
        job().run(|manager| {
            let contexts = ["a", "b"].map(|key| warm(&manager, key));
            let application = application(&contexts[0]);
            let streams = [
                stream_on(&contexts[0]),
                contexts[0].stream().clone(),
                application.new_stream().unwrap().into(),
                application.default_stream().into(),
                application.per_thread_stream().into(),
            ];
            let mut buffers: Vec<_> = (0..4).map(|_| DeviceBuffer::<u32>::zeros(contexts[0].place(), LEN).unwrap()).collect();
            let (mut model, rank) = ([[0u32; 2]; 4], manager.rank());
            let sum = |[a, b]: [u32; 2]| [a.wrapping_add(b); 2];
            // All ranks run one program, but each picks its own streams.
            let (mut program, mut own) = (fastrand::Rng::with_seed(7), fastrand::Rng::with_seed(rank as u64));

            for _ in 0..500 {
                let stream = &streams[own.usize(..streams.len())];
                let (comm, a, byte) = (contexts[program.usize(..2)].on(stream), program.usize(..4), program.u8(..200));
                let b = (a + program.usize(1..4)) % 4;
                let [first, second] = buffers.get_disjoint_mut([a, b]).unwrap();
                match program.u8(..24) {
                    0..6 => {
                        first.lend(stream, |pointer| set_bytes(stream, pointer, byte + rank as u8)).unwrap();
                        model[a] = [byte, byte + 1].map(of_bytes);
                    }
                    6..11 => {
                        comm.allreduce(first, Sum).unwrap();
                        model[a] = sum(model[a]);
                    }
                    11..16 => {
                        comm.allreduce_into(first, second, Sum).unwrap();
                        model[b] = sum(model[a]);
                    }
                    16..20 => {
                        comm.broadcast(first, b % 2).unwrap();
                        model[a] = [model[a][b % 2]; 2];
                    }
                    20 => {
                        first.copy_from_slice(&[byte.into(); LEN]).unwrap();
                        model[a] = [byte.into(); 2];
                    }
                    21 => {
                        *first = DeviceBuffer::zeros(comm.place(), LEN).unwrap();
                        model[a] = [0; 2];
                    }
                    _ => assert_filled(first, model[a][rank]),
                }
            }
            buffers.iter().zip(model).for_each(|(buffer, expected)| assert_filled(buffer, expected[rank]));
            ["a", "b"].into_iter().for_each(|key| manager.remove(key).unwrap());
        });
    }

    fn a_slice_is_joined_with_its_own_stream_whatever_cudarc_tracks(job) {
        job().run(|manager| {
            let comm = warm(&manager, "world");
            // The operation's stream comes from another `CudaContext` object than the slices.
            let sides = [comm.clone(), comm.on(&application(&comm).new_stream().unwrap().into())];
            for tracking in [true, false] {
                let application = application(&comm);
                if !tracking {
                    // SAFETY: each slice below is used on its own stream only.
                    unsafe { application.disable_event_tracking() };
                }
                let per_thread = comm.on(&application.per_thread_stream().into());
                for home in [application.default_stream(), application.per_thread_stream(), application.new_stream().unwrap()] {
                    for comm in sides.iter().chain([&per_thread]) {
                        let src = home.clone_htod(&[1u32; LEN]).unwrap();
                        let mut dst = home.alloc_zeros::<u32>(2 * LEN).unwrap();
                        comm.allreduce_into(&src.slice(..), &mut dst.slice_mut(LEN..), Sum).unwrap();
                        drop(src);
                        comm.allreduce(&mut dst, Sum).unwrap();
                        assert_eq!(home.clone_dtoh(&dst).unwrap(), [[0; LEN], [4; LEN]].concat());
                        comm.broadcast(&mut dst, 0).unwrap();
                    }
                }
            }
            manager.remove("world").unwrap();
        });
    }

    fn work_that_cudarc_tracks_on_other_streams_is_in_order_too(job) {
        job().run(|manager| {
            let comm = warm(&manager, "world");
            let application = application(&comm);
            let [home, writer, reader] = [(); 3].map(|()| application.new_stream().unwrap());
            let mut slice = home.alloc_zeros::<u32>(LEN).unwrap();
            writer.memcpy_htod(&[2; LEN], &mut slice).unwrap();
            comm.allreduce(&mut slice, Sum).unwrap();
            assert_eq!(reader.clone_dtoh(&slice).unwrap(), [4; LEN]);
            comm.sync_comm_stream().unwrap();
        });
    }

    fn queued_work_outlives_dropped_and_forgotten_buffers(job) {
        for job in [job(), job().env("SIM_NO_POOLS", "1")] {
            job.run(|manager| {
                let comm = warm(&manager, "world");
                let home = application(&comm).new_stream().unwrap();
                let mut result = filled(&comm, 0);
                let taken_over = || DeviceBuffer::try_from(home.clone_htod(&[1u32; LEN]).unwrap()).unwrap();
                for forget in [false, true] {
                    for make in [&taken_over as &dyn Fn() -> _, &|| filled(&comm, 1)] {
                        let (mut buffer, side) = (make(), comm.on(&stream_on(&comm)));
                        side.allreduce(&mut buffer, Sum).and(side.allreduce_into(&buffer, &mut result, Sum)).unwrap();
                        if forget { std::mem::forget((buffer, side)) } else { drop((buffer, side)) }
                        assert_filled(&result, 4);
                    }
                }

                let mut buffer = filled(&comm, 1);
                let stream = stream_on(&comm);
                let lend = || buffer.lend(&stream, |pointer| {
                    set_bytes(&stream, pointer, 1);
                    panic!("after queueing")
                });
                assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(lend)).is_err());
                assert_filled(&buffer, of_bytes(1));
            });
        }
    }

    fn raw_memory_is_ordered_by_streams_events_and_syncs_alone(job) {
        job().run(|manager| {
            let comm = warm(&manager, "world");
            let home = application(&comm).default_stream();
            let slice = home.alloc_zeros::<u32>(LEN).unwrap();
            let pointer = slice.device_ptr(&home).0;
            // SAFETY: the slice and the legacy stream outlive their uses, which are ordered below.
            let (mut buffer, legacy) = unsafe {
                (RawCudaBuffer::<u32>::new(comm.place(), pointer, LEN).unwrap(), Stream::from_raw_cuda(comm.place(), std::ptr::null_mut()).unwrap())
            };
            let waits: [&dyn Fn() -> leancomm::Result<()>; 4] = [
                &|| legacy.wait_stream(comm.stream()),
                &|| comm.sync_comm_stream(),
                &|| comm.stream().record()?.synchronize(),
                &|| comm.barrier(),
            ];
            for (byte, wait) in (1..).zip(waits) {
                set_bytes(&legacy, pointer, byte);
                comm.stream().wait_stream(&legacy).unwrap();
                comm.allreduce(&mut buffer, Sum).and_then(|()| wait()).unwrap();
                assert_eq!(home.clone_dtoh(&slice).unwrap(), [2 * of_bytes(byte); LEN]);
            }
        });
    }

    fn calls_only_queue_and_a_sync_waits_for_its_own_stream_only(job) {
        job().run(|manager| {
            let (comm, host) = (warm(&manager, "gpu"), world(&manager));
            let (side, mut buffer) = (comm.on(&stream_on(&comm)), filled(&comm, 1));
            let gate = Gate::on(&comm, comm.stream());
            side.allreduce(&mut buffer, Sum).and(side.sync_comm_stream()).unwrap();

            comm.allreduce(&mut buffer, Sum).unwrap();
            let event = comm.stream().record().unwrap();
            side.sync_comm_stream().and(host.barrier()).unwrap();
            assert!(!event.is_done());
            drop(gate);
            event.synchronize().unwrap();
            assert!(event.is_done());
            assert_filled(&buffer, 4);
        });
    }

    fn a_barrier_waits_for_the_work_before_it_on_every_rank(job) {
        job().run(|manager| {
            let (comm, host) = (warm(&manager, "gpu"), world(&manager));
            let gate = (comm.rank() == 1).then(|| Gate::on(&comm, comm.stream()));
            std::thread::scope(|scope| {
                let barrier = scope.spawn(|| comm.barrier().unwrap());
                // Gives a barrier that does not wait the time to show it.
                std::thread::sleep(std::time::Duration::from_millis(100));
                assert!(!barrier.is_finished());
                host.barrier().unwrap();
                drop(gate);
            });
        });
    }

    fn the_workspace_is_reused_in_stream_order(job) {
        job().run(|manager| {
            let comm = warm(&manager, "world");
            let compute: Stream = application(&comm).new_stream().unwrap().into();
            let device = manager.pool().adopt(&compute).unwrap();
            assert_eq!((device.workspace_bytes(), manager.footprint().device_bytes()), (0, 0));
            let lease = |stream: &Stream| {
                let mut lease = device.workspace(4 * LEN, stream).unwrap();
                lease.lend(|pointer| (pointer, set_bytes(stream, pointer, 1)).0).unwrap()
            };
            let first = lease(device.stream());
            let gate = Gate::on(&comm, &compute);
            assert_eq!(lease(&compute), first);
            // While it is busy, another stream gets another block. Afterwards it may have this one.
            assert_ne!(lease(comm.stream()), first);
            drop(gate);
            compute.synchronize().and(comm.sync_comm_stream()).unwrap();
            lease(&stream_on(&comm));
            assert_eq!(manager.footprint().device_bytes(), 2 * 4 * LEN);
        });
    }

    fn threads_with_their_own_default_streams_share_a_context(job) {
        job().run(|manager| {
            let comm = warm(&manager, "world");
            let comm = comm.on(&application(&comm).per_thread_stream().into());
            let mut buffer = filled(&comm, 1);
            for _ in 0..4 {
                std::thread::scope(|scope| _ = scope.spawn(|| comm.allreduce(&mut buffer, Sum).unwrap()));
            }
            assert_filled(&buffer, 16);
        });
    }
}

#[test]
fn contexts_on_one_gpu_are_issued_to_one_at_a_time() {
    for is_concurrent in [false, true] {
        Job::simulated(2).run(|manager| {
            let options =
                ContextOptions::new(manager.local_cuda_place().unwrap()).concurrent(is_concurrent);
            let [first, second] =
                ["first", "second"].map(|key| manager.create_with(key, options.clone()).unwrap());
            if manager.rank() == 1 {
                // Keeps rank 0's first call connecting while its second thread arrives.
                std::thread::sleep(std::time::Duration::from_millis(100));
                return [first, second].iter().for_each(assert_sums);
            }
            std::thread::scope(|scope| {
                scope.spawn(|| assert_sums(&first));
                Simulator::await_count("ncclAllReduce", 1);
                assert_sums(&second);
            });
        });
    }
}

#[test]
fn threads_may_share_a_context() {
    Job::simulated(2).run(|manager| {
        let comm = warm(&manager, "world");
        std::thread::scope(|scope| {
            for _ in 0..3 {
                let side = comm.on(&stream_on(&comm));
                scope.spawn(move || (0..30).for_each(|_| assert_sums(&side)));
            }
        });
    });
}

#[test]
fn the_callers_current_device_is_the_same_after_every_call() {
    for other in [None, Some(7)] {
        Job::simulated(2).run(|manager| {
            let Place::Cuda(ordinal) = manager.local_cuda_place().unwrap() else { unreachable!() };
            let home = CudaContext::new(ordinal).unwrap().new_stream().unwrap();
            let (mut slice, spare) =
                (home.alloc_zeros::<u32>(LEN).unwrap(), home.alloc_zeros::<u32>(LEN).unwrap());
            let stream = home.context().new_stream().unwrap();
            let expected = other
                .map_or(std::ptr::null_mut(), |other| CudaContext::new(other).unwrap().cu_ctx());
            // SAFETY: it is a primary context, or none.
            unsafe { sys::cuCtxSetCurrent(expected) }.result().unwrap();

            let comm = warm(&manager, "world").on(&stream.into());
            let mut taken_over = DeviceBuffer::try_from(spare).unwrap();
            comm.allreduce_into(&slice, &mut taken_over, Sum)
                .and(comm.allreduce(&mut slice, Sum))
                .unwrap();
            taken_over
                .lend(comm.stream(), |_| assert_eq!(current_context(), home.context().cu_ctx()))
                .unwrap();
            assert_eq!(current_context(), expected);
            comm.barrier().and(comm.sync_comm_stream()).and(manager.remove("world")).unwrap();
            let event = comm.stream().record().unwrap();
            assert!(event.synchronize().is_ok() && event.is_done());
            drop((comm, taken_over, event, manager));
            assert_eq!(current_context(), expected);
        });
    }
}
