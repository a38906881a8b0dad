//! `alloc_device`. The suite runs every operation on its memory.

use leancomm::ErrorKind::{Aborted, Backend, InvalidArgument, Mismatch, Timeout};
use leancomm::{CommContext, CommContextManager, DeviceBuffer, ReduceOp::Sum};
use leancomm_tests::{Job, Simulator, fails, mentions, world};

use crate::support::*;

/// `LEN` times `value`.
fn window(comm: &CommContext, value: u32) -> DeviceBuffer<u32> {
    let mut buffer = comm.alloc_device(LEN).unwrap();
    buffer.copy_from_slice(&[value; LEN]).unwrap();
    buffer
}

everywhere! {
    fn ranks_drop_their_windows_in_any_order_and_the_rest_still_line_up(job) {
        job().run(|manager| {
            let comm = warm(&manager, "world");
            let (mut own, mut kept) = (fastrand::Rng::with_seed(comm.rank() as u64), Vec::new());
            for round in 1..30 {
                let mut buffer = comm.alloc_device::<u32>(LEN * (1 + round % 4)).unwrap();
                let mut slice = buffer.slice_mut(LEN * (round % 4)..).unwrap();
                slice.copy_from_slice(&[round as u32; LEN]).and(comm.allreduce(&mut slice, Sum)).unwrap();
                assert_eq!(slice.to_vec().unwrap(), [2 * round as u32; LEN]);
                comm.allreduce(&mut buffer, Sum).unwrap();
                kept.push(buffer);
                kept.retain(|_| own.bool());
            }
        });
    }

    fn ranks_whose_buffers_lie_elsewhere_get_a_mismatch(job) {
        job().run(|manager| {
            for case in 0..6 {
                let comm = warm(&manager, "world");
                let mut buffers = [window(&comm, 1), window(&comm, 1), filled(&comm, 1)];
                let (index, start) = if comm.rank() == 0 { (0, 0) } else { [(0, 4), (1, 0), (2, 0)][case % 3] };
                let (mut slice, mut more) = (buffers[index].slice_mut(start..start + 16).unwrap(), filled(&comm, 1));
                let issued = match case {
                    0..3 => comm.allreduce(&mut slice, Sum),
                    _ => comm.group().allreduce(&mut more, Sum).allreduce(&mut slice, Sum).launch(),
                };
                mentions(fails(issued.and_then(|()| comm.sync_comm_stream()), Mismatch, &[1]), "the same part of the same alloc_device buffer");
                manager.remove("world").unwrap();
            }
        });
    }

    fn a_window_is_plain_memory_to_other_contexts_and_outlives_its_own(job) {
        job().run(|manager| {
            let (comm, other) = (warm(&manager, "world"), warm(&manager, "other"));
            let (mut registered, mut plain) = (window(&comm, 1), filled(&comm, 1));
            let buffer = if comm.rank() == 0 { &mut registered } else { &mut plain };
            other.allreduce(buffer, Sum).and(manager.remove("world")).and(other.allreduce(buffer, Sum)).unwrap();
            assert_filled(buffer, 4);
        });
    }
}

#[test]
fn only_an_nccl_whose_kernels_heed_an_abort_gets_windows() {
    for (name, value, kernels) in [
        ("SIM_NCCL_VERSION", "22907", 3),
        ("SIM_NCCL_VERSION", "22906", 0),
        ("SIM_NO_WINDOWS", "1", 0),
    ] {
        Job::simulated(2).env(name, value).run(|manager| {
            let comm = warm(&manager, "world");
            let mut buffer = window(&comm, 1);
            comm.allreduce(&mut buffer, Sum).unwrap();
            comm.reduce_scatter_in_place(&mut buffer, Sum).unwrap();
            comm.allgather_in_place(&mut buffer).unwrap();
            assert_filled(&buffer, 4);
            assert_eq!(Simulator::count("symmetric kernels"), kernels);
        });
    }
}

#[test]
fn a_window_is_counted_until_all_ranks_have_dropped_it_and_allocate_again() {
    Job::simulated(2).run(|manager| {
        let comm = warm(&manager, "world");
        let counted = |windows: usize, frees| {
            assert_eq!(comm.footprint().device_bytes(), windows * 4 * LEN);
            assert_eq!(Simulator::count("ncclMemFree"), frees);
        };
        let first = (comm.rank() == 0).then_some(window(&comm, 1));
        let second = window(&comm, 1);
        counted(2, 0);
        drop((first, second));
        let _third = window(&comm, 1);
        counted(1, 2);
    });
}

#[test]
fn a_window_is_deregistered_and_freed_only_after_the_work_on_it() {
    for has_context in [true, false] {
        Job::simulated(2).run(|manager| {
            let comm = warm(&manager, "world");
            let (_application, stream) = (application(&comm), stream_on(&comm));
            let mut buffer = window(&comm, 1);
            buffer.lend(&stream, |pointer| set_bytes(&stream, pointer, 7)).unwrap();
            if has_context {
                drop(buffer);
                window(&comm, 1);
            } else {
                manager.remove("world").unwrap();
                drop(buffer);
            }
            assert_eq!(Simulator::count("ncclMemFree"), 1);
        });
    }
}

#[test]
fn a_window_that_a_late_peer_may_write_stays_unusable() {
    Job::simulated(2).run(|manager| {
        let host = world(&manager);
        let comm = impatient(&manager, &host).unwrap();
        assert_sums(&comm);
        let (mut used, unused) = (window(&comm, 1), window(&comm, 1));
        let gate = (comm.rank() == 1).then(|| Gate::on(&comm, comm.stream()));
        comm.allreduce(&mut used, Sum).unwrap();
        if comm.rank() == 0 {
            // It begins before the failure.
            fails(used.copy_from_slice(&[5; LEN]), Timeout, &[1]);
            let alone = cold(&CommContextManager::local(1).unwrap()[0], "alone");
            fails(alone.allreduce_into(&unused, &mut used, Sum), Timeout, &[1]);
            assert_filled(&unused, 1);
        }
        host.barrier().unwrap();
        drop(gate);
    });
}

#[test]
fn another_contexts_failure_only_poisons_a_windows_contents() {
    Job::simulated(2).run(|manager| {
        let (host, comm, other) = (world(&manager), warm(&manager, "gpu"), warm(&manager, "other"));
        let mut buffer = window(&comm, 1);
        if comm.rank() == 0 {
            other.allreduce(&mut buffer, Sum).unwrap();
            other.abort();
            fails(buffer.to_vec(), Aborted, &[0]);
            buffer.copy_from_slice(&[5; LEN]).unwrap();
            assert_filled(&buffer, 5);
        }
        host.barrier().unwrap();
    });
}

#[test]
fn memory_that_starts_where_a_window_ends_is_not_in_it() {
    Job::simulated(2).run(|manager| {
        let comm = warm(&manager, "world");
        let (early, first) = (filled(&comm, 1), window(&comm, 1));
        let (mut next, mut late) = (window(&comm, 0), filled(&comm, 1));
        comm.allreduce_into(&early, &mut late, Sum).unwrap();
        comm.allreduce(&mut [early, late][comm.rank()], Sum).unwrap();
        let own = first.slice(comm.rank() * LEN..).unwrap();
        comm.allgatherv(&own, &mut next, &[LEN, 0]).unwrap();
        assert_filled(&next, 1);
    });
}

#[test]
fn a_refused_allocation_is_refused_on_all_ranks_and_the_context_goes_on() {
    Job::simulated(2).env_of(1, "SIM_FAULT", "no-room").run(|manager| {
        let comm = warm(&manager, "world");
        mentions(fails(comm.alloc_device::<u32>(LEN), Backend, &[1]), "allocating 1024 bytes");
        mentions(fails(comm.alloc_device::<u32>(1 << 39), InvalidArgument, &[]), "1 TiB");
        mentions(fails(comm.alloc_host::<u32>(1), InvalidArgument, &[]), "use alloc_device");
        assert!(comm.alloc_device::<u32>(0).unwrap().is_empty());
        assert_eq!(comm.footprint().device_bytes(), 0);
        assert_sums(&comm);
        fails(comm.alloc_device::<u32>(1 + comm.rank()), Mismatch, &[1]);
    });
}

#[test]
fn a_registration_that_fails_or_hangs_ends_on_all_ranks() {
    for mode in MODES {
        for fault in ["register", "register-hangs"] {
            Job::simulated(2).env(MODE, mode).env_of(1, "SIM_FAULT", fault).run(|manager| {
                let host = world(&manager);
                let error =
                    impatient(&manager, &host).unwrap().alloc_device::<u32>(LEN).unwrap_err();
                assert_eq!(
                    error.kind(),
                    if fault == "register" { Backend } else { Timeout },
                    "{error}"
                );
                mentions(&error, "alloc_device");
                host.barrier().unwrap();
            });
        }
    }
}
