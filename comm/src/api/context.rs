//! A communicator context.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use super::ContextOptions;
use super::registry::Registry;
use crate::backend::{Backend, InitArgs};
use crate::bootstrap::check_timeout;
use crate::device::Stream;
use crate::device::host::CpuStream;
use crate::op::Label;
use crate::os::{ProcessLocal, SharedTimeout, Timeout, lock};
use crate::team::Lineage;
use crate::types::{Footprint, Place, Reductions, Result};

/// One rank's handle to a communicator, bound to a stream.
///
/// All ranks make the same collective calls in the same order; each call checks that they did. A
/// communicator's operations run in the order they were issued, whichever streams they are on.
///
/// A call with borrowed host memory waits for the earlier work on the stream, runs on the caller's
/// thread and is complete on return. A call with only [`HostBuffer`](crate::HostBuffer)s, or on a
/// GPU, is queued.
///
/// ```
/// use leancomm::{CommContextManager, HostBuffer, Place, ReduceOp, Stream};
///
/// let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
/// let side = comm.on(&Stream::new(Place::Cpu)?);
/// let mut counts = HostBuffer::from(vec![1u64; 16]);
/// side.allreduce(&mut counts, ReduceOp::Sum)?;
/// side.sync_comm_stream()?;
/// assert_eq!(counts.read()?[0], comm.size() as u64);
/// # Ok::<(), leancomm::Error>(())
/// ```
///
/// # Errors
///
/// A call with a bad length, root, peer, op or place is refused with `InvalidArgument`. It changes
/// no buffer, and the context stays usable if all ranks refused it. After `Mismatch`, `PeerLost`,
/// `Timeout`, `Aborted`, `Backend` or `Io` from an operation, the context has failed permanently. A
/// queued call's failure is returned by a later call, at the latest by the sync that covers it.
#[derive(Clone)]
pub struct CommContext {
    backend: ProcessLocal<Arc<dyn Backend>>,
    stream: Stream,
    place: Place,
    rank: usize,
    world_ranks: Arc<[usize]>,
    pub(super) reductions: Reductions,
    origin: Arc<Origin>,
    pub(super) label: Label,
}

/// How a context was created. Contexts from `split` and `shrink` go into the same registry.
pub(super) struct Origin {
    key: Arc<str>,
    /// Weak, because the registry holds the context.
    pub registry: Weak<Registry<CommContext>>,
    pub options: ContextOptions,
    timeout: SharedTimeout,
    /// The same on all members, and on no other context.
    pub id: u64,
    /// Once `recover` has been used on this context, or has made it.
    pub lineage: OnceLock<Arc<Lineage>>,
    /// Its registered memory, which holds these until it is freed.
    pub registered: Mutex<Vec<Weak<Footprint>>>,
}

impl CommContext {
    pub(super) fn new(
        registry: &Arc<Registry<CommContext>>,
        args: InitArgs<'_>,
        options: &ContextOptions,
        backend: Arc<dyn Backend>,
        stream: Stream,
    ) -> Self {
        let rank = args.ranks.iter().take_while(|&&rank| rank != args.job.rank).count();
        let origin = Origin {
            key: args.key.clone(),
            registry: Arc::downgrade(registry),
            options: options.clone(),
            timeout: args.timeout,
            id: *args.id.get().expect("the members have met"),
            lineage: OnceLock::new(),
            registered: Mutex::default(),
        };
        Self {
            reductions: backend.reductions(),
            backend: ProcessLocal::new(backend),
            place: stream.place(),
            stream,
            rank,
            world_ranks: args.ranks,
            origin: Arc::new(origin),
            label: Label::NONE,
        }
    }

    pub(super) fn origin(&self) -> &Origin {
        &self.origin
    }

    /// This rank's number in the context, from 0.
    #[inline]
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
        &self.origin.key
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

    /// The memory that this context holds on this rank, with what describes its queued calls and open
    /// messages. Staging buffers count towards the manager.
    pub fn footprint(&self) -> Footprint {
        let handle = Footprint::on_host(
            size_of::<Self>() + size_of::<Origin>() + self.key().len() + CpuStream::IDLE_BYTES,
        );
        self.backend().map_or(Footprint::default(), |backend| {
            let own = backend.footprint().plus(handle);
            let registered = lock(&self.origin.registered);
            registered.iter().filter_map(Weak::upgrade).fold(own, |sum, memory| sum.plus(*memory))
        })
    }

    /// The stream on which this handle orders its operations.
    #[inline]
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// A handle to the same communicator that orders its operations on `stream`. If `stream` is on
    /// another place than the context, every operation is refused.
    #[must_use]
    pub fn on(&self, stream: &Stream) -> CommContext {
        Self { stream: stream.clone(), ..self.clone() }
    }

    /// A handle to the same communicator whose collectives go by `label` in errors and traces. With
    /// it a library names the call that its user has made.
    ///
    /// The label is part of what the ranks compare, so a collective with different labels is a
    /// `Mismatch`. Messages and allocations have none, and neither has a handle labelled `""`. A
    /// process remembers the first 200 characters of a few thousand labels, and shows later ones
    /// as digests.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, Place, ReduceOp};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// let error = comm.labelled("count_tokens").allreduce(&mut [7u32], ReduceOp::Avg).unwrap_err();
    /// assert!(error.to_string().contains("count_tokens"));
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    #[must_use]
    pub fn labelled(&self, label: &str) -> CommContext {
        Self { label: Label::new(label), ..self.clone() }
    }

    /// Blocks until all work queued on this handle's stream is done, and waits for nothing else.
    /// Returns that work's failure, or the context's failure if it has failed. An `isend` or `irecv`
    /// is not work on the stream.
    pub fn sync_comm_stream(&self) -> Result<()> {
        self.backend()?.synchronize(&self.stream)
    }

    /// Returns the context's failure if it has failed, and otherwise `PeerLost` if a member is known
    /// to be gone, or the error with which a member has failed. It never waits, and does not fail
    /// the context.
    ///
    /// A rank hears of a member on another host only if it has exchanged data with that member or
    /// with one of its local peers.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, ErrorKind, Place};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// comm.abort();
    /// assert_eq!(comm.check().unwrap_err().kind(), ErrorKind::Aborted);
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn check(&self) -> Result<()> {
        self.backend()?.check()
    }

    /// Replaces this rank's [timeout](ContextOptions::timeout) for the context, on all its handles.
    /// A wait that has begun keeps its deadline, and a context from `split` or `shrink` inherits the
    /// original option.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, Place};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// comm.barrier()?; // the ranks may be minutes apart after loading a model
    /// comm.set_timeout(std::time::Duration::from_secs(30))?;
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        let (_, duration) = (self.backend()?, check_timeout(timeout)?);
        self.origin.timeout.set(Timeout { duration, setting: "set_timeout" });
        Ok(())
    }

    /// Aborts the context, from any thread. Calls that are blocked on it and all later calls return
    /// `Aborted`, and so do the peers' calls that need this rank.
    pub fn abort(&self) {
        self.backend().into_iter().for_each(Backend::abort);
    }

    #[inline]
    pub(super) fn backend(&self) -> Result<&dyn Backend> {
        Ok(self.backend.get()?.as_ref())
    }
}

impl fmt::Debug for CommContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CommContext")
            .field("key", &self.key())
            .field("place", &self.place)
            .field("rank", &self.rank)
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}
