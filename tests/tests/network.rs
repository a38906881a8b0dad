//! Start-up over TCP, admission, and the program's own exchange, all on loopback.

use std::convert::Infallible;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Barrier, Mutex};

use leancomm::ErrorKind::{InvalidArgument, Io, Mismatch, Timeout, Unavailable};
use leancomm::{CommContextManager, ReduceOp};
use leancomm_tests::{Job, assert_sums, fails, mentions, usage, world};

/// An address of loopback's that no other run of the tests has. Each test has its own port there.
fn master(port: u16) -> SocketAddr {
    let is_rank = std::env::var_os("RANK").is_some();
    let process =
        if is_rank { rustix::process::getppid().unwrap() } else { rustix::process::getpid() };
    let [_, a, b, c] = process.as_raw_nonzero().get().to_be_bytes();
    ([127, a + 1, b, c], port).into()
}

/// Ranks that each are on a host of their own, and meet at rank 0's port.
fn through_master(ranks: usize, port: u16) -> Job {
    let job = Job::of(ranks)
        .on(&"badc"[..ranks])
        .env("LOCAL_WORLD_SIZE", "1")
        .env("LEANCOMM_SECRET", "sesame");
    job.env("MASTER_ADDR", &master(port).ip().to_string()).env("MASTER_PORT", &port.to_string())
}

fn connect_once_there(address: SocketAddr) -> TcpStream {
    std::iter::repeat_with(|| TcpStream::connect(address)).flatten().next().unwrap()
}

/// Connects as strangers do. Returns the silent connections, which are more than a listener keeps.
fn pester(address: SocketAddr) -> Vec<TcpStream> {
    let forged_hello = [&b"leancomm\x02\0\0\0"[..], &[1, 0, 0, 0], &[0; 52]].concat();
    for junk in
        [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0xff; 100_000], b"leancomm\x63\0\0\0", &forged_hello]
    {
        let mut stranger = connect_once_there(address);
        let _ = stranger.write_all(junk);
        // It is dropped, having been told nothing but the challenge and a refusal.
        let mut told = Vec::new();
        let _ = stranger.read_to_end(&mut told);
        assert!(told.len() <= 36 + 33 && told.iter().skip(36).all(|&byte| byte == 0));
    }
    (0..200).map(|_| connect_once_there(address)).collect()
}

#[test]
fn strangers_at_either_port_are_dropped_and_hold_nothing_up() {
    // A listener waits longer than this for a silent connection.
    through_master(3, 21_000).env("LEANCOMM_TIMEOUT", "8").run_bare(|rank| {
        let _silent = (rank == 1).then(|| pester(master(21_000)));
        let manager = CommContextManager::from_env().unwrap();
        let _silent = pester(manager.describe().rsplit(' ').next().unwrap().parse().unwrap());
        assert_sums(&world(&manager), 100_000);
        assert!(TcpStream::connect(master(21_000)).is_err(), "rank 0's port has stayed open");
    });
}

#[test]
fn a_rank_with_another_secret_is_told_so_and_is_not_let_in() {
    through_master(3, 21_010)
        .env_of(2, "LEANCOMM_SECRET", "barley")
        .env_of(0, "LEANCOMM_TIMEOUT", "3")
        .run_bare(|rank| {
            let (kind, text) = if rank == 2 {
                (Mismatch, "has another secret")
            } else {
                (Timeout, "another LEANCOMM_SECRET at 127.")
            };
            mentions(fails(CommContextManager::from_env(), kind, &[2]), text);
        });
}

#[test]
fn without_a_secret_a_job_across_hosts_is_refused_at_once() {
    through_master(2, 21_020).env("LEANCOMM_SECRET", " ").run_bare(|_| {
        mentions(
            fails(CommContextManager::from_env(), InvalidArgument, &[]),
            "needs LEANCOMM_SECRET",
        );
    });
}

#[test]
fn a_taken_port_is_named_unless_it_is_torchruns() {
    through_master(1, 21_030).env("WORLD_SIZE", "2").run_bare(|_| {
        let _taken = TcpListener::bind(master(21_030)).unwrap();
        mentions(
            fails(CommContextManager::from_env(), Io, &[]),
            "on port 21030: Address already in use",
        );
    });
    through_master(3, 21_040).env("TORCHELASTIC_USE_AGENT_STORE", "True").run_bare(|rank| {
        // torchrun's own, and a neighbour's that never answers.
        let _taken = (rank == 0)
            .then(|| [21_040, 21_041].map(|port| TcpListener::bind(master(port)).unwrap()));
        assert_sums(&world(&CommContextManager::from_env().unwrap()), 3);
    });
}

#[test]
fn ranks_of_different_versions_say_so() {
    through_master(2, 21_050).run_bare(|rank| {
        if rank == 0 {
            let (mut client, _) = TcpListener::bind(master(21_050)).unwrap().accept().unwrap();
            client
                .write_all(b"leancomm\x63\0\0\0")
                .and_then(|()| client.read_exact(&mut [0; 12]))
                .unwrap();
        } else {
            mentions(
                fails(CommContextManager::from_env(), Mismatch, &[]),
                "different versions of leancomm (protocols 10 and 99)",
            );
        }
    });
}

#[test]
fn wrong_claims_are_an_error_at_once_and_absent_ranks_are_listed() {
    through_master(3, 21_060).env("WORLD_SIZE", "4").env_of(2, "RANK", "1").run_bare(|_| {
        mentions(
            fails(CommContextManager::from_env(), Mismatch, &[1]),
            "two processes claim to be rank 1",
        );
    });
    through_master(2, 21_070).env_of(1, "WORLD_SIZE", "3").run_bare(|_| {
        mentions(
            fails(CommContextManager::from_env(), Mismatch, &[1]),
            "a world size of 3, but rank 0 has 2",
        );
    });
    through_master(2, 21_080).env("WORLD_SIZE", "4").env_of(1, "LEANCOMM_TIMEOUT", "3").run_bare(
        |_| {
            fails(CommContextManager::from_env(), Timeout, &[2, 3]);
        },
    );
}

#[test]
fn the_ranks_must_agree_on_the_transport() {
    for job in [Job::of(2), through_master(2, 21_090)] {
        job.env_of(1, "LEANCOMM_TRANSPORT", "tcp").run_bare(|_| {
            mentions(
                fails(CommContextManager::from_env(), Mismatch, &[1]),
                "LEANCOMM_TRANSPORT is tcp",
            );
        });
    }
    Job::of(2).on("ab").env("LEANCOMM_TRANSPORT", "shm").run_bare(|_| {
        mentions(
            fails(CommContextManager::from_env(), Unavailable, &[]),
            "shares memory only with",
        );
    });
}

fn sockets() -> usize {
    usage::descriptors().iter().filter(|descriptor| descriptor.starts_with("socket:")).count()
}

#[test]
fn only_leaders_connect_and_all_is_given_back() {
    Job::of(6).on("aaabbc").run_bare(|rank| {
        let before = (usage::threads(), usage::descriptors());
        let manager = CommContextManager::from_env().unwrap();
        assert_eq!(
            (manager.local_rank(), manager.local_size()),
            [(0, 3), (1, 3), (2, 3), (0, 2), (1, 2), (0, 1)][rank]
        );
        let (listeners, comm) =
            (manager.describe().lines().last().unwrap().matches(',').count(), world(&manager));
        assert_sums(&comm, 1_000_000);
        // No peer leaves before this is counted.
        assert_eq!(sockets() - listeners, if manager.local_rank() == 0 { 2 } else { 0 });
        assert!(manager.footprint().host_bytes() < 3 << 20);
        comm.barrier().unwrap();
        drop((comm, manager));
        while (usage::threads(), usage::descriptors()) != before {
            std::thread::yield_now();
        }
    });
}

/// Builds a manager on each of three threads, over an allgather whose result `spoil` may change.
fn through_exchange(
    spoil: fn(&mut Vec<u8>),
    check: fn(usize, leancomm::Result<CommContextManager>),
) {
    let (cards, barrier) = (&Mutex::new([const { Vec::new() }; 3]), &Barrier::new(3));
    std::thread::scope(|scope| {
        for rank in 0..3 {
            let allgather = move |own: &[u8]| {
                cards.lock().unwrap()[rank] = own.to_vec();
                barrier.wait();
                let mut all = cards.lock().unwrap().concat();
                barrier.wait();
                spoil(&mut all);
                Ok::<_, Infallible>(all)
            };
            scope.spawn(move || {
                check(rank, CommContextManager::builder().exchange(allgather).build())
            });
        }
    });
}

#[test]
fn the_programs_own_allgather_finds_the_peers_and_opens_no_port_on_one_host() {
    through_exchange(
        |_| {},
        |rank, manager| {
            let (manager, mut sum) = (manager.unwrap(), [1u8]);
            assert_eq!(
                (manager.rank(), manager.local_size(), manager.describe().lines().last().unwrap()),
                (rank, 3, "links      shared memory")
            );
            world(&manager).allreduce(&mut sum, ReduceOp::Sum).unwrap();
            assert_eq!(sum, [3]);
        },
    );
}

#[test]
fn an_allgather_that_fails_or_returns_nonsense_is_an_error() {
    through_exchange(
        |all| _ = all.pop(),
        |_, manager| mentions(fails(manager, InvalidArgument, &[]), "returned 767 bytes"),
    );
    through_exchange(
        |all| all[256] ^= 1,
        |_, manager| mentions(fails(manager, Mismatch, &[1]), "is not leancomm's"),
    );
    through_exchange(
        |all| all[256 + 8] = 99,
        |_, manager| mentions(fails(manager, Mismatch, &[]), "protocols 10 and 99"),
    );
    through_exchange(
        |all| *all = all.repeat(2),
        |_, manager| mentions(fails(manager, InvalidArgument, &[]), "exactly once"),
    );

    let builder = CommContextManager::builder;
    mentions(
        fails(builder().exchange(|_| Err("no luck")).build(), Io, &[]),
        "exchange failed: no luck",
    );
    let alone = |own: &[u8]| Ok::<_, Infallible>(own.to_vec());
    mentions(
        fails(builder().world_size(2).exchange(alone).build(), InvalidArgument, &[]),
        "this rank 0 of 1",
    );
}

#[test]
fn a_job_id_keeps_two_jobs_with_one_secret_and_port_apart() {
    for (name, port) in
        [("TORCHELASTIC_RUN_ID", 21_100), ("SLURM_JOB_ID", 21_110), ("PBS_JOBID", 21_120)]
    {
        let job = through_master(3, port).env("WORLD_SIZE", "2").env("TORCHELASTIC_RUN_ID", "none");
        let job = job.env(name, "7").env_of(2, name, "8").env_of(2, "RANK", "1").env_of(
            2,
            "LEANCOMM_TIMEOUT",
            "2",
        );
        let flags = tempfile::tempdir().unwrap();
        job.env("REFUSED", flags.path().join("refused").to_str().unwrap()).run_bare(|number| {
            let refused = std::path::PathBuf::from(std::env::var("REFUSED").unwrap());
            if number == 2 {
                drop(connect_once_there(master(port)));
                mentions(
                    fails(CommContextManager::from_env(), Timeout, &[0]),
                    "a job with another id",
                );
                return std::fs::write(refused, "").unwrap();
            }
            while number == 1 && !refused.exists() {
                std::thread::sleep(std::time::Duration::from_millis(5));
            }
            assert_sums(&world(&CommContextManager::from_env().unwrap()), 3);
        });
    }
}

#[test]
fn ranks_listen_within_their_range_of_ports() {
    let job = |ranks, port| through_master(ranks, port).env("LEANCOMM_PORTS", "21130-21132");
    job(2, 21_132).run(|manager| {
        let port = manager.describe().rsplit(':').next().unwrap().parse().unwrap();
        assert!((21_130..21_132).contains(&port), "{port}");
        assert_sums(&world(&manager), 3);
    });
    job(3, 21_132).run_bare(|_| {
        let error = CommContextManager::from_env().unwrap_err();
        assert_eq!(error.kind(), Io);
        mentions(error, "LEANCOMM_PORTS needs a port for each rank");
    });
}
