//! `leancomm run` with lines and variables that are meant for torchrun, and on several hosts.

mod common;

use std::process::Command;

use common::{LEANCOMM, leancomm, outcome};
use leancomm_tests::{Simulator, mentions};

fn script(flags: &str, script: &str) -> Command {
    let mut command = leancomm(&format!("run {flags} sh -c"));
    command.arg(script).env("LEANCOMM_IFNAME", "lo").env("LEANCOMM_TIMEOUT", "60");
    command
}

#[track_caller]
fn lines_of(command: &mut Command) -> Vec<String> {
    let (code, out, err) = outcome(command);
    assert_eq!(code, 0, "{err}");
    let mut lines: Vec<_> = out.lines().map(str::to_owned).collect();
    lines.sort();
    lines
}

/// Flags for hosts that meet on loopback, at an address that no other run of the tests has.
fn endpoint(port: u16) -> String {
    let [_, a, b, c] = std::process::id().to_be_bytes();
    format!("--nnodes 2 --rdzv-endpoint 127.{}.{b}.{c}:{port}", a + 1)
}

fn together<const N: usize>(commands: [Command; N]) -> [(i32, String, String); N] {
    let start = |mut command: Command| {
        std::thread::spawn(move || outcome(command.env("LEANCOMM_SECRET", "sesame")))
    };
    commands.map(start).map(|host| host.join().unwrap())
}

#[test]
fn a_pasted_line_works() {
    for flags in [
        "--standalone --no-python --nnodes=1:1 --nproc_per_node=2",
        "--rdzv-backend=c10d --rdzv-endpoint=localhost:0 --rdzv_id=7 --nproc-per-node 2",
        "--nnode=1 --nproc 2 --redirects 0 --tee 0",
        "--monitor-interval 5 --start_method spawn --rdzv-conf timeout=9 --role trainer -n 1 -n 2",
    ] {
        assert_eq!(
            lines_of(&mut script(flags, "echo $RANK/$WORLD_SIZE")),
            ["0/2", "1/2"],
            "{flags}"
        );
    }
    assert_eq!(
        lines_of(&mut script("--rdzv-id 7 --role r", "echo $TORCHELASTIC_RUN_ID $ROLE_NAME")),
        ["7 r"]
    );
}

#[test]
fn what_cannot_work_is_refused_by_name() {
    for (flags, reason) in [
        ("--nnodes 1:4", "an elastic range is not supported"),
        ("--rdzv-backend etcd", "only static and c10d"),
        ("--virtual-local-rank", "--virtual-local-rank is not supported"),
        ("--standalone --nnodes 2", "contradicts"),
        ("--redirects 3", "needs --log-dir"),
        ("--rdzv-endpoint a:b", "is not HOST or HOST:PORT"),
        ("--nnodes 2 --rdzv-endpoint localhost", "need LEANCOMM_SECRET"),
    ] {
        let (code, _, err) = outcome(&mut script(flags, "true"));
        assert_ne!(code, 0);
        mentions(err, reason);
    }
}

#[test]
fn pet_variables_are_the_flags_defaults() {
    let pod = [
        ("PET_NNODES", " 3\r"),
        ("PET_NODE_RANK", "1"),
        ("PET_MASTER_ADDR", "first"),
        ("PET_NPROC_PER_NODE", "2"),
        ("PET_TEE", ""),
        ("PET_NO_PYTHON", "1"),
        ("PET_STANDALONE", "0"),
    ];
    let ranks = |flags| lines_of(script(flags, "echo $RANK/$WORLD_SIZE@$MASTER_ADDR").envs(pod));
    assert_eq!(ranks(""), ["2/6@first", "3/6@first"]);
    assert_eq!(ranks("--nproc_per_node=1 --node-rank 2"), ["2/3@first"]);
    assert_eq!(lines_of(script("--nnodes 1", "echo up").env("PET_NNODES", "1:4")), ["up"]);
    mentions(
        outcome(script("", "true").env("PET_NNODES", "1:4")).2,
        "PET_NNODES: invalid value '1:4'",
    );
}

#[test]
fn there_can_be_a_rank_for_each_gpu_or_core() {
    let simulator = Simulator::default();
    let count = |kind: &str, gpus: &str| {
        let mut command = script(&format!("--nproc-per-node={kind}"), "echo $RANK");
        outcome(command.envs(simulator.variables()).env("SIM_GPUS", gpus))
    };
    let cores = std::thread::available_parallelism().unwrap().get();
    for (kind, gpus, ranks) in
        [("gpu", "3", 3), ("AUTO", "3", 3), ("cpu", "3", cores), ("auto", "0", cores)]
    {
        assert_eq!(count(kind, gpus).1.lines().count(), ranks, "{kind}");
    }
    mentions(count("gpu", "0").2, "--nproc-per-node gpu: ");
}

#[test]
fn a_python_script_or_module_goes_through_python() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("train.py"), "").unwrap();
    let run = |flags| {
        let mut command = leancomm(flags);
        outcome(command.current_dir(folder.path()).env("PYTHON_EXEC", "echo"))
    };
    assert_eq!(run("run train.py --rate 3").1, "train.py --rate 3\n");
    assert_eq!(run("run -m a.b -m").1, "-m a.b -m\n");
    assert_eq!(run("run --no-python train.py").0, 127);
}

#[test]
fn tee_and_redirects_choose_the_streams() {
    let folder = tempfile::tempdir().unwrap();
    let flags = format!("-n 2 --log-dir {} --tee 0:1 --redirects 2", folder.path().display());
    let (_, out, err) = outcome(&mut script(&flags, "echo out$RANK; echo err$RANK >&2"));
    assert!(out.contains("[0] out0\n") && out.contains("out1\n") && err.is_empty(), "{out}{err}");
    let log =
        |rank| std::fs::read_to_string(folder.path().join(format!("rank-{rank}.log"))).unwrap();
    assert!(log(0).contains("out0") && log(0).contains("err0") && log(1) == "err1\n");
    assert_eq!(
        lines_of(&mut script("-n 3 --tee 3 -r 3 --local-ranks-filter 0,2", "echo x")),
        ["[0] x", "[2] x"]
    );
}

#[test]
fn hosts_with_different_numbers_of_ranks_make_one_world() {
    let rank = format!("echo $RANK/$WORLD_SIZE; exec {LEANCOMM} bench allreduce -e 8 >/dev/null");
    let host = |flags: &str| script(&format!("{} {flags}", endpoint(21_200)), &rank);
    let [first, second] = together([host("-n 1 --node-rank 0"), host("-n 3 --node-rank 1")]);
    assert_eq!(
        (first.0, first.1.as_str(), second.0, second.1.len()),
        (0, "0/4\n", 0, 12),
        "{first:?} {second:?}"
    );

    let hosts = together([host("-n 2"), host("-n 2")]);
    let mut ranks: Vec<_> = hosts.iter().flat_map(|(_, out, _)| out.lines()).collect();
    ranks.sort_unstable();
    assert_eq!(ranks, ["0/4", "1/4", "2/4", "3/4"], "{hosts:?}");
}

#[test]
fn all_hosts_have_one_restart_count() {
    // Host 1 fails at once, twice, while host 0's rank either waits for it or has succeeded.
    let rank = format!(
        "echo $TORCHELASTIC_RESTART_COUNT; case $RANK$TORCHELASTIC_RESTART_COUNT in 10 | 11) exit 7;; 01) exit 0;; esac; \
         exec {LEANCOMM} bench allreduce -e 8 >/dev/null"
    );
    let host = |node, most| {
        script(&format!("{} --node-rank {node} --max-restarts {most}", endpoint(21_210)), &rank)
    };
    for (code, out, err) in together([host(0, 2), host(1, 2)]) {
        assert_eq!((code, out.as_str()), (0, "0\n1\n2\n"), "{err}");
    }
    let [first, second] = together([host(0, 1), host(1, 1)]);
    assert_eq!((first.0, second.0), (1, 7));
    mentions(first.2, "the ranks on host 1 have failed");
}

#[test]
fn an_id_keeps_two_jobs_apart_and_other_arguments_get_a_warning() {
    let host = |flags: &str, rank: &str| {
        let mut command = script(&format!("{} {flags}", endpoint(21_220)), rank);
        command.env("LEANCOMM_TIMEOUT", if flags.contains("rdzv-id") { "2" } else { "60" });
        command
    };
    let [first, second] = together([
        host("--node-rank 0 --rdzv-id a", "true"),
        host("--node-rank 1 --rdzv-id b", "true"),
    ]);
    assert_eq!((first.0, second.0), (1, 1));
    mentions(first.2, "waited 2s for host 1 to start");
    for (code, _, err) in
        together([host("--node-rank 0", "true"), host("--node-rank 1", "true too")])
    {
        assert_eq!(code, 0);
        mentions(err, "run different programs or arguments");
    }
}

#[test]
fn a_host_that_cannot_start_its_program_ends_the_job_on_all() {
    let flags =
        |node| format!("{} --node-rank {node} --max-restarts 2 --rdzv-id a", endpoint(21_230));
    let mut broken = leancomm(&format!("run {} no-such-program", flags(1)));
    broken.env("LEANCOMM_IFNAME", "lo");
    let [first, second] = together([script(&flags(0), "exec sleep 600"), broken]);
    assert_eq!((first.0, second.0), (1, 127));
    mentions(first.2, "the command on host 1 has ended the job");
}
