//! Options for creating a context.

use std::time::Duration;

use crate::vocabulary::Place;

/// How [`CommContextManager::create_with`](crate::CommContextManager::create_with) builds a context.
#[derive(Clone, Debug)]
#[must_use]
pub struct ContextOptions {
    pub(super) place: Place,
    pub(super) timeout: Option<Duration>,
}

impl ContextOptions {
    /// A context of all ranks for buffers on `place`, with the manager's timeout.
    pub fn new(place: Place) -> Self {
        Self { place, timeout: None }
    }

    /// How long this context waits for a silent peer, in its creation too. It must be above zero.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }
}
