//! The slots of one context's members, and the error when one of them is missing.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use leancomm_kernels::{Chunks, padding};

use crate::control::{Endpoint, check_deadline, check_statuses, close_context, fail_context};
use crate::op::{Algorithm, Call};
use crate::os::{Deadline, SharedTimeout};
use crate::transport::PeerStatus;
use crate::transport::shm::{Phase, SharedMemory, Slot, SlotHandle, describe_calls};
use crate::types::{Error, ErrorKind, LocalRank, RemoteError, Result, Table};

/// With up to this many members, each reads all the others' messages. It is also the tree's
/// fan-out.
pub(super) const MOST_READ: usize = 16;

/// Why this rank stops waiting on a channel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Interrupt {
    /// The context is going away. To the peers, this rank has simply left.
    Abandon,
    /// The deadline of `remove` has passed, so a waiting operation's deadline has too.
    Overdue,
    /// The user has called `abort`.
    Abort,
    /// The context has failed outside a session, with the channel's `cause`.
    Failure,
}

/// One rank's view of one context on its node. *Members* are numbered by their index in `handles`.
pub(crate) struct Channel {
    pub endpoint: Arc<Endpoint>,
    /// The transport's, one pointer nearer.
    shm: Arc<SharedMemory>,
    pub handles: Table<LocalRank, SlotHandle>,
    /// This rank's number as a member.
    pub(super) own: LocalRank,
    /// The context has no members on other nodes.
    pub(super) is_whole: bool,
    pub timeout: SharedTimeout,
    /// For tests. It is the same on all members.
    pub forced_algorithm: Option<Algorithm>,
    /// The id of the context's byte streams, once they are open.
    pub id: OnceLock<u64>,
    interrupt: OnceLock<Interrupt>,
    /// With the sequence number at which it happened.
    cause: OnceLock<(Error, u64)>,
}

impl Channel {
    pub(super) fn new(
        endpoint: Arc<Endpoint>,
        handles: Table<LocalRank, SlotHandle>,
        own: LocalRank,
        is_whole: bool,
        timeout: SharedTimeout,
    ) -> Self {
        Self {
            shm: endpoint.shm.clone(),
            endpoint,
            handles,
            own,
            is_whole,
            timeout,
            forced_algorithm: None,
            id: OnceLock::new(),
            interrupt: OnceLock::new(),
            cause: OnceLock::new(),
        }
    }

    pub fn open_streams(&self, id: u64) {
        if self.id.set(id).is_ok() {
            self.endpoint.handler.shared.open(id);
        }
    }

    /// An id that no context of the job has, provided that this context takes another rank's id.
    pub fn spare_id(&self) -> u64 {
        self.handles[self.own].id(self.shm())
    }

    #[inline]
    pub(super) fn shm(&self) -> &SharedMemory {
        &self.shm
    }

    pub fn key(&self) -> String {
        self.handles[self.own].key(self.shm())
    }

    /// A member's world rank.
    pub fn rank_of(&self, member: LocalRank) -> usize {
        self.handles[member].rank(self.shm())
    }

    /// This rank's number among the members.
    #[inline]
    pub fn own(&self) -> LocalRank {
        self.own
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.handles.len()
    }

    /// Whether it has too many members for each to read all the others' inline messages.
    #[inline]
    pub fn is_wide(&self) -> bool {
        self.size() > MOST_READ
    }

    #[inline]
    pub fn members(&self) -> impl ExactSizeIterator<Item = LocalRank> + Clone + use<> {
        (0..self.size()).map(LocalRank)
    }

    /// The numbers of the other members.
    #[inline]
    pub fn peers(&self) -> impl Iterator<Item = LocalRank> + Clone + use<> {
        let own = self.own;
        self.members().filter(move |&member| member != own)
    }

    /// How much of a staging buffer an operation may use.
    #[inline]
    pub fn staging_bytes(&self) -> usize {
        let bytes = self.shm().staging.usable_bytes;
        bytes - padding(bytes)
    }

    #[inline]
    pub fn chunks(&self) -> &Chunks {
        &self.shm().chunks
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&*self.handles)
    }

    #[inline]
    pub(super) fn slot(&self, member: LocalRank) -> &Slot {
        self.handles[member].slot(self.shm())
    }

    /// Makes the running session, and any later one, end with `Aborted` instead of waiting.
    pub fn interrupt(&self, reason: Interrupt) {
        if self.interrupt.set(reason).is_ok() {
            self.ring_every_doorbell();
            self.shm().doorbell().ring();
        }
    }

    /// As `interrupt`, with a failure from outside the sessions. `publish_cause` must follow.
    pub fn interrupt_with(&self, error: &Error, sequence: u64) {
        let _ = self.cause.set((error.clone(), sequence));
        self.interrupt(Interrupt::Failure);
    }

    /// Whether the peers have yet to hear of a failure from outside the sessions.
    pub fn has_cause_to_publish(&self) -> bool {
        self.cause.get().is_some() && self.handles[self.own].is_open(self.shm())
    }

    /// No session may be running.
    pub fn publish_cause(&self) {
        if let Some((error, sequence)) = self.cause.get().filter(|_| self.has_cause_to_publish()) {
            self.fail(error, *sequence);
        }
    }

    #[inline]
    pub fn check_interrupt(&self) -> Result<()> {
        if self.interrupt.get().is_some() { Err(self.interrupted()) } else { Ok(()) }
    }

    /// As `check_interrupt`, but an overdue wait gets one more check, to name the ranks at fault.
    pub fn check_interrupt_or_expire(&self, deadline: &mut Deadline) -> Result<()> {
        if self.interrupt.get() != Some(&Interrupt::Overdue) {
            return self.check_interrupt();
        }
        deadline.expire();
        Ok(())
    }

    /// The error for an operation that was interrupted, or had not started by then.
    #[cold]
    pub fn interrupted(&self) -> Error {
        if let Some((error, _)) = self.cause.get() {
            return error.clone();
        }
        if self.interrupt.get() == Some(&Interrupt::Abort) {
            let rank = self.endpoint.rank;
            return Error::blaming(
                ErrorKind::Aborted,
                vec![rank],
                format!("rank {rank} aborted the context"),
            );
        }
        Error::new(ErrorKind::Aborted, "abandoned, as the context was removed or dropped")
    }

    /// Tells the peers that this rank has stopped, and why. No session may run afterwards.
    pub fn fail(&self, error: &Error, sequence: u64) {
        let shm = self.shm();
        if let (ErrorKind::PeerLost, [lost, ..]) = (error.kind(), error.ranks())
            && *lost != self.endpoint.rank
        {
            let _ = shm.own.header().first_loss.compare_exchange(0, lost + 1, Relaxed, Relaxed);
        }
        if error.kind() == ErrorKind::Timeout {
            shm.own.header().last_timeout.publish(error.ranks().iter().copied());
        }
        let is_abandoned = self.interrupt.get().is_some()
            && error.kind() == ErrorKind::Aborted
            && error.ranks().is_empty();
        if !is_abandoned {
            let report = RemoteError::of(error, self.endpoint.rank, sequence);
            self.handles[self.own].record(shm, &report);
            self.id.get().inspect(|&&id| fail_context(&self.endpoint, id, &report));
        }
        self.handles[self.own].enter(shm, Phase::Failed);
        self.ring_every_doorbell();
    }

    /// Leaves the context. To be called once, with no session running or to come.
    pub fn close(&self) {
        self.id.get().inspect(|&&id| close_context(&self.endpoint, id, self.timeout.get()));
        self.shm().slots.retire(self.shm(), self.handles[self.own], &self.handles);
        self.shm().reclaim();
    }

    /// A waiter sleeps on the doorbell of whichever member it awaits.
    fn ring_every_doorbell(&self) {
        self.members().for_each(|member| self.slot(member).doorbell.ring());
    }

    /// Fails if one of `needed` is gone or has failed.
    pub fn check_status(&self, needed: impl Iterator<Item = LocalRank>) -> Result<()> {
        self.check_statuses(
            needed.map(|member| (self.rank_of(member), self.handles[member].status(self.shm()))),
        )
    }

    /// Fails if a peer has failed or left. A death does not count.
    pub fn check_open(&self) -> Result<()> {
        let mut gone =
            self.peers().filter(|&peer| !self.handles[peer].is_open(self.shm())).peekable();
        if gone.peek().is_none() { Ok(()) } else { self.check_status(gone) }
    }

    pub fn check_statuses(
        &self,
        statuses: impl Iterator<Item = (usize, PeerStatus)>,
    ) -> Result<()> {
        check_statuses(&self.endpoint, statuses, "removed or dropped the context")
    }

    /// Checks the deadline of a wait for the `awaited` world ranks.
    pub fn check_deadline(
        &self,
        call: Call,
        deadline: &mut Deadline,
        awaited: impl Iterator<Item = usize>,
    ) -> Result<()> {
        check_deadline(&self.endpoint, self.handles[self.own], call, deadline, awaited)
    }

    pub fn clear_wait_record(&self) {
        self.slot(self.own).wait_record.end();
    }

    /// Lets the ranks that wait for this one see that a slow transfer is still moving.
    pub fn note_movement(&self) {
        self.slot(self.own).note_movement();
    }

    #[inline]
    pub fn record_call(&self, call: Call) {
        self.slot(self.own).recorder.record(call);
        let (latest, index) =
            (&self.shm().own.header().latest_slot.0, self.handles[self.own].index());
        if latest.load(Relaxed) != index {
            latest.store(index, Relaxed);
        }
    }

    /// Adds to an error the last calls of this rank, and of the first local peers at fault.
    #[cold]
    pub fn quote_recorders(&self, error: &Error) -> Error {
        const MOST_QUOTED: usize = 2;
        let culprits = self.peers().filter(|&peer| error.ranks().contains(&self.rank_of(peer)));
        let quote = |member: LocalRank| {
            let calls = self.slot(member).recorder.calls();
            let is_its_own = self.handles[member].phase(self.shm()).is_some();
            (is_its_own && !calls.is_empty()).then(|| {
                format!(
                    "\n  last calls of rank {}: {}",
                    self.rank_of(member),
                    describe_calls(&calls)
                )
            })
        };
        error.with_remark(
            culprits.take(MOST_QUOTED).chain([self.own]).filter_map(quote).collect::<String>(),
        )
    }
}
