//! The pool of full device contexts, one for each place.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::sync::{Arc, Mutex};

use super::workspace::WorkspacePool;
use super::{Stream, Workspace};
use crate::os::{ProcessLocal, lock};
use crate::types::{Error, ErrorKind, Footprint, Place, Result};

/// One [`DeviceContext`] for each place, built on first use and the same for every thread.
///
/// ```
/// use leancomm::{CommContextManager, Place};
///
/// let manager = CommContextManager::from_env()?;
/// let device = manager.pool().get(Place::Cpu)?;
/// let mut scratch = device.workspace(1024, device.stream())?;
/// scratch.launch(|words: &mut [u64]| words.fill(0))?;
/// device.stream().synchronize()?;
/// # Ok::<(), leancomm::Error>(())
/// ```
#[derive(Clone)]
pub struct DeviceContextPool {
    contexts: ProcessLocal<Arc<Mutex<HashMap<Place, DeviceContext>>>>,
    first_workspace_bytes: usize,
}

impl DeviceContextPool {
    pub(crate) fn new(first_workspace_bytes: usize) -> Self {
        Self { contexts: ProcessLocal::new(Arc::default()), first_workspace_bytes }
    }

    /// The device context of `place`.
    pub fn get(&self, place: Place) -> Result<DeviceContext> {
        self.get_or_build(place, || Stream::new(place))
    }

    /// Builds the device context of the stream's place, with the application's own stream `compute`
    /// as its compute stream.
    ///
    /// It fails with `AlreadyExists` if that context was already built with another stream.
    pub fn adopt(&self, compute: &Stream) -> Result<DeviceContext> {
        let place = compute.place();
        let context = self.get_or_build(place, || Ok(compute.clone()))?;
        if !context.stream.is_same_as(compute)? {
            let message = format!(
                "the context of {place} already has another compute stream; adopt before its first use"
            );
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        Ok(context)
    }

    fn get_or_build(
        &self,
        place: Place,
        stream: impl FnOnce() -> Result<Stream>,
    ) -> Result<DeviceContext> {
        Ok(match lock(self.contexts.get()?).entry(place) {
            Entry::Occupied(entry) => entry.get().clone(),
            Entry::Vacant(entry) => {
                let blocks =
                    ProcessLocal::new(Arc::new(WorkspacePool::new(self.first_workspace_bytes)));
                entry.insert(DeviceContext { stream: stream()?, blocks }).clone()
            }
        })
    }

    pub(crate) fn footprint(&self) -> Result<Footprint> {
        let contexts = lock(self.contexts.get()?);
        let each = contexts
            .iter()
            .map(|(&place, context)| Footprint::on(place, context.workspace_bytes()));
        Ok(each.fold(Footprint::default(), Footprint::plus))
    }
}

impl fmt::Debug for DeviceContextPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceContextPool").finish_non_exhaustive()
    }
}

/// What a custom operator needs on one place: the compute stream and a reusable workspace.
///
/// ```
/// # use leancomm::{CommContextManager, Place, Stream};
/// let compute = Stream::new(Place::Cpu)?;
/// let device = CommContextManager::from_env()?.pool().adopt(&compute)?;
/// assert_eq!(device.workspace_bytes(), 0);
/// assert_eq!(device.workspace(4096, device.stream())?.bytes(), 4096);
/// # Ok::<(), leancomm::Error>(())
/// ```
#[derive(Clone)]
pub struct DeviceContext {
    stream: Stream,
    blocks: ProcessLocal<Arc<WorkspacePool>>,
}

impl DeviceContext {
    /// The place that the context serves.
    pub fn place(&self) -> Place {
        self.stream.place()
    }

    /// The stream for compute.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Leases `bytes` of scratch memory, at most 1 TiB, for work on `stream`. It waits for no work.
    ///
    /// Once the lease is dropped, the next lease for the same stream gets the same memory if it is
    /// large enough, even if the queued work has not run yet. A lease for another stream gets that
    /// memory only once the work is done.
    pub fn workspace(&self, bytes: usize, stream: &Stream) -> Result<Workspace> {
        if stream.place() != self.place() {
            let message = format!(
                "the workspace is on {}, but the stream is on {}",
                self.place(),
                stream.place()
            );
            return Err(Error::invalid(message));
        }
        self.blocks.get()?.lease(bytes, stream)
    }

    /// The size of the workspace, leased or not. It is 0 until the first lease.
    pub fn workspace_bytes(&self) -> usize {
        self.blocks.get().map_or(0, |blocks| blocks.bytes())
    }
}

impl fmt::Debug for DeviceContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceContext")
            .field("place", &self.place())
            .field("workspace_bytes", &self.workspace_bytes())
            .finish()
    }
}
