//! What leancomm needs from the operating system: sleeping and waking, deadlines, forks and the
//! environment.

mod backoff;
mod deadline;
mod descriptors;
mod environment;
mod fork;
mod futex;
mod memory;
mod signal;
mod socket;

use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

pub(crate) use backoff::Backoff;
pub(crate) use deadline::{Deadline, DeadlineStatus, SharedTimeout, Timeout, warn};
pub(crate) use descriptors::DescriptorSocket;
pub(crate) use environment::{Environment, ancestors};
pub(crate) use fork::{ParentOnly, Process, ProcessLocal};
pub(crate) use memory::{available_memory, available_on_host};
pub(crate) use signal::{Counter, Doorbell, Mailbox};
pub(crate) use socket::{Backlog, await_events, peer_of};

/// Bytes from the kernel's generator.
pub(crate) fn random<const N: usize>() -> crate::types::Result<[u8; N]> {
    let mut bytes = [0; N];
    // Up to 256 bytes come whole.
    rustix::io::retry_on_intr(|| {
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
    })
    .map_err(|errno| crate::types::Error::io("get random numbers", errno))?;
    Ok(bytes)
}

/// Locks a mutex. No user code runs under our locks, so poisoning can be ignored.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// As `lock`, unless another thread has the mutex.
#[inline]
pub(crate) fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}
