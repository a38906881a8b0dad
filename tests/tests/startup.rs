//! Finding the peers, for ranks that are started by hand.

use std::time::Duration;

use leancomm::ErrorKind::{InvalidArgument, Io, Mismatch, Timeout};
use leancomm::{CommContextManager, ReduceOp};
use leancomm_tests::{Job, assert_sums, fails, mentions, processes, usage, world};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[test]
fn a_process_started_alone_is_a_world_of_one() {
    let mut probe = std::process::Command::new(env!("CARGO_BIN_EXE_probe"));
    assert_eq!(probe.env_clear().output().unwrap().stdout, b"job 0: rank 0 of 1\n");
    let partial = probe.env("WORLD_SIZE", "2").output().unwrap();
    assert!(!partial.status.success());
    mentions(String::from_utf8_lossy(&partial.stderr), "WORLD_SIZE=2 is set, but RANK is not");
}

#[test]
fn variables_may_have_spaces_and_either_case() {
    let job = Job::of(2).env_of(1, "MASTER_ADDR", " LocalHost\r").env_of(1, "RANK", " 1 ");
    job.env("LEANCOMM_TRANSPORT", "Auto ")
        .env("LEANCOMM_TIMEOUT", "2 MIN")
        .run(|manager| assert_sums(&world(&manager), 9));
}

#[test]
fn a_bad_setting_is_an_error_that_names_it() {
    Job::of(1).env("LEANCOMM_TIMEOUT", "soon").run_bare(|_| {
        mentions(
            fails(CommContextManager::from_env(), InvalidArgument, &[]),
            "LEANCOMM_TIMEOUT=\"soon\"",
        );
        assert!(CommContextManager::builder().timeout(Duration::from_secs(1)).build().is_ok());
    });
}

#[test]
fn a_process_can_meet_its_peers_again_and_again() {
    processes(5, |first| {
        for _ in 0..30 {
            assert_sums(&world(&CommContextManager::from_env().unwrap()), 3);
        }
        assert_sums(&world(&first), 3);
    });
}

#[test]
fn two_jobs_at_once_never_meet() {
    let parent = || rustix::process::getppid().unwrap().as_raw_nonzero();
    Job::of(6).run_bare(|process| {
        let job = process % 2;
        let builder = CommContextManager::builder().rank(process / 2).world_size(3);
        // An address of loopback's that no other test has.
        let [_, a, b, c] = parent().get().to_be_bytes();
        let manager = builder.rendezvous(format!("127.{a}.{b}.{c}:{job}")).build().unwrap();
        let mut sum = [job as u32];
        world(&manager).allreduce(&mut sum, ReduceOp::Sum).unwrap();
        assert_eq!(sum, [3 * job as u32]);
    });
}

#[test]
fn ranks_that_never_start_are_listed() {
    // Rank 0 among them: no rank is special. The one with the short deadline speaks for both.
    let job = Job::of(2).env("WORLD_SIZE", "4").env_of(0, "RANK", "1").env_of(1, "RANK", "2");
    let outputs = job.env_of(1, "LEANCOMM_TIMEOUT", "3").run_bare(|_| {
        mentions(
            fails(CommContextManager::from_env(), Timeout, &[0, 3]),
            "for ranks 0, 3 to start",
        );
    });
    mentions(&outputs[1], "leancomm: warning: starting rank 2 of 4: still waiting");
}

#[test]
fn two_claims_to_one_rank_are_an_error_at_once() {
    Job::of(2).env("RANK", "0").run_bare(|_| {
        mentions(
            fails(CommContextManager::from_env(), Mismatch, &[0]),
            "two processes claim to be rank 0",
        );
    });
}

#[test]
fn two_world_sizes_are_an_error_at_once() {
    Job::of(2).env_of(1, "WORLD_SIZE", "3").run_bare(|_| {
        let error = CommContextManager::from_env().unwrap_err();
        assert_eq!(error.kind(), Mismatch);
        mentions(error, "has a world size of");
    });
}

#[test]
fn ranks_with_different_secrets_do_not_meet() {
    let job = Job::of(2).env("LEANCOMM_SECRET", "one").env_of(1, "LEANCOMM_SECRET", "two");
    let outputs = job
        .env("LEANCOMM_TIMEOUT", "3")
        .run_bare(|_| println!("{:?}", CommContextManager::from_env().unwrap_err()));
    mentions(outputs.concat(), "Mismatch: starting rank");
    mentions(outputs.concat(), "same LEANCOMM_SECRET");
    mentions(outputs.concat(), "Timeout: starting rank");
}

#[test]
fn a_running_job_holds_no_socket_and_no_file() {
    Job::of(3).run_bare(|_| {
        let before = usage::descriptors();
        let manager = CommContextManager::from_env().unwrap();
        assert_sums(&world(&manager), 1_000_000);
        for descriptor in
            usage::descriptors().into_iter().filter(|descriptor| !before.contains(descriptor))
        {
            assert!(
                ["/memfd:", "anon_inode:", "pidfd:", "pipe:"]
                    .iter()
                    .any(|kind| descriptor.starts_with(kind)),
                "{descriptor}"
            );
        }
        drop(manager);
        assert_eq!(usage::descriptors(), before);
    });
}

#[test]
fn a_limit_that_is_too_low_is_an_error_with_its_remedy() {
    for (resource, limit, remedy) in [
        (Resource::Nofile, 3, "ulimit -n"),
        (Resource::Fsize, 1 << 20, "ulimit -f"),
        (Resource::As, 0, "ulimit -v"),
    ] {
        Job::of(1).run_bare(|_| {
            let usual = getrlimit(resource);
            setrlimit(resource, Rlimit { current: Some(limit), ..usual }).unwrap();
            let outcome = CommContextManager::from_env();
            setrlimit(resource, usual).unwrap();
            mentions(fails(outcome, Io, &[]), remedy);
        });
    }
}

#[test]
#[ignore = "needs root, to become another user"]
fn another_users_rank_is_not_admitted() {
    Job::of(2).env("LEANCOMM_TIMEOUT", "2").run_bare(|rank| {
        if rank == 1 {
            rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65534)).unwrap();
        }
        fails(CommContextManager::from_env(), Timeout, &[1 - rank]);
    });
}

#[test]
fn shared_memory_stays_out_of_core_dumps() {
    Job::of(2).run(|_manager| {
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let flags = |mapping: &str| {
            mapping.lines().find(|line| line.starts_with("VmFlags")).unwrap().contains(" dd")
        };
        assert_eq!(maps.split("memfd:leancomm").skip(1).map(flags).collect::<Vec<_>>(), [true; 2]);
    });
}

#[test]
#[allow(unsafe_code)]
fn a_fork_while_a_rank_waits_for_the_others_does_not_harm_the_next_manager() {
    let flags = tempfile::tempdir().unwrap();
    Job::of(2).env("FORKED", flags.path().join("forked").to_str().unwrap()).run_bare(|rank| {
        let forked = std::path::PathBuf::from(std::env::var("FORKED").unwrap());
        let pause = || std::thread::sleep(std::time::Duration::from_millis(5));
        let start =
            || CommContextManager::from_env().map(|manager| assert_sums(&world(&manager), 3));
        if rank == 1 {
            while !forked.exists() {
                pause();
            }
            return start().and_then(|()| start()).unwrap();
        }
        let first = std::thread::spawn(start);
        let is_listening = |socket: &std::os::fd::OwnedFd| {
            rustix::net::sockopt::socket_acceptconn(socket) == Ok(true)
        };
        while !leancomm_tests::sabotage::sockets().iter().any(is_listening) {
            pause();
        }
        let parent = rustix::process::getpid();
        // SAFETY: the child only sleeps, sends no signal, and ends.
        if unsafe { libc::fork() } == 0 {
            leancomm_tests::await_end_of(parent);
            // SAFETY: it only ends the process.
            unsafe { libc::_exit(0) };
        }
        std::fs::write(forked, "").unwrap();
        first.join().unwrap().and_then(|()| start()).unwrap();
    });
}

#[test]
fn a_program_that_is_typed_in_sruns_shell_gets_a_hint() {
    let slurm = [
        ("SLURM_PROCID", "0"),
        ("SLURM_STEP_NUM_TASKS", "4"),
        ("SLURM_STEP_ID", "0"),
        ("SLURM_PTY_PORT", "1"),
    ];
    let job = Job::of(1).env("RANK", "").env("WORLD_SIZE", "").env("LEANCOMM_TIMEOUT", "5");
    let job = job.env("SLURM_JOB_ID", &std::process::id().to_string());
    let outputs =
        slurm.into_iter().fold(job, |job, (name, value)| job.env(name, value)).run_bare(|_| {
            fails(CommContextManager::from_env(), leancomm::ErrorKind::Timeout, &[1, 2, 3]);
        });
    mentions(&outputs[0], "the first task of an `srun --pty`");
}
