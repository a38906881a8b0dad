//! Memory and descriptors that run out in the middle of a job.

use leancomm::ErrorKind::Io;
use leancomm::{HostBuffer, Place, ReduceOp};
use leancomm_tests::{Job, assert_sums, fails, mentions, processes, sabotage, world};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

fn with_limit<T>(resource: Resource, limit: u64, action: impl FnOnce() -> T) -> T {
    let before = getrlimit(resource);
    setrlimit(resource, Rlimit { current: Some(limit), ..before }).unwrap();
    let outcome = action();
    setrlimit(resource, before).unwrap();
    outcome
}

#[test]
fn without_shared_memory_collectives_go_on_and_the_rest_says_why() {
    processes(2, |manager| {
        let (comm, other) = (world(&manager), manager.create("other", Place::Cpu).unwrap());
        sabotage::exhaust_shared_memory();
        assert_sums(&comm, 100_000);
        mentions(
            fails(manager.create("more", Place::Cpu), Io, &[]),
            "could not allocate shared memory",
        );
        let error = match comm.rank() {
            0 => fails(other.send(&[1u8], 1), Io, &[]),
            _ => fails(other.recv(&mut [0u8], 0), Io, &[0]),
        };
        mentions(error, "free some memory");
        assert_sums(&comm, 3);
    });
}

#[test]
fn without_address_space_a_stream_and_a_workspace_say_why() {
    processes(2, |manager| {
        let (comm, device) = (world(&manager), manager.pool().get(Place::Cpu).unwrap());
        let (mut buffer, mut large) = (HostBuffer::from(vec![1u8]), vec![1u8; 1 << 20]);
        let (queued, leased, borrowed) = with_limit(Resource::As, 1 << 20, || {
            (
                comm.allreduce(&mut buffer, ReduceOp::Sum),
                device.workspace(1 << 30, device.stream()),
                comm.allreduce(&mut large, ReduceOp::Sum),
            )
        });
        mentions(fails(queued, Io, &[]), "could not start a stream's thread");
        mentions(fails(leased, Io, &[]), "raise `ulimit -v`");
        assert!(borrowed.is_ok() && large.iter().all(|&sum| sum == 2));
        comm.allreduce(&mut buffer, ReduceOp::Sum).unwrap();
        assert_eq!(buffer.read().unwrap(), [2]);
    });
}

#[test]
fn without_descriptors_a_connection_says_why_and_its_peer_hears_of_it() {
    Job::of(3).on("abc").run(|manager| {
        // Only rank 0 has connections so far.
        let comm = world(&manager);
        if comm.rank() == 1 {
            let error = with_limit(Resource::Nofile, 0, || fails(comm.send(&[1u8], 2), Io, &[]));
            mentions(error, "raise `ulimit -n`");
        } else if comm.rank() == 0 {
            mentions(
                fails(comm.recv(&mut [0u8], 1), Io, &[1]),
                "on rank 1: could not connect to rank 2",
            );
        }
    });
}
