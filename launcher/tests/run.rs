//! `leancomm run`, with shell scripts as ranks.

mod common;

use std::io::{BufRead, BufReader, Lines, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use common::{LEANCOMM, leancomm, outcome};
use leancomm_tests::mentions;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

fn script(flags: &str, script: &str) -> Command {
    let mut command = leancomm(&format!("run {flags} -- sh -c"));
    command.arg(script);
    command
}

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

struct Running {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Running {
    fn start(command: &mut Command) -> Self {
        let mut child =
            command.stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0).spawn().unwrap();
        Self { lines: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    fn read(&mut self, count: usize) -> Vec<String> {
        let mut lines: Vec<_> = self.lines.by_ref().take(count).map(Result::unwrap).collect();
        lines.sort_unstable();
        lines
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    fn code(mut self) -> Option<i32> {
        self.child.wait().unwrap().code()
    }
}

/// Waits until the process is in one of these states of `ps`; 'X' stands for gone.
fn await_state(pid: &str, states: &str) {
    let state = || {
        std::fs::read_to_string(format!("/proc/{pid}/stat"))
            .ok()?
            .rsplit(") ")
            .next()?
            .chars()
            .next()
    };
    let start = Instant::now();
    while !states.contains(state().unwrap_or('X')) {
        assert!(
            start.elapsed() < Duration::from_secs(60),
            "process {pid} is in state {:?}",
            state()
        );
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn ranks_get_torchruns_variables_and_their_arguments_unchanged() {
    let shown = r#"echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR "$0" "$1"; test $MASTER_PORT -gt 0"#;
    let (code, out, _) = outcome(script("-n 2", shown).args(["-n", "a  $b"]).env("RANK", "7"));
    assert_eq!(
        (code, sorted_lines(&out)),
        (0, vec!["0 0 2 2 127.0.0.1 -n a  $b", "1 1 2 2 127.0.0.1 -n a  $b"])
    );
    assert_eq!(outcome(&mut leancomm("run -n 1 echo -e --tag-output")).1, "--tag-output\n");
}

#[test]
fn lines_stay_whole_and_on_their_stream() {
    let halves = "for i in $(seq 300); do printf a$RANK; printf e$RANK >&2; echo b$RANK; echo f$RANK >&2; done; printf end";
    let (_, out, err) = outcome(&mut script("-n 3 --tag-output", halves));
    for rank in 0..3 {
        let count = |text: &str, line: &str| {
            text.lines().filter(|shown| *shown == format!("[{rank}] {line}")).count()
        };
        assert_eq!((count(&out, &format!("a{rank}b{rank}")), count(&out, "end")), (300, 1));
        assert_eq!(count(&err, &format!("e{rank}f{rank}")), 300);
    }
    let (_, out, _) =
        outcome(&mut script("-n 3", "head -c 300000 /dev/zero | tr '\\0' $RANK; echo"));
    assert!(sorted_lines(&out) == ["0", "1", "2"].map(|digit| digit.repeat(300_000)));
}

#[test]
fn each_rank_can_have_a_log_file() {
    let folder = tempfile::tempdir().unwrap();
    let logs = folder.path().join("new folder");
    for _ in 0..2 {
        let mut command = leancomm("run -n 2 --log-dir");
        let (code, out, err) = outcome(command.arg(&logs).args([
            "sh",
            "-c",
            "echo out$RANK; echo err >&2; exit $RANK",
        ]));
        assert_eq!((code, out.as_str()), (1, ""));
        mentions(err, "new folder/rank-1.log");
    }
    assert_eq!(std::fs::read_to_string(logs.join("rank-1.log")).unwrap(), "out1\nerr\n".repeat(2));
    mentions(
        outcome(&mut script("-n 1 --log-dir /dev/null/logs", "")).2,
        "cannot open /dev/null/logs",
    );
}

#[test]
fn only_rank_0_reads_standard_input() {
    let mut job =
        Running::start(script("-n 2 --tag-output", "cat; echo done").stdin(Stdio::piped()));
    job.child.stdin.take().unwrap().write_all(b"hello\n").unwrap();
    assert_eq!(job.read(9), ["[0] done", "[0] hello", "[1] done"]);
    assert_eq!(job.code(), Some(0));
}

#[test]
fn ranks_get_disjoint_shares_of_the_cores_when_they_fit() {
    let cores = rustix::thread::sched_getaffinity(None).unwrap().count() as usize;
    let lists = |flags: String| {
        let mut lists: Vec<_> =
            outcome(&mut script(&flags, "grep Cpus_allowed_list /proc/self/status"))
                .1
                .lines()
                .map(str::to_owned)
                .collect();
        lists.sort_unstable();
        lists.dedup();
        lists
    };
    let (all, bound) = (lists("-n 1".to_owned()), lists(format!("-n {cores}")));
    assert!(bound.len() == cores && !bound.concat().contains([',', '-']), "{bound:?}");
    assert_eq!(lists(format!("-n {cores} --no-bind")), all);
    assert_eq!(lists(format!("-n {}", cores + 1)), all);
}

#[test]
fn the_first_failure_is_reported_and_ends_the_job() {
    for (failure, code, text) in
        [("exit 42", 42, "exited with code 42"), ("kill -9 $$", 137, "was killed by SIGKILL")]
    {
        let body =
            format!("case $RANK in 0) exit;; 2) {failure};; 3) trap '' TERM;; esac; sleep 1000");
        let (exit_code, _, err) = outcome(&mut script("-n 4 --grace 1", &body));
        assert_eq!((exit_code, err), (code, format!("leancomm: rank 2 failed first: it {text}\n")));
    }
}

/// As a rank: rank 1 leaves the context, and exits only when rank 0 has failed and gone.
#[test]
fn a_rank_that_only_lost_another_is_not_blamed() {
    if std::env::var_os("AS_RANK").is_none() {
        let mut command = leancomm("run -n 2");
        command.arg(std::env::current_exe().unwrap()).arg(std::thread::current().name().unwrap());
        let (code, _, err) = outcome(command.env("AS_RANK", "1"));
        assert_eq!(
            (code, err.as_str()),
            (42, "leancomm: rank 1 failed first: it exited with code 42\n")
        );
        return;
    }
    let manager = leancomm::CommContextManager::from_env().unwrap();
    let comm = leancomm_tests::world(&manager);
    let mut pid = [std::process::id()];
    comm.broadcast(&mut pid, 0).unwrap();
    if comm.rank() == 0 {
        std::process::exit(comm.barrier().map_or(1, |()| 0));
    }
    drop((comm, manager));
    await_state(&pid[0].to_string(), "X");
    std::process::exit(42);
}

#[test]
fn a_program_that_cannot_start_has_a_shells_exit_code() {
    let (code, _, err) = outcome(&mut leancomm("run -n 2 no-such-program"));
    assert_eq!(code, 127);
    mentions(err, "cannot start no-such-program: No such file");
    assert_eq!(outcome(&mut leancomm("run -n 2 /dev/null")).0, 126);
    for flags in ["-n 0 true", "-n 1025 true", "-n two true", "-n 2", "-n 2 --tag-outptu true"] {
        assert_eq!(outcome(&mut leancomm(&format!("run {flags}"))).0, 2, "{flags}");
    }
    mentions(outcome(&mut leancomm("run -np 2 true")).2, "write -n in place of -np");
}

#[test]
fn signals_are_forwarded() {
    let traps = "trap 'echo usr1' USR1; trap 'echo term; exit 0' TERM; echo $$; while :; do sleep 0.02; done";
    let mut job = Running::start(&mut script("-n 2", traps));
    let pids = job.read(2);
    job.signal(Signal::USR1);
    assert_eq!(job.read(2), ["usr1"; 2]);
    job.signal(Signal::TERM);
    assert_eq!(job.read(9), ["term"; 2]);
    assert_eq!(job.code(), Some(0));
    pids.iter().for_each(|pid| await_state(pid, "X"));
}

#[test]
fn the_job_can_be_suspended_resumed_and_ended() {
    let mut job = Running::start(&mut script("-n 2", "echo $$; exec sleep 1000"));
    let pids = [job.read(2), vec![job.child.id().to_string()]].concat();
    job.signal(Signal::TSTP);
    pids.iter().for_each(|pid| await_state(pid, "T"));
    job.signal(Signal::CONT);
    pids.iter().for_each(|pid| await_state(pid, "SR"));
    job.signal(Signal::TERM);
    assert_eq!(job.code(), Some(143));
}

#[test]
fn an_interrupted_job_dies_of_the_signal_as_shells_expect() {
    // A test that runs in a script's background has inherited SIGINT as ignored.
    let mut command = Command::new("env");
    command.args([
        "--default-signal=INT",
        LEANCOMM,
        "run",
        "-n",
        "2",
        "sh",
        "-c",
        "echo; exec sleep 1000",
    ]);
    let mut job = Running::start(&mut command);
    job.read(2);
    job.signal(Signal::INT);
    assert_eq!(job.child.wait().unwrap().signal(), Some(2));
}

#[test]
fn a_helper_that_waits_for_a_slow_reader_is_not_cut_short() {
    let mut job = Running::start(&mut script("-n 1", "seq 100000 &"));
    // Twice as long as helpers get when nothing holds them up.
    std::thread::sleep(Duration::from_secs(2));
    assert_eq!(job.read(usize::MAX).len(), 100_000);
    assert_eq!(job.code(), Some(0));
    mentions(outcome(&mut script("-n 1", "sleep 1000 &")).2, "left running: 1");
}

#[test]
fn ranks_that_ignore_a_signal_are_killed_after_their_grace() {
    let mut job =
        Running::start(&mut script("-n 2 --grace 0", "trap '' TERM; echo ready; sleep 1000"));
    job.read(2);
    job.signal(Signal::TERM);
    assert_eq!(job.code(), Some(137));
}

#[test]
fn a_signal_that_was_ignored_stays_ignored() {
    let mut nohup = Command::new("sh");
    nohup.args([
        "-c",
        "trap '' HUP; exec \"$@\"",
        "sh",
        LEANCOMM,
        "run",
        "-n",
        "1",
        "--grace",
        "0",
    ]);
    let mut job = Running::start(
        nohup.args(["sh", "-c", "echo ready; read -r _; exit 5"]).stdin(Stdio::piped()),
    );
    job.read(1);
    job.signal(Signal::HUP);
    assert_eq!(job.code(), Some(5));
}

#[test]
fn no_process_is_left_behind_however_the_job_ends() {
    // The supervisor, the rank, its child, and a daemon in a session of its own.
    let family =
        "sleep 1000 & child=$!; echo $PPID $$ $child $(setsid sleep 1000 >/dev/null & echo $!)";
    let endings: [fn(&mut Running, Pid); 4] = [
        |job, _| drop(job.child.stdin.take()),
        |job, _| job.signal(Signal::KILL),
        |job, _| kill_process_group(Pid::from_child(&job.child), Signal::KILL).unwrap(),
        |_, supervisor| kill_process(supervisor, Signal::KILL).unwrap(),
    ];
    for end in endings {
        let mut job =
            Running::start(script("-n 2", &format!("{family}; cat")).stdin(Stdio::piped()));
        let pids = job.read(2).join(" ");
        let pids: Vec<_> = pids.split(' ').collect();
        assert_eq!(pids.len(), 8);
        end(&mut job, Pid::from_raw(pids[0].parse().unwrap()).unwrap());
        pids.iter().for_each(|pid| await_state(pid, "XZ"));
        job.code();
    }
}

#[test]
fn a_closed_or_full_output_ends_the_job() {
    let mut job = Running::start(&mut script("-n 2", "exec yes"));
    job.read(1);
    let Running { mut child, lines } = job;
    drop(lines);
    assert_eq!(child.wait().unwrap().code(), Some(141));

    let full = std::fs::File::create("/dev/full").unwrap();
    for (mut command, what) in [
        (script("-n 1", "echo lost"), "ranks' output"),
        (leancomm("doctor"), "findings"),
        (leancomm("bench barrier"), "results"),
    ] {
        let (code, _, err) = outcome(command.stdout(full.try_clone().unwrap()));
        assert_eq!(code, 1);
        mentions(err, &format!("cannot write the {what}: No space left"));
    }
}

#[test]
fn a_reader_that_never_reads_does_not_hold_a_signal_up() {
    let mut job = Running::start(&mut script("-n 2 --grace 0", "exec yes"));
    job.read(1);
    job.signal(Signal::TERM);
    assert!(job.child.wait().unwrap().code().is_some_and(|code| code > 128));
}

#[test]
fn a_node_of_several_gets_its_share_of_the_ranks() {
    let flags = "run --nnodes 3 --node-rank 1 --nproc-per-node 2 --master_addr first --master-port=7 --tag-output sh -c";
    let script = "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_RANK $MASTER_ADDR:$MASTER_PORT; exit $LOCAL_RANK";
    let (code, out, err) = outcome(leancomm(flags).arg(script));
    let mut lines: Vec<_> = out.lines().collect();
    lines.sort_unstable();
    assert_eq!((code, lines), (1, vec!["[2] 2 6 0 2 1 first:7", "[3] 3 6 1 2 1 first:7"]));
    mentions(err, "rank 3 failed first");

    for (flags, reason) in [
        ("--nnodes 2", "needs --master-addr"),
        ("--node-rank 1", "below --nnodes, 1"),
        ("--nnodes 40000", "65536 ranks"),
    ] {
        mentions(outcome(&mut leancomm(&format!("run -n 2 {flags} true"))).2, reason);
    }
}

#[test]
fn a_job_that_fails_is_started_again_up_to_the_limit() {
    let rank = "echo $TORCHELASTIC_RESTART_COUNT/$TORCHELASTIC_MAX_RESTARTS; [ $RANK = 0 ] || [ $TORCHELASTIC_RESTART_COUNT = 2 ] || exit 7";
    let (code, stdout, stderr) = outcome(&mut script("-n 2 --max-restarts 5", rank));
    assert_eq!((code, stdout.as_str()), (0, "0/5\n0/5\n1/5\n1/5\n2/5\n2/5\n"));
    mentions(
        stderr,
        "rank 1 failed first: it exited with code 7\nleancomm: starting the ranks again: restart 2 of 5",
    );

    let (code, stdout, _) = outcome(&mut script("-n 2 --max-restarts 1", rank));
    assert_eq!((code, stdout.lines().count()), (7, 4));
}

#[test]
fn a_job_that_the_user_ends_is_not_started_again() {
    let mut job = Running::start(&mut script(
        "-n 1 --max-restarts 3",
        "trap 'exit 3' TERM; echo up; while :; do sleep 0.05; done",
    ));
    job.read(1);
    job.signal(Signal::TERM);
    assert_eq!(job.read(9), [""; 0]);
    assert_eq!(job.code(), Some(3));
}

#[test]
fn with_keep_going_the_survivors_finish_and_the_failure_still_counts() {
    // Longer than the others would get without the flag.
    let rank = "[ $RANK = 1 ] && exit 7; sleep 1.5; echo done";
    let (code, stdout, stderr) = outcome(&mut script("-n 3 --keep-going --max-restarts 2", rank));
    assert_eq!((code, stdout.as_str()), (7, "done\ndone\n"));
    mentions(stderr, "rank 1 exited with code 7; the others go on");

    let (code, stdout, _) =
        outcome(&mut script("-n 2 --keep-going --max-restarts 1", "echo up; exit 7"));
    assert_eq!((code, stdout.lines().count()), (7, 4));
}

#[test]
fn with_keep_going_a_rank_that_the_others_gave_up_on_does_not_hold_the_job_open() {
    let rank = format!(
        "if [ $RANK = 1 ]; then kill -STOP $$; fi; LEANCOMM_TIMEOUT=0.3 {LEANCOMM} bench allreduce; true"
    );
    let (code, _, stderr) = outcome(&mut script("-n 2 --keep-going --grace 1", &rank));
    assert_eq!(code, 124, "{stderr}");
    mentions(stderr, "rank 1 failed first: it fell silent");
}

#[test]
fn hosts_whose_ranks_lose_a_peer_start_again_together() {
    // The first time, rank 3 is killed in the middle of a run that would not end.
    let rank = format!(
        "[ $TORCHELASTIC_RESTART_COUNT = 1 ] && exec {LEANCOMM} bench allreduce -e 64; \
         [ $RANK = 3 ] && (until [ \"$(ls $LEANCOMM_TRACE | wc -l)\" = 4 ]; do sleep 0.05; done; kill -KILL $$) & \
         exec {LEANCOMM} bench allreduce -b 1M -e 1M -n 100000000"
    );
    let (started, port) = (
        tempfile::tempdir().unwrap(),
        std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port(),
    );
    let flags =
        format!("-n 2 --nnodes 2 --master-addr 127.0.0.1 --master-port {port} --max-restarts 1");
    let host = |node| {
        let mut command = script(&format!("{flags} --node-rank {node}"), &rank);
        command
            .env("LEANCOMM_SECRET", "sesame")
            .env("LEANCOMM_TIMEOUT", "60")
            .env("LEANCOMM_TRACE", started.path());
        std::thread::spawn(move || outcome(&mut command))
    };
    for (code, _, stderr) in [0, 1].map(host).map(|host| host.join().unwrap()) {
        assert_eq!(code, 0, "{stderr}");
        mentions(stderr, "restart 1 of 1");
    }
    mentions(
        outcome(&mut script(&format!("{flags} --keep-going"), "true")).2,
        "choose --keep-going or --max-restarts",
    );
}
