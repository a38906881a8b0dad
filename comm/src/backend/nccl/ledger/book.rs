//! The operations that are still open, and moving them on as the GPU and the peers allow.

use std::collections::VecDeque;
use std::time::Duration;

use crate::device::cuda::{CudaStream, Gpu, Mark};
use crate::link::shm::{Journal, Tally, Vigil};
use crate::vocabulary::{Call, Error, Result, Signature};

struct Entry {
    call: Call,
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

/// A failure, and the call that it belongs to.
pub(super) type Trouble = (Error, Call);

/// The numbers are those of [`Tally`]. Operations end on the GPU in the order of their numbers.
pub(super) struct Book {
    pub journal: Journal,
    /// The operations after the last finished one.
    open: VecDeque<Entry>,
    pub finished: u64,
    posted: u64,
    checked: u64,
    started: u64,
    /// The last that has ended on the GPU.
    ended: u64,
    /// As of the last look at the journal.
    room: u64,
    /// For the first open operation.
    vigil: Option<Vigil>,
}

impl Book {
    pub fn new(journal: Journal) -> Self {
        let room = journal.room();
        Self {
            journal,
            open: VecDeque::new(),
            finished: 0,
            posted: 0,
            checked: 0,
            started: 0,
            ended: 0,
            room,
            vigil: None,
        }
    }

    #[inline]
    pub fn last(&self) -> u64 {
        self.finished + self.open.len() as u64
    }

    #[inline]
    fn entry(&self, operation: u64) -> &Entry {
        &self.open[(operation - self.finished - 1) as usize]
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
        self.open.capacity() * size_of::<Entry>() + self.journal.0.heap_bytes()
    }

    /// Returns the operation's number.
    #[inline]
    pub fn enter(&mut self, call: Call, stream: &CudaStream, reached: Mark) -> u64 {
        self.open.push_back(Entry { call, stream: handle_of(stream), reached, done: None });
        self.post();
        self.last()
    }

    /// For the last operation entered.
    #[inline]
    pub fn launched(&mut self, done: Mark) {
        if let Some(entry) = self.open.back_mut() {
            entry.done = Some(done);
        }
    }

    /// What has no room in the journal waits here, so that a caller never waits for a peer.
    #[inline]
    fn post(&mut self) {
        while self.posted < self.last().min(self.room) {
            self.posted += 1;
            self.journal.post(self.posted, self.entry(self.posted).call);
        }
    }

    /// Does all that can be done without waiting.
    pub fn advance(&mut self, gpu: &Gpu) -> Result<(), Trouble> {
        let Some(first) = self.first_open() else { return Ok(()) };
        self.room = self.journal.room();
        self.post();
        for operation in
            self.checked + 1..=self.posted.min(self.journal.of_all_peers(Tally::Posted))
        {
            let call = self.entry(operation).call;
            self.journal.compare(operation, call).map_err(|error| (error, call))?;
            self.checked = operation;
        }
        self.journal.publish(Tally::Checked, self.checked);

        if self.has_work_on_the_gpu() {
            self.ask_the_gpu(gpu).map_err(|error| (error, first))?;
            self.journal.publish(Tally::Started, self.started);
        }

        let mut good = self.ended.min(self.checked);
        good = good.min(self.journal.unbroken()); // edge: no result from an aborted peer
        while self.finished < good && !self.waits_at_a_barrier() {
            self.open.pop_front();
            self.finished += 1;
            self.vigil = None;
        }
        self.journal.publish(Tally::Finished, self.finished);
        Ok(())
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
        let next_has_started = ended < self.last() && self.entry(ended + 1).reached.is_done()?;
        (self.ended, self.started) = (ended, ended + u64::from(next_has_started));
        Ok(())
    }

    /// A barrier has no kernel. It is over when the streams of all ranks have reached it.
    fn waits_at_a_barrier(&self) -> bool {
        self.open[0].call.signature == Signature::Barrier.encode()
            && self.journal.of_all_peers(Tally::Started) <= self.finished
    }

    /// Holds the first open operation to its deadline. The clock runs only while it waits for
    /// peers, and not for this rank's own earlier work on the GPU.
    pub fn check_deadline(
        &mut self,
        timeout: Duration,
        key: &str,
        is_overdue: bool,
    ) -> Result<(), Trouble> {
        let (Some(first), operation) = (self.open.front(), self.finished + 1) else {
            return Ok(());
        };
        if self.checked >= operation && self.started < operation && first.done.is_some() {
            self.vigil = None;
            return Ok(());
        }
        let vigil = self.vigil.get_or_insert_with(|| Vigil::new(timeout));
        if is_overdue {
            vigil.run_out();
        }
        self.journal
            .check_deadline(vigil, operation, || first.call.scope(key))
            .map_err(|error| (error, first.call))
    }
}
