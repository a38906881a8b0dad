//! Options for creating a context.

use std::sync::Arc;
use std::time::Duration;

use crate::vocabulary::{MAX_RANKS, Place};

/// How [`CommContextManager::create_with`](crate::CommContextManager::create_with) builds a context.
///
/// ```
/// use std::time::Duration;
/// use leancomm::{CommContextManager, ContextOptions, Place};
///
/// let manager = CommContextManager::from_env()?;
/// let alike = (manager.rank() % 2..manager.world_size()).step_by(2);
/// let options = ContextOptions::new(Place::Cpu).ranks(alike).timeout(Duration::from_secs(30));
/// let comm = manager.create_with("odd or even", options)?;
/// assert_eq!(comm.rank(), manager.rank() / 2);
/// # Ok::<(), leancomm::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct ContextOptions {
    pub(super) place: Place,
    pub(super) ranks: Option<Arc<[usize]>>,
    pub(super) timeout: Option<Duration>,
    pub(super) max_ctas: Option<u32>,
}

impl ContextOptions {
    /// A context of all ranks for buffers on `place`, with the manager's timeout.
    pub fn new(place: Place) -> Self {
        Self { place, ranks: None, timeout: None, max_ctas: None }
    }

    /// The world ranks of the members, in the order in which the context numbers them.
    ///
    /// Only they make the call, all with the same list. Other ranks may have another context under
    /// the same key.
    pub fn ranks(mut self, ranks: impl IntoIterator<Item = usize>) -> Self {
        // A list that is any longer is refused anyway, and an endless one must not be collected.
        self.ranks = Some(ranks.into_iter().take(MAX_RANKS + 1).collect());
        self
    }

    /// How long this context waits for a silent peer, in its creation too. It must be above zero.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// The most thread blocks, from 1 to 1024, that NCCL may use. Fewer need less GPU memory and
    /// leave more of the GPU to compute. The CPU ignores it.
    pub fn max_ctas(mut self, max_ctas: u32) -> Self {
        self.max_ctas = Some(max_ctas);
        self
    }
}
