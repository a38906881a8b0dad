//! What the communicators of one context share: if one fails, all do.

use std::sync::atomic::AtomicBool;
use std::sync::{OnceLock, Weak};

use crate::backend::ccl::host_links::HostLinks;
use crate::backend::failure::CallError;
use crate::op::Call;
use crate::types::Error;

pub(in crate::backend::ccl) struct Family {
    failure: OnceLock<CallError>,
    /// Weak, so that streams and buffers keep no transport alive.
    host_links: Weak<HostLinks>,
    /// A message's event or buffer has returned the failure, so `remove` need not.
    pub is_reported: AtomicBool,
}

impl Family {
    pub fn new(host_links: Weak<HostLinks>) -> Self {
        Self { failure: OnceLock::new(), host_links, is_reported: AtomicBool::new(false) }
    }

    #[inline]
    pub fn failure(&self) -> Option<&CallError> {
        self.failure.get()
    }

    pub fn fail(&self, error: &Error, call: Call) {
        let _ = self.failure.set((error.clone(), call)); // edge: one failure for all of a context
        if let Some(links) = self.host_links.upgrade() {
            links.team.channel.interrupt_with(error, Call::MISMATCH_REPORT.sequence);
        }
    }
}
