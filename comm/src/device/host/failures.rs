//! The failures on a stream that no sync has reported yet.

use std::sync::{Arc, OnceLock};

use super::timeline::precedes;
use crate::types::{Error, Result};

/// The first failure, with its ticket, since a sync last reported a failure. Events keep a copy, so
/// their outcome does not depend on who else syncs.
#[derive(Clone, Default)]
pub(super) struct FirstFailure(Arc<OnceLock<(u64, Error)>>);

impl FirstFailure {
    pub fn up_to(&self, ticket: u64) -> Result<()> {
        match self.0.get() {
            Some((failed, error)) if !precedes(ticket, *failed) => Err(error.clone()),
            _ => Ok(()),
        }
    }
}

#[derive(Default)]
pub(super) struct Failures {
    pub first: FirstFailure,
    latest: Option<(u64, Error)>,
}

impl Failures {
    pub fn record(&mut self, ticket: u64, error: Error) {
        if let Err(later) = self.first.0.set((ticket, error)) {
            self.latest = Some(later);
        }
    }

    /// Forgets the failures up to `ticket`, which a sync is reporting.
    pub fn reported(&mut self, ticket: u64) {
        if self.first.up_to(ticket).is_err() {
            self.first = FirstFailure::default();
            // Work that another thread queued during the sync may have failed as well.
            if let Some((later, error)) =
                self.latest.take().filter(|(later, _)| precedes(ticket, *later))
            {
                self.record(later, error);
            }
        }
    }
}
