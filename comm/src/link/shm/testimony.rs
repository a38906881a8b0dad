//! What a rank can tell about a neighbour, from that one's slots.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::layout::Phase;
use super::{Host, Seat};
use crate::link::inquiry::Testimony;
use crate::op::Call;

impl Host {
    /// Whether a context of this world rank has failed, so that its end may be another's doing.
    pub(in crate::link) fn has_failure_of(&self, rank: usize) -> bool {
        let mut seats = self.index_of(rank).into_iter().flat_map(|index| self.seats_of(index));
        seats.any(|(seat, _)| seat.slot(self).has_report())
    }

    /// What a world rank of this island is doing, as seen from the context `key`.
    pub(in crate::link) fn testimony(
        &self,
        rank: usize,
        key: &str,
        freshness: Duration,
    ) -> Testimony {
        let mut testimony = Testimony { rank, ..Testimony::default() };
        let Some(index) = self.index_of(rank) else { return testimony };
        let (mut last_seen, mut since, mut busy) = (None, None, None);
        let standing_for =
            if self.has_beaten(index, freshness) { Duration::MAX } else { Duration::ZERO };
        let mut has_context = false;
        let latest_slot = self.segments[index].header().latest_slot.0.load(Relaxed);
        for (seat, phase) in self.seats_of(index).filter(|(_, phase)| *phase != Phase::Closed) {
            let (slot, its_key) = (seat.slot(self), seat.key(self));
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
        let given_up = self.segments[index].header().last_timeout.read(3 * freshness);
        if !has_context && !given_up.is_empty() {
            // It may have removed this very context over that.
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
        testimony.has_gpu_order_wait = self.has_gpu_order_wait(index, freshness);
        testimony.doing =
            [last_seen, busy.or(since)].into_iter().flatten().collect::<Vec<_>>().join("; ");
        testimony
    }
}

impl Seat {
    /// This rank's collective before `call`, which all members have begun, if it is still on record.
    pub(in crate::link) fn collective_before(self, host: &Host, call: Call) -> Option<Call> {
        let is_it = |earlier: &Call| {
            !earlier.is_message() && earlier.sequence.wrapping_add(1) == call.sequence
        };
        self.slot(host).recorder.calls().into_iter().find(is_it)
    }
}
