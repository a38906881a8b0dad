//! The command line of `leancomm run`.

use std::ffi::OsString;
use std::path::PathBuf;

use super::nodes::Nodes;
use crate::limits::MAX_LOCAL_RANKS;

pub fn rank_count(text: &str) -> Result<usize, String> {
    match text.trim().parse() {
        Ok(count @ 1..=MAX_LOCAL_RANKS) => Ok(count),
        // What is left of mpirun's flag.
        _ if text == "p" => Err("write -n in place of -np".to_owned()),
        _ => Err(format!("expected a number from 1 to {MAX_LOCAL_RANKS}")),
    }
}

const DEFAULT_GRACE_SECONDS: u32 = 10;

#[derive(clap::Args)]
pub struct Options {
    /// The number of ranks on this host
    #[arg(short = 'n', long = "nproc-per-node", alias = "nproc_per_node", value_name = "N", value_parser = rank_count)]
    pub(super) ranks: usize,
    #[command(flatten)]
    pub(super) nodes: Nodes,
    /// Start each line of output with its rank, as in "[2] "
    #[arg(long, conflicts_with = "log_dir")]
    pub(super) tag_output: bool,
    /// Append each rank's output to DIR/rank-N.log instead of showing it
    #[arg(long, value_name = "DIR")]
    pub(super) log_dir: Option<PathBuf>,
    /// Let every rank use all cores, instead of a share of its own
    #[arg(long)]
    pub(super) no_bind: bool,
    /// How long ranks may take to end after a signal, before they are killed
    #[arg(long, value_name = "SECONDS", default_value_t = DEFAULT_GRACE_SECONDS)]
    pub(super) grace: u32,
    /// Start all ranks again, up to N times, after the job has failed
    #[arg(long, alias = "max_restarts", value_name = "N", default_value_t = 0)]
    pub(super) max_restarts: u32,
    /// Leave the other ranks running when one fails; --max-restarts then restarts only if none succeeds
    #[arg(long)]
    pub(super) keep_going: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    pub(super) command: Vec<OsString>,
}

impl Options {
    /// The ranks that this command starts.
    pub(super) fn world_ranks(&self) -> std::ops::Range<usize> {
        let first = self.nodes.node_rank * self.ranks;
        first..first + self.ranks
    }

    pub fn with_defaults(ranks: usize, command: Vec<OsString>) -> Self {
        Self {
            ranks,
            nodes: Nodes::default(),
            tag_output: false,
            log_dir: None,
            no_bind: false,
            grace: DEFAULT_GRACE_SECONDS,
            max_restarts: 0,
            keep_going: false,
            command,
        }
    }
}
