//! A communicator context, and the collectives on it.

use std::fmt;
use std::sync::Arc;

use crate::backend::{Backend, Operation};
use crate::bootstrap::Job;
use crate::device::cpu::CpuStream;
use crate::device::{Buf, BufMut, Operands, Source, Stream, Target};
use crate::os::ProcessLocal;
use crate::vocabulary::{Data, Element, Error, Footprint, Place, ReduceOp, Result, Signature};

/// One rank's handle to a communicator, bound to a stream.
///
/// All ranks make the same collective calls in the same order; each call checks that they did.
/// A communicator's operations run in the order they were issued, whichever streams they are on.
///
/// A call with borrowed host memory waits its turn on the stream, runs on the caller's thread and
/// is done on return. A call with only [`HostBuffer`](crate::HostBuffer)s, or on a GPU, is queued.
///
/// A call that is refused with `InvalidArgument` changes no buffer, and the context goes on if all
/// ranks refused it. After `Mismatch`, `PeerLost` or `Timeout` the context has failed for good.
#[derive(Clone)]
pub struct CommContext {
    backend: ProcessLocal<Arc<dyn Backend>>,
    stream: Stream,
    key: Arc<str>,
    place: Place,
    rank: usize,
    world_ranks: Arc<[usize]>,
}

impl CommContext {
    pub(super) fn new(key: Arc<str>, job: &Job, backend: Arc<dyn Backend>, stream: Stream) -> Self {
        let (backend, place) = (ProcessLocal::new(backend), stream.place());
        Self { backend, stream, key, place, rank: job.rank, world_ranks: job.ranks.clone() }
    }

    /// This rank's number in the context, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks in the context.
    pub fn size(&self) -> usize {
        self.world_ranks.len()
    }

    /// The key under which the manager holds the context.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// Where the context's buffers live.
    pub fn place(&self) -> Place {
        self.place
    }

    /// The world rank of each rank in the context.
    pub fn world_ranks(&self) -> &[usize] {
        &self.world_ranks
    }

    /// The memory that this context holds on this rank. Staging belongs to the manager.
    pub fn footprint(&self) -> Footprint {
        let handle = Footprint::on_host(size_of::<Self>() + self.key.len() + CpuStream::IDLE_BYTES);
        self.backend().map_or(Footprint::default(), |backend| backend.footprint().plus(handle))
    }

    /// The stream on which this handle orders its operations.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// A handle to the same communicator that orders its operations on `stream`.
    #[must_use]
    pub fn on(&self, stream: &Stream) -> CommContext {
        Self { stream: stream.clone(), ..self.clone() }
    }

    /// Blocks until all that was queued on this handle's stream is done, and waits for nothing
    /// else. Returns that work's failure, or the context's if it has failed.
    pub fn sync_comm_stream(&self) -> Result<()> {
        self.backend()?.synchronize(&self.stream)
    }

    /// Replaces `buf` on every rank with the reduction of all ranks' `buf`.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, Place, ReduceOp};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// let mut gradients = vec![0.25f32; 1024];
    /// comm.allreduce(&mut gradients, ReduceOp::Avg)?;
    /// assert_eq!(gradients[0], 0.25);
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn allreduce<B: BufMut + ?Sized>(&self, buf: &mut B, op: ReduceOp) -> Result<()> {
        let target = self.usable(buf.as_target())?;
        self.reduce_all(data_in::<B::Element>(target.bytes()), None, target, op)
    }

    /// Fills `dst` on every rank with the reduction of all ranks' `src`. Both have one length.
    pub fn allreduce_into<S, D>(&self, src: &S, dst: &mut D, op: ReduceOp) -> Result<()>
    where
        S: Buf + ?Sized,
        D: BufMut<Element = S::Element> + ?Sized,
    {
        let (source, target) = (self.usable(src.as_source())?, self.usable(dst.as_target())?);
        self.reduce_all(data_in::<S::Element>(source.bytes()), Some(source), target, op)
    }

    /// Copies `buf` of the rank `root` into `buf` on every other rank.
    pub fn broadcast<B: BufMut + ?Sized>(&self, buf: &mut B, root: usize) -> Result<()> {
        let target = self.usable(buf.as_target())?;
        let signature = Signature::Broadcast { data: data_in::<B::Element>(target.bytes()), root };
        if root >= self.size() {
            return self
                .refuse(signature, &format!("the root must be below the size, {}", self.size()));
        }
        self.issue(signature, Operands { source: None, target, reads_target: root == self.rank })
    }

    /// Blocks until every rank has reached its barrier, behind the earlier work on its stream.
    pub fn barrier(&self) -> Result<()> {
        let nothing =
            Operands { source: None, target: Target::Borrowed(&mut []), reads_target: false };
        self.issue(Signature::Barrier, nothing)
    }

    /// Fails the context, from any thread. Calls that are blocked on it and all later ones return
    /// `Aborted`, and so do the peers' calls that need this rank.
    pub fn abort(&self) {
        self.backend().into_iter().for_each(Backend::abort);
    }

    #[inline]
    fn reduce_all(
        &self,
        data: Data,
        source: Option<Source<'_>>,
        target: Target<'_>,
        op: ReduceOp,
    ) -> Result<()> {
        let signature = Signature::Allreduce { data, op };
        if op == ReduceOp::Avg && !data.element.is_float() {
            return self.refuse(signature, "avg is for floating point only; use sum and divide");
        }
        if source.as_ref().is_some_and(|source| source.bytes() != target.bytes()) {
            let count = target.bytes() / data.element.bytes();
            return self.refuse(
                signature,
                &format!("src has {} elements, but dst has {count}", data.count),
            );
        }
        self.issue(signature, Operands { reads_target: source.is_none(), source, target })
    }

    #[inline]
    fn issue(&self, signature: Signature, operands: Operands<'_>) -> Result<()> {
        let buffers = [operands.source.as_ref().map(Source::place), Some(operands.target.place())];
        let stray = buffers.into_iter().flatten().find(|&place| place != self.place);
        if let Some(place) = stray.filter(|_| signature != Signature::Barrier) {
            return self.refuse(
                signature,
                &format!("a buffer is on {place}, but the context is on {}", self.place),
            );
        }
        if self.stream.place() != self.place {
            let reason = format!(
                "the stream is on {}, but the context is on {}",
                self.stream.place(),
                self.place
            );
            return self.refuse(signature, &reason);
        }
        self.backend()?.issue(&mut Operation { signature, operands }, &self.stream)
    }

    /// The call still uses up its number. Otherwise, if only this rank refused it, the peers would
    /// take this rank's next call for this one.
    #[cold]
    fn refuse(&self, signature: Signature, reason: &str) -> Result<()> {
        self.backend()?.skip();
        Err(Error::invalid(format!("context {:?}, {signature}: {reason}", self.key)))
    }

    /// A buffer that cannot be used refuses the call too.
    #[inline]
    fn usable<T>(&self, buffer: Result<T>) -> Result<T> {
        buffer.inspect_err(|_| self.backend().into_iter().for_each(Backend::skip))
    }

    #[inline]
    pub(super) fn backend(&self) -> Result<&dyn Backend> {
        Ok(self.backend.get()?.as_ref())
    }
}

#[inline]
fn data_in<T: Element>(bytes: usize) -> Data {
    Data { element: T::TYPE, count: bytes / size_of::<T>() }
}

impl fmt::Debug for CommContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CommContext")
            .field("key", &self.key)
            .field("place", &self.place)
            .field("rank", &self.rank)
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}
