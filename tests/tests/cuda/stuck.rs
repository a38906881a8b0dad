//! Failures while the application has the driver locked, and callers that the abort does not free.

use cudarc::driver::result::{free_sync, malloc_sync, module};
use leancomm::ErrorKind::{Aborted, PeerLost, Timeout};
use leancomm::{CommContext, ReduceOp::Sum, Stream};
use leancomm_tests::{Job, Simulator, fails, mentions, raise, world};
use rustix::process::Signal;

use crate::support::*;

const PTX: &str = concat!(include_str!("../../../comm/examples/cuda.ptx"), "\0");

/// Prepares a free, a module load or a copy to pageable memory, behind the context's stream. Each can
/// wait for the GPU, and keep all other threads out of the driver meanwhile.
pub fn blocking_call(comm: &CommContext, way: usize) -> impl FnOnce() + use<> {
    let (application, stream) = (application(comm), raw(comm.stream()));
    // SAFETY: the memory is used only below.
    let pointer = unsafe { malloc_sync(4) }.unwrap();
    // SAFETY: the memory has four bytes, the text is PTX, and the caller keeps the stream alive.
    move || unsafe {
        application.bind_to_thread().unwrap();
        match way {
            0 => free_sync(pointer).unwrap(),
            1 => _ = module::load_data(PTX.as_ptr().cast()).unwrap(),
            _ => cudarc::driver::result::memcpy_dtoh_async(&mut [0u32], pointer, stream).unwrap(),
        }
    }
}

everywhere! {
    fn a_death_is_acted_on_during_a_free_a_module_load_and_a_copy(job) {
        for way in 0..3 {
            job().env("SIM_DRIVER_LOCK", "1").doomed(1).run(|manager| {
                let (comm, host) = (warm(&manager, "gpu"), world(&manager));
                let (mut buffer, call) = (filled(&comm, 1), blocking_call(&comm, way));
                if comm.rank() == 1 {
                    host.barrier().unwrap();
                    // Gives the peer the time to get stuck.
                    std::thread::sleep(std::time::Duration::from_millis(100));
                    raise(Signal::KILL);
                }
                comm.allreduce(&mut buffer, Sum).and(host.barrier()).unwrap();
                call();
                fails(comm.sync_comm_stream(), PeerLost, &[1]);
            });
        }
    }
}

#[test]
fn a_deadline_runs_out_while_the_driver_is_blocked() {
    // The peer never calls, or its kernel stalls with all calls checked.
    for (way, stalls) in [(0, false), (1, true), (2, true)] {
        let job = Job::simulated(2).env("SIM_DRIVER_LOCK", "1").env_of(1, "SIM_FAULT", "stall");
        job.env_of(1, "LEANCOMM_TIMEOUT", "100").env_of(0, "LEANCOMM_TIMEOUT", "3").run(
            |manager| {
                let patient = leancomm::ContextOptions::new(leancomm::Place::Cpu);
                let patient = patient.timeout(std::time::Duration::from_secs(100));
                let host = manager.create_with("host", patient).unwrap();
                let comm = warm(&manager, "gpu");
                let (mut buffer, call) = (filled(&comm, 1), blocking_call(&comm, way));
                if comm.rank() == 1 {
                    if stalls {
                        comm.allreduce(&mut buffer, Sum).unwrap();
                    }
                    return host.barrier().unwrap();
                }
                // The stream reaches the operation only when the driver can no longer say so.
                let (gate, locks) =
                    (Gate::on(&comm, comm.stream()), Simulator::count("driver locked"));
                comm.allreduce(&mut buffer, Sum).unwrap();
                std::thread::spawn(move || {
                    Simulator::await_count("driver locked", locks + 1);
                    drop(gate);
                });
                call();
                let error =
                    fails(comm.sync_comm_stream(), Timeout, if stalls { &[0] } else { &[1] });
                mentions(
                    error,
                    if stalls { "blocks the driver there" } else { "to make this call" },
                );
                host.barrier().unwrap();
            },
        );
    }
}

/// Rank 0 has its operations queued and the driver locked before the first of them can end.
fn lock_the_driver(
    comm: &CommContext,
    operations: usize,
    host: CommContext,
    compute: Option<&Stream>,
) {
    let (mut buffer, call) = (filled(comm, 3), blocking_call(comm, 0));
    let (gate, locks) =
        (compute.map(|compute| Gate::on(comm, compute)), Simulator::count("driver locked"));
    (0..operations).for_each(|_| comm.allreduce(&mut buffer, Sum).unwrap());
    std::thread::spawn(move || {
        Simulator::await_count("driver locked", locks + 1);
        host.barrier().unwrap();
        // Compute that outlasts the deadline.
        if gate.is_some() {
            std::thread::sleep(std::time::Duration::from_secs(4));
        }
    });
    call();
}

#[test]
fn a_blocked_driver_hides_no_rank_that_fails_a_later_operation() {
    for dies in [true, false] {
        let job = Job::simulated(2).env("SIM_DRIVER_LOCK", "1");
        if dies { job.doomed(1) } else { job }.run(|manager| {
            let host = world(&manager);
            let comm =
                if dies { cold(&manager, "gpu") } else { impatient(&manager, &host).unwrap() };
            assert_sums(&comm);
            if comm.rank() == 0 {
                lock_the_driver(&comm, 2, host.clone(), None);
                fails(comm.sync_comm_stream(), if dies { PeerLost } else { Timeout }, &[1]);
            } else {
                host.barrier().unwrap();
                assert_sums(&comm);
                if dies {
                    raise(Signal::KILL);
                }
            }
            assert_eq!(host.barrier().is_err(), dies);
        });
    }
}

#[test]
fn a_blocked_driver_is_no_timeout_once_the_peers_have_finished() {
    Job::simulated(2).env("SIM_DRIVER_LOCK", "1").run(|manager| {
        let host = world(&manager);
        let comm = impatient(&manager, &host).unwrap();
        assert_sums(&comm);
        if comm.rank() == 0 {
            let compute = stream_on(&comm);
            lock_the_driver(&comm, 1, host.clone(), Some(&compute));
            comm.sync_comm_stream().unwrap();
        } else {
            host.barrier().unwrap();
            assert_sums(&comm);
        }
        host.barrier().unwrap();
    });
}

#[test]
fn abort_and_drop_do_not_wait_for_a_blocked_driver() {
    for drops in [false, true] {
        Job::simulated(2).env("SIM_DRIVER_LOCK", "1").run(|manager| {
            let host = world(&leancomm::CommContextManager::from_env().unwrap());
            let comm = warm(&manager, "gpu");
            if comm.rank() == 0 {
                let (mut buffer, call) = (filled(&comm, 1), blocking_call(&comm, 0));
                let (_stream, locks) = (comm.stream().clone(), Simulator::count("driver locked"));
                comm.allreduce(&mut buffer, Sum).unwrap();
                std::thread::spawn(move || {
                    Simulator::await_count("driver locked", locks + 1);
                    if drops { drop((comm, manager)) } else { comm.abort() }
                });
                call();
                fails(buffer.to_vec(), Aborted, if drops { &[] } else { &[0] });
            }
            host.barrier().unwrap();
        });
    }
}

/// Rank 0 is held up inside NCCL, where the abort does not reach it, when rank 1 dies.
fn stay_inside(job: Job, afterwards: impl FnOnce() + Send) -> String {
    let outputs = job.doomed(1).run(|manager| {
        let (comm, host) = (warm(&manager, "gpu"), world(&manager));
        let mut slice = application(&comm).new_stream().unwrap().clone_htod(&[1u32]).unwrap();
        host.barrier().unwrap();
        if comm.rank() == 1 {
            raise(Signal::KILL);
        }
        Simulator::hold("launch", true);
        std::thread::scope(|scope| {
            scope.spawn(afterwards);
            // A blocking call has launched after all, and so may succeed.
            let issued = comm.allreduce(&mut slice, Sum);
            assert_eq!(Simulator::count("kernels"), 2, "the call has returned before the launch");
            drop(slice);
            fails(issued.and_then(|()| comm.sync_comm_stream()), PeerLost, &[1]);
        });
    });
    outputs.into_iter().next().unwrap_or_default()
}

fn warns_and_keeps_borrowed_memory(mode: &str) {
    let output = stay_inside(Job::simulated(2).env(MODE, mode), || {
        await_own_output("still inside NCCL");
        // Gives a call that does not wait the time to show it.
        std::thread::sleep(std::time::Duration::from_millis(100));
        Simulator::hold("launch", false);
    });
    mentions(&output, "warning: a call is still inside NCCL 5s after the abort");
    mentions(&output, "context \"gpu\", operation 2, allreduce(sum, 1 x u32): rank 1 exited");
}

#[test]
fn a_blocking_call_that_stays_inside_nccl_is_reported() {
    warns_and_keeps_borrowed_memory("blocking");
}

#[test]
fn a_nonblocking_call_on_borrowed_memory_waits_for_a_late_launch() {
    warns_and_keeps_borrowed_memory("nonblocking");
}

#[test]
fn a_setting_ends_the_process_of_such_a_call() {
    let job = Job::simulated(2).env("LEANCOMM_EXIT_IF_STUCK", "1").exiting(0, 124);
    let output = stay_inside(job, || ());
    mentions(&output, "so LEANCOMM_EXIT_IF_STUCK ends the process: context \"gpu\"");
}
