//! Creating contexts, and all that can be missing.

use cudarc::driver::sys;
use leancomm::ErrorKind::{Backend, InvalidArgument, Mismatch, PeerLost, Timeout, Unavailable};
use leancomm::{CommContextManager, ContextOptions, DeviceBuffer, Place, ReduceOp, Stream};
use leancomm_tests::{Job, Simulator, fails, mentions, pid_of, raise, world};
use rustix::process::{Signal, kill_process};

use crate::support::*;

everywhere! {
    fn a_context_has_a_stream_of_high_priority(job) {
        job().run(|manager| {
            let options = ContextOptions::new(manager.local_cuda_place().unwrap()).max_ctas(2);
            let comm = manager.create_with("world", options).unwrap();
            let (_application, mut priority) = (application(&comm), 0);
            // SAFETY: the stream is alive.
            unsafe { sys::cuStreamGetPriority(raw(comm.stream()), &mut priority) }.result().unwrap();
            assert!(priority < 0);
            assert_sums(&comm);
            assert!(comm.footprint().host_bytes() <= 12 << 10 && comm.footprint().device_bytes() == 0);
        });
    }

    fn two_ranks_on_one_gpu_are_both_named(job) {
        job().env("NCCL_HOSTID", "").env("NCCL_MULTI_RANK_GPU_ENABLE", "0").run(|manager| {
            mentions(fails(manager.create("world", Place::Cuda(0)), InvalidArgument, &[0, 1]), "ranks 0, 1 are on the same GPU");
        });
    }

    fn ranks_agree_on_the_kind_of_place(job) {
        job().run(|manager| {
            let place = [Place::Cpu, Place::Cuda(0)][manager.rank()];
            mentions(fails(manager.create("world", place), Mismatch, &[1]), "rank 1: create(cuda)");
        });
    }
}

#[test]
fn a_context_is_lean_and_passes_max_ctas_and_its_key_on() {
    Job::simulated(2).run(|manager| {
        let place = manager.local_cuda_place().unwrap();
        let mut buffer = DeviceBuffer::<u8>::zeros(place, 1 << 20).unwrap();
        let comm = manager.create_with("world", ContextOptions::new(place).max_ctas(3)).unwrap();
        comm.allreduce(&mut buffer, ReduceOp::Sum)
            .and(comm.broadcast(&mut buffer, 0))
            .and(comm.barrier())
            .unwrap();
        let counts = ["maxCTAs", "cuMemAllocAsync", "cuMemAlloc_v2", "cuCtxSynchronize"]
            .map(Simulator::count);
        // The parent and the child each get the limit and the name.
        assert_eq!(counts, [2 * 3, 1, 0, 0]);
        assert_eq!(Simulator::count("commName world"), 2);
        warm(&manager, "a\0b");
        assert_eq!(Simulator::count("commName a\\0b"), 2);
    });
    Job::simulated(1).env("LEANCOMM_NCCL_LIB", "/nowhere").run(|manager| {
        warm(&manager, "world");
        assert_eq!(Simulator::count("ncclCommInitRankConfig"), 0);
    });
}

#[test]
fn ranks_may_share_a_gpu_if_nccl_allows_it() {
    let shared = || Job::simulated(2).env("SIM_GPUS", "1");
    for job in [
        shared().env("NCCL_MULTI_RANK_GPU_ENABLE", "1"),
        shared().env_of(1, "NCCL_HOSTID", "other"),
    ] {
        job.run(|manager| _ = warm(&manager, "world"));
    }
    // But not within one process.
    Job::simulated(1).env("NCCL_MULTI_RANK_GPU_ENABLE", "1").run_bare(|_| {
        std::thread::scope(|scope| {
            for manager in CommContextManager::local(2).unwrap() {
                scope.spawn(move || {
                    fails(manager.create("world", Place::Cuda(0)), InvalidArgument, &[0, 1])
                });
            }
        });
    });
}

#[test]
fn each_rank_finds_its_gpu() {
    // Each sees only its own, under the same ordinal.
    Job::simulated(2).env("SIM_GPUS", "1").env_of(1, "SIM_FIRST_GPU", "1").run(|manager| {
        assert_eq!(warm(&manager, "world").place(), Place::Cuda(0));
    });
    Job::simulated(3).env("SIM_GPUS", "2").run(|manager| match manager.rank() {
        2 => mentions(fails(manager.local_cuda_place(), Unavailable, &[]), "local rank 2"),
        rank => assert_eq!(manager.local_cuda_place().unwrap(), Place::Cuda(rank)),
    });
}

#[test]
fn what_one_rank_lacks_all_learn_at_once_and_the_cpu_still_works() {
    // A file that cannot be loaded hides any real driver.
    let broken = Simulator::default();
    let driver = format!("{}/libcuda.so.1", broken.path());
    std::fs::remove_file(&driver).and_then(|()| std::fs::write(&driver, "")).unwrap();

    for (name, value, texts) in [
        ("LD_LIBRARY_PATH", broken.path(), ["cannot load libcuda.so.1", "install NVIDIA's driver"]),
        ("SIM_GPUS", "0", ["libcuda.so.1 found no GPU", "CUDA_VISIBLE_DEVICES"]),
        ("SIM_GPUS", "1", ["there is no cuda:1", "CUDA_VISIBLE_DEVICES"]),
        (
            "LEANCOMM_NCCL_LIB",
            "/nowhere/libnccl.so.2",
            ["/nowhere/libnccl.so.2", "pip install nvidia-nccl"],
        ),
        ("SIM_NCCL_VERSION", "22605", ["libnccl.so.2", "NCCL 2.26.5, which is too old"]),
    ] {
        Job::simulated(3).env_of(1, name, value).run(|manager| {
            let place = Place::Cuda(manager.rank());
            let error = fails(manager.create("world", place), Unavailable, &[1]);
            texts.into_iter().for_each(|text| mentions(&error, text));
            assert_eq!(Stream::new(place).is_ok(), manager.rank() != 1 || name.contains("NCCL"));
            leancomm_tests::assert_sums(&world(&manager), 5);
        });
    }
}

#[test]
fn a_failed_initialization_fails_all_ranks_and_leaves_no_group_open() {
    Job::simulated(2).env("SIM_FAULT", "id").run(|manager| {
        fails(manager.create("world", Place::Cuda(manager.rank())), Backend, &[0]);
    });
    Job::simulated(3).env_of(2, "SIM_FAULT", "split").run(|manager| {
        fails(manager.create("world", Place::Cuda(manager.rank())), Backend, &[2]);
        assert_eq!(Simulator::count("freed"), Simulator::count("communicators"));
    });
    Job::simulated(3).env_of(1, "SIM_FAULT", "init").run(|manager| {
        let host = world(&manager);
        fails(manager.create("gpu", Place::Cuda(manager.rank())), Backend, &[1]);
        host.barrier().unwrap();
        warm(&manager, "gpu");
    });
}

#[test]
fn creation_has_a_deadline_and_notices_a_death() {
    for (fault, communicators) in [("init-hangs", 1), ("split-hangs", 2)] {
        for layout in ["aa", "aabc"] {
            on_hosts(layout).env_of(1, "SIM_FAULT", fault).run(|manager| {
                let host = world(&manager);
                let error = fails(impatient(&manager, &host), Timeout, &[]);
                mentions(&error, "creating context \"impatient\"");
                mentions(&error, "NCCL, which all ranks have entered");
                assert_eq!(Simulator::count("freed"), communicators);
                host.barrier().unwrap();
            });
        }
        Job::simulated(2).env_of(1, "SIM_FAULT", fault).doomed(1).run_bare(|rank| {
            if rank == 1 {
                std::thread::spawn(move || {
                    Simulator::await_count("communicators", communicators);
                    raise(Signal::KILL);
                });
            }
            fails(
                CommContextManager::from_env().unwrap().create("world", Place::Cuda(rank)),
                PeerLost,
                &[1],
            );
        });
    }
}

#[test]
fn creation_names_a_rank_that_stops_inside_nccl_on_any_host() {
    for (layout, fault, communicators) in
        [("aa", "init-hangs", 1), ("ab", "init-hangs", 1), ("aabcc", "split-hangs", 2)]
    {
        let victim = layout.len() - 1;
        on_hosts(layout).env_of(victim, "SIM_FAULT", fault).run(|manager| {
            let host = world(&manager);
            let pid = pid_of(&host, victim);
            let others = ContextOptions::new(Place::Cpu).ranks(0..victim);
            if host.rank() == victim {
                std::thread::spawn(move || {
                    Simulator::await_count("communicators", communicators);
                    raise(Signal::STOP);
                });
                assert_eq!(impatient(&manager, &host).unwrap_err().kind(), Timeout);
            } else {
                let others = manager.create_with("others", others).unwrap();
                let outcome = impatient(&manager, &host);
                others.barrier().unwrap();
                if host.rank() == 0 {
                    kill_process(pid, Signal::CONT).unwrap();
                }
                fails(outcome, Timeout, &[victim]);
            }
            host.barrier().unwrap();
        });
    }
}
