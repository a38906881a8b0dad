//! Running a test's body once for each rank, each in a process of its own.
//!
//! The test starts its own executable again with its own name as the filter. There the same call
//! runs the body and exits. Code before the call runs in the ranks too, and code after it does not.

use std::cell::Cell;
use std::io::{Read, Seek};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use leancomm::CommContextManager;

use crate::Simulator;

/// Which of the test's jobs a process belongs to, and its rank there.
const ROLE: &str = "LEANCOMM_TEST_ROLE";
const FINISHED: &str = "the rank has finished its part";

/// When a job that starts now counts as hung. `ci/mutants` expects hangs, and gives each job a
/// shorter deadline. `ci/gpu` limits all of a test's jobs together.
fn deadline() -> Instant {
    thread_local!(static FIRST_START: Instant = Instant::now());
    let seconds = |name| Some(Duration::from_secs(std::env::var(name).ok()?.parse().unwrap()));
    match seconds("LEANCOMM_TEST_LIMIT") {
        Some(limit) => FIRST_START.with(|start| *start + limit),
        None => {
            Instant::now() + seconds("LEANCOMM_TEST_PATIENCE").unwrap_or(Duration::from_secs(110))
        }
    }
}

/// Runs `body` in this many processes. Returns what each has printed.
pub fn processes(ranks: usize, body: impl FnOnce(CommContextManager)) -> Vec<String> {
    Job::of(ranks).run(body)
}

/// Four ranks on one host, two and two, unevenly and out of order, and all on TCP. See [`Job::on`].
pub const LAYOUTS: [&str; 4] = ["aaaa", "aabb", "abcb", "aaaa tcp"];

/// A letter for each rank.
pub fn hosts_in(layout: &str) -> &str {
    layout.split(' ').next().unwrap_or_default()
}

/// What puts a rank where the layout has it.
pub fn layout_variables(layout: &str, rank: usize) -> impl Iterator<Item = (&'static str, &str)> {
    let (hosts, transport) = layout.split_once(' ').unwrap_or((layout, "auto"));
    let host = hosts.contains('b').then(|| ("_LEANCOMM_HOST", &hosts[rank..=rank]));
    [("LEANCOMM_TRANSPORT", transport), ("LEANCOMM_IFNAME", "lo")].into_iter().chain(host)
}

/// More ranks on a host than read each other's inline messages, and more hosts than talk to each
/// other directly.
pub const WIDE_LAYOUTS: [&str; 2] = ["aaaaaaaaaaaaaaaaaaab", "abcdefghijklmnopqrstuvwxyzcz"];

/// A job whose ranks are started by hand.
pub struct Job {
    ranks: usize,
    variables: Vec<(Option<usize>, String, String)>,
    /// The ranks that do not finish, and how they end.
    doomed: Vec<(usize, ExitStatus)>,
    _simulator: Option<Simulator>,
}

impl Job {
    /// A job of this many processes.
    pub fn of(ranks: usize) -> Self {
        Self { ranks, variables: Vec::new(), doomed: Vec::new(), _simulator: None }
    }

    /// A job whose processes load the simulated CUDA driver and NCCL.
    pub fn simulated(ranks: usize) -> Self {
        let simulator = Simulator::default();
        let job = simulator
            .variables()
            .into_iter()
            .fold(Self::of(ranks), |job, (name, value)| job.env(name, value));
        Self { _simulator: Some(simulator), ..job }
    }

    /// Pretends that the ranks are on the hosts that the letters of `layout` name, connected by TCP
    /// over loopback. With " tcp" after the letters, all ranks use TCP.
    pub fn on(mut self, layout: &str) -> Self {
        assert_eq!(hosts_in(layout).len(), self.ranks);
        for rank in 0..self.ranks {
            self = layout_variables(layout, rank)
                .fold(self, |job, (name, value)| job.env_of(rank, name, value));
        }
        self
    }

    /// Sets a variable for all ranks.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.variables.push((None, name.to_owned(), value.to_owned()));
        self
    }

    /// Sets a variable for one rank.
    pub fn env_of(mut self, rank: usize, name: &str, value: &str) -> Self {
        self.variables.push((Some(rank), name.to_owned(), value.to_owned()));
        self
    }

    /// Expects this rank to end by SIGKILL.
    pub fn doomed(mut self, rank: usize) -> Self {
        self.doomed.push((rank, ExitStatus::from_raw(libc::SIGKILL)));
        self
    }

    /// Expects this rank to exit with `code`, before it has finished.
    pub fn exiting(mut self, rank: usize, code: i32) -> Self {
        self.doomed.push((rank, ExitStatus::from_raw(code << 8)));
        self
    }

    /// Runs `body` on each rank's manager. Returns what each has printed.
    pub fn run(self, body: impl FnOnce(CommContextManager)) -> Vec<String> {
        self.run_bare(|_| body(CommContextManager::from_env().unwrap()))
    }

    /// As `run`, but `body` gets only its number.
    pub fn run_bare(self, body: impl FnOnce(usize)) -> Vec<String> {
        thread_local!(static JOBS_SO_FAR: Cell<usize> = const { Cell::new(0) });
        let number = JOBS_SO_FAR.replace(JOBS_SO_FAR.get() + 1);
        let Ok(role) = std::env::var(ROLE) else { return self.start_and_await(number) };
        if let Some(rank) = role.strip_prefix(&format!("{number} ")) {
            body(rank.parse().unwrap());
            println!("{FINISHED}");
            std::process::exit(0);
        }
        // A rank of one of the test's later jobs.
        Vec::new()
    }

    fn start_and_await(&self, number: usize) -> Vec<String> {
        let test = std::thread::current().name().expect("a test's thread has its name").to_owned();
        let start = |rank: usize| {
            let log = tempfile::tempfile().unwrap();
            let own =
                self.variables.iter().filter(|(only, ..)| only.is_none_or(|only| only == rank));
            let child = Command::new(std::env::current_exe().unwrap())
                .args([&test, "--exact", "--nocapture", "--include-ignored"])
                .env_clear()
                .env(ROLE, format!("{number} {rank}"))
                .envs([("RANK", rank.to_string()), ("WORLD_SIZE", self.ranks.to_string())])
                .envs([
                    ("MASTER_ADDR", "localhost"),
                    ("MASTER_PORT", "29500"),
                    ("LEANCOMM_TIMEOUT", "100"),
                ])
                .env("TORCHELASTIC_RUN_ID", format!("{} {test} {number}", std::process::id()))
                .envs(own.map(|(_, name, value)| (name, value)))
                .stdin(Stdio::null())
                .stdout(log.try_clone().unwrap())
                .stderr(log.try_clone().unwrap())
                .spawn();
            (child.unwrap(), log)
        };
        let (mut children, logs): (Vec<_>, Vec<_>) = (0..self.ranks).map(start).unzip();
        let statuses = self.await_all(&mut children);

        let read = |mut log: std::fs::File| {
            let mut text = String::new();
            log.rewind().and_then(|()| log.read_to_string(&mut text)).unwrap();
            text
        };
        let outputs: Vec<String> = logs.into_iter().map(read).collect();
        let passed = |rank: usize| {
            statuses[rank].is_some_and(|status| self.is_expected(rank, status))
                && (self.doom_of(rank).is_some() || outputs[rank].contains(FINISHED))
        };
        if !(0..self.ranks).all(passed) {
            for (rank, output) in outputs.iter().enumerate() {
                println!("---- rank {rank}: {:?}\n{output}", statuses[rank]);
            }
            panic!("job {number} of {} ranks, with {:?}, has failed", self.ranks, self.variables);
        }
        outputs
    }

    fn is_expected(&self, rank: usize, status: ExitStatus) -> bool {
        status == self.doom_of(rank).unwrap_or_default()
    }

    fn doom_of(&self, rank: usize) -> Option<ExitStatus> {
        self.doomed.iter().find(|doomed| doomed.0 == rank).map(|doomed| doomed.1)
    }

    /// Waits until all have ended, one has failed, or they hang. The rest are killed: `None`.
    fn await_all(&self, children: &mut [Child]) -> Vec<Option<ExitStatus>> {
        let mut deadline = deadline();
        loop {
            let statuses: Vec<_> =
                children.iter_mut().map(|child| child.try_wait().unwrap()).collect();
            let failed = |(rank, status): (usize, &Option<_>)| {
                status.is_some_and(|status| !self.is_expected(rank, status))
            };
            if statuses.iter().enumerate().any(failed) {
                // The first to fail is not always the cause, so the others get time to speak.
                deadline = deadline.min(Instant::now() + Duration::from_secs(2));
            }
            if statuses.iter().all(Option::is_some) || Instant::now() > deadline {
                children.iter_mut().for_each(|child| _ = child.kill().and_then(|()| child.wait()));
                return statuses;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}
