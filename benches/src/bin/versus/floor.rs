//! What no collective can beat. Neither gives the right result.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::fs::File;
use std::hint::{black_box, spin_loop};
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use anyhow::Result;
use leancomm::CommContext;
use rustix::mm::{MapFlags, ProtFlags, mmap};

use crate::case::{Call, Contender};

/// Each rank copies its buffer once, with glibc's `memcpy`.
pub struct Memcpy;

impl Contender for Memcpy {
    const IS_A_FLOOR: bool = true;

    fn run(&self, call: &mut Call<'_>, _: usize) -> Result<()> {
        let len = call.src.len().min(call.dst.len());
        black_box(&mut call.dst[..len]).copy_from_slice(&call.src[..len]);
        Ok(())
    }
}

/// Each rank raises a flag in a cache line of its own, and waits for all the others'. With many
/// ranks a tree reads fewer lines, and could beat it.
pub struct Flags {
    own: &'static AtomicU64,
    others: Vec<&'static AtomicU64>,
    count: Cell<u64>,
}

impl Flags {
    pub fn new(comm: &CommContext) -> Result<Self> {
        // A page for each, so that no prefetcher takes another rank's line along.
        const PAGE: usize = 4096;
        let bytes = comm.size() * PAGE;
        let own = File::from(rustix::fs::memfd_create("flags", rustix::fs::MemfdFlags::CLOEXEC)?);
        own.set_len(bytes as u64)?;
        let mut first = [std::process::id(), own.as_raw_fd() as u32];
        comm.broadcast(&mut first, 0)?;
        let shared = File::options()
            .read(true)
            .write(true)
            .open(format!("/proc/{}/fd/{}", first[0], first[1]))?;
        comm.barrier()?;
        // SAFETY: a new mapping of zeros, which is never unmapped and only ever used as these atomics.
        let words = unsafe {
            let start = mmap(
                std::ptr::null_mut(),
                bytes,
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::SHARED,
                &shared,
                0,
            )?;
            std::slice::from_raw_parts(start.cast::<AtomicU64>(), bytes / 8)
        };
        let mut others: Vec<_> = words.iter().step_by(PAGE / 8).collect();
        Ok(Self { own: others.remove(comm.rank()), others, count: Cell::new(0) })
    }
}

impl Contender for Flags {
    const IS_A_FLOOR: bool = true;

    #[inline]
    fn run(&self, _: &mut Call<'_>, _: usize) -> Result<()> {
        self.count.update(|count| count + 1);
        self.own.store(self.count.get(), Release);
        // All flags in each pass, with no branch between, so that their cache misses overlap.
        let least =
            || self.others.iter().fold(u64::MAX, |least, flag| least.min(flag.load(Acquire)));
        while least() < self.count.get() {
            spin_loop();
        }
        Ok(())
    }
}
