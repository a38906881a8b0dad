//! Starting the ranks of a case or a soak, and judging how they end.

use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use leancomm_tests::{Simulator, hosts_in, layout_variables};

use crate::case::{Case, Fault};
use crate::rank::{NOTICED, PLANNED_PANIC, STRUCK};

pub const FINISHED: &str = "the rank has finished its part";

/// What has become of a rank. Without a status it has hung.
pub struct Fate {
    pub status: Option<ExitStatus>,
    pub output: String,
}

impl Fate {
    pub fn has_finished(&self) -> bool {
        self.status.is_some_and(|status| status.success()) && self.output.contains(FINISHED)
    }

    fn time_of(&self, event: &str) -> Option<u64> {
        self.output.lines().find_map(|line| line.strip_prefix(event)?.trim().parse().ok())
    }
}

/// Starts this program again for each rank, with its own arguments.
pub fn run_ranks(
    seed: u64,
    layout: &str,
    is_on_gpus: bool,
    settings: &[(&str, &str)],
    limit: Duration,
) -> Vec<Fate> {
    let (folder, simulator) = (tempfile::tempdir().unwrap(), is_on_gpus.then(Simulator::default));
    let (size, log) = (hosts_in(layout).len(), |rank: usize| folder.path().join(rank.to_string()));
    let start = |rank: usize| {
        let log = File::create(log(rank)).unwrap();
        Command::new(std::env::current_exe().unwrap())
            .args(std::env::args_os().skip(1))
            .args(["--as-rank-of", &seed.to_string()])
            .current_dir(folder.path())
            .envs(
                [("RANK", rank), ("WORLD_SIZE", size), ("SIM_GPUS", size)]
                    .map(|(name, number)| (name, number.to_string())),
            )
            .envs([
                ("MASTER_ADDR", "localhost"),
                ("MASTER_PORT", "29500"),
                ("LEANCOMM_TIMEOUT", "40"),
            ])
            .envs(settings.iter().copied())
            .env("TORCHELASTIC_RUN_ID", folder.path())
            .env("_LEANCOMM_SEQUENCE", (u64::MAX - 10).to_string())
            .envs(
                layout_variables(layout, rank)
                    .chain(simulator.iter().flat_map(Simulator::variables)),
            )
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap()
    };
    let (mut children, began): (Vec<Child>, _) = ((0..size).map(start).collect(), Instant::now());
    while began.elapsed() < limit
        && children.iter_mut().any(|child| child.try_wait().unwrap().is_none())
    {
        std::thread::sleep(Duration::from_millis(10));
    }
    let fate = |(rank, mut child): (usize, Child)| {
        let status = child.try_wait().unwrap();
        child.kill().and_then(|()| child.wait()).unwrap();
        Fate { status, output: fs::read_to_string(log(rank)).unwrap() }
    };
    children.into_iter().enumerate().map(fate).collect()
}

pub fn account(fates: &[Fate]) -> String {
    let status = |fate: &Fate| fate.status.map_or("hangs".to_owned(), |status| status.to_string());
    fates
        .iter()
        .enumerate()
        .map(|(rank, fate)| format!("---- rank {rank}: {}\n{}", status(fate), fate.output))
        .collect()
}

/// Returns how long the last survivor took to notice a lone kill, or else what went wrong.
pub fn run_case(case: &Case) -> Result<Option<Duration>, String> {
    let fates = run_ranks(
        case.seed,
        &case.layout,
        case.is_on_gpus,
        &case.settings,
        Duration::from_secs(60),
    );
    let is_as_planned = |(rank, fate): (usize, &Fate)| match (case.fault, fate.status) {
        _ if !case.victims.contains(&rank) => fate.has_finished(),
        (Fault::Kill | Fault::KillTwo, Some(status)) => status.signal() == Some(9),
        (Fault::Exit, Some(status)) => status.success(),
        (Fault::Panic, Some(_)) => fate.output.contains(PLANNED_PANIC),
        _ => fate.has_finished(),
    };
    if !fates.iter().enumerate().all(is_as_planned) {
        return Err(format!("{case:?}\n{}", account(&fates)));
    }
    let times = fates[case.victims[0]]
        .time_of(STRUCK)
        .zip(fates.iter().filter_map(|fate| fate.time_of(NOTICED)).max());
    Ok(times
        .filter(|_| case.fault == Fault::Kill)
        .map(|(struck, noticed)| Duration::from_nanos(noticed - struck)))
}
