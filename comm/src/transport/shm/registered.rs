//! Registered memory: a buffer of the user's, which the ranks of its node map.
//!
//! It is a sealed `memfd`, as a segment is: the buffer's pages, and then one that says whether its
//! owner has freed it.

#![allow(unsafe_code)]

use std::os::fd::OwnedFd;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

use super::region::Region;
use super::segment::{commit, sealed_memory};
use crate::os::{available_memory, warn};
use crate::types::{Error, ErrorKind, Result};

/// Memory is committed in such steps, so that each rank sees what the others have taken meanwhile.
const STEP_BYTES: usize = 16 << 20;

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

fn whole_pages(bytes: usize) -> usize {
    bytes.next_multiple_of(rustix::param::page_size())
}

struct Mapping {
    base: *mut u8,
    len: usize,
}

// SAFETY: the mapping belongs to no thread, and this type does not access it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Of `memory`, or else of private pages.
    fn new(memory: Option<(&OwnedFd, MapFlags)>, len: usize) -> Result<Self> {
        // SAFETY: a new mapping, at an address that the kernel chooses.
        let base = unsafe {
            match memory {
                Some((memory, flags)) => {
                    mm::mmap(ptr::null_mut(), len, ACCESS, MapFlags::SHARED | flags, memory, 0)
                }
                None => mm::mmap_anonymous(
                    ptr::null_mut(),
                    len,
                    ACCESS,
                    MapFlags::PRIVATE | MapFlags::NORESERVE,
                ),
            }
        };
        let base = base.map_err(|errno| Error::io("map registered memory", errno))?;
        Ok(Self { base: base.cast(), len })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: everything that points into the mapping borrows or holds `self`.
        let _ = unsafe { mm::munmap(self.base.cast(), self.len) };
    }
}

/// Some rank's registered buffer.
pub(crate) struct SharedBuffer {
    mapping: Mapping,
    bytes: usize,
}

impl SharedBuffer {
    /// `memory` is from `OwnBuffer::create` with these `bytes`.
    pub fn of_peer(memory: &OwnedFd, bytes: usize) -> Result<Self> {
        let buffer = Self::map(memory, bytes, MapFlags::empty())?;
        // SAFETY: it changes no contents. The owner's core dump has them.
        let _ = unsafe {
            mm::madvise(buffer.mapping.base.cast(), buffer.mapping.len, Advice::LinuxDontDump)
        };
        Ok(buffer)
    }

    fn map(memory: &OwnedFd, bytes: usize, flags: MapFlags) -> Result<Self> {
        let mapping = Mapping::new(Some((memory, flags)), whole_pages(bytes) + whole_pages(1))?;
        // SAFETY: a forked child never reaches the mapping, as all handles are `ProcessLocal`.
        let _ = unsafe { mm::madvise(mapping.base.cast(), mapping.len, Advice::LinuxDontFork) };
        Ok(Self { mapping, bytes })
    }

    #[inline]
    pub fn region(&self) -> Region<'_> {
        // SAFETY: the bytes are mapped, and no reference points at this mapping of a peer's buffer.
        unsafe { Region::new(self.mapping.base, self.bytes) }
    }

    fn freed(&self) -> &AtomicBool {
        // SAFETY: the last page is mapped, starts as zeros, and is reached only through this flag.
        unsafe { &*self.mapping.base.add(whole_pages(self.bytes)).cast() }
    }

    pub fn is_freed(&self) -> bool {
        self.freed().load(Relaxed)
    }
}

/// This rank's registered buffer.
pub(crate) struct OwnBuffer {
    shared: SharedBuffer,
    /// Untouched private pages, reserved now so that `cut_off` needs no memory.
    spare: std::sync::Mutex<Option<Mapping>>,
}

impl OwnBuffer {
    /// `ranks` on this host are doing the same. Also returns what they can map.
    pub fn create(bytes: usize, ranks: usize) -> Result<(Self, OwnedFd)> {
        let (len, spare) =
            (whole_pages(bytes) + whole_pages(1), Mapping::new(None, whole_pages(bytes))?);
        let memory = sealed_memory("leancomm-registered", len)?;
        for start in (0..len).step_by(STEP_BYTES) {
            let step = STEP_BYTES.min(len - start);
            check_room(len - start + (ranks - 1) * step, available_memory())?;
            commit(&memory, start..start + step)?;
        }
        let shared = SharedBuffer::map(&memory, bytes, MapFlags::POPULATE)?;
        Ok((Self { shared, spare: Some(spare).into() }, memory))
    }

    pub fn start(&self) -> *mut u8 {
        self.shared.mapping.base
    }

    pub fn len(&self) -> usize {
        self.shared.bytes
    }

    /// Puts private zeros in the buffer's place, which no peer can alter, and frees the old pages.
    /// Only the operation that is writing the whole buffer may call this.
    pub fn cut_off(&self) {
        let Some(spare) = crate::os::lock(&self.spare).take() else { return };
        // SAFETY: the buffer stays mapped, and its contents are the failed operation's to change.
        let moved = unsafe {
            let _ = mm::madvise(self.start().cast(), spare.len, Advice::LinuxRemove);
            mm::mremap_fixed(
                spare.base.cast(),
                spare.len,
                spare.len,
                MremapFlags::MAYMOVE,
                self.start().cast(),
            )
        };
        if let Err(errno) = moved {
            warn(&format!(
                "cannot take registered memory back from the peers: {errno}; raise vm.max_map_count"
            ));
            // To go on would let a peer write into memory that the program believes to be its own.
            std::process::abort();
        }
        std::mem::forget(spare);
    }
}

impl Drop for OwnBuffer {
    /// Frees the pages, although the peers still map them.
    fn drop(&mut self) {
        self.shared.freed().store(true, Relaxed);
        if let Some(spare) = crate::os::lock(&self.spare).take() {
            // SAFETY: nothing here points at the buffer, and a peer that reads it checks afterwards.
            let _ = unsafe { mm::madvise(self.start().cast(), spare.len, Advice::LinuxRemove) };
        }
    }
}

pub(crate) fn check_room(needed: usize, available: usize) -> Result<()> {
    if needed <= available {
        return Ok(());
    }
    let [needed, available] = [needed.div_ceil(1 << 20), available >> 20];
    let message =
        format!("it needs {needed} MiB more of memory, and only {available} MiB are available");
    Err(Error::new(ErrorKind::Io, message))
}
