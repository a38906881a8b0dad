//! One rank's contexts by key, and making new ones.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::{CommContext, ContextOptions};
use crate::backend::{Backend, CclBackend, CclOptions, Charter, HostBackend, Watchdog};
use crate::bootstrap::{GpuSettings, Job, Settings};
use crate::device::Stream;
use crate::device::accel::Device;
use crate::op::Call;
use crate::os::lock;
use crate::trace::{Trace, TraceFile};
use crate::types::{Error, ErrorKind, Listed, MAX_KEY_BYTES, Place, Result};

pub(super) struct Registry {
    pub job: Arc<Job>,
    timeout: Duration,
    first_sequence: u64,
    trace: Option<Arc<TraceFile>>,
    gpu_settings: GpuSettings,
    watchdog: Arc<Watchdog>,
    /// `None` holds the key while its context is being created.
    pub contexts: Mutex<BTreeMap<Arc<str>, Option<CommContext>>>,
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.job.link.depart();
        drop(std::mem::take(&mut *lock(&self.contexts)));
        self.watchdog.linger();
    }
}

/// A key that is held for a context to come. Dropping it frees the key again.
pub(super) struct Reservation<'a> {
    registry: &'a Arc<Registry>,
    key: Arc<str>,
    /// The context's first rank has told the others who its members are.
    pub follows_roll_call: bool,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let mut contexts = lock(&self.registry.contexts);
        if contexts
            .get_key_value(&self.key)
            .is_some_and(|(key, context)| Arc::ptr_eq(key, &self.key) && context.is_none())
        {
            contexts.remove(&self.key);
        }
    }
}

impl Registry {
    pub fn new(job: Job, settings: &Settings) -> Result<Self> {
        let open = |folder| {
            TraceFile::create(folder, job.link.job_id(), job.rank, job.ranks.len()).map(Arc::new)
        };
        Ok(Self {
            trace: settings.trace_folder.as_deref().map(open).transpose()?,
            watchdog: Watchdog::new(&job.link),
            job: Arc::new(job),
            timeout: settings.timeout,
            first_sequence: settings.first_sequence,
            gpu_settings: settings.gpu,
            contexts: Mutex::default(),
        })
    }

    pub fn reserve(self: &Arc<Self>, key: &str) -> Result<Reservation<'_>> {
        if !(1..=MAX_KEY_BYTES).contains(&key.len()) {
            let message =
                format!("a context's key has 1 to {MAX_KEY_BYTES} bytes, not {}", key.len());
            return Err(Error::invalid(message));
        }
        let (key, mut contexts): (Arc<str>, _) = (key.into(), lock(&self.contexts));
        if contexts.contains_key(&key) {
            let message = format!("context {key:?} already exists; get it, or remove it first");
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        contexts.insert(key.clone(), None);
        Ok(Reservation { registry: self, key, follows_roll_call: false })
    }

    fn check_ranks(&self, ranks: &[usize]) -> Result<()> {
        let (own, size, mut seen) = (self.job.rank, self.job.ranks.len(), BTreeSet::new());
        let reason = match ranks.iter().find(|&&rank| rank >= size || !seen.insert(rank)) {
            Some(rank) if *rank >= size => format!("list rank {rank}, but the job has only {size}"),
            Some(rank) => format!("list rank {rank} twice"),
            None if seen.contains(&own) => return Ok(()),
            None => format!("leave out this rank, {own}; only those on the list make the call"),
        };
        Err(Error::invalid(format!("the ranks {} {reason}", Listed(ranks))))
    }
}

impl Reservation<'_> {
    /// Creates the context, and keeps it under the key.
    pub fn fill(self, options: &ContextOptions) -> Result<CommContext> {
        self.build(options).map(|context| self.keep(context))
    }

    pub fn keep(self, context: CommContext) -> CommContext {
        lock(&self.registry.contexts).insert(self.key.clone(), Some(context.clone()));
        context
    }

    /// Creates a context under the key, which the manager does not keep.
    pub fn build(&self, options: &ContextOptions) -> Result<CommContext> {
        self.meet(options).map_err(|error| error.within(Call::CREATE.scope(&self.key)))
    }

    fn meet(&self, options: &ContextOptions) -> Result<CommContext> {
        let Registry { job, timeout, first_sequence, trace, .. } = &**self.registry;
        options.check()?;
        let timeout = options.timeout.unwrap_or(*timeout);
        options.ranks.iter().try_for_each(|ranks| self.registry.check_ranks(ranks))?;
        let ranks = options.ranks.as_ref().unwrap_or(&job.ranks).clone();
        let trace = Trace::create(trace.as_ref(), &self.key, options.place, &ranks);
        let charter = Charter {
            job,
            key: &self.key,
            ranks,
            timeout,
            first_sequence: *first_sequence,
            follows_roll_call: self.follows_roll_call,
            trace,
        };
        let (backend, stream) =
            self.backend(&charter, options).inspect_err(|error| charter.trace.fail(error))?;
        charter.trace.end();
        Ok(CommContext::new(self.registry, charter, options, backend, stream))
    }

    /// With the context's own stream.
    fn backend(
        &self,
        charter: &Charter<'_>,
        options: &ContextOptions,
    ) -> Result<(Arc<dyn Backend>, Stream)> {
        if options.place == Place::Cpu {
            return Ok((Arc::new(HostBackend::create(charter)?), Stream::new(Place::Cpu)?));
        }
        let Registry { gpu_settings: settings, watchdog, .. } = &**self.registry;
        let ContextOptions { place, max_ctas, is_concurrent, .. } = *options;
        let options = CclOptions { max_ctas, is_concurrent, settings: *settings };
        let (backend, stream) =
            CclBackend::create(charter, place, Device::at(place), options, watchdog)?;
        Ok((Arc::new(backend), stream))
    }
}
