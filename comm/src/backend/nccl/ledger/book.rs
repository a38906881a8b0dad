//! The operations that are still open, and moving them on as the GPU and the peers allow.

use std::collections::VecDeque;

use smallvec::SmallVec;

use super::collectives::Collectives;
use super::messages::{Message, Messages};
use super::{Trouble, Watch};
use crate::backend::nccl::steps::uses_messages;
use crate::device::cuda::{CudaStream, Gpu, Mark};
use crate::link::Team;
use crate::link::shm::{Posting, Tally};
use crate::trace::Trace;
use crate::vocabulary::{Call, Request, Result, Signature};

/// A collective or a group of them, or else some messages.
struct Entry {
    call: Call,
    /// How many collectives there have been, with this one if it is one.
    collectives: u64,
    messages: Option<SmallVec<[Message; 2]>>,
    /// The stream's handle, unless that means another stream on each thread.
    stream: Option<usize>,
    /// Done when the stream has reached the operation.
    reached: Mark,
    /// `None` while NCCL is launching it.
    done: Option<Mark>,
}

#[inline]
fn handle_of(stream: &CudaStream) -> Option<usize> {
    (!stream.is_per_thread()).then(|| stream.raw().addr())
}

/// Entries are numbered from 1, and end on the GPU in that order.
pub(super) struct Book {
    pub team: Team,
    pub trace: Trace,
    collectives: Collectives,
    messages: Messages,
    /// The entries after the last finished one.
    open: VecDeque<Entry>,
    pub finished: u64,
    started: u64,
    /// The last that has ended on the GPU.
    ended: u64,
    /// How many collectives there are among all entries, and among the finished ones.
    entered_collectives: u64,
    finished_collectives: u64,
    /// For the first open entry.
    watch: Option<Watch>,
}

impl Book {
    pub fn new(team: Team, trace: Trace) -> Self {
        Self {
            collectives: Collectives::new(&team),
            team,
            trace,
            messages: Messages::default(),
            open: VecDeque::new(),
            finished: 0,
            started: 0,
            ended: 0,
            entered_collectives: 0,
            finished_collectives: 0,
            watch: None,
        }
    }

    #[inline]
    pub fn last(&self) -> u64 {
        self.finished + self.open.len() as u64
    }

    #[inline]
    fn entry(&self, number: u64) -> &Entry {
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

    pub fn last_open(&self) -> Option<Call> {
        self.open.back().map(|entry| entry.call)
    }

    pub fn last_on(&self, stream: &CudaStream) -> u64 {
        let is_on_it = |entry: &Entry| entry.stream.is_some() && entry.stream == handle_of(stream);
        self.open.iter().rposition(is_on_it).map_or(0, |index| self.finished + 1 + index as u64)
    }

    pub fn has_work_on_the_gpu(&self) -> bool {
        self.ended < self.last()
    }

    pub fn heap_bytes(&self) -> usize {
        self.open.capacity() * size_of::<Entry>()
            + self.team.heap_bytes()
            + self.collectives.heap_bytes()
            + self.messages.heap_bytes()
    }

    #[inline]
    pub fn enter_collective<'r>(
        &mut self,
        call: Call,
        requests: impl Iterator<Item = &'r Request<'r>> + Clone,
        stream: &CudaStream,
        reached: Mark,
    ) {
        self.entered_collectives += 1;
        let uses_messages = requests.clone().any(|request| uses_messages(&request.signature));
        self.collectives.enter(
            &self.team,
            Posting { call, balance: if uses_messages { self.messages.balance } else { 0 } },
            requests,
        );
        self.enter(call, None, stream, reached);
    }

    pub fn enter_messages(
        &mut self,
        call: Call,
        signatures: impl Iterator<Item = Signature>,
        stream: &CudaStream,
        reached: Mark,
    ) -> Result<()> {
        let messages = signatures
            .filter_map(|signature| self.messages.enter(&self.team, signature).transpose());
        let messages = messages.collect::<Result<_>>()?;
        self.enter(call, Some(messages), stream, reached);
        Ok(())
    }

    #[inline]
    fn enter(
        &mut self,
        call: Call,
        messages: Option<SmallVec<[Message; 2]>>,
        stream: &CudaStream,
        reached: Mark,
    ) {
        self.team.channel.record_call(call);
        let (collectives, stream) = (self.entered_collectives, handle_of(stream));
        self.open.push_back(Entry { call, collectives, messages, stream, reached, done: None });
    }

    /// For the last entry.
    #[inline]
    pub fn launched(&mut self, done: Mark) {
        if let Some(entry) = self.open.back_mut() {
            entry.done = Some(done);
        }
    }

    /// Does all that can be done without waiting.
    pub fn advance(&mut self, gpu: &Gpu) -> Result<(), Trouble> {
        let Some(first) = self.first_open() else { return self.messages.advance(&self.team) };
        if self.has_work_on_the_gpu() {
            self.ask_the_gpu(gpu).map_err(|error| (error, first))?;
            self.team.journal().publish(Tally::Started, self.collectives_up_to(self.started));
        }
        let ended = self.collectives_up_to(self.ended);
        let good = self.collectives.advance(&self.team, ended)?;
        self.messages.advance(&self.team)?;

        while self.finished < self.ended && self.has_ended_well(&self.open[0], good) {
            self.finished_collectives = self.open[0].collectives;
            self.open.pop_front();
            self.finished += 1;
            self.trace.end();
            self.end_watch();
        }
        self.team.journal().publish(Tally::Finished, self.finished_collectives);
        Ok(())
    }

    fn has_ended_well(&self, entry: &Entry, good: u64) -> bool {
        if let Some(messages) = &entry.messages {
            return messages.iter().all(|message| self.messages.is_good(&self.team, message));
        }
        // These have no kernel. They are over when the streams of all ranks have reached them.
        let is_meeting =
            Signature::decode(entry.call.signature).is_some_and(|signature| signature.is_meeting());
        entry.collectives <= good
            && (!is_meeting || self.team.journal().of_all(Tally::Started) >= entry.collectives)
    }

    fn ask_the_gpu(&mut self, gpu: &Gpu) -> Result<()> {
        let _guards = (gpu.enter()?, gpu.beside_captures()?);
        // Halving, which takes few queries however long the queue is.
        let (mut ended, mut at_most) = (self.ended, self.last());
        while ended < at_most {
            let middle = (ended + at_most).div_ceil(2);
            if self.entry(middle).done.as_ref().map_or(Ok(false), Mark::is_done)? {
                ended = middle;
            } else {
                at_most = middle - 1;
            }
        }
        let newly_ended = self
            .open
            .range((self.ended - self.finished) as usize..(ended - self.finished) as usize);
        newly_ended
            .flat_map(|entry| entry.messages.iter().flatten())
            .for_each(|&message| self.messages.note_end(message));
        let next_has_started = ended < self.last() && self.entry(ended + 1).reached.is_done()?;
        (self.ended, self.started) = (ended, ended + u64::from(next_has_started));
        Ok(())
    }

    /// Fails if a rank has gone that the first open entry needs.
    pub fn check_peers(&mut self) -> Result<()> {
        let Some(messages) = self.open.front().and_then(|first| first.messages.as_ref()) else {
            return self.collectives.check_peers(&self.team, self.finished_collectives + 1);
        };
        self.team.refresh_deaths();
        // In this order: a peer may do its part and leave between the two looks.
        let gone: Vec<_> =
            self.messages.needed(messages).filter(|&member| !self.team.is_active(member)).collect();
        self.messages.advance(&self.team).map_err(|(error, _)| error)?;
        self.team
            .check_standing(self.messages.needed(messages).filter(|member| gone.contains(member)))
    }

    /// As `advance`, but without asking the GPU or finishing anything.
    pub fn compare_calls(&mut self) -> Result<()> {
        let ended = self.collectives_up_to(self.ended);
        self.collectives
            .advance(&self.team, ended)
            .and_then(|_| self.messages.advance(&self.team))
            .map_err(|(error, _)| error)
    }

    /// The mismatch that this rank has seen, and has yet to hear the verdict on.
    pub fn finding(&self) -> Option<Trouble> {
        self.collectives.finding()
    }

    /// Whether a peer that is still there has yet to finish something that this rank has.
    pub fn is_awaited(&self) -> bool {
        self.team.refresh_deaths();
        self.team.journal().is_awaited(self.finished_collectives)
            || self.messages.is_awaited(&self.team)
    }

    /// Before NCCL is aborted. A receiver on another island must know of that before any wrong data.
    pub fn await_last_words(&self) {
        if self.team.spans_islands() && self.open.iter().any(|entry| entry.messages.is_some()) {
            self.team.settle_network();
        }
    }

    fn end_watch(&mut self) {
        if self.watch.take().is_some() {
            self.team.channel.end_vigil();
        }
    }

    /// Holds the first open entry to its deadline. The clock runs only while it waits for peers,
    /// and not for this rank's own earlier work on the GPU.
    pub fn check_deadline(&mut self, is_overdue: bool) -> Result<(), Trouble> {
        let Some(first) = self.open.front() else { return Ok(()) };
        let is_checked = first
            .messages
            .as_ref()
            .map_or(self.collectives.checked >= first.collectives, |messages| {
                self.messages.are_checked(messages)
            });
        if is_checked && self.started <= self.finished && first.done.is_some() {
            self.end_watch();
            return Ok(());
        }
        let watch = self.watch.get_or_insert_with(|| Watch::new(&self.team));
        if is_overdue {
            watch.patience.run_out();
        }
        let looked = watch.look(&self.team, first.call, |silence| match &first.messages {
            Some(messages) => self.messages.suspects(messages),
            None => self.collectives.suspects(&self.team, first.collectives, silence),
        });
        looked.map_err(|error| (error, first.call))
    }
}
