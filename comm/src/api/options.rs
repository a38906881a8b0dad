//! Options for creating a context.

use std::sync::Arc;
use std::time::Duration;

use crate::bootstrap::check_timeout;
use crate::types::{Error, MAX_RANKS, Place, Result};

/// How [`CommContextManager::create_with`](crate::CommContextManager::create_with) builds a
/// context.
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
    pub(super) is_concurrent: bool,
    pub(super) max_queued: Option<usize>,
}

impl ContextOptions {
    /// A context of all ranks for buffers on `place`, with the manager's timeout.
    pub fn new(place: Place) -> Self {
        Self {
            place,
            ranks: None,
            timeout: None,
            max_ctas: None,
            is_concurrent: false,
            max_queued: None,
        }
    }

    /// The world ranks of the members, in the order in which the context numbers them.
    ///
    /// Only the members create the context, all with the same list. Other ranks may have another
    /// context under the same key.
    pub fn ranks(mut self, ranks: impl IntoIterator<Item = usize>) -> Self {
        // A longer list is refused anyway, and an endless iterator must not be collected.
        self.ranks = Some(ranks.into_iter().take(MAX_RANKS + 1).collect());
        self
    }

    /// How long this context waits for a silent peer, also while it is being created. It must be
    /// above zero. With `Duration::MAX` there is no deadline and no warning, and deaths are still
    /// noticed.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// The most thread blocks (CTAs), from 1 to 1024, that NCCL may use. Fewer blocks need less GPU
    /// memory and leave more of the GPU for compute. A CPU context ignores this option.
    pub fn max_ctas(mut self, max_ctas: u32) -> Self {
        self.max_ctas = Some(max_ctas);
        self
    }

    /// Whether this context's kernels wait only for their own stream, context and buffers.
    /// Otherwise all NCCL work on a GPU runs in the order of issue, so that one context's late
    /// peer, or a posted `recv`, holds up the other contexts. A CPU context ignores this option.
    ///
    /// All members must make the same choice, and all ranks must still issue their collectives in
    /// the same order. Set it on every context whose work may overlap. Before NCCL 2.31 also set
    /// `NCCL_LAUNCH_ORDER_IMPLICIT=1`, or kernels that overlap can deadlock until the deadline.
    ///
    /// NCCL's implicit launch order makes each kernel wait for the start of the previous kernel on
    /// its GPU. So a second operation that is queued behind a late peer does hold up the other
    /// contexts.
    ///
    /// Only such a context has `isend` and `irecv` on a GPU. Its messages take two further
    /// communicators for each peer. `NCCL_LAUNCH_ORDER_IMPLICIT=1` would put those in NCCL's order
    /// too, so with it `isend` and `irecv` are refused.
    pub fn concurrent(mut self, yes: bool) -> Self {
        self.is_concurrent = yes;
        self
    }

    /// The most queued calls, from 1 on, that may be unfinished. A call beyond that is still queued,
    /// and then blocks until the oldest has ended. An `isend` counts, and an `irecv` does not. By
    /// default there is no limit. The members need not agree on it.
    pub fn max_queued(mut self, calls: usize) -> Self {
        self.max_queued = Some(calls);
        self
    }

    /// Refuses values that are wrong in any job.
    pub(super) fn check(&self) -> Result<()> {
        self.timeout.map(check_timeout).transpose()?;
        if self.max_queued == Some(0) {
            return Err(Error::invalid("max_queued must be at least 1"));
        }
        if let Some(max_ctas @ (0 | 1025..)) = self.max_ctas {
            return Err(Error::invalid(format!("max_ctas must be from 1 to 1024, not {max_ctas}")));
        }
        Ok(())
    }
}
