//! Which operations of different ranks belong together, and who waited for whom in them.

use std::collections::HashMap;

use super::model::{Job, Kind, Outcome, Spot};

/// One collective or creation on all ranks that have begun it, or one message on its two ranks.
pub struct MatchedOp {
    /// In rank order.
    pub spots: Vec<Spot>,
    /// The ranks that it needs, that have a trace, and that have not begun it.
    pub absent: Vec<usize>,
    pub is_message: bool,
}

#[derive(PartialEq, Eq, Hash)]
enum Occasion {
    Creation,
    Collective(u64),
    /// The sender, the receiver, the tag, and how many came before.
    Message([usize; 4]),
}

/// The matched operations, in the order in which their first rank began them.
pub fn matched_ops(job: &Job) -> Vec<MatchedOp> {
    let (mut found, mut counts) = (HashMap::<_, Vec<Spot>>::new(), HashMap::<_, usize>::new());
    for spot in job.spots() {
        let id = &job.context(spot).id;
        let mut attend = |occasion| found.entry((id, occasion)).or_default().push(spot);
        match &job.operation(spot).kind {
            Kind::Creation => attend(Occasion::Creation),
            Kind::Collective(number) => attend(Occasion::Collective(*number)),
            Kind::Messages(peers, tag) => {
                let sent = peers[0].iter().map(|&to| (spot.rank, to));
                for (from, to) in sent
                    .chain(peers[1].iter().map(|&from| (from, spot.rank)))
                    .filter(|(from, to)| from != to)
                {
                    let count = counts.entry((id, spot.rank, from, to, tag)).or_default();
                    attend(Occasion::Message([from, to, *tag as usize, *count]));
                    *count += 1;
                }
            }
        }
    }
    let matched = |((_, occasion), spots): ((_, Occasion), Vec<Spot>)| {
        let needed = match &occasion {
            Occasion::Message(ends) => &ends[..2],
            _ => &job.context(spots[0]).members,
        };
        let is_absent = |rank: &usize| {
            job.ranks.contains_key(rank)
                && spots.binary_search_by_key(rank, |spot| spot.rank).is_err()
        };
        let mut absent: Vec<_> = needed.iter().copied().filter(is_absent).collect();
        absent.sort_unstable();
        MatchedOp { absent, is_message: matches!(occasion, Occasion::Message(_)), spots }
    };
    let mut matched_ops: Vec<_> = found.into_iter().map(matched).collect();
    matched_ops.sort_by_cached_key(|matched| {
        matched.spots.iter().map(|&spot| (job.operation(spot).begin, spot.operation)).min()
    });
    matched_ops
}

/// The first part of an operation, in which a rank that it needs had not begun it.
#[derive(Clone, Copy)]
pub struct Wait {
    pub rank: usize,
    pub nanoseconds: i64,
}

pub type Waits = HashMap<Spot, Wait>;

pub fn waits(job: &Job, matched_ops: &[MatchedOp]) -> Waits {
    let mut waits = Waits::new();
    for MatchedOp { spots, absent, .. } in matched_ops {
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
            if was_needed && nanoseconds > waits.get(&spot).map_or(0, |wait| wait.nanoseconds) {
                waits.insert(spot, Wait { rank, nanoseconds });
            }
        }
    }
    waits
}
