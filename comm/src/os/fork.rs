//! Keeping a forked child away from its parent's handles.
//!
//! The child has none of the parent's threads, may have inherited locked mutexes, and must not
//! speak to the peers in the parent's name.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::vocabulary::{Error, Result};

/// How many forks lie between the first process and this one. Cheaper than `getpid`.
static FORK_DEPTH: AtomicU32 = AtomicU32::new(0);

#[allow(unsafe_code)]
fn count_forks() {
    extern "C" fn in_child() {
        FORK_DEPTH.fetch_add(1, Relaxed);
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: the handler only changes an atomic, which is allowed right after a fork.
    REGISTERED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
}

/// A value that only the process that made it may use. A forked child does not even drop it.
#[derive(Clone)]
pub(crate) struct ProcessLocal<T> {
    /// `None` only on the way out.
    value: Option<T>,
    fork_depth: u32,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        count_forks();
        Self { value: Some(value), fork_depth: FORK_DEPTH.load(Relaxed) }
    }

    #[inline]
    fn is_inherited(&self) -> bool {
        self.fork_depth != FORK_DEPTH.load(Relaxed)
    }

    #[inline]
    pub fn get(&self) -> Result<&T> {
        self.value.as_ref().filter(|_| !self.is_inherited()).ok_or_else(inherited)
    }

    #[inline]
    pub fn get_mut(&mut self) -> Result<&mut T> {
        self.get()?;
        self.value.as_mut().ok_or_else(inherited)
    }

    pub fn into_inner(mut self) -> Result<T> {
        self.get()?;
        self.value.take().ok_or_else(inherited)
    }
}

#[cold]
fn inherited() -> Error {
    Error::invalid("this handle belongs to the parent process; a forked child cannot use it")
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.is_inherited() {
            std::mem::forget(self.value.take());
        }
    }
}
