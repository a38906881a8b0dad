//! Where each rank's output goes: to the console, to its log file, or to both.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::output::Sink;

/// torchrun's choice of streams, in which 1 is stdout, 2 is stderr and 3 is both: for all local ranks,
/// or as in "0:1,1:3".
#[derive(Clone)]
struct Streams(Vec<(Option<usize>, u8)>);

fn streams(text: &str) -> Result<Streams, String> {
    let entry = |entry: &str| {
        let (rank, streams) =
            entry.split_once(':').map_or((None, entry), |(rank, rest)| (Some(rank), rest));
        let rank = rank.map(|rank| rank.trim().parse()).transpose().ok()?;
        Some((rank, streams.trim().parse().ok().filter(|&streams| streams <= 3)?))
    };
    let entries = text.split(',').map(entry).collect::<Option<_>>();
    entries.map(Streams).ok_or_else(|| "expected 0 to 3, or a list such as 0:1,1:3".to_owned())
}

fn has(streams: &Option<Streams>, local_rank: usize, sink: Sink) -> bool {
    let bit = match sink {
        Sink::Stdout => 1,
        Sink::Stderr => 2,
    };
    let mut entries = streams.iter().flat_map(|streams| &streams.0);
    entries.any(|&(rank, streams)| rank.is_none_or(|rank| rank == local_rank) && streams & bit != 0)
}

#[derive(Clone)]
struct LocalRanks(Vec<usize>);

fn local_ranks(text: &str) -> Result<LocalRanks, String> {
    let ranks = text.split([',', ' ']).filter(|rank| !rank.is_empty()).map(str::parse);
    ranks
        .collect::<Result<_, _>>()
        .map(LocalRanks)
        .map_err(|_| "expected a list such as 0,2".to_owned())
}

#[derive(Default, clap::Args)]
pub struct Routing {
    /// Start each line of output with its rank, as in "[2] "
    #[arg(long)]
    tag_output: bool,
    /// Append each rank's output to DIR/rank-N.log instead of showing it
    #[arg(long, alias = "log_dir", value_name = "DIR")]
    pub log_dir: Option<PathBuf>,
    /// Show these streams with their ranks, and also log them if there is a --log-dir: 1 is stdout, 2 stderr, 3 both
    #[arg(short, long, value_name = "STREAMS", value_parser = streams)]
    tee: Option<Streams>,
    /// Log only these streams, and show the others
    #[arg(short, long, value_name = "STREAMS", value_parser = streams)]
    redirects: Option<Streams>,
    /// Show only the output of these local ranks, as in 0,2
    #[arg(long, alias = "local_ranks_filter", value_name = "RANKS", value_parser = local_ranks)]
    local_ranks_filter: Option<LocalRanks>,
}

/// Of one stream of one rank.
pub struct Route {
    pub is_logged: bool,
    pub is_shown: bool,
    pub is_tagged: bool,
}

impl Routing {
    pub fn check(&self, ranks: usize) -> Result<()> {
        let mut streams = (0..ranks).flat_map(|rank| [(rank, Sink::Stdout), (rank, Sink::Stderr)]);
        let redirects = streams
            .any(|(rank, sink)| has(&self.redirects, rank, sink) && !has(&self.tee, rank, sink));
        ensure!(
            !redirects || self.log_dir.is_some(),
            "--redirects needs --log-dir, unless --tee has the same streams"
        );
        Ok(())
    }

    pub fn route(&self, local_rank: usize, sink: Sink) -> Route {
        let has = |streams| has(streams, local_rank, sink);
        let (is_teed, logs_all) = (has(&self.tee), self.tee.is_none() && self.redirects.is_none());
        let is_logged = self.log_dir.is_some() && (logs_all || is_teed || has(&self.redirects));
        let filter = self.local_ranks_filter.as_ref();
        let passes =
            filter.is_none_or(|LocalRanks(ranks)| ranks.is_empty() || ranks.contains(&local_rank));
        Route {
            is_logged,
            is_shown: passes && (is_teed || !is_logged),
            is_tagged: self.tag_output || is_teed,
        }
    }
}
