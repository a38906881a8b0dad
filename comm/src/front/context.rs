//! A communicator context, and the collectives on it.

use std::fmt;
use std::sync::Arc;

use super::flaw::Flaw;
use crate::backend::{Backend, Operation};
use crate::bootstrap::Job;
use crate::device::cpu::CpuStream;
use crate::device::{Buf, BufMut, Operands, Stream, Target};
use crate::os::ProcessLocal;
use crate::vocabulary::{Data, Element, Footprint, Place, ReduceOp, Result, Signature};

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
    #[inline]
    pub fn size(&self) -> usize {
        self.world_ranks.len()
    }

    /// The key under which the manager holds the context.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// Where the context's buffers live.
    #[inline]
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
    #[inline]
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
        self.issue(&mut Operation {
            signature: Signature::Allreduce { data: data_in::<B::Element>(target.bytes()), op },
            operands: Operands { source: None, target, reads_target: true },
        })
    }

    /// Fills `dst` on every rank with the reduction of all ranks' `src`. Both have one length.
    pub fn allreduce_into<S, D>(&self, src: &S, dst: &mut D, op: ReduceOp) -> Result<()>
    where
        S: Buf + ?Sized,
        D: BufMut<Element = S::Element> + ?Sized,
    {
        let (source, target) = (self.usable(src.as_source())?, self.usable(dst.as_target())?);
        self.issue(&mut Operation {
            signature: Signature::Allreduce { data: data_in::<S::Element>(source.bytes()), op },
            operands: Operands { source: Some(source), target, reads_target: false },
        })
    }

    /// Copies `buf` of the rank `root` into `buf` on every other rank.
    pub fn broadcast<B: BufMut + ?Sized>(&self, buf: &mut B, root: usize) -> Result<()> {
        let target = self.usable(buf.as_target())?;
        self.issue(&mut Operation {
            signature: Signature::Broadcast { data: data_in::<B::Element>(target.bytes()), root },
            operands: Operands { source: None, target, reads_target: root == self.rank },
        })
    }

    /// Blocks until every rank has reached its barrier, behind the earlier work on its stream.
    pub fn barrier(&self) -> Result<()> {
        let nothing =
            Operands { source: None, target: Target::Borrowed(&mut []), reads_target: false };
        self.issue(&mut Operation { signature: Signature::Barrier, operands: nothing })
    }

    /// Fails the context, from any thread. Calls that are blocked on it and all later ones return
    /// `Aborted`, and so do the peers' calls that need this rank.
    pub fn abort(&self) {
        self.backend().into_iter().for_each(Backend::abort);
    }

    /// By reference, as moving an operation about costs more than checking it.
    #[inline]
    fn issue(&self, operation: &mut Operation<'_>) -> Result<()> {
        let backend = self.backend()?;
        if let Some(flaw) = Flaw::find(operation, self) {
            // The call still uses up its number. Otherwise, if only this rank refused it, the peers
            // would take this rank's next call for this one.
            backend.skip();
            return Err(flaw.into_error(operation, self));
        }
        backend.issue(operation, &self.stream)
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
