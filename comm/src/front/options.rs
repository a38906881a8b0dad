//! Options for creating a context.

use std::time::Duration;

use crate::vocabulary::Place;

/// How [`CommContextManager::create_with`](crate::CommContextManager::create_with) builds a context.
#[derive(Clone, Debug)]
#[must_use]
pub struct ContextOptions {
    pub(super) place: Place,
    pub(super) timeout: Option<Duration>,
    pub(super) max_ctas: Option<u32>,
}

impl ContextOptions {
    /// A context of all ranks for buffers on `place`, with the manager's timeout.
    pub fn new(place: Place) -> Self {
        Self { place, timeout: None, max_ctas: None }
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
