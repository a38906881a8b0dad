//! One rank's contexts by key, and making new ones.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use super::options::ContextOptions;
use crate::backend::{MessageThread, Watchdog};
use crate::bootstrap::{GpuSettings, Job, Settings};
use crate::op::Algorithm;
use crate::os::{Timeout, lock};
use crate::trace::TraceFile;
use crate::types::{Error, ErrorKind, Listed, MAX_KEY_BYTES, Result};

/// `C` is the context, which refers back to the registry.
pub(super) struct Registry<C> {
    pub job: Arc<Job>,
    timeout: Timeout,
    pub first_sequence: u64,
    pub forced_algorithm: Option<Algorithm>,
    pub trace: Option<Arc<TraceFile>>,
    pub gpu_settings: GpuSettings,
    pub watchdog: Arc<Watchdog>,
    pub message_thread: Arc<MessageThread>,
    /// `None` reserves the key while its context is being created.
    pub contexts: Mutex<BTreeMap<Arc<str>, Option<C>>>,
}

impl<C> Drop for Registry<C> {
    fn drop(&mut self) {
        self.job.endpoint.depart();
        drop(std::mem::take(&mut *lock(&self.contexts)));
        self.watchdog.linger();
    }
}

/// A key that is reserved for a new context. Dropping the reservation frees the key again.
pub(super) struct Reservation<'a, C> {
    pub registry: &'a Arc<Registry<C>>,
    pub key: Arc<str>,
    /// The members were chosen by the membership agreement, in which the lowest of them has
    /// told the others who they are.
    pub follows_agreement: bool,
}

impl<C> Drop for Reservation<'_, C> {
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

impl<C> Registry<C> {
    pub fn new(job: Job, settings: &Settings) -> Result<Self> {
        let open = |folder| {
            TraceFile::create(folder, job.endpoint.job_id(), job.rank, job.ranks.len())
                .map(Arc::new)
        };
        settings.has_single_copy.then(|| job.endpoint.shm.enable_single_copy()).transpose()?;
        Ok(Self {
            trace: settings.trace_folder.as_deref().map(open).transpose()?,
            watchdog: Watchdog::new(&job.endpoint),
            message_thread: MessageThread::new(&job.endpoint),
            job: Arc::new(job),
            timeout: settings.timeout,
            first_sequence: settings.first_sequence,
            forced_algorithm: settings.forced_algorithm,
            gpu_settings: settings.gpu,
            contexts: Mutex::default(),
        })
    }

    pub fn timeout_for(&self, options: &ContextOptions) -> Timeout {
        let setting = "ContextOptions::timeout";
        options.timeout.map_or(self.timeout, |duration| Timeout { duration, setting })
    }

    pub fn reserve(self: &Arc<Self>, key: &str) -> Result<Reservation<'_, C>> {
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
        Ok(Reservation { registry: self, key, follows_agreement: false })
    }

    pub fn check_ranks(&self, ranks: &[usize]) -> Result<()> {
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
