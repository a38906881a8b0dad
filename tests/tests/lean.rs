//! What contexts and calls cost, counted by the kernel and the allocator.

use leancomm::{HostBuffer, Place, ReduceOp, Stream};
use leancomm_tests::{Job, assert_sums, processes, usage, world};

#[global_allocator]
static ALLOCATOR: usage::Counting = usage::Counting;

#[test]
fn a_call_on_borrowed_memory_allocates_nothing() {
    processes(3, |manager| {
        let comm = world(&manager);
        let handles = [comm.on(&Stream::new(Place::Cpu).unwrap()), comm];
        let (src, mut dst) = (vec![1f32; 1 << 20], vec![1f32; 1 << 20]);

        let pass_on = |comm: &leancomm::CommContext, data: &mut [f32]| match comm.rank() {
            0 => comm.send(data, 1).unwrap(),
            1 => comm.recv(data, 0).unwrap(),
            _ => {}
        };
        // The first message between two ranks sets their byte stream up.
        pass_on(&handles[0], &mut []);

        let before = usage::allocations();
        for (round, len) in [0, 2, 296, 297, 5000, 1 << 20].into_iter().enumerate() {
            if round % 3 == manager.rank() {
                // The others then go through sleeping too.
                std::thread::sleep(std::time::Duration::from_millis(30));
            }
            for comm in &handles {
                comm.allreduce(&mut dst[..len], ReduceOp::Avg).unwrap();
                comm.allreduce_into(&src[..len], &mut dst[..len], ReduceOp::Sum).unwrap();
                comm.broadcast(&mut dst[..len], round % 3).unwrap();
                let (block, counts) = (len / 3, [len / 3; 3]);
                comm.reduce(&mut dst[..len], ReduceOp::Sum, round % 3).unwrap();
                comm.allgatherv(&src[..block], &mut dst[..3 * block], &counts).unwrap();
                comm.reduce_scatter(&src[..3 * block], &mut dst[..block], ReduceOp::Sum).unwrap();
                comm.allgather_in_place(&mut dst[..3 * block]).unwrap();
                comm.reduce_scatter_in_place(&mut dst[..3 * block], ReduceOp::Sum).unwrap();
                comm.alltoallv(&src[..3 * block], &counts, &mut dst[..3 * block], &counts).unwrap();
                comm.gather(&src[..block], &mut dst[..3 * block], round % 3).unwrap();
                comm.scatter(&src[..3 * block], &mut dst[..block], round % 3).unwrap();
                pass_on(comm, &mut dst[..len]);
                comm.barrier().and(comm.sync_comm_stream()).unwrap();
            }
        }
        assert_eq!(usage::allocations(), before);
    });
}

#[test]
fn a_further_context_costs_at_most_8_kib_and_no_thread_or_descriptor() {
    const CONTEXTS: usize = 100;
    processes(4, |manager| {
        let mut data = vec![1u8; 4 << 20];
        world(&manager).allreduce(&mut data, ReduceOp::Max).unwrap();
        let (threads, descriptors) = (usage::threads(), usage::descriptors());
        let bytes =
            || (usage::shared_bytes() + usage::heap_bytes(), manager.footprint().host_bytes());
        let before = bytes();

        for key in 0..CONTEXTS {
            let comm = manager.create(&key.to_string(), Place::Cpu).unwrap();
            comm.allreduce(&mut data, ReduceOp::Max)
                .and(comm.broadcast(&mut data, key % 4))
                .unwrap();
            assert!(
                comm.footprint().host_bytes() <= 8 << 10 && comm.footprint().device_bytes() == 0
            );
        }
        let after = bytes();
        let (measured, reported) =
            ((after.0 - before.0) / CONTEXTS, (after.1 - before.1) / CONTEXTS);
        assert!(
            measured <= 8 << 10 && measured.abs_diff(reported) < 400,
            "{measured} against {reported}"
        );
        assert_eq!((usage::threads(), usage::descriptors()), (threads, descriptors));
    });
}

#[test]
fn creating_and_removing_contexts_leaks_nothing() {
    processes(2, |manager| {
        let comm = world(&manager);
        let churn = |rounds: usize| {
            for round in 0..rounds {
                let keys: Vec<_> =
                    (0..50).map(|index| format!("{rounds} {round} {index}")).collect();
                keys.iter()
                    .for_each(|key| assert_sums(&manager.create(key, Place::Cpu).unwrap(), 200));
                keys.iter().for_each(|key| manager.remove(key).unwrap());
            }
            comm.barrier().unwrap();
            (
                manager.footprint(),
                usage::shared_bytes(),
                usage::heap_bytes(),
                usage::descriptors().len(),
            )
        };
        let (before, after) = (churn(1), churn(200));
        assert_eq!((after.0, after.3), (before.0, before.3));
        // The lists of slots keep their capacity, and a peer's last poll can touch a freed page.
        assert!(
            after.1 <= before.1 + (32 << 10) && after.2 <= before.2 + (8 << 10),
            "{before:?} to {after:?}"
        );
    });
}

#[test]
fn staging_stays_within_its_cap() {
    for (setting, cap) in [("", 4 << 20), ("100K", 100 << 10)] {
        Job::of(2).env("LEANCOMM_STAGING_BYTES", setting).run(|manager| {
            let contexts: Vec<_> =
                (0..12).map(|key| manager.create(&key.to_string(), Place::Cpu).unwrap()).collect();
            let before = (usage::shared_bytes(), manager.footprint().host_bytes());
            let mut buffers: Vec<_> =
                contexts.iter().map(|_| HostBuffer::from(vec![1u8; 8 << 20])).collect();
            for (comm, buffer) in contexts.iter().zip(&mut buffers) {
                comm.allreduce(buffer, ReduceOp::Sum).unwrap();
            }
            assert!(
                buffers.iter().all(|buffer| buffer.read().unwrap().iter().all(|&sum| sum == 2))
            );
            let staged =
                (usage::shared_bytes() - before.0, manager.footprint().host_bytes() - before.1);
            assert!(staged.0 == staged.1 && (1..=cap).contains(&staged.0), "{staged:?}");
        });
    }
}

#[test]
fn a_stream_has_a_thread_from_its_first_task_until_it_is_dropped() {
    processes(1, |_| {
        let (before, stream) = (usage::threads(), Stream::new(Place::Cpu).unwrap());
        stream.wait_stream(&Stream::new(Place::Cpu).unwrap()).and(stream.synchronize()).unwrap();
        assert_eq!(usage::threads(), before);
        stream.launch(|| ()).and(stream.synchronize()).unwrap();
        assert_eq!(usage::threads(), before + 1);
        drop(stream);
        while usage::threads() > before {
            std::thread::yield_now();
        }
    });
}
