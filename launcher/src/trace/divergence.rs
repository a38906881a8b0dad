//! Where the ranks stopped doing the same, and what came of it.

use std::collections::{BTreeMap, BTreeSet};

use super::matching::MatchedOp;
use super::model::{Job, Kind, Operation, Outcome, Spot, list, span};

/// Of each kind of finding.
const MOST_SHOWN: usize = 16;

pub fn describe(job: &Job, matched_ops: &[MatchedOp]) -> String {
    let mut contexts = BTreeSet::new();
    let firsts = matched_ops.iter().filter(|matched| {
        has_diverged(job, matched) && contexts.insert(&job.context(matched.spots[0]).id)
    });
    let sections = [
        ("The ranks diverged", firsts.map(|matched| sides(job, matched)).collect()),
        ("Failures", failures(job)),
        ("Operations that never ended", unfinished(job)),
    ];
    let section = |(title, findings): (&str, Vec<String>)| {
        let more = findings.len().saturating_sub(MOST_SHOWN);
        let more = (more > 0).then(|| format!("and {more} more"));
        let findings = findings.into_iter().take(MOST_SHOWN).chain(more);
        format!(
            "{title}:\n{}",
            findings
                .map(|finding| format!("  {}\n", finding.replace('\n', "\n  ")))
                .collect::<String>()
        )
    };
    let texts: Vec<_> =
        sections.into_iter().filter(|(_, findings)| !findings.is_empty()).map(section).collect();
    if texts.is_empty() {
        "The ranks did not diverge, and nothing failed.\n".to_owned()
    } else {
        texts.join("\n")
    }
}

fn has_diverged(job: &Job, MatchedOp { spots, absent, is_message }: &MatchedOp) -> bool {
    let operations = || spots.iter().map(|&spot| job.operation(spot));
    // What has ended well has not missed anyone, whatever the files still hold. A send can end well
    // and its recv fail.
    let is_done = |operation: &Operation| operation.outcome == Outcome::Done;
    let has_ended_well =
        if *is_message { operations().all(is_done) } else { operations().any(is_done) };
    // A receive may be posted for a message that never needs to come.
    let is_spare = |operation: &Operation| {
        operation.outcome == Outcome::Cancelled
            && matches!(&operation.kind, Kind::Messages(peers, _) if peers[0].is_empty())
    };
    if has_ended_well || operations().all(is_spare) {
        return false;
    }
    // A mismatch may lie in lists or lengths, of which the calls show nothing.
    let is_mismatch = |&spot: &Spot| {
        let context = job.context(spot);
        let is_first_failed =
            context.operations.iter().position(|operation| operation.outcome == Outcome::Failed)
                == Some(spot.operation);
        context.failure.as_ref().is_some_and(|failure| failure.kind == "Mismatch")
            && is_first_failed
    };
    !absent.is_empty()
        || !is_message
            && operations().any(|operation| operation.call != job.operation(spots[0]).call)
        || spots
            .iter()
            .filter(|&&spot| job.operation(spot).outcome == Outcome::Failed)
            .any(is_mismatch)
}

fn sides(job: &Job, MatchedOp { spots, absent, .. }: &MatchedOp) -> String {
    let (first, mut sides) = (job.operation(spots[0]), BTreeMap::<String, Vec<usize>>::new());
    for &spot in spots {
        sides.entry(job.operation(spot).call.to_string()).or_default().push(spot.rank);
    }
    for &rank in absent {
        sides
            .entry(format!("did not make this call; {}", latest(job, rank)))
            .or_default()
            .push(rank);
    }
    let mut sides: Vec<_> = sides.into_iter().collect();
    sides.sort_by_key(|(_, ranks)| (std::cmp::Reverse(ranks.len()), ranks[0]));
    let place = match first.kind {
        Kind::Creation => "its creation".to_owned(),
        Kind::Collective(number) => format!("operation {number}"),
        Kind::Messages(..) => "a message".to_owned(),
    };
    let lines =
        sides.iter().take(MOST_SHOWN).map(|(what, ranks)| format!("\n  {}: {what}", list(ranks)));
    format!(
        "in context {:?}, at {place}, after {}{}",
        job.context(spots[0]).key,
        span((first.begin - job.start()) as f64),
        lines.collect::<String>()
    )
}

fn latest(job: &Job, rank: usize) -> String {
    let lasts = job.ranks[&rank]
        .contexts
        .iter()
        .filter_map(|context| Some((context, context.operations.last()?)));
    match lasts.max_by_key(|(_, operation)| operation.begin) {
        Some((context, operation)) => {
            format!("its last was in context {:?}, {operation}", context.key)
        }
        None => "it made none".to_owned(),
    }
}

/// Those of one context and cause are shown once, in the words of the first.
fn failures(job: &Job) -> Vec<String> {
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for (&rank, context) in job
        .ranks
        .iter()
        .flat_map(|(rank, traced)| traced.contexts.iter().map(move |context| (rank, context)))
    {
        if let Some(failure) = &context.failure {
            alike
                .entry((&context.key, &context.id, &failure.kind, &failure.ranks))
                .or_default()
                .push((rank, failure));
        }
    }
    let mut found: Vec<_> = alike
        .into_iter()
        .filter_map(|((key, ..), failures)| {
            let (_, first) = failures.iter().min_by_key(|(_, failure)| failure.time)?;
            let mut ranks: Vec<_> = failures.iter().map(|(rank, _)| *rank).collect();
            ranks.dedup();
            let time = span((first.time - job.start()) as f64);
            Some((
                first.time,
                format!(
                    "{} in context {key:?} on {}, after {time}: {}",
                    first.kind,
                    list(&ranks),
                    first.message
                ),
            ))
        })
        .collect();
    found.sort();
    found.into_iter().map(|(_, text)| text).collect()
}

fn unfinished(job: &Job) -> Vec<String> {
    let mut alike = BTreeMap::<_, Vec<usize>>::new();
    for (&rank, traced) in &job.ranks {
        for context in &traced.contexts {
            if let Some(operation) =
                context.operations.iter().find(|operation| operation.outcome == Outcome::Unfinished)
            {
                alike
                    .entry(format!("context {:?}, {operation}", context.key))
                    .or_default()
                    .push(rank);
            }
        }
    }
    alike.into_iter().map(|(what, ranks)| format!("{}: {what}", list(&ranks))).collect()
}
