//! Reading a local peer's wait state from its slots.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::op::Call;
use crate::transport::shm::{Movement, Phase, Segments, SlotHandle};
use crate::types::{from_runs, to_runs, truncate};

/// The most ranks that one answer covers.
pub(super) const LONGEST_ANSWER: usize = 32;

/// A rank's wait state, as seen from the context with a given key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct WaitState {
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
    /// Its latest slow transfer. That of a collective in that context has the age `Duration::MAX`.
    pub movement: Option<Movement>,
}

impl WaitState {
    /// The wait states of `rank` and of the ranks on this node that it waits for, even indirectly.
    pub(super) fn starting_at(
        shm: &Segments,
        rank: usize,
        key: &str,
        freshness: Duration,
    ) -> Vec<Self> {
        let (mut ranks, mut found) = (vec![rank], Vec::new());
        while let Some(&rank) = ranks.get(found.len()).filter(|_| found.len() < LONGEST_ANSWER) {
            let state = Self::of(shm, rank, key, freshness);
            for &next in state.here.iter().chain(&state.elsewhere) {
                if shm.index_of(next).is_some() && !ranks.contains(&next) {
                    ranks.push(next);
                }
            }
            found.push(state);
        }
        found
    }

    /// What a world rank of this node is doing, as seen from the context `key`.
    pub fn of(shm: &Segments, rank: usize, key: &str, freshness: Duration) -> WaitState {
        let mut state = WaitState { rank, ..WaitState::default() };
        let Some(index) = shm.index_of(rank) else { return state };
        let freshness = freshness.max(3 * shm.longest_tick());
        let (mut last_seen, mut since, mut busy) = (None, None, None);
        let valid_for =
            if shm.has_heartbeat(index, freshness) { Duration::MAX } else { Duration::ZERO };
        let mut has_context = false;
        let latest_slot = shm.segments[index].header().latest_slot.0.load(Relaxed);
        for (handle, phase) in
            SlotHandle::all_of(shm, index).filter(|(_, phase)| *phase != Phase::Closed)
        {
            let (slot, its_key) = (handle.slot(shm), handle.key(shm));
            let (awaited, call) = (
                slot.wait_record.read(valid_for),
                slot.recorder.calls().pop().unwrap_or(Call::CREATE),
            );
            if let Some(mut movement) = slot.movement().filter(|_| phase != Phase::Failed)
                && state.movement.is_none_or(|other| movement.idle < other.idle)
            {
                if its_key == key && !call.is_message() {
                    movement.age = Duration::MAX;
                }
                state.movement = Some(movement);
            }
            if its_key == key {
                has_context = true;
                state.here = slot
                    .report()
                    .filter(|_| phase == Phase::Failed)
                    .map_or(awaited, |report| report.culprits);
                last_seen =
                    (call != Call::CREATE).then(|| format!("last seen in {}", call.numbered()));
            } else if phase != Phase::Failed && !awaited.is_empty() {
                state.elsewhere.extend(awaited);
                // Not the recorder's last, which may be a later call, and is never a captured one.
                let (call, _) = slot.waiting_call();
                busy = Some(if call == Call::CREATE {
                    call.scope(&its_key)
                } else {
                    format!("waiting in {}", call.scope(&its_key))
                });
            } else if handle.index() == latest_slot && call != Call::CREATE {
                since = Some(format!("its latest call was in {}", call.scope(&its_key)));
            }
        }
        // Deadlines run out at about the same time. The first to give up is not the one at fault.
        let given_up = shm.segments[index].header().last_timeout.read(3 * freshness);
        if !has_context && !given_up.is_empty() {
            // It may have removed this very context because of that timeout.
            state.here.clone_from(&given_up);
        }
        if busy.is_none() && !given_up.is_empty() {
            (state.elsewhere, busy) = (given_up, Some("it has just given up waiting".to_owned()));
        }
        for ranks in [&mut state.here, &mut state.elsewhere] {
            ranks.retain(|&other| other != rank);
            ranks.sort_unstable();
            ranks.dedup();
        }
        state.has_gpu_order_wait = shm.has_gpu_order_wait(index, freshness);
        state.doing =
            [last_seen, busy.or(since)].into_iter().flatten().collect::<Vec<_>>().join("; ");
        truncate(&mut state.doing, 1000);
        state
    }
}
