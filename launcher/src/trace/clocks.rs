//! Putting all hosts' times on the first one's clock.
//!
//! No rank ends a collective before all have begun it. So each collective bounds the offset between
//! two clocks from both sides, and the middle of the tightest bounds is taken. Clocks that share no
//! collective keep their times of day.

use std::collections::{BTreeMap, HashMap};

use super::matching::for_each_matched;
use super::model::{Job, Kind, Outcome};

pub fn align(job: &mut Job) {
    let mut firsts = HashMap::new();
    let clock_of: BTreeMap<_, _> = job
        .ranks
        .iter()
        .map(|(&rank, traced)| (rank, *firsts.entry(traced.clock.clone()).or_insert(rank)))
        .collect();
    if firsts.len() < 2 {
        return;
    }

    // How much must be added to the second clock, at least and at most, to get the first.
    let mut bounds = BTreeMap::<(usize, usize), (i64, i64)>::new();
    for_each_matched(job, |matched| {
        let mut shared = BTreeMap::<usize, (i64, i64)>::new();
        for (spot, operation) in matched.spots.iter().map(|&spot| (spot, job.operation(spot))) {
            if !matches!(operation.kind, Kind::Messages(..)) && operation.outcome == Outcome::Done {
                let (begin, end) = shared.entry(clock_of[&spot.rank]).or_insert((0, i64::MAX));
                (*begin, *end) = (operation.begin.max(*begin), operation.end.min(*end));
            }
        }
        let Some((first, (its_begin, its_end))) = shared.pop_first() else { return };
        for (clock, (begin, end)) in shared {
            let (least, most) = bounds.entry((first, clock)).or_insert((i64::MIN, i64::MAX));
            (*least, *most) = ((its_begin - end).max(*least), (its_end - begin).min(*most));
        }
    });

    let mut offsets = BTreeMap::<usize, i64>::new();
    for &root in clock_of.values() {
        let mut reached = if offsets.contains_key(&root) { Vec::new() } else { vec![(root, 0)] };
        while let Some((clock, offset)) = reached.pop() {
            offsets.insert(clock, offset);
            for (&(first, second), &(least, most)) in
                bounds.iter().filter(|(pair, _)| pair.0 == clock || pair.1 == clock)
            {
                let (other, sign) = if first == clock { (second, 1) } else { (first, -1) };
                if !offsets.contains_key(&other) {
                    reached.push((other, offset.saturating_add(sign * least.midpoint(most))));
                }
            }
        }
    }
    job.ranks.iter_mut().for_each(|(rank, traced)| traced.shift(offsets[&clock_of[rank]]));
}
