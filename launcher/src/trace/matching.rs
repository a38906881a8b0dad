//! Which operations of different ranks belong together, and who waited for whom in them.

use std::collections::{BTreeMap, HashMap};

use super::model::{Job, Kind, Outcome, Spot};

/// One collective or creation on all ranks that have begun it, or one message on its two ranks.
pub struct MatchedOp {
    /// In rank order.
    pub spots: Vec<Spot>,
    /// The ranks that it needs, that have a trace, and that have not begun it.
    pub absent: Vec<usize>,
    pub is_message: bool,
}

/// The ranks' parts of one context, in rank order: each a rank and its index for the context.
type Parts = [(usize, usize)];

/// Calls `visit` for each matched operation. They are not kept, as they would take more memory than
/// the traces.
pub fn for_each_matched(job: &Job, mut visit: impl FnMut(MatchedOp)) {
    let mut contexts = BTreeMap::<_, Vec<_>>::new();
    for (&rank, traced) in &job.ranks {
        for (index, context) in traced.contexts.iter().enumerate() {
            contexts.entry(&context.id).or_default().push((rank, index));
        }
    }
    let mut visit = |mut spots: Vec<Spot>, needed: &[usize], is_message| {
        spots.sort_by_key(|spot| spot.rank);
        let is_absent = |rank: &usize| {
            job.ranks.contains_key(rank)
                && spots.binary_search_by_key(rank, |spot| spot.rank).is_err()
        };
        let mut absent: Vec<_> = needed.iter().copied().filter(is_absent).collect();
        absent.sort_unstable();
        visit(MatchedOp { spots, absent, is_message });
    };
    for parts in contexts.values() {
        match_collectives(job, parts, &mut visit);
        match_messages(job, parts, &mut visit);
    }
}

/// Each operation's part and index, with its kind.
fn kinds_in<'a>(job: &'a Job, parts: &'a Parts) -> impl Iterator<Item = ([u32; 2], &'a Kind)> {
    parts.iter().enumerate().flat_map(|(part, (rank, context))| {
        let operations = job.ranks[rank].contexts[*context].operations.iter().enumerate();
        operations.map(move |(index, operation)| ([part as u32, index as u32], &operation.kind))
    })
}

fn spot_at(parts: &Parts, [part, operation]: [u32; 2]) -> Spot {
    let (rank, context) = parts[part as usize];
    Spot { rank, context, operation: operation as usize }
}

fn match_collectives(job: &Job, parts: &Parts, visit: &mut impl FnMut(Vec<Spot>, &[usize], bool)) {
    let numbered = |(at, kind): (_, &Kind)| match kind {
        Kind::Creation => Some((None, at)),
        Kind::Collective(number) => Some((Some(*number), at)),
        Kind::Messages(_) => None,
    };
    let mut all: Vec<_> = kinds_in(job, parts).filter_map(numbered).collect();
    all.sort_unstable();
    for alike in all.chunk_by(|one, next| one.0 == next.0) {
        let spots: Vec<_> = alike.iter().map(|&(_, at)| spot_at(parts, at)).collect();
        let members = &job.context(spots[0]).members;
        visit(spots, members, false);
    }
}

/// The nth send from one rank to another with a tag meets the nth receive.
fn match_messages(job: &Job, parts: &Parts, visit: &mut impl FnMut(Vec<Spot>, &[usize], bool)) {
    let mut all = Vec::new();
    for (at, kind) in kinds_in(job, parts) {
        if let Kind::Messages(messages) = kind {
            let own = spot_at(parts, at).rank as u16;
            let sent = messages.to().iter().map(|&to| [own, to]);
            let ends = sent.chain(messages.from().iter().map(|&from| [from, own]));
            all.extend(ends.filter(|[from, to]| from != to).map(|ends| (ends, messages.tag, at)));
        }
    }
    all.sort_unstable();
    for alike in all.chunk_by(|one, next| (one.0, one.1) == (next.0, next.1)) {
        let first_rank = spot_at(parts, alike[0].2).rank;
        let (one, other) =
            alike.split_at(alike.partition_point(|end| spot_at(parts, end.2).rank == first_rank));
        for index in 0..one.len().max(other.len()) {
            let ends = [one, other].into_iter().filter_map(|side| side.get(index));
            visit(
                ends.map(|end| spot_at(parts, end.2)).collect(),
                &alike[0].0.map(usize::from),
                true,
            );
        }
    }
}

/// The first part of an operation, in which a rank that it needs had not begun it.
#[derive(Clone, Copy, Default)]
pub struct Wait {
    pub rank: usize,
    pub nanoseconds: i64,
}

/// By rank and context, and then by operation.
pub struct Waits(HashMap<(usize, usize), Vec<Wait>>);

impl Waits {
    pub fn get(&self, spot: Spot) -> Option<Wait> {
        Some(self.0.get(&(spot.rank, spot.context))?[spot.operation])
            .filter(|wait| wait.nanoseconds > 0)
    }

    pub fn in_job(job: &Job) -> Self {
        let mut waits = HashMap::new();
        for_each_matched(job, |MatchedOp { spots, absent, .. }| {
            let last = spots
                .iter()
                .map(|&spot| (job.operation(spot).begin, spot.rank))
                .max()
                .expect("a matched operation has a rank");
            // Nobody need be waiting for what is posted.
            for &spot in spots.iter().filter(|&&spot| !job.operation(spot).is_posted) {
                let operation = job.operation(spot);
                // One that has ended well has done without the absent, or their traces end early.
                let (arrival, rank) = absent
                    .first()
                    .filter(|_| operation.outcome != Outcome::Done)
                    .map_or(last, |&rank| (i64::MAX, rank));
                let was_needed = operation.outcome != Outcome::Done || arrival <= operation.end;
                let nanoseconds = arrival.min(operation.end) - operation.begin;
                let none = || vec![Wait::default(); job.context(spot).operations.len()];
                let known = &mut waits.entry((spot.rank, spot.context)).or_insert_with(none)
                    [spot.operation];
                if was_needed && nanoseconds > known.nanoseconds {
                    *known = Wait { rank, nanoseconds };
                }
            }
        });
        Self(waits)
    }
}
