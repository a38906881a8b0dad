//! Bad arguments, and ranks that disagree.

use std::time::Duration;

use leancomm::ErrorKind::{InvalidArgument, Mismatch, Unavailable};
use leancomm::half::bf16;
use leancomm::{
    CommContext, CommContextManager, ContextOptions, HostBuffer, Place, ReduceOp, Result, Stream,
};
use leancomm_tests::{assert_sums, fails, mentions, processes, world};

#[test]
fn a_call_that_all_ranks_refuse_changes_nothing() {
    processes(2, |manager| {
        let comm = world(&manager);
        let (mut data, mut owned) = ([7i32; 3], HostBuffer::from(vec![7i32; 3]));
        for (outcome, reason) in [
            (comm.allreduce(&mut data, ReduceOp::Avg), "floating point"),
            (comm.allreduce(&mut owned, ReduceOp::Avg), "floating point"),
            (
                comm.allreduce_into(&[1, 2], &mut data, ReduceOp::Sum),
                "dst has 3 elements, but needs 2, as src has",
            ),
            (
                comm.allreduce_into(&[1; 4], &mut owned, ReduceOp::Sum),
                "dst has 3 elements, but needs 4",
            ),
            (comm.broadcast(&mut data, 2), "root must be below the size, 2"),
            (comm.broadcast(&mut owned, usize::MAX), "root must be below"),
            (comm.broadcast(&mut [0u8; 0], 1 << 32), "root must be below"),
        ] {
            mentions(fails(outcome, InvalidArgument, &[]), reason);
        }
        assert_eq!((&data[..], owned.read().unwrap()), (&[7; 3][..], &[7; 3][..]));
        comm.sync_comm_stream().unwrap();
        assert_sums(&comm, 10);
    });
}

#[test]
fn a_call_that_one_rank_refuses_makes_the_next_a_mismatch() {
    processes(3, |manager| {
        let comm = world(&manager);
        let mut data = [comm.rank() as u32];
        if comm.rank() == 1 {
            fails(comm.broadcast(&mut data, 3), InvalidArgument, &[]);
        }
        let error = fails(comm.broadcast(&mut data, 0), Mismatch, &[1]);
        mentions(error, "rank 1:     broadcast(root 0, 1 x u32) as operation 2");
        assert_eq!(data, [comm.rank() as u32]);
    });
}

#[test]
fn every_part_of_the_signature_is_checked_before_a_buffer_changes() {
    type Call = fn(&CommContext, &mut [f32]) -> Result<()>;
    let sum: Call = |comm, data| comm.allreduce(data, ReduceOp::Sum);
    let broadcast: Call = |comm, data| comm.broadcast(data, 0);
    let disagreements: [(Call, Call); 8] = [
        (sum, |comm, data| comm.allreduce(data, ReduceOp::Max)),
        (sum, |comm, data| comm.allreduce(bytemuck::cast_slice_mut::<_, u32>(data), ReduceOp::Sum)),
        (sum, |comm, data| comm.allreduce(&mut data[1..], ReduceOp::Sum)),
        (sum, |comm, data| comm.allreduce(&mut data[..0], ReduceOp::Sum)),
        (sum, |comm, _| comm.barrier()),
        (sum, broadcast),
        (broadcast, |comm, data| comm.broadcast(data, 1)),
        (broadcast, |comm, data| comm.broadcast(&mut data[..1], 0)),
    ];
    processes(3, |manager| {
        for (case, (usual, odd)) in disagreements.into_iter().enumerate() {
            for len in [4, 200_000] {
                let (comm, odd_rank) = (world(&manager), case % 3);
                let mut data = vec![comm.rank() as f32 + 1.0; len];
                let call = if comm.rank() == odd_rank { odd } else { usual };
                fails(call(&comm, &mut data), Mismatch, &[odd_rank]);
                assert!(data.iter().all(|&element| element == comm.rank() as f32 + 1.0));

                fails(comm.barrier(), Mismatch, &[odd_rank]);
                fails(comm.sync_comm_stream(), Mismatch, &[odd_rank]);
                manager.remove("world").unwrap();
            }
        }
    });
}

#[test]
fn a_mismatch_says_who_called_what() {
    processes(4, |manager| {
        let comm = manager.create("dp", Place::Cpu).unwrap();
        comm.barrier().unwrap();
        let outcome = match comm.rank() {
            2 => comm.allreduce(&mut [bf16::ONE; 4096], ReduceOp::Sum),
            _ => comm.allreduce(&mut [1f32; 4096], ReduceOp::Sum),
        };
        let error = fails(outcome, Mismatch, &[2]);
        mentions(&error, "context \"dp\", operation 2");
        mentions(
            &error,
            "ranks disagree\n  ranks 0, 1, 3: allreduce(sum, 4096 x f32)\n  rank 2:        allreduce(sum, 4096 x bf16)",
        );
    });
}

#[test]
fn a_queued_mismatch_reaches_the_sync_the_event_and_the_buffer() {
    processes(2, |manager| {
        let comm = world(&manager);
        let mut buffer = HostBuffer::from(vec![1u8; 1 + comm.rank()]);
        comm.allreduce(&mut buffer, ReduceOp::Sum).unwrap();
        let event = comm.stream().record().unwrap();
        fails(comm.sync_comm_stream(), Mismatch, &[1]);
        fails(event.synchronize(), Mismatch, &[1]);
        fails(buffer.read(), Mismatch, &[1]);
        fails(buffer.write(), Mismatch, &[1]);
        assert_eq!(*buffer.write().unwrap(), vec![1; 1 + comm.rank()]);
    });
}

#[test]
fn bad_keys_counts_and_places_are_refused() {
    let manager = CommContextManager::local(1).unwrap().remove(0);
    for key in [String::new(), "k".repeat(257)] {
        mentions(fails(manager.create(&key, Place::Cpu), InvalidArgument, &[]), "1 to 256 bytes");
    }
    let hasty = ContextOptions::new(Place::Cpu).timeout(Duration::ZERO);
    fails(manager.create_with("k", hasty), InvalidArgument, &[]);
    fails(
        manager.create_with("k", ContextOptions::new(Place::Cpu).max_ctas(0)),
        InvalidArgument,
        &[],
    );
    fails(manager.create("k", Place::Cuda(usize::MAX)), Unavailable, &[0]);
    fails(manager.pool().get(Place::Cuda(usize::MAX)), Unavailable, &[]);
    fails(Stream::new(Place::Cuda(usize::MAX)), Unavailable, &[]);
    let patient = ContextOptions::new(Place::Cpu).timeout(Duration::MAX);
    assert_sums(&manager.create_with("k", patient).unwrap(), 3);

    for ranks in [0, 1025, usize::MAX] {
        fails(CommContextManager::local(ranks), InvalidArgument, &[]);
    }
    for place in ["", "gpu", "cuda", "cuda:", "cuda:-1", "cpu:0", "cuda:99999999999999999999"] {
        fails(place.parse::<Place>(), InvalidArgument, &[]);
    }
}
