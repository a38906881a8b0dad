//! An engine's `isend`s and `irecv`s: issuing them, working on them, and ending them with the context.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard, Weak};
use std::time::{Duration, Instant};

use super::engine::Engine;
use super::nonblocking::{Finished, MessageQueues, Need, Nonblocking, Posted, Tended};
use crate::backend::failure::CallError;
use crate::device::host::{
    CpuEvent, CpuStream, Detached, MessageBuffer, OpenMessage, Progress, StreamPosition, Tail,
};
use crate::op::{Call, Data, Direction, Message, Op, Signature};
use crate::os::{lock, try_lock};
use crate::team::{EarlierMessages, Team, Turns};
use crate::types::{ContextRank, ElementType, Error, Result};

/// After this time a caller leaves the work to the message thread, which keeps the deadline.
const LONGEST_SPIN: Duration = Duration::from_millis(10);

/// A longer send is not worth the attempt to finish it within its call.
const LONGEST_AT_ONCE: usize = 24 << 10;

/// How many rounds the open messages get for each of a `send` or `recv`.
const ROUNDS_ALONGSIDE: usize = 4;

impl Engine {
    #[inline]
    pub fn context(&self) -> (&Team, &Turns) {
        (&self.team, &self.turns)
    }

    /// Issues a message. `issuer` is the lock on the context's order, and is released early.
    pub fn post(
        self: &Arc<Self>,
        (message, buffer): (Message, MessageBuffer<'_>),
        stream: &CpuStream,
        mut issuer: impl std::ops::DerefMut<Target: AsMut<Tail>>,
    ) -> Result<CpuEvent> {
        let nonblocking = self.nonblocking();
        let mut queues = nonblocking.lock_for_caller();
        let call = Call::of(0, Op::Message(message));
        if message.data.bytes() <= LONGEST_AT_ONCE
            && !self.trace.is_on()
            && let Some(body) = buffer.ready_source(stream)
            && queues.send_at_once(self.context(), &message, body)
        {
            self.record_between_operations(call);
            return Ok(CpuEvent::done());
        }
        if !queues.is_tended {
            nonblocking.notices.thread.add(self.clone())?;
            queues.is_tended = true;
        }
        let mut waiting = None;
        let event = self.work(queues, |queues, finished| {
            queues.issued += 1;
            let progress: Weak<Self> = Arc::downgrade(self);
            let (buffer, earlier) =
                Detached::issue(stream, buffer, (message, queues.issued), progress);
            let has_turn = message.tag == 0 && message.peer != self.team.own.0;
            let turn = has_turn.then(|| self.turns.take(&message));
            let behind =
                turn.filter(|turn| !turn.has_come()).and_then(|_| issuer.as_mut().pending());
            drop(issuer);
            waiting = (!earlier.is_empty()).then_some((earlier, queues.issued));

            self.record_between_operations(call);
            let (event, post) =
                (buffer.event(), self.trace.post(Signature::Op(Op::Message(message))));
            let (turn, is_delayed) =
                (turn.map_or(0, |turn| turn.number), waiting.is_some() || behind.is_some());
            let posted = Posted { buffer, post, turn, behind, is_delayed, moved: 0 };
            queues.add(self.context(), Box::new(posted), finished).map(|()| event)
        });
        if let Some((earlier, number)) = waiting {
            earlier.wake_after(&nonblocking.notices.unblocking(message, number));
        }
        self.check_backlog();
        event
    }

    /// Runs `work` on the locked queues, unless the context has failed or ended. An error fails the
    /// context. The messages that have ended are finished once the lock is released.
    #[inline]
    pub fn work<T>(
        &self,
        mut queues: MutexGuard<'_, MessageQueues>,
        work: impl FnOnce(&mut MessageQueues, &mut Finished) -> Result<T, CallError>,
    ) -> Result<T> {
        let (nonblocking, mut finished) = (self.nonblocking(), Finished::new());
        if nonblocking.notices.has_any() {
            queues.take_notices(&self.team, &nonblocking.notices, &mut finished);
            nonblocking.is_watched.store(queues.has_watched(), Relaxed);
        }
        let outcome = self.check_running().and_then(|()| {
            work(&mut queues, &mut finished)
                .map_err(|failure| self.fail_between_operations(failure))
        });
        if let Err(error) = &outcome
            && !queues.is_abandoned()
        {
            queues.abandon(&self.team, error.clone(), &mut finished);
        }
        queues.open -= finished.len();
        nonblocking.open.store(queues.open, Relaxed);
        for (posted, _) in finished.iter().filter(|(_, outcome)| outcome.is_ok()) {
            self.trace.complete(posted.post);
        }
        drop(queues);
        finished.into_iter().for_each(|(posted, outcome)| posted.buffer.finish(outcome));
        outcome
    }

    #[inline]
    fn check_running(&self) -> Result<()> {
        self.failure.check()?;
        let scope = |error: Error| error.within(Call::between(0).scope(&self.failure.key));
        self.team.channel.check_interrupt().map_err(scope)
    }

    /// One round by a caller, unless another thread is at it. Returns whether anything has moved.
    #[inline]
    fn try_round(&self) -> bool {
        let nonblocking = self.nonblocking();
        nonblocking.is_attended.store(true, Relaxed);
        try_lock(&nonblocking.queues).is_some_and(|queues| {
            self.work(queues, |queues, finished| queues.step(self.context(), finished))
                .unwrap_or(false)
        })
    }

    /// Waits for the sends, and for the receives whose messages have come. Returns whether they have
    /// ended, each within the deadline.
    pub fn drain_messages(&self) -> Result<bool> {
        let (queues, timeout) =
            (&self.nonblocking().queues, self.team.channel.timeout.get().duration);
        loop {
            let committed = self.work(lock(queues), |queues, finished| {
                queues.read_everything(self.context(), finished)?;
                Ok(queues.committed(&self.team))
            });
            let Some(committed) = committed.ok().filter(|all| !all.is_empty()) else {
                return Ok(true);
            };
            for message in &committed {
                if !message.wait_at_most(timeout)? {
                    self.warn_of_unreceived();
                    let _ =
                        self.work(lock(queues), |queues, _| queues.expire(self.context(), message));
                    return Ok(false);
                }
            }
        }
    }

    pub fn warn_of_unreceived(&self) {
        let unreceived = self
            .work(lock(&self.nonblocking().queues), |queues, _| Ok(queues.unreceived(&self.team)));
        let unreceived = unreceived.into_iter().flatten();
        let unreceived: Vec<_> =
            unreceived.map(|(member, data, tag)| (self.team.ranks[member], data, tag)).collect();
        self.failure.warn_of_unreceived(&unreceived);
    }

    /// After an interrupt: fails the open messages. No thread touches the team for them afterwards.
    pub fn abandon_messages(&self) {
        if let Some(nonblocking) = self.nonblocking_so_far() {
            let _ = self.work(lock(&nonblocking.queues), |_, _| Ok(()));
            nonblocking.notices.thread.release(self);
        }
    }
}

impl Progress for Engine {
    fn poll(&self, message: &StreamPosition) {
        if self.try_round() || message.is_done() {
            return;
        }
        self.team.refresh_deaths_now_and_then();
        if let Some(queues) = try_lock(&self.nonblocking().queues) {
            let _ = self.work(queues, |queues, finished| {
                queues.check_peer(self.context(), message, finished)
            });
        }
    }

    fn spin(&self, position: &StreamPosition) {
        let Some(OpenMessage { message, .. }) = position.message() else { return };
        let has_news = || self.try_round() || position.is_done();
        // Work that it waits for may need this very core.
        if has_news() && position.is_done() || position.is_blocked() {
            return;
        }
        let (shm, polls_sockets) =
            (&self.team.channel.endpoint.shm, !self.team.is_on_node(ContextRank(message.peer)));
        // A peer that reads a long message shows no progress until it has all.
        let reading_time = Duration::from_nanos(message.data.bytes() as u64 / 16);
        let start = Instant::now();
        loop {
            let has_moved = shm.spin_awhile(polls_sockets, has_news);
            if position.is_done()
                || start.elapsed()
                    >= if has_moved { LONGEST_SPIN } else { reading_time.min(LONGEST_SPIN) }
            {
                return;
            }
        }
    }

    fn watch(&self, message: &StreamPosition) {
        self.nonblocking().notices.watch(message);
    }

    fn held_up_by(&self, message: &OpenMessage) -> Option<StreamPosition> {
        lock(&self.nonblocking().queues).local_wait(self.context(), message)
    }

    fn note_report(&self) {
        let _ = self.failure.report(self.failure.check());
    }
}

impl Tended for Engine {
    fn tend(&self) -> Need {
        let Nonblocking { queues, notices, is_attended, is_contended, is_watched, .. } =
            self.nonblocking();
        let was_attended = is_attended.swap(false, Relaxed) || is_contended.load(Relaxed);
        let is_needed = is_watched.load(Relaxed) || notices.has_any();
        let queues = match is_needed {
            true => Some(lock(queues)),
            false => (!was_attended).then(|| try_lock(queues)).flatten(),
        };
        let Some(queues) = queues else { return Need::Attended };
        let need = self.work(queues, |queues, finished| {
            let has_moved = queues.step(self.context(), finished)?;
            queues.inspect(self.context(), finished)?;
            is_watched.store(queues.has_watched(), Relaxed);
            Ok(match queues.open - finished.len() {
                _ if has_moved => Need::Moved,
                0 => Need::Nothing,
                _ if queues.has_leaving() => Need::Leaving,
                _ if is_watched.load(Relaxed) => Need::Watched,
                _ => Need::Open,
            })
        });
        need.unwrap_or_else(|_| {
            self.publish_cause();
            Need::Nothing
        })
    }

    fn retire(&self, remove: &dyn Fn()) {
        let mut queues = lock(&self.nonblocking().queues);
        if queues.open == 0 && std::mem::take(&mut queues.is_tended) {
            remove();
        }
    }
}

impl EarlierMessages for Engine {
    #[inline]
    fn progress(&self) {
        if self.nonblocking_so_far().is_some_and(|nonblocking| nonblocking.open.load(Relaxed) > 0) {
            (0..ROUNDS_ALONGSIDE).take_while(|_| self.try_round()).for_each(drop);
        }
    }

    fn waits_for_local_work(&self, member: ContextRank, is_incoming: bool) -> Result<bool> {
        self.turns.pass_forfeited();
        let direction = if is_incoming { Direction::Recv } else { Direction::Send };
        let message =
            Message::plain(direction, Data { element: ElementType::U8, count: 0 }, member.0);
        let queues = self.nonblocking_so_far().map(|nonblocking| lock(&nonblocking.queues));
        let work =
            queues.and_then(|queues| queues.first_local_wait(self.context(), message, u64::MAX));
        work.map_or(Ok(false), |work| work.check_cycle().map(|()| true))
    }
}
