//! A tracker's end, in `remove` and in a drop.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use super::family::Member;
use super::lifecycle::Tracker;
use super::open::OpenOperations;
use crate::backend::ccl::abort::Handles;
use crate::op::Data;
use crate::os::{Backoff, lock};
use crate::team::Interrupt;
use crate::types::{ContextRank, Result};

/// How long a drop lingers for peers to receive what this rank's kernels have already sent.
const LINGER: Duration = Duration::from_secs(1);

impl Tracker {
    /// Polls until `ready` or a failure, for at most `limit`. Returns `false` on timeout.
    fn await_state(&self, limit: Duration, ready: impl Fn(&OpenOperations) -> bool) -> bool {
        Backoff::until(limit, || {
            self.poller.wake();
            self.with_state(|state| state.advance().map(|()| ready(state))).unwrap_or(true)
        })
    }

    /// Refuses further operations, and waits for the open ones. Returns whether they have ended. It
    /// leaves out the receives for which nothing has been sent.
    pub fn drain(&self) -> bool {
        self.is_removed.store(true, Relaxed);
        let _ = self.with_state(|state| {
            state.is_draining = true;
            Ok(())
        });
        let drained = self.await_state(self.timeout.get().duration, OpenOperations::is_drained);
        if !drained {
            let _ = self.with_state(|state| self.examine(state).and_then(|()| state.expire()));
        }
        drained
    }

    /// After `drain`: waits for the peers to finish the operations too.
    pub fn await_peers(&self) {
        self.await_state(self.timeout.get().duration, |state| {
            state.first_open().is_some() || !state.is_awaited()
        });
    }

    /// For each member that has sent messages which were not received: its world rank, and the first.
    pub fn unreceived(&self) -> Vec<(usize, Data, u32)> {
        let first = |state: &mut OpenOperations, member: ContextRank| {
            state.unreceived(member).map(|(data, tag)| (state.team.ranks[member], data, tag))
        };
        let all = |state: &mut OpenOperations| {
            Ok(state.team.members().filter_map(|member| first(state, member)).collect())
        };
        self.with_state(all).unwrap_or_default()
    }

    /// What `remove` returns, given whether all work has `drained`.
    pub fn on_removal(&self, drained: bool) -> Result<()> {
        let failure = self.check_failure();
        if self.role.family.is_reported.load(Relaxed) {
            let _ = self.failure.report(failure);
        }
        self.failure.on_removal(self.rank, Ok(drained), self.timeout.get().duration)
    }

    /// Ends all of a context's kernels, after lingering for the peers to receive their data.
    pub fn abandon(all: &[&Self]) {
        let start = Instant::now();
        all.iter().for_each(|tracker| tracker.ask_poller(LINGER.saturating_sub(start.elapsed())));
        let is_clear = |state: &OpenOperations| state.first_open().is_none() && !state.is_awaited();
        let start = Instant::now();
        for tracker in all {
            let limit = LINGER.saturating_sub(start.elapsed());
            tracker.await_state(limit, |state| state.has_work_on_the_gpu() || is_clear(state));
        }
        all.iter().for_each(|tracker| tracker.leave());
        // The drop of one frees memory, which may wait for the kernel of another.
        all.iter().for_each(|tracker| tracker.abort_communicator()); // edge: all aborts before any free
    }

    /// Tells the peers that this rank has left. All of a context's trackers must, before any `end`s:
    /// see `Family::abort`.
    pub fn leave(&self) {
        let mut open = lock(&self.open);
        let Some((state, _)) = open.take() else { return };
        if let Some(call) = state.first_call() {
            state.team.channel.interrupt(Interrupt::Abandon);
            let error = self.failure.set(&state.team, call, state.team.channel.interrupted());
            self.abandon_kernels(&state, &error); // edge: the kernels of a dropped context
        }
        state.team.channel.close();
        state.trace.close();
        self.role.family.owes_notices.fetch_or(state.owes_notices(), SeqCst);
    }

    /// Returns the handles that NCCL is now freeing, unless the context had ended before.
    pub fn end(&self) -> Option<&Arc<Handles>> {
        self.leave();
        self.abort_communicator();
        Some(&self.communicator.as_ref()?.handles).filter(|_| !self.has_ended.swap(true, Relaxed))
    }
}
