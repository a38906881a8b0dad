//! Telling the ranks at fault from those that only waited for them.

use std::collections::{BTreeMap, BTreeSet};

use super::matching::MatchedOp;
use super::model::{Job, Outcome};
use crate::text::list;

/// For each rank, the ranks that it has blamed, or that its last operations have waited for in vain.
pub struct WaitForGraph {
    edges: BTreeMap<usize, BTreeSet<usize>>,
    /// The ranks whose own errors blame them.
    confessed: BTreeSet<usize>,
}

impl WaitForGraph {
    pub fn of_failures(job: &Job) -> Self {
        let mut graph = Self { edges: BTreeMap::new(), confessed: BTreeSet::new() };
        for (&rank, traced) in &job.ranks {
            for failure in traced.contexts.iter().filter_map(|context| context.failure.as_ref()) {
                if failure.ranks.contains(&rank) {
                    graph.confessed.insert(rank);
                } else if !failure.ranks.is_empty() {
                    graph.edges.entry(rank).or_default().extend(&failure.ranks);
                }
            }
        }
        graph
    }

    /// A failure has named its ranks already, and nobody need be waiting for what is posted.
    pub fn add(&mut self, job: &Job, MatchedOp { spots, absent, .. }: &MatchedOp) {
        for &spot in spots.iter().filter(|_| !absent.is_empty()) {
            let operation = job.operation(spot);
            if operation.outcome == Outcome::Unfinished && !operation.is_posted {
                self.edges.entry(spot.rank).or_default().extend(absent);
            }
        }
    }

    /// `latest` says where a rank was last seen.
    pub fn findings(&self, latest: impl Fn(usize) -> Option<String>) -> Vec<String> {
        let awaited: BTreeSet<_> = self.edges.values().flatten().copied().collect();
        let is_culprit =
            |rank: &usize| self.confessed.contains(rank) || !self.edges.contains_key(rank);
        let (culprits, between): (Vec<_>, Vec<_>) = awaited.into_iter().partition(is_culprit);
        if culprits.is_empty() {
            let circle = format!("no single rank: {} waited for each other", list(&between));
            return between.first().map(|_| circle).into_iter().collect();
        }
        let victims: Vec<_> = self.edges.keys().copied().filter(|rank| !is_culprit(rank)).collect();
        let line = |rank| {
            format!("rank {rank}: {}", latest(rank).unwrap_or("it has left no trace".to_owned()))
        };
        let victims =
            (!victims.is_empty()).then(|| format!("only held up by others: {}", list(&victims)));
        culprits.into_iter().map(line).chain(victims).collect()
    }
}
