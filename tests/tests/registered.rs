//! `alloc_host`. The suite runs every operation on its memory.

use std::time::Duration;

use leancomm::ErrorKind::{InvalidArgument, Io, Mismatch, PeerLost, Timeout};
use leancomm::{CommContext, ContextOptions, Place, ReduceOp, Result};
use leancomm_tests::{
    Job, assert_sums, fails, mentions, pid_of, processes, raise_soon, sabotage, usage, world,
};
use rustix::process::{Signal, kill_process};

const LEN: usize = 1 << 20;

#[derive(Clone, Copy, Debug)]
enum Call {
    /// The peers write this rank's memory.
    AllreduceOfAll,
    AllreduceOfASlice,
    Allgather,
    Broadcast,
}

const CALLS: [Call; 4] =
    [Call::AllreduceOfAll, Call::AllreduceOfASlice, Call::Allgather, Call::Broadcast];

/// Every success must have the right data.
fn repeat_until_failure(comm: &CommContext, call: Call, data: &mut [u32]) -> Result<()> {
    let (size, block) = (comm.size(), data.len() / comm.size());
    for round in 0.. {
        data.fill((round + comm.rank()) as u32);
        match call {
            Call::AllreduceOfAll => comm.allreduce(data, ReduceOp::Max)?,
            Call::AllreduceOfASlice => comm.allreduce(&mut data[1..], ReduceOp::Max)?,
            Call::Allgather => comm.allgather_in_place(data)?,
            Call::Broadcast => comm.broadcast(data, size - 1)?,
        }
        let source = |index| if matches!(call, Call::Allgather) { index / block } else { size - 1 };
        let is_right = |index: usize| data[index] as usize == round + source(index);
        assert!((1..data.len()).step_by(61).all(is_right), "{call:?}");
    }
    unreachable!()
}

/// The kibibytes of registered memory that exist among this process's own mappings and its peers'.
fn resident_kib() -> usize {
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let resident = |mapping: &str| -> usize {
        let mut words = mapping.split_whitespace().skip_while(|&word| word != "Rss:");
        words.nth(1).unwrap().parse().unwrap()
    };
    maps.split("leancomm-registered").skip(1).map(resident).sum()
}

#[test]
fn a_peer_that_wakes_after_the_others_have_gone_on_neither_alters_nor_believes_their_memory() {
    for (seed, call) in CALLS.into_iter().cycle().take(6).enumerate() {
        processes(3, |manager| {
            let (patient, victim) = (world(&manager), seed % 2);
            let victims_pid = pid_of(&patient, victim);
            let options = ContextOptions::new(Place::Cpu).timeout(Duration::from_secs(2));
            let comm = manager.create_with("dp", options).unwrap();
            let mut buffer = comm.alloc_host::<u32>(3 * LEN).unwrap();
            let data = buffer.write().unwrap();
            if comm.rank() == victim {
                raise_soon(Signal::STOP, seed as u64);
            }
            fails(repeat_until_failure(&comm, call, data), Timeout, &[victim]);

            data.fill(u32::MAX);
            if comm.rank() == 1 - victim {
                patient.send(&[0u8], 2).unwrap();
            } else if comm.rank() == 2 {
                patient.recv(&mut [0u8], 1 - victim).unwrap();
                kill_process(victims_pid, Signal::CONT).unwrap();
            }
            patient.barrier().unwrap();
            assert!(data.iter().all(|&element| element == u32::MAX), "{call:?}");
        });
    }
}

#[test]
fn a_rank_that_is_killed_within_an_operation_is_named() {
    for (seed, call) in CALLS.into_iter().enumerate() {
        Job::of(3).doomed(1).run(|manager| {
            let comm = world(&manager);
            let mut buffer = comm.alloc_host::<u32>(3 * LEN).unwrap();
            comm.barrier().unwrap();
            if comm.rank() == 1 {
                raise_soon(Signal::KILL, seed as u64);
            }
            fails(repeat_until_failure(&comm, call, buffer.write().unwrap()), PeerLost, &[1]);
        });
    }
}

#[test]
fn it_needs_no_staging_and_is_counted_and_given_back() {
    processes(3, |manager| {
        let comm = world(&manager);
        let before = (comm.footprint().host_bytes(), usage::shared_bytes(), usage::descriptors());
        let mut buffer = comm.alloc_host::<u32>(3 * LEN).unwrap();
        assert_eq!(comm.footprint().host_bytes(), before.0 + 12 * LEN);

        let data = buffer.write().unwrap();
        data.fill(1);
        comm.allreduce(data, ReduceOp::Sum).unwrap();
        comm.reduce_scatter_in_place(data, ReduceOp::Sum).unwrap();
        comm.allgather_in_place(data).and(comm.broadcast(data, 1)).unwrap();
        assert!(data.iter().all(|&element| element == 9));
        assert!(resident_kib() >= 12 << 10);

        drop(buffer);
        comm.barrier().unwrap();
        let after = (comm.footprint().host_bytes(), usage::shared_bytes(), usage::descriptors());
        assert_eq!(after, before);
        assert!(resident_kib() < 64);
    });
}

#[test]
fn it_is_plain_memory_to_other_contexts_and_outlives_its_own() {
    processes(2, |manager| {
        let (comm, other) = (world(&manager), manager.create("other", Place::Cpu).unwrap());
        let (mut buffer, _registered) =
            (comm.alloc_host::<u32>(LEN).unwrap(), other.alloc_host::<u32>(LEN).unwrap());
        buffer.write().unwrap().fill(1);
        other.allreduce(&mut buffer, ReduceOp::Sum).and(manager.remove("world")).unwrap();
        drop(comm);
        other.allreduce(&mut buffer, ReduceOp::Sum).unwrap();
        assert!(buffer.into_vec().unwrap() == vec![4; LEN]);
    });
}

#[test]
fn a_size_that_cannot_be_had_is_an_error_on_all_ranks_and_the_context_goes_on() {
    for layout in ["aaa", "aab"] {
        Job::of(3).on(layout).run(|manager| {
            let comm = world(&manager);
            for len in [(1 << 38) + 1, usize::MAX] {
                mentions(fails(comm.alloc_host::<f32>(len), InvalidArgument, &[]), "1 TiB");
            }
            mentions(fails(comm.alloc_device::<f32>(1), InvalidArgument, &[]), "use alloc_host");
            mentions(fails(comm.alloc_host::<f32>(1 << 38), Io, &[0]), "MiB are available");
            assert!(comm.alloc_host::<f32>(0).unwrap().is_empty());
            assert_sums(&comm, LEN);

            if comm.rank() == 1 {
                sabotage::exhaust_shared_memory();
            }
            mentions(fails(comm.alloc_host::<f32>(LEN), Io, &[1]), "on rank 1");
            assert_sums(&comm, 3);
            assert_eq!(resident_kib(), 0);
        });
    }
}

#[test]
fn ranks_that_ask_for_different_lengths_get_a_mismatch() {
    processes(3, |manager| {
        let comm = world(&manager);
        let error = fails(comm.alloc_host::<f32>(5 + comm.rank() / 2), Mismatch, &[2]);
        mentions(error, "rank 2:     alloc_host(6 x f32)");
    });
}
