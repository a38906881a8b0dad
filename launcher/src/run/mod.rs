//! `leancomm run`.
//!
//! It is two processes, so that either can clean up when the other is killed. The *front* is the
//! one that the user started: it takes signals and passes them down a pipe. Its child, the
//! *supervisor*, starts and watches the ranks in a session of its own, and kills all that is left
//! when that pipe closes.

mod binding;
mod blame;
mod children;
mod front;
mod job;
mod nodes;
mod output;
mod ranks;
mod supervisor;

use std::ffi::OsString;
use std::path::PathBuf;

pub use front::launch;

/// The library's limit for one host.
const MAX_RANKS: usize = 1024;

pub fn rank_count(text: &str) -> Result<usize, String> {
    match text.trim().parse() {
        Ok(count @ 1..=MAX_RANKS) => Ok(count),
        // What is left of mpirun's flag.
        _ if text == "p" => Err("write -n in place of -np".to_owned()),
        _ => Err(format!("expected a number from 1 to {MAX_RANKS}")),
    }
}

const DEFAULT_GRACE_SECONDS: u32 = 10;

#[derive(clap::Args)]
pub struct Options {
    /// The number of ranks on this host
    #[arg(short = 'n', long = "nproc-per-node", alias = "nproc_per_node", value_name = "N", value_parser = rank_count)]
    ranks: usize,
    #[command(flatten)]
    nodes: nodes::Nodes,
    /// Start each line of output with its rank, as in "[2] "
    #[arg(long, conflicts_with = "log_dir")]
    tag_output: bool,
    /// Append each rank's output to DIR/rank-N.log instead of showing it
    #[arg(long, value_name = "DIR")]
    log_dir: Option<PathBuf>,
    /// Let every rank use all cores, instead of a share of its own
    #[arg(long)]
    no_bind: bool,
    /// How long ranks may take to end after a signal, before they are killed
    #[arg(long, value_name = "SECONDS", default_value_t = DEFAULT_GRACE_SECONDS)]
    grace: u32,
    /// Start all ranks again, up to N times, after the job has failed
    #[arg(long, alias = "max_restarts", value_name = "N", default_value_t = 0)]
    max_restarts: u32,
    /// Leave the other ranks running when one fails; --max-restarts then restarts only if none succeeds
    #[arg(long)]
    keep_going: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Options {
    /// The ranks that this command starts.
    fn world_ranks(&self) -> std::ops::Range<usize> {
        let first = self.nodes.node_rank * self.ranks;
        first..first + self.ranks
    }

    pub fn with_defaults(ranks: usize, command: Vec<OsString>) -> Self {
        Self {
            ranks,
            nodes: nodes::Nodes::default(),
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
