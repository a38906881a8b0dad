//! One operation on a channel: the steps from which the algorithms are built.
//!
//! An operation starts with an *exchange*, in which all members post an inline message and compare
//! their calls. The messages carry a little data, or the offer of a staging buffer. Work in staging
//! buffers is then paced by *progress values*: rising numbers, from 1 in each operation, that a
//! member publishes and others await.

use std::sync::atomic::{Ordering::SeqCst, fence};

use super::Registrations;
use super::channel::Channel;
use crate::op::Call;
use crate::os::{Counter, Deadline};
use crate::transport::PeerStatus;
use crate::transport::shm::{HEAD_BYTES, InlineMessage, Region, StagingBuffer};
use crate::types::{LocalRank, RemoteError, Result};

/// Where a channel stands between operations. It is the same on all members.
pub(crate) struct Cursor {
    /// The last exchange.
    pub step: u64,
    /// The base from which the next operation's progress values count.
    origin: u64,
    /// From an `alloc_host` on, until the members find that none has such a buffer left.
    pub registrations: Option<Box<Registrations>>,
}

impl Default for Cursor {
    fn default() -> Self {
        Self { step: Counter::ORIGIN, origin: Counter::ORIGIN, registrations: None }
    }
}

pub(crate) struct Session<'a> {
    pub channel: &'a Channel,
    pub cursor: &'a mut Cursor,
    pub call: Call,
    staging: Option<StagingBuffer>,
    /// The calls in the last exchange did not agree. All members have seen that.
    has_disagreed: bool,
}

impl<'a> Session<'a> {
    /// Runs one operation. If it fails, so has the channel, and the peers are told.
    #[inline]
    pub fn run(
        channel: &'a Channel,
        cursor: &'a mut Cursor,
        call: Call,
        algorithm: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        channel.record_call(call);
        let mut session = Self { channel, cursor, call, staging: None, has_disagreed: false };
        let outcome = algorithm(&mut session);
        match &outcome {
            Ok(()) => session.release_staging(),
            Err(error) => {
                if let Some(buffer) = session.staging.take() {
                    channel.shm().staging.set_aside(buffer, &channel.handles);
                }
                channel.fail(error, call.sequence);
                // A peer that reads registered memory must see the failure before the caller's writes.
                fence(SeqCst);
                session.take_back_memory(!session.has_disagreed);
            }
        }
        outcome
    }

    #[inline]
    pub fn channel(&self) -> &'a Channel {
        self.channel
    }

    #[inline]
    pub fn call(&self) -> Call {
        self.call
    }

    /// The members' calls in the last exchange.
    pub fn calls(&self) -> impl Iterator<Item = Call> + Clone {
        self.channel.members().map(|member| self.message(member, self.cursor.step).call.load())
    }

    /// The call that stands for all members' in the last exchange, in which they have agreed.
    pub fn joined_call(&self) -> Call {
        if self.channel.is_wide() {
            self.summary_of(LocalRank(0))
        } else {
            Call::joined(self.calls()).expect("the members have agreed")
        }
    }

    pub fn has_disagreed(&self) -> bool {
        self.has_disagreed
    }

    /// Goes on under another call, as after a disagreement.
    pub fn set_call(&mut self, call: Call) {
        self.call = call;
    }

    pub fn has_next_message_from(&self, member: LocalRank) -> bool {
        self.channel.slot(member).mailbox.has_posted(self.cursor.step.wrapping_add(1))
    }

    /// The payload of this rank's next inline message.
    #[inline]
    pub fn outgoing(&self) -> Region<'a> {
        self.message(self.channel.own, self.cursor.step.wrapping_add(1)).payload()
    }

    /// Puts `data` in this rank's next inline message.
    #[inline(always)]
    pub fn write_inline(&self, data: &[u8]) {
        let payload = self.outgoing();
        // The peers poll the first cache line and so keep taking it away. Written last, just before
        // the sequence flag, it has to be won back only once.
        let (head, rest) = data.split_at(data.len().min(HEAD_BYTES));
        if !rest.is_empty() {
            payload.at(HEAD_BYTES).write(rest);
        }
        payload.write(head);
    }

    /// The payload that `member` sent in the last exchange.
    #[inline]
    pub fn incoming(&self, member: LocalRank) -> Region<'a> {
        self.message(member, self.cursor.step).payload()
    }

    #[inline(always)]
    fn message(&self, member: LocalRank, step: u64) -> &'a InlineMessage {
        self.channel.slot(member).mailbox.message(step)
    }

    /// Posts this rank's inline message, waits for all the others, and checks that they agree.
    #[inline]
    pub fn exchange(&mut self) -> Result<()> {
        self.exchange_expecting(|_| 0)
    }

    /// As `exchange`, and prefetches each member's `bytes_from` bytes as its message arrives.
    #[inline(always)]
    pub fn exchange_expecting(&mut self, bytes_from: impl Fn(LocalRank) -> usize) -> Result<()> {
        let channel = self.channel;
        channel.check_interrupt()?;
        let step = self.cursor.step.wrapping_add(1);
        self.cursor.step = step;

        let slot = channel.slot(channel.own);
        slot.mailbox.message(step).call.store(self.call);
        if channel.is_wide() {
            slot.mailbox.post(step);
            return self.exchange_through_tree();
        }
        let posted = |member| channel.slot(member).mailbox.has_posted(step);
        slot.mailbox.exchange(
            step,
            &slot.doorbell,
            #[inline(always)]
            || self.spin_for_messages(step, bytes_from),
            // Nobody can finish while a message is missing, so all members are needed until then.
            || self.wait(channel.peers(), posted, channel.peers()),
        )?;
        let (call, mut balance) = self.call.split_balance();
        for peer in channel.peers() {
            let (theirs, share) = self.message(peer, step).call.load().split_balance();
            if theirs != call || !channel.handles[peer].is_open(channel.shm()) {
                return self.examine_messages();
            }
            balance = balance.wrapping_add(share);
        }
        if balance == 0 { Ok(()) } else { self.examine_messages() }
    }

    /// Whether all peers post their messages for `step` within a short spin.
    #[inline(always)]
    fn spin_for_messages(&self, step: u64, bytes_from: impl Fn(LocalRank) -> usize) -> bool {
        let channel = self.channel;
        // Polling a message that is about to be written makes its writer fetch the line again.
        std::hint::spin_loop();
        let mut likely = bytes_from(channel.own);
        for peer in channel.peers() {
            let mailbox = &channel.slot(peer).mailbox;
            if !channel.shm().spin(|| mailbox.has_posted(step)) {
                return false;
            }
            let bytes = bytes_from(peer);
            let rest = mailbox.message(step).payload().at(HEAD_BYTES);
            rest.prefetch::<false>(bytes.saturating_sub(HEAD_BYTES));
            likely = likely.max(bytes);
        }
        // Nobody reads our other mailbox entry now. Prefetch its lines while the caller goes on.
        let next = self.message(channel.own, step.wrapping_add(1)).payload();
        next.prefetch::<true>(1);
        next.at(HEAD_BYTES).prefetch::<true>(likely.saturating_sub(HEAD_BYTES));
        true
    }

    /// The slow path: some member's call differs from ours, if only in its balance, or its slot is
    /// not open.
    #[inline(never)]
    pub fn examine_messages(&mut self) -> Result<()> {
        let (channel, shm) = (self.channel, self.channel.shm());
        // Only in `create` can a slot have been reused or wiped. Its message is then not for us.
        if self.call == Call::CREATE {
            let is_wiped =
                |peer| self.message(peer, self.cursor.step).call.load().signature == [0; 2];
            channel.check_status(
                channel
                    .peers()
                    .filter(|&peer| channel.handles[peer].phase(shm).is_none() || is_wiped(peer)),
            )?;
        }
        // A channel with only some of the context's ranks cannot check the balance.
        if !(if channel.is_whole {
            Call::agree(self.calls())
        } else {
            Call::joined(self.calls()).is_some()
        }) {
            self.has_disagreed = true;
            let calls: Vec<_> = channel
                .members()
                .zip(self.calls())
                .map(|(member, call)| (channel.rank_of(member), call))
                .collect();
            return Err(Call::mismatch(&calls, |index| calls[index].1.in_full()));
        }
        // The calls agree. But if a peer has given up on this operation, we are late.
        let late = channel.peers().find_map(|peer| self.has_given_up(peer));
        late.map_or(Ok(()), |report| Err(report.to_error()))
    }

    /// The error of `member`, if it has failed in this very operation.
    #[inline(never)]
    pub fn has_given_up(&self, member: LocalRank) -> Option<RemoteError> {
        match self.channel.handles[member].status(self.channel.shm()) {
            PeerStatus::Failed(report) if report.sequence == self.call.sequence => Some(report),
            _ => None,
        }
    }

    /// Borrows a staging buffer if one is free, and says in the next message whether and where.
    #[inline]
    pub fn offer_staging(&mut self) -> Option<Region<'a>> {
        let shm = self.channel.shm();
        if self.staging.is_none() {
            self.staging = shm.staging.borrow(&shm.own);
        }
        let offset = self.staging.as_ref().map_or(0, |buffer| shm.staging.offset(buffer));
        self.write_inline(&offset.to_ne_bytes());
        shm.own.stage(offset, shm.staging.usable_bytes)
    }

    /// The staging buffer that `member` offered in the last exchange.
    #[inline]
    pub fn staging_of(&self, member: LocalRank) -> Option<Region<'a>> {
        let shm = self.channel.shm();
        let segment = &shm.segments[self.channel.handles[member].owner()];
        segment.stage(self.incoming(member).number(), shm.staging.usable_bytes)
    }

    /// Ends the peers' right to write a registered buffer, by force if they `may_still_write`.
    pub fn take_back_memory(&mut self, may_still_write: bool) {
        self.cursor.registrations.iter_mut().for_each(|own| own.take_back(may_still_write));
    }

    /// Gives back the staging buffer, which no peer may be using.
    #[inline]
    pub fn release_staging(&mut self) {
        if let Some(buffer) = self.staging.take() {
            self.channel.shm().staging.give_back(buffer);
        }
    }

    #[inline]
    pub fn publish(&self, value: usize) {
        let slot = self.channel.slot(self.channel.own);
        slot.progress.value.publish(self.progress_at(value));
        slot.doorbell.ring();
    }

    /// Waits until all of `members` have published `value` or a later one.
    #[inline]
    pub fn await_progress(
        &self,
        members: impl Iterator<Item = LocalRank> + Clone,
        value: usize,
    ) -> Result<()> {
        self.channel.check_interrupt()?;
        let progress = self.progress_at(value);
        let reached = |member| self.channel.slot(member).progress.value.has_reached(progress);
        if members.clone().all(|member| self.channel.shm().spin(|| reached(member))) {
            return Ok(());
        }
        self.wait(members.clone(), reached, members.filter(|&member| !reached(member)))
    }

    /// Ends the operation's progress values. All members name the same `last`, and none has
    /// published a higher one.
    #[inline]
    pub fn finish_progress(&mut self, last: usize) {
        self.cursor.origin = self.progress_at(last);
    }

    #[inline]
    fn progress_at(&self, value: usize) -> u64 {
        self.cursor.origin.wrapping_add(value as u64)
    }

    /// Waits until all of `members` have `arrived`. It fails if a `needed` member has gone, and at
    /// the deadline.
    #[inline(never)]
    pub fn wait(
        &self,
        members: impl Iterator<Item = LocalRank> + Clone,
        arrived: impl Fn(LocalRank) -> bool + Copy,
        needed: impl Iterator<Item = LocalRank> + Clone,
    ) -> Result<()> {
        let channel = self.channel;
        let mut remaining = members.clone();
        let mut awaited = remaining.next();
        let mut first_absent = || {
            while arrived(awaited?) {
                awaited = remaining.next();
            }
            Some(&channel.slot(awaited?).doorbell)
        };
        let mut has_wait_record = false;
        let outcome =
            channel.shm().await_doorbells(&channel.timeout, &mut first_absent, &mut |deadline| {
                channel.check_interrupt_or_expire(deadline)?;
                // Checked again for members that have gone: one may do its part and leave meanwhile.
                let gone = |&member: &LocalRank| channel.handles[member].has_stopped(channel.shm());
                let gone: Vec<_> = needed.clone().filter(gone).collect();
                channel.check_status(needed.clone().filter(|member| gone.contains(member)))?;
                has_wait_record = true;
                // In a tree, this rank may not see the members that have not posted. Only a long wait
                // searches for them, as that reads a cache line from each.
                let looks_around = channel.is_wide() && deadline.waited() >= Deadline::TICK;
                let is_silent = |member| !channel.slot(member).mailbox.has_posted(self.cursor.step);
                let silent = channel.peers().filter(|&member| looks_around && is_silent(member));
                let have_all_posted = silent.clone().next().is_none();
                let absent = silent
                    .chain(members.clone().filter(|&member| have_all_posted && !arrived(member)));
                channel.check_deadline(
                    self.call,
                    deadline,
                    absent.map(|member| channel.rank_of(member)),
                )
            });
        // After an error the wait record stays, so that this rank does not seem idle until it has
        // published the error.
        if has_wait_record && outcome.is_ok() {
            channel.clear_wait_record();
        }
        outcome
    }
}
