//! What this process uses, as the kernel and the allocator see it.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The number of threads.
pub fn threads() -> usize {
    fs::read_dir("/proc/self/task").unwrap().count()
}

/// What each open descriptor refers to.
pub fn descriptors() -> Vec<String> {
    open_files().map(|(_, target)| target).collect()
}

fn open_files() -> impl Iterator<Item = (PathBuf, String)> {
    let paths: Vec<_> =
        fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path()).collect();
    paths
        .into_iter()
        .filter_map(|path| Some((path.clone(), fs::read_link(path).ok()?.display().to_string())))
}

/// The memory behind this process's own segments, whoever has touched it.
pub fn shared_bytes() -> usize {
    let segments = open_files().filter(|(_, target)| target.starts_with("/memfd:leancomm"));
    let sizes: HashSet<_> = segments
        .map(|(path, _)| fs::metadata(path).unwrap())
        .map(|file| (file.ino(), file.blocks()))
        .collect();
    sizes.into_iter().map(|(_, blocks)| blocks as usize * 512).sum()
}

/// An allocator that counts. Make it the `#[global_allocator]` to use the functions below.
pub struct Counting;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

thread_local!(static OWN_ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

/// Allocations so far, on this thread.
pub fn own_allocations() -> usize {
    OWN_ALLOCATIONS.get()
}

/// Allocations so far, on all threads.
pub fn allocations() -> usize {
    ALLOCATIONS.load(Relaxed)
}

/// The bytes that are allocated now.
pub fn heap_bytes() -> usize {
    HEAP_BYTES.load(Relaxed)
}

// SAFETY: it only counts, and leaves the rest to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        OWN_ALLOCATIONS.set(OWN_ALLOCATIONS.get() + 1);
        HEAP_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}
