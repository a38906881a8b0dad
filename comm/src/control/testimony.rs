//! Reading a local peer's wait state from its slots.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::op::Call;
use crate::transport::shm::{Phase, Seat, Segments};
use crate::types::{from_runs, to_runs, truncate};
use serde::{Deserialize, Serialize};

/// The most ranks that one answer covers.
pub(super) const LONGEST_ANSWER: usize = 32;

/// A rank's wait state, as seen from the context with a given key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Testimony {
    pub rank: usize,
    /// Whom it waits for in that context, or has given up on there.
    #[serde(serialize_with = "to_runs::<96, _>", deserialize_with = "from_runs")]
    pub here: Vec<usize>,
    /// Whom it waits for in other contexts.
    #[serde(serialize_with = "to_runs::<96, _>", deserialize_with = "from_runs")]
    pub elsewhere: Vec<usize>,
    pub doing: String,
    /// One of its operations waits behind another context's, as its GPU runs them in issue order.
    pub has_gpu_order_wait: bool,
}

impl Testimony {
    /// The wait states of `rank` and of the ranks on this node that it waits for, even indirectly.
    pub(super) fn starting_at(
        host: &Segments,
        rank: usize,
        key: &str,
        freshness: Duration,
    ) -> Vec<Self> {
        let (mut ranks, mut found) = (vec![rank], Vec::new());
        while let Some(&rank) = ranks.get(found.len()).filter(|_| found.len() < LONGEST_ANSWER) {
            let testimony = Self::of(host, rank, key, freshness);
            for &next in testimony.here.iter().chain(&testimony.elsewhere) {
                if host.index_of(next).is_some() && !ranks.contains(&next) {
                    ranks.push(next);
                }
            }
            found.push(testimony);
        }
        found
    }

    /// What a world rank of this node is doing, as seen from the context `key`.
    pub fn of(host: &Segments, rank: usize, key: &str, freshness: Duration) -> Testimony {
        let mut testimony = Testimony { rank, ..Testimony::default() };
        let Some(index) = host.index_of(rank) else { return testimony };
        let (mut last_seen, mut since, mut busy) = (None, None, None);
        let standing_for =
            if host.has_beaten(index, freshness) { Duration::MAX } else { Duration::ZERO };
        let mut has_context = false;
        let latest_slot = host.segments[index].header().latest_slot.0.load(Relaxed);
        for (seat, phase) in Seat::all_of(host, index).filter(|(_, phase)| *phase != Phase::Closed)
        {
            let (slot, its_key) = (seat.slot(host), seat.key(host));
            let (awaited, call) = (
                slot.vigil.read(standing_for),
                slot.recorder.calls().pop().unwrap_or(Call::CREATE),
            );
            if its_key == key {
                has_context = true;
                testimony.here = slot
                    .report()
                    .filter(|_| phase == Phase::Failed)
                    .map_or(awaited, |report| report.culprits);
                last_seen =
                    (call != Call::CREATE).then(|| format!("last seen in {}", call.numbered()));
            } else if phase != Phase::Failed && !awaited.is_empty() {
                testimony.elsewhere.extend(awaited);
                busy = Some(if call == Call::CREATE {
                    call.scope(&its_key)
                } else {
                    format!("waiting in {}", call.scope(&its_key))
                });
            } else if seat.index() == latest_slot && call != Call::CREATE {
                since = Some(format!("its latest call was in {}", call.scope(&its_key)));
            }
        }
        // Deadlines run out at about the same time. The first to give up is not the one at fault.
        let given_up = host.segments[index].header().last_timeout.read(3 * freshness);
        if !has_context && !given_up.is_empty() {
            // It may have removed this very context because of that timeout.
            testimony.here.clone_from(&given_up);
        }
        if busy.is_none() && !given_up.is_empty() {
            (testimony.elsewhere, busy) =
                (given_up, Some("it has just given up waiting".to_owned()));
        }
        for ranks in [&mut testimony.here, &mut testimony.elsewhere] {
            ranks.retain(|&other| other != rank);
            ranks.sort_unstable();
            ranks.dedup();
        }
        testimony.has_gpu_order_wait = host.has_gpu_order_wait(index, freshness);
        testimony.doing =
            [last_seen, busy.or(since)].into_iter().flatten().collect::<Vec<_>>().join("; ");
        truncate(&mut testimony.doing, 1000);
        testimony
    }
}
