//! Where the ranks stopped doing the same, and what came of it.

use std::collections::BTreeMap;

use super::culprits::WaitForGraph;
use super::matching::{MatchedOp, for_each_matched};
use super::model::{Job, Kind, Operation, Outcome, Spot};
use crate::text::{list, span};

/// Of each kind of finding.
const MOST_SHOWN: usize = 16;

pub fn describe(job: &Job) -> String {
    let (mut firsts, mut graph) = (BTreeMap::new(), WaitForGraph::of_failures(job));
    for_each_matched(job, |matched| {
        graph.add(job, &matched);
        if has_diverged(job, &matched) {
            let start =
                matched.spots.iter().map(|&spot| (job.operation(spot).begin, spot.operation)).min();
            let id = &job.context(matched.spots[0]).id;
            if firsts.get(id).is_none_or(|(first, _)| start < *first) {
                firsts.insert(id, (start, matched));
            }
        }
    });
    let mut firsts: Vec<_> = firsts.into_values().collect();
    firsts.sort_by_key(|(start, _)| *start);
    let sections = [
        ("The ranks diverged", firsts.iter().map(|(_, matched)| sides(job, matched)).collect()),
        ("Failures", failures(job)),
        ("Operations that never ended", unfinished(job)),
        (
            "At fault",
            graph.findings(|rank| job.ranks.contains_key(&rank).then(|| latest(job, rank))),
        ),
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
            && matches!(&operation.kind, Kind::Messages(messages) if messages.to().is_empty())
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
            format!("its last call was in context {:?}, {operation}", context.key)
        }
        None => "it made no call".to_owned(),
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
    let mut alike = BTreeMap::<_, (Vec<usize>, i64)>::new();
    for (&rank, traced) in &job.ranks {
        for context in &traced.contexts {
            if let Some(operation) =
                context.operations.iter().find(|operation| operation.outcome == Outcome::Unfinished)
            {
                let what = format!("context {:?}, {operation}", context.key);
                let (ranks, begin) = alike.entry(what).or_insert((Vec::new(), i64::MAX));
                ranks.push(rank);
                *begin = operation.begin.min(*begin);
            }
        }
    }
    let (now, when) = match job.ranks.values().filter_map(|rank| rank.read_at).max() {
        Some(now) => (now, "ago, and the job is still running"),
        None => (job.end(), "before the trace ends"),
    };
    let line = |(what, (ranks, begin)): (String, (Vec<usize>, i64))| {
        format!("{}: {what}; begun {} {when}", list(&ranks), span(now.saturating_sub(begin) as f64))
    };
    alike.into_iter().map(line).collect()
}
