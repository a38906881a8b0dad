//! The manager: one rank's contexts, by key.

use std::fmt;
use std::sync::Arc;

use super::registry::Registry;
use super::{CommContext, ContextOptions};
use crate::bootstrap::{Job, LocalRanks, Settings};
use crate::device::DeviceContextPool;
use crate::device::accel::Device;
use crate::os::{Environment, ProcessLocal, lock};
use crate::transport::shm::SLOT_BYTES;
use crate::types::{Error, ErrorKind, Footprint, Place, Result};
use crate::vendor;

/// One rank's transport to its peers, and its communicator contexts by key. Clones are the same
/// manager.
///
/// Contexts keep working after the manager is dropped, except for `split`, `shrink` and `recover`.
///
/// ```
/// use leancomm::{CommContextManager, Place, ReduceOp};
///
/// let ranks = CommContextManager::local(2)?.into_iter().map(|manager| {
///     std::thread::spawn(move || {
///         let comm = manager.create("world", Place::Cpu)?;
///         let mut value = [manager.rank() as u32 + 1];
///         comm.allreduce(&mut value, ReduceOp::Sum).map(|()| value)
///     })
/// });
/// for rank in ranks.collect::<Vec<_>>() {
///     assert_eq!(rank.join().unwrap()?, [3]);
/// }
/// # Ok::<(), leancomm::Error>(())
/// ```
#[derive(Clone)]
pub struct CommContextManager {
    registry: ProcessLocal<Arc<Registry<CommContext>>>,
    pool: DeviceContextPool,
    rank: usize,
    world_size: usize,
    local: LocalRanks,
}

impl CommContextManager {
    /// Starts a job of 1 to 1024 ranks within this process, and returns their managers in rank
    /// order. Give each rank a thread of its own.
    pub fn local(ranks: usize) -> Result<Vec<Self>> {
        let settings = Settings::read(&Environment::current(), None, None)?;
        Job::local(ranks, &settings)?.into_iter().map(|job| Self::new(job, &settings)).collect()
    }

    pub(super) fn new(job: Job, settings: &Settings) -> Result<Self> {
        let (rank, world_size, local) = (job.rank, job.ranks.len(), job.local);
        let registry = Registry::new(job, settings)?;
        let pool = DeviceContextPool::new(settings.workspace_bytes);
        Ok(Self { registry: ProcessLocal::new(Arc::new(registry)), pool, rank, world_size, local })
    }

    /// This rank's number in the job, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks in the job.
    pub fn world_size(&self) -> usize {
        self.world_size
    }

    /// This rank's number among the ranks on its host. If the launcher gives a local rank, that
    /// number is used.
    pub fn local_rank(&self) -> usize {
        self.local.rank
    }

    /// The number of ranks on this host.
    pub fn local_size(&self) -> usize {
        self.local.size
    }

    /// A few lines on how this rank was started and how it is connected, for a log or a bug report.
    /// They are meant for people, and may change between releases.
    #[must_use]
    pub fn describe(&self) -> String {
        let links = self
            .registry
            .get()
            .map_or_else(|error| error.to_string(), |registry| registry.job.endpoint.describe());
        format!(
            "launcher   {}\nranks      {}, of which {} on this host\nlinks      {links}",
            Job::launcher_name(),
            self.world_size,
            self.local.size
        )
    }

    /// This rank's GPU: the GPU whose ordinal is the local rank or, if the process sees only one,
    /// that GPU, as when the launcher gives each rank its own.
    ///
    /// # Errors
    ///
    /// `Unavailable` if there is no such GPU, no driver, or no feature `cuda`.
    pub fn local_cuda_place(&self) -> Result<Place> {
        self.local_device(Place::Cuda(0))
    }

    /// This rank's XPU, chosen as [`local_cuda_place`](Self::local_cuda_place) chooses a GPU.
    ///
    /// # Errors
    ///
    /// `Unavailable` if there is no such XPU, no SDK, no shim for it, or no feature `bkcl`.
    pub fn local_xpu_place(&self) -> Result<Place> {
        self.local_device(Place::Xpu(0))
    }

    /// This rank's device, of the same vendor as the place `first`.
    fn local_device(&self, first: Place) -> Result<Place> {
        let (vendor, _) = vendor::of(first)?;
        let ordinal = if vendor.driver.device_count()? == 1 { 0 } else { self.local.device };
        Device::of(vendor, ordinal)
            .map(Device::place)
            .map_err(|error| error.within(format_args!("local rank {}", self.local.device)))
    }

    /// Creates the context `key` for buffers on `place`, with a stream of its own.
    ///
    /// It blocks until all ranks have made the call with this key. A key is any string of 1 to 256
    /// bytes. Different threads may create different contexts in any order.
    ///
    /// # Errors
    ///
    /// `AlreadyExists` if the key is taken, `Unavailable` if a member cannot use its place,
    /// `Mismatch` if the members differ in their lists of ranks, their kinds of place or, on GPUs,
    /// in [`concurrent`](ContextOptions::concurrent), and `Timeout` or `PeerLost` for members that
    /// never make the call.
    pub fn create(&self, key: &str, place: Place) -> Result<CommContext> {
        self.create_with(key, ContextOptions::new(place))
    }

    /// As [`create`](Self::create), with more options.
    pub fn create_with(&self, key: &str, options: ContextOptions) -> Result<CommContext> {
        self.registry.get()?.reserve(key)?.fill(&options)
    }

    /// The context `key`, on its own stream.
    ///
    /// # Errors
    ///
    /// `NotFound` if there is none.
    pub fn get(&self, key: &str) -> Result<CommContext> {
        lock(&self.registry.get()?.contexts)
            .get(key)
            .cloned()
            .flatten()
            .ok_or_else(|| not_found(key))
    }

    /// Whether there is a context `key`.
    #[must_use]
    pub fn has(&self, key: &str) -> bool {
        self.get(key).is_ok()
    }

    /// Drains this rank's queued work on the context `key`, within the context's deadline, and
    /// removes the context. That includes its `isend`s. An `irecv` for which no message has come by
    /// then is cancelled with `Aborted`, as is an unmatched `isend` to this rank itself. A message
    /// that has come for no receive gets a warning.
    ///
    /// It returns any failure of that work that no call has returned yet, except this rank's own
    /// `abort`, and frees the key either way. Remaining handles return `NotFound`, and peers that
    /// still need this rank in the context get `PeerLost`.
    pub fn remove(&self, key: &str) -> Result<()> {
        let mut contexts = lock(&self.registry.get()?.contexts);
        let context = contexts.get_mut(key).and_then(Option::take).ok_or_else(|| not_found(key))?;
        contexts.remove(key);
        drop(contexts);
        context.backend()?.close()
    }

    /// The pool of full device contexts, for compute. No communicator uses them.
    pub fn pool(&self) -> &DeviceContextPool {
        &self.pool
    }

    /// The memory that this rank holds for its transport, staging buffers, contexts and workspaces.
    pub fn footprint(&self) -> Footprint {
        let (Ok(registry), Ok(pool)) = (self.registry.get(), self.pool.footprint()) else {
            return Footprint::default();
        };
        let contexts = lock(&registry.contexts);
        // The transport counts the slots, including those of removed contexts.
        let own = contexts.values().flatten().map(|context| {
            let slots = context.backend().map_or(0, |backend| backend.slots());
            context.footprint().without_host_bytes(slots * SLOT_BYTES)
        });
        own.fold(registry.job.endpoint.footprint().plus(pool), Footprint::plus)
    }
}

fn not_found(key: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no context {key:?} on this rank"))
}

impl fmt::Debug for CommContextManager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CommContextManager")
            .field("rank", &self.rank)
            .field("world_size", &self.world_size)
            .finish_non_exhaustive()
    }
}
