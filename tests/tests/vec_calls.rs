//! The collectives whose lengths only the senders know: threads, limits and mistakes.

use leancomm::ErrorKind::{InvalidArgument, Io, Mismatch};
use leancomm::{CommContext, Result};
use leancomm_tests::{Job, assert_sums, fails, mentions, processes, world};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Runs `body` in eight threads, which take 50 of the numbers below 400 each.
fn in_threads<T: Send>(body: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let body = &body;
        let threads: [_; 8] = std::array::from_fn(|thread| {
            scope.spawn(move || (50 * thread..50 * thread + 50).map(body).collect::<Vec<_>>())
        });
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn threads_on_one_context_get_every_block_whole_and_once() {
    let block = |number: usize| vec![number; number];
    let assert_all_came = |mut blocks: Vec<Vec<usize>>| {
        blocks.sort();
        assert!(blocks.into_iter().eq((0..400).map(block)));
    };
    for layout in ["aa", "ab"] {
        Job::of(2).on(layout).run(|manager| {
            let (comm, peer) = (world(&manager), 1 - manager.rank());
            assert_all_came(in_threads(|number| {
                let mut data = block(number);
                comm.broadcast_vec(&mut data, 1).map(|()| data).unwrap()
            }));
            assert_all_came(in_threads(|number| {
                let mut blocks = comm.allgather_vec(&block(number)).unwrap();
                assert_eq!(blocks[comm.rank()], block(number));
                blocks.remove(peer)
            }));
            assert_all_came(in_threads(|number| {
                let mut counts = [0; 2];
                counts[peer] = number;
                let (data, counts) = comm.alltoall_vec(&block(number), &counts).unwrap();
                assert_eq!((counts[peer], counts[comm.rank()]), (data.len(), 0));
                data
            }));
        });
    }
}

/// Zeros that take only address space.
#[allow(unsafe_code)]
fn untouched(len: usize) -> &'static [u64] {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: the mapping is new, readable, and never unmapped.
    unsafe {
        let start = libc::mmap(std::ptr::null_mut(), 8 * len, libc::PROT_READ, flags, -1, 0);
        assert_ne!(start, libc::MAP_FAILED);
        std::slice::from_raw_parts(start.cast(), len)
    }
}

#[test]
fn a_result_past_the_limit_or_without_memory_fails_on_all_ranks_and_the_context_goes_on() {
    const LIMIT: usize = (16 << 30) / 8;
    for layout in ["aa", "ab"] {
        Job::of(2).on(layout).run(|manager| {
            let (comm, own, zeros) = (world(&manager), manager.rank(), untouched(LIMIT + 1));
            let mut data = if own == 0 { vec![0u8; 256 << 20] } else { vec![7; 3] };
            assert_sums(&comm, 3);
            let before = getrlimit(Resource::As);
            if own == 1 {
                setrlimit(Resource::As, Rlimit { current: Some(1 << 20), ..before }).unwrap();
            }
            // Only rank 1 receives.
            let to_rank_1 = |len| comm.alltoall_vec(&zeros[..len], &[0, len]).map(drop);
            for outcome in [
                to_rank_1([LIMIT, 1][own]),
                comm.allgather_vec(&zeros[..[LIMIT, 1][own]]).map(drop),
            ] {
                mentions(fails(outcome, InvalidArgument, &[0]), "past the limit of 16 GiB");
            }
            for outcome in [
                to_rank_1([LIMIT - 1, 1][own]),
                comm.allgather_vec(&data).map(drop),
                comm.broadcast_vec(&mut data, 0),
            ] {
                mentions(fails(outcome, Io, &[1]), "rank 1 could not allocate the result");
            }
            setrlimit(Resource::As, before).unwrap();
            assert!(if own == 0 { data.len() == 256 << 20 } else { data == [7; 3] });
            assert_eq!(comm.allgather_vec(&[own]).unwrap(), [[0], [1]]);
            comm.check().and(comm.sync_comm_stream()).and(comm.barrier()).unwrap();
        });
    }
}

#[test]
fn bad_roots_and_counts_are_refused() {
    processes(2, |manager| {
        let (comm, mut data) = (world(&manager), vec![7u8; 3]);
        for (outcome, reason) in [
            (comm.broadcast_vec(&mut data, 2), "root must be below the size, 2"),
            (comm.alltoall_vec(&data, &[3]).map(drop), "counts has 1 entries"),
            (comm.alltoall_vec(&data, &[1, 1]).map(drop), "src has 3 elements, but needs 2"),
            (comm.alltoall_vec(&data, &[usize::MAX, 4]).map(drop), "needs 18446744073709551619"),
        ] {
            mentions(fails(outcome, InvalidArgument, &[]), reason);
        }
        assert_eq!(comm.allgather_vec(&data).unwrap(), [[7; 3]; 2]);
    });
}

#[test]
fn another_type_root_or_call_is_a_mismatch_that_changes_nothing() {
    type Call = fn(&CommContext) -> Result<()>;
    let odd_calls: [(Call, &str); 4] = [
        (|comm| comm.broadcast_vec(&mut vec![1f32], 0), "broadcast_vec(root 0, f32)"),
        (|comm| comm.broadcast_vec(&mut vec![1u32], 1), "broadcast_vec(root 1, u32)"),
        (|comm| comm.allgather_vec(&[1u32]).map(drop), "allgather_vec(u32)"),
        // The same bytes as the exchange of the length.
        (|comm| comm.broadcast(&mut [1u64], 0), "broadcast(root 0, 1 x u64)"),
    ];
    processes(3, |manager| {
        for (odd, text) in odd_calls {
            let (comm, own) = (world(&manager), manager.rank());
            let mut data = vec![7u32; own + 1];
            let outcome = if own == 1 { odd(&comm) } else { comm.broadcast_vec(&mut data, 0) };
            let error = fails(outcome, Mismatch, &[1]);
            mentions(&error, "ranks 0, 2: broadcast_vec(root 0, u32)");
            mentions(&error, text);
            assert_eq!(data, vec![7; own + 1]);
            manager.remove("world").unwrap();
        }
    });
}
