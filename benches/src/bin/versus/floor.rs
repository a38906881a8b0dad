//! What no collective can beat. Neither gives the right result.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::fs::File;
use std::hint::{black_box, spin_loop};
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use anyhow::{Result, ensure};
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

/// Two ranks each raise a flag in a cache line of their own, and wait for the other's.
pub struct Flags {
    own: &'static AtomicU64,
    theirs: &'static AtomicU64,
    count: Cell<u64>,
}

impl Flags {
    pub fn new(comm: &CommContext) -> Result<Self> {
        const PAGES: usize = 2 * 4096;
        ensure!(comm.size() == 2, "flags go between two ranks");
        let own = File::from(rustix::fs::memfd_create("flags", rustix::fs::MemfdFlags::CLOEXEC)?);
        own.set_len(PAGES as u64)?;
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
                PAGES,
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::SHARED,
                &shared,
                0,
            )?;
            std::slice::from_raw_parts(start.cast::<AtomicU64>(), PAGES / 8)
        };
        Ok(Self {
            own: &words[512 * comm.rank()],
            theirs: &words[512 * (1 - comm.rank())],
            count: Cell::new(0),
        })
    }
}

impl Contender for Flags {
    const IS_A_FLOOR: bool = true;

    #[inline]
    fn run(&self, _: &mut Call<'_>, _: usize) -> Result<()> {
        self.count.update(|count| count + 1);
        self.own.store(self.count.get(), Release);
        while self.theirs.load(Acquire) < self.count.get() {
            spin_loop();
        }
        Ok(())
    }
}
