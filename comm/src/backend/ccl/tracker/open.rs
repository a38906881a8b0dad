//! The tracker's open operations, which advance as the GPU and the peers allow.

use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use smallvec::SmallVec;

use super::Watch;
use super::capture::Capture;
use super::collectives::Collectives;
use super::messages::{Messages, NumberedMessage};
use super::poller::{Awaited, GpuProgress, OperationEvents};
use crate::backend::ccl::steps::uses_messages;
use crate::backend::failure::CallError;
use crate::device::accel::{DeviceStream, Kernel, SharedEvent, StreamEvent};
use crate::op::{Allocation, Call, Data, Direction, Message, Request, Signature};
use crate::team::{LogCounter, LogEntry, Team};
use crate::trace::Trace;
use crate::types::{ContextRank, Result};
use crate::vendor::Vendor;

/// One open operation: a collective, a group of collectives, or some messages.
struct OpenOperation {
    call: Call,
    /// How many collectives there have been, up to and including this entry.
    collectives: u64,
    messages: Option<SmallVec<[NumberedMessage; 2]>>,
    /// The stream's handle, or `None` for the per-thread stream, which differs between threads.
    stream: Option<usize>,
    events: OperationEvents,
}

#[inline]
fn handle_of(stream: &DeviceStream) -> Option<usize> {
    (!stream.is_per_thread()).then(|| stream.raw().0)
}

/// Entries are numbered from 1, and end on the GPU in that order.
pub(super) struct OpenOperations {
    pub team: Team,
    pub trace: Trace,
    vendor: &'static Vendor,
    collectives: Collectives,
    messages: Messages,
    /// The entries after the last finished one.
    open: VecDeque<OpenOperation>,
    pub finished: u64,
    pub progress: GpuProgress,
    /// While this is set, `progress` may be far behind.
    is_driver_blocked: bool,
    pub capture: Option<Capture>,
    /// While a failure waits for the GPU's answer: the first open entry, and when the wait began.
    pub pending_failure: Option<(u64, Instant)>,
    /// How many collectives there are among all entries, and among the finished ones.
    entered_collectives: u64,
    finished_collectives: u64,
    /// The deadline of the first open entry.
    watch: Option<Watch>,
    /// Its messages may be posted long ahead, so their deadline runs only while one `is_waited_for`.
    is_one_way: bool,
    is_waited_for: bool,
    /// `remove` is waiting for the entries.
    pub is_draining: bool,
    /// How many callers wait for an entry's check, and not for the GPU.
    pub checks_awaited: i32,
}

impl OpenOperations {
    pub fn new(team: Team, trace: Trace, vendor: &'static Vendor, is_one_way: bool) -> Self {
        Self {
            collectives: Collectives::new(&team),
            team,
            trace,
            vendor,
            messages: Messages::default(),
            open: VecDeque::new(),
            finished: 0,
            progress: GpuProgress::at(0),
            is_driver_blocked: false,
            capture: None,
            pending_failure: None,
            entered_collectives: 0,
            finished_collectives: 0,
            watch: None,
            is_one_way,
            is_waited_for: !is_one_way,
            is_draining: false,
            checks_awaited: 0,
        }
    }

    #[inline]
    pub fn last(&self) -> u64 {
        self.finished + self.open.len() as u64
    }

    #[inline]
    fn entry(&self, number: u64) -> &OpenOperation {
        &self.open[(number - self.finished - 1) as usize]
    }

    /// How many collectives there are up to an entry that is open, or the last finished one.
    fn collectives_up_to(&self, number: u64) -> u64 {
        if number > self.finished {
            self.entry(number).collectives
        } else {
            self.finished_collectives
        }
    }

    pub fn first_open(&self) -> Option<Call> {
        self.open.front().map(|entry| entry.call)
    }

    /// The first open call, or else the one that is being captured.
    pub fn first_call(&self) -> Option<Call> {
        self.first_open().or(self.capture.as_ref().map(|capture| capture.call))
    }

    pub fn last_open(&self) -> Option<Call> {
        self.open.back().map(|entry| entry.call)
    }

    pub fn last_on(&self, stream: &DeviceStream) -> u64 {
        let is_on_it =
            |entry: &OpenOperation| entry.stream.is_some() && entry.stream == handle_of(stream);
        self.open.iter().rposition(is_on_it).map_or(0, |index| self.finished + 1 + index as u64)
    }

    pub fn has_work_on_the_gpu(&self) -> bool {
        self.progress.ended < self.last()
    }

    pub fn heap_bytes(&self) -> usize {
        self.open.capacity() * size_of::<OpenOperation>()
            + self.team.heap_bytes()
            + self.collectives.heap_bytes()
            + self.messages.heap_bytes()
    }

    /// What the open entries take, with their events and their log entries.
    pub fn backlog_bytes(&self) -> usize {
        self.open.len() * (size_of::<OpenOperation>() + 256)
    }

    pub fn enter_host_call(&mut self, call: Call, events: OperationEvents) {
        self.entered_collectives += 1;
        self.collectives.enter(&self.team, LogEntry { call, balance: 0 }, std::iter::empty());
        self.enter(call, None, None, events);
    }

    #[inline]
    pub fn enter_collective<'r>(
        &mut self,
        call: Call,
        requests: impl Iterator<Item = &'r Request<'r>> + Clone,
        stream: &DeviceStream,
        events: OperationEvents,
    ) {
        self.entered_collectives += 1;
        let uses_messages =
            requests.clone().filter_map(|request| request.op.collective()).any(uses_messages);
        self.collectives.enter(
            &self.team,
            LogEntry { call, balance: if uses_messages { self.messages.balance } else { 0 } },
            requests,
        );
        self.enter(call, None, handle_of(stream), events);
    }

    pub fn enter_messages(
        &mut self,
        call: Call,
        messages: impl Iterator<Item = Message>,
        stream: &DeviceStream,
        events: OperationEvents,
    ) -> Result<()> {
        let messages = messages.filter_map(|message| {
            let member =
                ContextRank(if self.is_one_way { 1 - self.team.own.0 } else { message.peer });
            // The kernel of a cancelled receive may still be running, and would take the message.
            if self.is_one_way
                && message.direction == Direction::Send
                && let Err(error) = self.team.check_status([member].into_iter())
            {
                return Some(Err(error));
            }
            self.messages.enter(&self.team, member, message).transpose()
        });
        let messages = messages.collect::<Result<_>>()?;
        self.enter(call, Some(messages), handle_of(stream), events);
        Ok(())
    }

    #[inline]
    fn enter(
        &mut self,
        call: Call,
        messages: Option<SmallVec<[NumberedMessage; 2]>>,
        stream: Option<usize>,
        events: OperationEvents,
    ) {
        self.team.channel.record_call(call);
        let collectives = self.entered_collectives;
        self.open.push_back(OpenOperation { call, collectives, messages, stream, events });
    }

    /// Records the last entry's launch. Returns whether other hosts now depend on the poller, which
    /// may be asleep.
    #[inline]
    pub fn launched(&mut self, done: StreamEvent) -> bool {
        if let Some(entry) = self.open.back_mut() {
            entry.events.done = Some(done);
        }
        self.team.spans_nodes() && self.progress.ended + 1 == self.last()
    }

    pub fn awaited(&self) -> Awaited {
        match self.team.spans_nodes() {
            true if self.finished < self.progress.ended => Awaited::News,
            true if self.has_work_on_the_gpu() => Awaited::Kernel,
            _ => Awaited::Nothing,
        }
    }

    /// Grows with each step of any entry.
    pub fn moves(&self) -> u64 {
        self.last() + self.collectives.checked + self.progress.ended + self.finished
    }

    /// `None` for an entry that has ended on the GPU.
    pub fn events(&self, number: u64) -> Option<OperationEvents> {
        (number > self.progress.ended).then(|| self.entry(number).events.clone())
    }

    /// Those of the entries that are not known to have ended on the GPU.
    pub fn kernels(&self) -> impl Iterator<Item = Kernel<SharedEvent>> {
        let events =
            (self.progress.ended + 1..=self.last()).filter_map(|number| self.events(number));
        events.map(|OperationEvents { reached, done, .. }| Kernel {
            reached: reached.pooled,
            done: done.map(|done| done.pooled),
        })
    }

    /// Merges in a query's result. Another thread may have recorded later progress meanwhile.
    pub fn note(&mut self, progress: GpuProgress) {
        let (known, ended) = (self.progress, progress.ended.max(self.progress.ended));
        let newly_ended = self
            .open
            .range((known.ended - self.finished) as usize..(ended - self.finished) as usize);
        newly_ended
            .flat_map(|entry| entry.messages.iter().flatten())
            .for_each(|&message| self.messages.note_end(message));
        let (asked, started) =
            (progress.asked.max(known.asked), progress.started.max(known.started));
        self.progress = GpuProgress { asked, ended, started, ..progress };
        self.team.log().publish(LogCounter::Started, self.collectives_up_to(started));
        if progress.is_behind_other_context {
            self.team.note_gpu_order_wait(); // edge: the hint at the GPU's one order
        }
    }

    pub fn note_driver(&mut self, is_blocked: bool) {
        if is_blocked != std::mem::replace(&mut self.is_driver_blocked, is_blocked) {
            self.team.log().publish(LogCounter::DriverBlocked, is_blocked.into());
        }
    }

    /// Whether every kernel that had ended by `time` is known to have ended.
    pub fn has_answer_since(&self, time: Instant) -> bool {
        !self.has_work_on_the_gpu() || self.progress.asked > time
    }

    /// Does all that can be done without waiting, and without asking the GPU.
    pub fn advance(&mut self) -> Result<(), CallError> {
        if self.open.is_empty() {
            return self.messages.advance(&self.team);
        }
        let ended = self.collectives_up_to(self.progress.ended);
        let good = self.collectives.advance(&self.team, ended)?;
        self.messages.advance(&self.team)?;

        while self.finished < self.progress.ended && self.has_ended_well(&self.open[0], good) {
            self.finished_collectives = self.open[0].collectives;
            self.open.pop_front();
            self.finished += 1;
            self.trace.end();
            self.end_watch();
        }
        self.team.log().publish(LogCounter::Finished, self.finished_collectives);
        Ok(())
    }

    fn has_ended_well(&self, entry: &OpenOperation, good: u64) -> bool {
        if let Some(messages) = &entry.messages {
            return messages.iter().all(|message| self.messages.is_good(&self.team, message));
        }
        if let Some(Signature::Vec(..) | Signature::Alloc(Allocation::Device, _)) =
            Signature::decode(entry.call.signature)
        {
            return entry.collectives <= self.collectives.checked;
        }
        // Barriers have no kernel. They are over when the streams of all ranks have reached them.
        let is_barrier = entry.call.op().is_some_and(|op| op.is_barrier());
        entry.collectives <= good
            && (!is_barrier || self.team.log().of_all(LogCounter::Started) >= entry.collectives)
    }

    /// Fails if the call under capture, or the first open entry, needs a rank that has gone. While
    /// the driver is blocked or a check is awaited, any open entry may be the one that is stuck.
    pub fn check_peers(&mut self) -> Result<()> {
        if let Some(capture) = &self.capture {
            capture.check_peers(&self.team)?;
        }
        let may_be_any = self.is_driver_blocked || self.checks_awaited > 0;
        let (open, depth) = (&self.open, if may_be_any { usize::MAX } else { 1 });
        let suspect = || open.iter().take(depth);
        if let Some(last) = suspect().rfind(|entry| entry.messages.is_none()) {
            self.collectives.check_peers(&self.team, last.collectives)?;
        }
        let messages = || suspect().filter_map(|entry| entry.messages.as_deref());
        if messages().next().is_none() {
            return Ok(());
        }
        self.team.refresh_deaths();
        // The order matters: a peer may do its part and leave between the two checks.
        let gone: BTreeSet<_> = messages()
            .flat_map(|messages| self.messages.needed(messages))
            .filter(|&member| !self.team.is_active(member))
            .collect();
        self.messages.advance(&self.team).map_err(|(error, _)| error)?;
        let needed = messages().flat_map(|messages| self.messages.needed(messages));
        self.team.check_status(needed.filter(|member| gone.contains(member)))
    }

    /// As `advance`, but without finishing anything.
    pub fn compare_calls(&mut self) -> Result<()> {
        let ended = self.collectives_up_to(self.progress.ended);
        self.collectives
            .advance(&self.team, ended)
            .and_then(|_| self.messages.advance(&self.team))
            .map_err(|(error, _)| error)
    }

    /// The mismatch that this rank has seen, while it waits for the full report.
    pub fn finding(&self) -> Option<CallError> {
        self.collectives.finding()
    }

    /// Whether a peer that is still there has yet to finish something that this rank has.
    pub fn is_awaited(&self) -> bool {
        self.team.refresh_deaths();
        self.team.log().is_awaited(self.finished_collectives)
            || self.messages.is_awaited(&self.team)
    }

    /// Whether a receiver on another node must learn of an abort before it gets any wrong data.
    pub fn owes_notices(&self) -> bool {
        self.team.spans_nodes() && self.open.iter().any(|entry| entry.messages.is_some())
    }

    fn end_watch(&mut self) {
        if self.watch.take().is_some() {
            self.team.channel.clear_wait_record();
        }
    }

    fn is_checked(&self, entry: &OpenOperation) -> bool {
        match &entry.messages {
            Some(messages) => self.messages.are_checked(messages),
            None => self.collectives.checked >= entry.collectives,
        }
    }

    pub fn is_number_checked(&self, number: u64) -> bool {
        number <= self.finished || self.is_checked(self.entry(number))
    }

    /// Whether nothing is open, but for posted receives for which nothing has been sent.
    pub fn is_drained(&self) -> bool {
        self.open.front().is_none_or(|first| {
            self.is_one_way && first.events.done.is_some() && !self.is_checked(first)
        })
    }

    /// The first message from `member` that no receive has been issued for, with its tag.
    pub fn unreceived(&mut self, member: ContextRank) -> Option<(Data, u32)> {
        self.messages.unreceived(&self.team, member)
    }

    /// Looks whether anyone waits for an entry. Returns whether anyone does, or has asked for one.
    pub fn update_interest(&mut self) -> bool {
        if !self.is_one_way {
            return true;
        }
        let events = || self.open.iter().map(|entry| entry.events.done.as_ref());
        // A driver call that is blocked may be waiting for any kernel.
        self.is_waited_for = self.is_driver_blocked
            || self.is_draining && !self.is_drained()
            || events().any(|done| done.is_none_or(StreamEvent::is_awaited));
        events().flatten().fold(self.is_waited_for, |is_wanted, done| done.take_poll() | is_wanted)
    }

    /// Gives up on the first open entry now, if it is waiting for peers.
    pub fn expire(&mut self) -> Result<(), CallError> {
        self.watch.get_or_insert_with(|| Watch::new(&self.team, self.vendor)).deadline.expire();
        self.check_deadline()
    }

    /// The index of the entry whose deadline is running. The first entry's does not run while it is
    /// known to wait only for this rank's earlier work on the GPU.
    fn waiting_for_peers(&self) -> Option<usize> {
        let first = self.open.front().filter(|_| self.is_waited_for)?;
        if self.is_driver_blocked {
            let is_unfinished = |entry: &OpenOperation| match &entry.messages {
                Some(messages) => self.messages.needed(messages).next().is_some(),
                None => self.team.spans_nodes() || self.team.log().is_awaited(entry.collectives),
            };
            let unchecked = self.open.iter().position(|entry| !self.is_checked(entry));
            return unchecked.or_else(|| self.open.iter().position(is_unfinished));
        }
        let has_started = self.progress.started > self.finished;
        if has_started || !self.is_checked(first) || first.events.done.is_none() {
            return Some(0);
        }
        (self.checks_awaited > 0)
            .then(|| self.open.iter().position(|entry| !self.is_checked(entry)))?
    }

    /// Checks the deadline of an open entry, or else of the call that is being captured.
    pub fn check_deadline(&mut self) -> Result<(), CallError> {
        let Some(first) = self.waiting_for_peers().map(|index| &self.open[index]) else {
            self.end_watch();
            return self
                .capture
                .iter_mut()
                .try_for_each(|capture| capture.check_deadline(&self.team, self.vendor));
        };
        let watch = self.watch.get_or_insert_with(|| Watch::new(&self.team, self.vendor));
        let looked = watch.poll(&self.team, first.call, |silence| match &first.messages {
            Some(messages) => self.messages.suspects(messages),
            None => self.collectives.suspects(&self.team, first.collectives, silence),
        });
        looked.map_err(|error| (error, first.call))
    }
}
