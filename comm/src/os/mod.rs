//! What leancomm needs from the operating system: sleeping and waking, deadlines, forks and the
//! environment.

#[cfg(feature = "cuda")]
mod backoff;
mod environment;
mod fork;
mod futex;
mod patience;
mod signal;
mod socket;

use std::sync::{Mutex, MutexGuard, PoisonError};

#[cfg(feature = "cuda")]
pub(crate) use backoff::Backoff;
pub(crate) use environment::Environment;
pub(crate) use fork::ProcessLocal;
pub(crate) use patience::{Patience, Verdict, warn};
pub(crate) use signal::{Bell, Counter, Mailbox};
pub(crate) use socket::peer_of;

/// Locks a mutex. No user code runs under our locks, so poison carries no news.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
