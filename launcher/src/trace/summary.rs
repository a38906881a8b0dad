//! Where the time went: by operation, and by the rank that was waited for.

use std::collections::{BTreeMap, BTreeSet};

use super::matching::Waits;
use super::model::{Job, Outcome};
use crate::text::{list, span};

const MOST_ROWS: usize = 40;

/// The first `texts` columns are set to the left, and the others to the right.
fn table<const N: usize>(
    title: &str,
    header: [&str; N],
    texts: usize,
    mut rows: Vec<[String; N]>,
) -> String {
    let left_out = rows.len().saturating_sub(MOST_ROWS);
    rows.truncate(MOST_ROWS);
    rows.insert(0, header.map(str::to_owned));
    let widths: [_; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let mut text = format!("{title}\n");
    for row in rows {
        for (column, (cell, width)) in row.iter().zip(widths).enumerate() {
            let padding = " ".repeat(width - cell.chars().count());
            text += &if column < texts {
                format!("  {cell}{padding}")
            } else {
                format!("  {padding}{cell}")
            };
        }
        text += "\n";
    }
    if left_out > 0 { format!("{text}  and {left_out} with less time\n") } else { text }
}

pub fn heading(job: &Job) -> String {
    let hosts: BTreeSet<_> = job.ranks.values().map(|rank| &rank.host).collect();
    let counted = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let mut text = format!(
        "job {}: {} on {}, {}\n",
        job.id,
        counted(job.world_size, "rank"),
        counted(hosts.len(), "host"),
        span((job.end() - job.start()) as f64)
    );
    let missing: Vec<_> =
        (0..job.world_size).filter(|rank| !job.ranks.contains_key(rank)).collect();
    if !missing.is_empty() {
        text += &format!(
            "there is no trace of {}; copy all hosts' files into the folder\n",
            list(&missing)
        );
    }
    text
}

/// Sums over all ranks.
#[derive(Default)]
struct Total {
    ranks: BTreeSet<usize>,
    calls: f64,
    bytes: f64,
    time: f64,
    waiting: f64,
}

/// A row has the finished calls of one kind whose sizes are within a factor of two.
pub fn operations(job: &Job, waits: &Waits) -> String {
    let mut totals = BTreeMap::<_, Total>::new();
    for spot in job.spots().filter(|&spot| job.operation(spot).outcome == Outcome::Done) {
        let operation = job.operation(spot);
        let total = totals
            .entry((&job.context(spot).key, &operation.name, operation.bytes.checked_ilog2()))
            .or_default();
        total.ranks.insert(spot.rank);
        total.calls += 1.0;
        total.bytes += operation.bytes as f64;
        total.time += (operation.end - operation.begin) as f64;
        total.waiting += waits.get(spot).map_or(0.0, |wait| wait.nanoseconds as f64);
    }
    let mut totals: Vec<_> = totals.into_iter().collect();
    totals.sort_by(|(_, one), (_, other)| {
        (other.time / other.ranks.len() as f64).total_cmp(&(one.time / one.ranks.len() as f64))
    });
    let rows =
        totals.into_iter().map(|((key, name, _), Total { ranks, calls, bytes, time, waiting })| {
            [
                format!("{key:?}"),
                name.to_string(),
                format!("{:.0}", bytes / calls),
                format!("{:.0}", calls / ranks.len() as f64),
                span(time / ranks.len() as f64),
                span(time / calls),
                format!("{:.0}%", 100.0 * waiting / time.max(1.0)),
                if bytes > 0.0 {
                    format!("{:.3}", bytes / (time - waiting).max(1.0))
                } else {
                    "-".to_owned()
                },
            ]
        });
    let title =
        "Operations, as means over their ranks. GB/s leaves out the waiting for a late rank.";
    table(
        title,
        ["context", "operation", "bytes", "calls", "total", "each", "waiting", "GB/s"],
        2,
        rows.collect(),
    )
}

pub fn stragglers(job: &Job, waits: &Waits) -> String {
    // The sum and the longest of the others' waits for the rank, and the sum of its own.
    let mut totals: BTreeMap<_, [f64; 3]> =
        job.ranks.keys().map(|&rank| (rank, [0.0; 3])).collect();
    for (spot, wait) in job.spots().filter_map(|spot| Some((spot, waits.get(spot)?))) {
        let [sum, longest, _] = totals.entry(wait.rank).or_default();
        (*sum, *longest) = (*sum + wait.nanoseconds as f64, longest.max(wait.nanoseconds as f64));
        totals.entry(spot.rank).or_default()[2] += wait.nanoseconds as f64;
    }
    let mut totals: Vec<_> = totals.into_iter().collect();
    totals.sort_by(|(_, one), (_, other)| other[0].total_cmp(&one[0]));
    let row = |(rank, [sum, longest, own]): (usize, [f64; 3])| {
        [rank.to_string(), job.ranks[&rank].host.clone(), span(sum), span(longest), span(own)]
    };
    let title = "Waiting, which counts against the last rank to begin an operation.";
    table(
        title,
        ["rank", "host", "others waited", "at the longest", "it waited"],
        2,
        totals.into_iter().map(row).collect(),
    )
}
