//! The command line of `leancomm run`.

use std::ffi::OsString;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use clap::parser::ValueSource;

use super::nodes::Nodes;
use super::program::Program;
use super::routing::Routing;
use super::torchrun::Unsupported;
use crate::gpus;
use crate::limits::MAX_LOCAL_RANKS;

pub fn rank_count(text: &str) -> Result<usize, String> {
    match text.trim().parse() {
        Ok(count @ 1..=MAX_LOCAL_RANKS) => Ok(count),
        // What is left of mpirun's flag.
        _ if text == "p" => Err("write -n in place of -np".to_owned()),
        _ => Err(format!("expected a number from 1 to {MAX_LOCAL_RANKS}")),
    }
}

#[derive(Clone, Copy)]
enum RankCount {
    Exactly(usize),
    Gpus,
    Cores,
    GpusOrCores,
}

fn ranks_or_devices(text: &str) -> Result<RankCount, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "gpu" => Ok(RankCount::Gpus),
        "cpu" => Ok(RankCount::Cores),
        "auto" => Ok(RankCount::GpusOrCores),
        "p" => rank_count("p").map(RankCount::Exactly),
        number => {
            rank_count(number).map(RankCount::Exactly).map_err(|error| error + ", gpu, cpu or auto")
        }
    }
}

const DEFAULT_GRACE_SECONDS: u32 = 10;

#[derive(clap::Args)]
pub struct Options {
    /// The number of ranks on this host; gpu or cpu for one on each, and auto for the GPUs if there are any
    #[arg(short = 'n', long, aliases = ["nproc_per_node", "nproc"], value_name = "N", default_value = "1", value_parser = ranks_or_devices)]
    nproc_per_node: RankCount,
    /// What `prepare` has made of that.
    #[arg(skip)]
    pub(super) ranks: usize,
    #[command(flatten)]
    pub(super) nodes: Nodes,
    #[command(flatten)]
    pub(super) routing: Routing,
    /// Let every rank use all cores, instead of a share of its own
    #[arg(long)]
    pub(super) no_bind: bool,
    /// How long ranks may take to end after a signal, before they are killed
    #[arg(long, aliases = ["shutdown-timeout", "shutdown_timeout"], value_name = "SECONDS", default_value_t = DEFAULT_GRACE_SECONDS)]
    pub(super) grace: u32,
    /// Start all ranks again, up to N times, after the job has failed
    #[arg(long, alias = "max_restarts", value_name = "N", default_value_t = 0)]
    pub(super) max_restarts: u32,
    /// Leave the other ranks running when one fails; --max-restarts then restarts only if none succeeds
    #[arg(long)]
    pub(super) keep_going: bool,
    /// The ranks' ROLE_NAME [default: default]
    #[arg(long, value_name = "NAME")]
    pub(super) role: Option<String>,
    #[command(flatten)]
    unsupported: Unsupported,
    #[command(flatten)]
    pub(super) program: Program,
}

impl Options {
    pub fn with_defaults(ranks: usize, command: Vec<OsString>) -> Self {
        Self {
            nproc_per_node: RankCount::Exactly(ranks),
            ranks,
            nodes: Nodes::default(),
            routing: Routing::default(),
            no_bind: false,
            grace: DEFAULT_GRACE_SECONDS,
            max_restarts: 0,
            keep_going: false,
            role: None,
            unsupported: Unsupported::default(),
            program: Program::of(command),
        }
    }

    /// Counts the ranks, and checks the flags here so that a mistake is reported once and not by every rank.
    pub(super) fn prepare(mut self) -> Result<Self> {
        let cores = || Ok(std::thread::available_parallelism()?.get().min(MAX_LOCAL_RANKS));
        self.ranks = match self.nproc_per_node {
            RankCount::Exactly(ranks) => Ok(ranks),
            RankCount::Gpus => gpus::count().context("--nproc-per-node gpu"),
            RankCount::Cores => cores(),
            RankCount::GpusOrCores => gpus::count().or_else(|_| cores()),
        }?;
        self.unsupported.check()?;
        self.routing.check(self.ranks)?;
        self.nodes.check(self.ranks)?;
        ensure!(
            !(self.keep_going && self.max_restarts > 0 && self.nodes.count() > 1),
            "on several hosts, choose --keep-going or --max-restarts: one host's ranks cannot start again while the others go on"
        );
        Ok(self)
    }
}

/// For `leancomm run`, puts the flags that `PET_<FLAG>` variables stand for in front of the user's,
/// unless the user has given the same flag.
pub fn with_torchrun_defaults(mut arguments: Vec<OsString>) -> Result<Vec<OsString>> {
    if arguments.get(1).is_none_or(|command| command != "run") {
        return Ok(arguments);
    }
    let mut command = Options::augment_args(clap::Command::new("run"));
    command.build();
    let typed = command.clone().args_override_self(true).try_get_matches_from(&arguments[1..]);
    // A mistake on the command line is reported later.
    let Ok(typed) = typed else { return Ok(arguments) };
    let is_typed = |flag: &clap::Arg| {
        typed.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine)
    };
    for flag in command.get_arguments().filter(|flag| flag.get_id() != "help" && !is_typed(flag)) {
        let aliases = flag.get_all_aliases().unwrap_or_default();
        for long in flag.get_long().into_iter().chain(aliases).filter(|long| !long.contains('_')) {
            let name = format!("PET_{}", long.replace('-', "_").to_uppercase());
            let value = std::env::var_os(&name).unwrap_or_default();
            let value = value.to_string_lossy();
            let argument = match value.trim() {
                "" => continue,
                value if flag.get_action().takes_values() => format!("--{long}={value}"),
                switch => match switch.to_ascii_lowercase().as_str() {
                    "0" | "false" | "no" | "off" => continue,
                    "1" | "true" | "yes" | "on" => format!("--{long}"),
                    _ => bail!("{name}={value:?} is not 1 or 0"),
                },
            };
            if let Err(error) = command.clone().try_get_matches_from(["run", &argument, "true"]) {
                let error = error.to_string();
                bail!(
                    "{name}: {}",
                    error.lines().next().unwrap_or_default().trim_start_matches("error: ")
                );
            }
            arguments.insert(2, argument.into());
        }
    }
    Ok(arguments)
}
