//! Keeping a forked child away from its parent's handles.
//!
//! The child has none of the parent's threads, may have inherited locked mutexes, and must not
//! speak to the peers in the parent's name.

use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use crate::types::{Error, Result};

/// How many forks lie between the first process and this one. Cheaper than `getpid`.
static FORK_DEPTH: AtomicU32 = AtomicU32::new(0);

/// A bit for each descriptor that is [`ParentOnly`].
static PARENT_ONLY: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; _];

#[allow(unsafe_code)]
fn watch_forks() {
    extern "C" fn in_child() {
        FORK_DEPTH.fetch_add(1, Relaxed);
        for (index, word) in
            PARENT_ONLY.iter().enumerate().filter(|(_, word)| word.load(Relaxed) != 0)
        {
            let bits = word.swap(0, Relaxed);
            for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
                // SAFETY: its owner is behind a `ProcessLocal`, or on a thread that the child
                // lacks.
                unsafe { libc::close(64 * index as i32 + bit) };
            }
        }
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: the handler only changes atomics and closes descriptors, which is allowed right after
    // a fork.
    REGISTERED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
}

/// As [`ProcessLocal`], for a borrow, which has nothing to drop.
#[derive(Clone, Copy)]
pub(crate) struct Process(u32);

impl Process {
    #[inline]
    pub fn current() -> Self {
        Self(FORK_DEPTH.load(Relaxed))
    }

    /// Fails in a child that was forked since.
    #[inline]
    pub fn check(self) -> Result<()> {
        if self.0 == Self::current().0 { Ok(()) } else { Err(inherited()) }
    }
}

/// A value that only the process that made it may use. A forked child does not even drop it.
#[derive(Clone)]
pub(crate) struct ProcessLocal<T> {
    /// `None` only while it is dropped or unwrapped.
    value: Option<T>,
    fork_depth: u32,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        watch_forks();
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

/// A socket that a forked child does not keep open, so that it closes when this process ends.
pub(crate) struct ParentOnly<S: AsFd>(S);

impl<S: AsFd> ParentOnly<S> {
    pub fn new(socket: S) -> Self {
        watch_forks();
        let this = Self(socket);
        this.entry().map(|(word, bit)| word.fetch_or(bit, Relaxed));
        this
    }

    fn entry(&self) -> Option<(&'static AtomicU64, u64)> {
        let number = self.0.as_fd().as_raw_fd() as usize;
        Some((PARENT_ONLY.get(number / 64)?, 1 << (number % 64)))
    }
}

impl<S: AsFd> Drop for ParentOnly<S> {
    fn drop(&mut self) {
        self.entry().map(|(word, bit)| word.fetch_and(!bit, Relaxed));
    }
}

impl<S: AsFd> Deref for ParentOnly<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.0
    }
}

impl<S: AsFd> AsFd for ParentOnly<S> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
