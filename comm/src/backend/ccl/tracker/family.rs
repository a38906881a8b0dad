//! What the communicators of one context share: if one fails, all do.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use crate::backend::ccl::host_links::HostLinks;
use crate::backend::failure::CallError;
use crate::op::Call;
use crate::os::lock;
use crate::types::Error;

/// A communicator's tracker, as its family needs it.
pub(in crate::backend::ccl) trait Member: Send + Sync {
    /// Takes on the family's failure, and tells the peers.
    fn publish_failure(&self);
    fn abort_communicator(&self);
}

pub(in crate::backend::ccl) struct Family {
    failure: OnceLock<CallError>,
    members: Mutex<Vec<Weak<dyn Member>>>,
    /// Weak, so that streams and buffers keep no transport alive.
    host_links: Weak<HostLinks>,
    /// A member has sent notices to other nodes that must arrive before any abort.
    pub owes_notices: AtomicBool,
    awaiting_notices: Mutex<()>,
    /// A message's event or buffer has returned the failure, so `remove` need not.
    pub is_reported: AtomicBool,
}

impl Family {
    pub fn new(host_links: Weak<HostLinks>) -> Self {
        let (failure, members, owes_notices, awaiting_notices, is_reported) = Default::default();
        Self { failure, members, host_links, owes_notices, awaiting_notices, is_reported }
    }

    pub fn add(&self, member: Weak<dyn Member>) {
        lock(&self.members).push(member);
    }

    #[inline]
    pub fn failure(&self) -> Option<&CallError> {
        self.failure.get()
    }

    /// `abort` must follow.
    pub fn fail(&self, error: &Error, call: Call) {
        let _ = self.failure.set((error.clone(), call)); // edge: one failure for all of a context
        if let Some(links) = self.host_links.upgrade() {
            links.team.channel.interrupt_with(error, Call::MISMATCH_REPORT.sequence);
        }
    }

    /// Waits briefly, and once for all members.
    pub fn await_notices(&self) {
        let _one_at_a_time = lock(&self.awaiting_notices);
        if self.owes_notices.swap(false, SeqCst) {
            self.host_links.upgrade().inspect(|links| links.team.settle_network());
        }
    }

    /// An abort lets a kernel end with garbage, which a kernel of another member may send on. So the
    /// peers of all must know before the first. The caller must hold no tracker's lock.
    #[cold]
    pub fn abort(&self) {
        let members: Vec<Arc<_>> = lock(&self.members).iter().filter_map(Weak::upgrade).collect();
        members.iter().for_each(|member| member.publish_failure());
        members.iter().for_each(|member| member.abort_communicator()); // edge: the abort
    }
}

#[test]
fn all_members_publish_before_the_first_aborts() {
    struct Logging(Arc<Mutex<String>>);
    impl Member for Logging {
        fn publish_failure(&self) {
            lock(&self.0).push('p');
        }
        fn abort_communicator(&self) {
            lock(&self.0).push('a');
        }
    }
    let (family, log) = (Family::new(Weak::new()), Arc::<Mutex<String>>::default());
    let members = [0; 3].map(|_| Arc::new(Logging(log.clone())) as Arc<dyn Member>);
    members.iter().for_each(|member| family.add(Arc::downgrade(member)));
    family.abort();
    assert_eq!(*lock(&log), "pppaaa");
}
