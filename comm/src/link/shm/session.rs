//! One operation on a channel: the steps from which the algorithms are built.
//!
//! An operation starts with an *exchange*, in which all members post a letter and compare their
//! calls. The letters carry a little data, or the offer of a lane. Work in lanes is then paced by
//! *marks*: rising numbers, from 1 in each operation, that a member publishes and others await.

use std::sync::atomic::Ordering::Relaxed;

use super::channel::{check_deadline, relay};
use super::layout::{HEAD_BYTES, Letter};
use super::seat::Standing;
use super::staging::Lane;
use super::{Channel, Region};
use crate::vocabulary::{Call, Ranks, Result};

/// Where a channel stands between operations. It is the same on all members.
#[derive(Default)]
pub(crate) struct Cursor {
    /// The last exchange.
    step: u64,
    /// The progress from which the next operation's marks count.
    origin: u64,
}

pub(crate) struct Session<'a> {
    channel: &'a Channel,
    cursor: &'a mut Cursor,
    call: Call,
    lane: Option<Lane>,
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
        let mut session = Self { channel, cursor, call, lane: None };
        let outcome = algorithm(&mut session);
        match &outcome {
            Ok(()) => session.give_back_lane(),
            Err(error) => {
                if let Some(lane) = session.lane {
                    channel.link.staging.set_aside(lane, &channel.seats);
                }
                channel.fail(error, call.sequence);
            }
        }
        outcome
    }

    #[inline]
    pub fn channel(&self) -> &'a Channel {
        self.channel
    }

    /// Puts `data` in this rank's next letter.
    #[inline]
    pub fn enclose(&self, data: &[u8]) {
        let payload =
            Region::payload_of(self.letter(self.channel.own, self.cursor.step.wrapping_add(1)));
        // The peers poll the head's line and so keep taking it away. Written last, just before the
        // stamp, it has to be won back only once.
        let (head, rest) = data.split_at(data.len().min(HEAD_BYTES));
        if !rest.is_empty() {
            payload.at(HEAD_BYTES).write(rest);
        }
        payload.write(head);
    }

    /// The payload that `member` sent in the last exchange.
    #[inline]
    pub fn incoming(&self, member: usize) -> Region<'a> {
        Region::payload_of(self.letter(member, self.cursor.step))
    }

    #[inline]
    fn letter(&self, member: usize, step: u64) -> &'a Letter {
        self.channel.slot(member).mailbox.letter(step)
    }

    /// Posts this rank's letter, waits for all the others, and checks that they agree.
    #[inline]
    pub fn exchange(&mut self) -> Result<()> {
        self.exchange_expecting(|_| 0)
    }

    /// As `exchange`, and starts to fetch the data, `bytes_from` each member, as its letter arrives.
    #[inline]
    pub fn exchange_expecting(&mut self, bytes_from: impl Fn(usize) -> usize) -> Result<()> {
        let channel = self.channel;
        channel.check_interrupt()?;
        let step = self.cursor.step.wrapping_add(1);
        self.cursor.step = step;

        let slot = channel.slot(channel.own);
        slot.mailbox.letter(step).address(self.call);
        slot.mailbox.post(step);
        // A look at a letter that is about to be written makes its writer fetch the line again.
        std::hint::spin_loop();
        let all_posted = channel.peers().all(|peer| {
            let mailbox = &channel.slot(peer).mailbox;
            let posted = channel.link.glance(|| mailbox.has_posted(step));
            let rest = bytes_from(peer).saturating_sub(HEAD_BYTES);
            if posted {
                Region::payload_of(mailbox.letter(step)).at(HEAD_BYTES).prefetch::<false>(rest);
            }
            posted
        });
        if all_posted {
            // Nobody reads our other letter now. Its lines come back while the caller goes on.
            let likely = (0..channel.size()).map(&bytes_from).max().unwrap_or(0);
            let next = Region::payload_of(slot.mailbox.letter(step.wrapping_add(1)));
            next.prefetch::<true>(1);
            next.at(HEAD_BYTES).prefetch::<true>(likely.saturating_sub(HEAD_BYTES));
        }
        // Only now, because its fence would keep the reads above from overlapping with the post.
        slot.bell.ring();
        if !all_posted {
            let posted = |member| channel.slot(member).mailbox.has_posted(step);
            // Nobody can finish while a letter is missing, so all members are needed until then.
            self.wait(channel.peers(), posted, |_| true, || self.silent_members(step))?;
        }

        let in_order = |member| {
            self.letter(member, step).call() == self.call
                && channel.seats[member].is_open(&channel.link)
        };
        if channel.peers().all(in_order) { Ok(()) } else { self.examine_letters(step) }
    }

    /// Some letter differs from ours, or its sender is not plainly open.
    #[cold]
    fn examine_letters(&self, step: u64) -> Result<()> {
        let Channel { link, seats, .. } = self.channel;
        let call_of = |member: usize| self.letter(member, step).call();
        // Only in `create` can a slot have changed hands, and its letter is then not for us.
        self.channel.check_standing(
            self.channel.peers().filter(|&peer| seats[peer].phase(link).is_none()),
        )?;
        if self.channel.peers().any(|peer| call_of(peer) != self.call) {
            let calls =
                seats.iter().enumerate().map(|(member, seat)| (seat.rank(), call_of(member)));
            return Err(Call::mismatch(calls));
        }
        // The letters are in order. But if a peer has given up on this operation, we are late.
        for seat in self.channel.peers().map(|peer| seats[peer]) {
            if let Standing::Failed(report) = seat.standing(link)
                && report.sequence == self.call.sequence
            {
                return Err(relay(seat.rank(), report));
            }
        }
        Ok(())
    }

    /// Borrows a lane if one is free, and says in the next letter whether and where.
    #[inline]
    pub fn offer_lane(&mut self) -> Option<Region<'a>> {
        let link = &*self.channel.link;
        if self.lane.is_none() {
            self.lane = link.staging.borrow(&link.own);
        }
        let offset = self.lane.as_ref().map_or(0, |lane| link.staging.offset(lane));
        self.enclose(&offset.to_ne_bytes());
        link.own.lane(offset, self.channel.lane_bytes())
    }

    /// The lane that `member` offered in the last exchange.
    #[inline]
    pub fn lane_of(&self, member: usize) -> Option<Region<'a>> {
        let mut offset = [0; size_of::<usize>()];
        self.incoming(member).read(&mut offset);
        let segment = &self.channel.link.segments[self.channel.seats[member].rank()];
        segment.lane(usize::from_ne_bytes(offset), self.channel.lane_bytes())
    }

    /// Returns the lane, which no peer may be using.
    #[inline]
    pub fn give_back_lane(&mut self) {
        if let Some(lane) = self.lane.take() {
            self.channel.link.staging.give_back(lane);
        }
    }

    #[inline]
    pub fn publish(&self, mark: usize) {
        let slot = self.channel.slot(self.channel.own);
        slot.progress.0.publish(self.progress_at(mark));
        slot.bell.ring();
    }

    /// Waits until all of `members` have published `mark` or a later one.
    #[inline]
    pub fn await_mark(
        &self,
        members: impl Iterator<Item = usize> + Clone,
        mark: usize,
    ) -> Result<()> {
        self.channel.check_interrupt()?;
        let progress = self.progress_at(mark);
        let reached = |member| self.channel.slot(member).progress.0.has_reached(progress);
        if members.clone().all(|member| self.channel.link.glance(|| reached(member))) {
            return Ok(());
        }
        self.wait(members, reached, |member| !reached(member), || self.hindmost_members())
    }

    /// Ends the use of marks. All members name the same `last`, which none of them has passed.
    #[inline]
    pub fn finish_marks(&mut self, last: usize) {
        self.cursor.origin = self.progress_at(last);
    }

    #[inline]
    fn progress_at(&self, mark: usize) -> u64 {
        self.cursor.origin.wrapping_add(mark as u64)
    }

    /// Waits until all of `members` have `arrived`. It fails if one that is `needed` has gone, and
    /// at the deadline, which it blames on the `culprits`.
    #[inline(never)]
    fn wait(
        &self,
        members: impl Iterator<Item = usize> + Clone,
        arrived: impl Fn(usize) -> bool,
        needed: impl Fn(usize) -> bool,
        culprits: impl Fn() -> (Vec<usize>, String),
    ) -> Result<()> {
        let channel = self.channel;
        let mut remaining = members.clone();
        let mut awaited = remaining.next();
        let mut first_absent = || {
            while arrived(awaited?) {
                awaited = remaining.next();
            }
            Some(&channel.slot(awaited?).bell)
        };
        channel.link.wait(channel.timeout, &mut first_absent, &mut |patience| {
            if channel.is_overdue() {
                patience.run_out()
            } else {
                channel.check_interrupt()?
            }
            // In this order: a member may do its part and leave between the two looks.
            let gone = |&member: &usize| channel.seats[member].has_stopped(&channel.link);
            channel
                .check_standing(members.clone().filter(gone).filter(|&member| needed(member)))?;
            let scope = || self.call.scope(&channel.slot(channel.own).key.read());
            check_deadline(patience, scope, &culprits)
        })
    }

    /// The ranks that have not posted `step`, and what the first of them did last.
    fn silent_members(&self, step: u64) -> (Vec<usize>, String) {
        let channel = self.channel;
        let silent: Vec<_> =
            channel.peers().filter(|&peer| !channel.slot(peer).mailbox.has_posted(step)).collect();
        let ranks: Vec<_> = silent.iter().map(|&member| channel.seats[member].rank()).collect();
        let mut whom = Ranks(&ranks).to_string();
        if let Some(&member) = silent.first().filter(|_| step != 1) {
            let last = self.letter(member, step.wrapping_sub(1)).call();
            whom += &format!(" (last seen in operation {}, {})", last.sequence, last.what());
        }
        (ranks, whom)
    }

    /// The ranks with the least progress. Any others may only be waiting for those.
    fn hindmost_members(&self) -> (Vec<usize>, String) {
        let channel = self.channel;
        let mark_of = |peer| channel.slot(peer).progress.0.lead_over(self.cursor.origin).max(0);
        let marks: Vec<_> =
            channel.peers().map(|peer| (channel.seats[peer].rank(), mark_of(peer))).collect();
        let least = marks.iter().map(|&(_, mark)| mark).min();
        let ranks: Vec<_> =
            marks.iter().filter(|&&(_, mark)| Some(mark) == least).map(|&(rank, _)| rank).collect();
        let whom = format!("{} (stalled within this operation)", Ranks(&ranks));
        (ranks, whom)
    }
}

// The stamp orders these accesses.
impl Letter {
    #[inline]
    fn address(&self, call: Call) {
        self.sequence.store(call.sequence, Relaxed);
        self.signature[0].store(call.signature[0], Relaxed);
        self.signature[1].store(call.signature[1], Relaxed);
    }

    #[inline]
    fn call(&self) -> Call {
        let signature = [self.signature[0].load(Relaxed), self.signature[1].load(Relaxed)];
        Call { sequence: self.sequence.load(Relaxed), signature }
    }
}
