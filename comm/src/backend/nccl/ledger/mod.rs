//! The outcome of each operation of one context, and the context's failure and end.
//!
//! An operation has ended well once its kernel has ended, all ranks have made the same call, and no
//! peer has broken it off. Callers, syncs and the watchdog all move the book on.

mod book;
mod collectives;
mod dispute;
mod messages;
mod relay;
mod watch;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(super) use collectives::{check_peers, local_suspects};
pub(super) use watch::Watch;

use super::communicator::Communicator;
use crate::backend::failure::Failure;
use crate::backend::{Charter, Operation};
use crate::bootstrap::Job;
use crate::device::cuda::{CudaStream, Gpu, Mark, Outcomes};
use crate::link::Team;
use crate::link::shm::Interrupt;
use crate::os::{Backoff, lock};
use crate::vocabulary::{Call, Error, ErrorKind, Joint, Result};
use book::Book;

/// A failure, and the call that it belongs to.
type Trouble = (Error, Call);

/// Often enough to keep the journal's ring from filling, and seldom enough to cost nothing.
const CALLS_BETWEEN_ADVANCES: u64 = 32;

/// How long dropping waits for peers to take what this rank's kernels have already sent.
const FAREWELL: Duration = Duration::from_secs(1);

pub(super) struct Ledger {
    rank: usize,
    gpu: &'static Gpu,
    timeout: Duration,
    /// `None` in a context of one rank.
    pub communicator: Option<Arc<Communicator>>,
    /// `None` once the context has ended, so that streams and buffers keep no link alive.
    open: Mutex<Option<(Book, Arc<Job>)>>,
    sequence: AtomicU64,
    /// The book's, for reading without its lock.
    finished: AtomicU64,
    pub failure: Failure,
    is_removed: AtomicBool,
}

/// Finds the rank at fault for a failure of NCCL or the driver. That is this rank, unless a peer
/// has gone or disagrees: NCCL can stumble over that a moment before we see it.
pub(super) fn attribute(
    error: Error,
    rank: usize,
    mut check_peers: impl FnMut() -> Result<()>,
) -> Error {
    if error.kind() != ErrorKind::Backend {
        return error;
    }
    Backoff::until(Duration::from_millis(100), || check_peers().is_err());
    check_peers().err().unwrap_or(Error::blaming(error.kind(), vec![rank], error.to_string()))
}

impl Ledger {
    pub fn new(
        charter: &Charter<'_>,
        gpu: &'static Gpu,
        team: Team,
        communicator: Option<Arc<Communicator>>,
    ) -> Self {
        Self {
            rank: charter.job.rank,
            gpu,
            timeout: team.channel.timeout,
            communicator,
            open: Mutex::new(Some((Book::new(team, charter.trace.clone()), charter.job.clone()))),
            sequence: AtomicU64::new(charter.first_sequence),
            finished: AtomicU64::new(0),
            failure: Failure::new(charter),
            is_removed: AtomicBool::new(false),
        }
    }

    /// Whether another operation may be issued.
    #[inline]
    pub fn admit(&self) -> Result<()> {
        if self.is_removed.load(Relaxed) {
            Err(self.failure.removed())
        } else {
            self.failure.check()
        }
    }

    pub fn skip(&self) {
        self.sequence.fetch_add(1, Relaxed);
    }

    /// Runs `step` on the book, unless the context has failed or ended. Its trouble is the failure.
    #[inline]
    fn with_book<T>(&self, step: impl FnOnce(&mut Book) -> Result<T, Trouble>) -> Result<T> {
        let mut open = lock(&self.open);
        self.failure.check()?;
        let (book, job) = open.as_mut().ok_or_else(|| self.failure.removed())?;
        let outcome = step(book);
        self.finished.store(book.finished, Release);
        outcome.map_err(|trouble| self.fail(book, job, trouble))
    }

    /// In this order: peers and local readers must know before the abort lets any kernel end.
    #[cold]
    fn fail(&self, book: &mut Book, job: &Job, (error, call): Trouble) -> Error {
        let error =
            attribute(error, self.rank, || book.check_peers().and_then(|()| book.compare_calls()));
        let is_a_symptom = error.kind() == ErrorKind::Timeout || error.kind() == ErrorKind::Backend;
        let (error, call) = book.finding().filter(|_| is_a_symptom).unwrap_or((error, call));
        book.team.channel.fail(&error, call.sequence);
        job.tell_launcher(&error);
        let error = self.failure.set(&book.team, call, error);
        book.await_last_words();
        self.communicator.iter().for_each(Communicator::abort); // edge: the abort
        error
    }

    /// Enters some collectives, or else some messages, before they are launched, so that their
    /// deadline covers the launch too. Returns their number.
    #[inline]
    pub fn enter(
        &self,
        operations: &[Operation<'_>],
        stream: &CudaStream,
        reached: Mark,
    ) -> Result<u64> {
        let requests = operations.iter().map(|operation| &operation.request);
        let signatures = requests.clone().map(|request| request.signature);
        let mut joint = Joint::default();
        signatures.clone().for_each(|signature| joint.add(signature));
        self.with_book(|book| {
            if let Some(call) = joint.call(0) {
                let call =
                    Call { sequence: self.sequence.fetch_add(1, Relaxed).wrapping_add(1), ..call };
                book.trace.begin(call, requests.clone());
                book.enter_collective(call, requests, stream, reached);
            } else {
                let call = Call::new(
                    self.sequence.load(Relaxed).wrapping_add(1),
                    operations[0].request.signature,
                );
                book.trace.begin(call, requests);
                book.enter_messages(call, signatures, stream, reached)
                    .map_err(|error| (error, call))?;
            }
            Ok(book.last())
        })
    }

    /// A failure that comes to light here is for a later call to return.
    #[inline]
    pub fn launched(&self, operation: u64, done: Mark) {
        let _ = self.with_book(|book| {
            book.launched(done);
            if operation.is_multiple_of(CALLS_BETWEEN_ADVANCES) {
                book.advance(self.gpu)
            } else {
                Ok(())
            }
        });
    }

    /// The last open operation on `stream`, or 0.
    pub fn last_on(&self, stream: &CudaStream) -> u64 {
        self.with_book(|book| Ok(book.last_on(stream))).unwrap_or(0)
    }

    /// Returns the context's failure, with all that can be known without waiting.
    pub fn catch_up(&self) -> Result<()> {
        let _ = self.with_book(|book| book.advance(self.gpu));
        self.failure.check()
    }

    /// Fails the context over the operation that is being issued. Returns the context's failure.
    #[cold]
    pub fn fail_here(&self, error: Error) -> Error {
        let failed = self.with_book(|book| Err::<(), _>((error.clone(), self.last_call(book))));
        failed.err().unwrap_or(error)
    }

    fn last_call(&self, book: &Book) -> Call {
        book.last_open().unwrap_or(Call::between(self.sequence.load(Relaxed)))
    }

    /// The watchdog's look. Returns whether other islands are waiting for the next, if there is any
    /// need for one.
    pub fn inspect(&self) -> Option<bool> {
        self.with_book(|book| {
            self.examine(book, false)
                .map(|()| book.team.spans_islands() && book.first_open().is_some())
        })
        .ok()
    }

    fn examine(&self, book: &mut Book, is_overdue: bool) -> Result<(), Trouble> {
        book.team.journal().beat();
        let Some(call) = book.first_open() else { return book.advance(self.gpu) };
        // The bad news is gathered first, and counts only if the operation is still open after it.
        let operation = book.finished + 1;
        let mut news = book.check_peers();
        if let Some(communicator) = &self.communicator {
            let _entered = self.gpu.enter().map_err(|error| (error, call))?;
            news = news.and_then(|()| communicator.health()); // edge: asynchronous errors
        }
        book.advance(self.gpu)?;
        if book.finished < operation {
            news.map_err(|error| (error, call))?;
        }
        book.check_deadline(is_overdue)
    }

    pub fn abort(&self) {
        let _ = self.with_book(|book| {
            book.advance(self.gpu)?;
            book.team.channel.interrupt(Interrupt::Abort);
            Err::<(), _>((
                book.team.channel.interrupted(),
                book.first_open().unwrap_or(self.last_call(book)),
            ))
        });
    }

    /// Polls the book until `ready` or a failure, for `limit` at most. Returns whether either came.
    fn poll(&self, limit: Duration, ready: impl Fn(&Book) -> bool) -> bool {
        Backoff::until(limit, || {
            self.with_book(|book| book.advance(self.gpu).map(|()| ready(book))).unwrap_or(true)
        })
    }

    pub fn drain_and_close(&self) -> Result<()> {
        self.is_removed.store(true, Relaxed);
        let drained = self.poll(self.timeout, |book| book.first_open().is_none());
        if drained {
            self.poll(self.timeout, |book| !book.is_awaited());
        } else {
            let _ = self.with_book(|book| self.examine(book, true));
        }
        let outcome = self.failure.on_removal(self.rank, Ok(drained), self.timeout);
        self.end();
        outcome
    }

    pub fn abandon(&self) {
        let is_clear = |book: &Book| book.first_open().is_none() && !book.is_awaited();
        self.poll(FAREWELL, |book| book.has_work_on_the_gpu() || is_clear(book));
        self.end();
    }

    fn end(&self) {
        let mut open = lock(&self.open);
        let Some((book, _)) = open.take() else { return };
        if let Some(call) = book.first_open() {
            book.team.channel.interrupt(Interrupt::Abandon);
            self.failure.set(&book.team, call, book.team.channel.interrupted());
        }
        book.team.channel.close();
        book.trace.close();
        book.await_last_words();
        drop(open);
        self.communicator.iter().for_each(Communicator::abort_and_linger);
    }

    pub fn heap_bytes(&self) -> usize {
        size_of::<Self>() + lock(&self.open).as_ref().map_or(0, |(book, _)| book.heap_bytes())
    }
}

impl Outcomes for Ledger {
    #[inline]
    fn known(&self, operation: u64) -> Option<Result<()>> {
        // Read first: once there is a failure, no more operations finish.
        let failure = self.failure.check().err();
        if operation <= self.finished.load(Acquire) { Some(Ok(())) } else { failure.map(Err) }
    }

    fn settle(&self, operation: u64) -> Result<()> {
        // The watchdog keeps the deadline.
        if self.known(operation).is_none() {
            self.poll(Duration::MAX, |book| book.finished >= operation);
        }
        self.known(operation).unwrap_or_else(|| Err(self.failure.removed()))
    }
}
