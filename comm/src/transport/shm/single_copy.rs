//! Reading a local peer's buffer through the kernel, which saves one of a message's two copies.
//!
//! A rank only ever reads. The buffer's owner may give up meanwhile, and reuse the memory, so it first
//! counts a *withdrawal*, and the reader checks that count afterwards. Where the system does not let
//! one rank read another, the two go on with their ring.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, fence};

use super::memory::{SharedMemory, SingleCopy};
use crate::os::random;
use crate::types::{Result, SegmentIndex};

/// The part of the count of withdrawals that a reference has.
const WITHDRAWALS: u64 = (1 << Reference::WITHDRAWAL_BITS) - 1;

/// Where a message lies in its sender's memory.
#[derive(Clone, Copy)]
pub(crate) struct Reference {
    pub address: u64,
    /// The sender's count of withdrawals when it made the reference.
    pub withdrawals: u64,
}

impl Reference {
    pub const WITHDRAWAL_BITS: u32 = 24;
}

fn read_process(pid: u32, address: u64, into: &mut [u8]) -> bool {
    let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
    let remote = libc::iovec {
        iov_base: std::ptr::without_provenance_mut(address as usize),
        iov_len: into.len(),
    };
    // SAFETY: it writes only `into`, and the kernel checks the other address.
    unsafe {
        libc::process_vm_readv(pid as libc::pid_t, &local, 1, &remote, 1, 0) == into.len() as isize
    }
}

impl SharedMemory {
    /// Lets this rank read, and be read by, the local peers that do the same.
    pub fn enable_single_copy(&self) -> Result<()> {
        let token = Box::new(u64::from_ne_bytes(random()?));
        let is_verified = self.segments.iter().map(|_| AtomicBool::new(false)).collect();
        let SingleCopy { token, .. } =
            self.single_copy.get_or_init(|| SingleCopy { token, is_verified });
        let published = &self.own.header().single_copy;
        published.token.store(**token, Relaxed);
        published
            .token_address
            .store(std::ptr::from_ref(&**token).expose_provenance() as u64, Relaxed);
        published.pid.store(std::process::id(), Release);
        Ok(())
    }

    fn may_read(&self, reader: SegmentIndex, owner: SegmentIndex) -> bool {
        let [reader, theirs] =
            [reader, owner].map(|index| &self.segments[index].header().single_copy);
        reader.pid.load(Acquire) != 0
            && theirs.pid.load(Acquire) != 0
            && reader.unreadable[owner.0 / 64].load(Relaxed) >> (owner.0 % 64) & 1 == 0
    }

    /// `None` if `reader` is known not to be able to follow it. The bytes must stay as they are until
    /// the reader has answered, or `withdraw_references` is called.
    #[inline]
    pub fn refer_to(&self, bytes: &[u8], reader: SegmentIndex) -> Option<Reference> {
        self.may_read(reader, self.index).then(|| Reference {
            address: bytes.as_ptr().expose_provenance() as u64,
            withdrawals: self.own.header().single_copy.withdrawals.load(Relaxed) & WITHDRAWALS,
        })
    }

    /// Voids all of this rank's open references. Those that are still wanted go through the ring.
    pub fn withdraw_references(&self) {
        self.own.header().single_copy.withdrawals.fetch_add(1, SeqCst);
        fence(SeqCst);
    }

    /// Fills `into` from `offset` on in what `owner` has referred to. Returns whether that has worked.
    pub fn follow(
        &self,
        owner: SegmentIndex,
        reference: Reference,
        offset: usize,
        into: &mut [u8],
    ) -> bool {
        let theirs = &self.segments[owner].header().single_copy;
        let stands = || theirs.withdrawals.load(Relaxed) & WITHDRAWALS == reference.withdrawals;
        // A dead rank's pid may be reused.
        self.deaths.refresh_now_and_then();
        if !self.may_read(self.index, owner) || self.deaths.has_died(owner) || !stands() {
            return false;
        }
        let has_read = self.verify(owner)
            && read_process(
                theirs.pid.load(Relaxed),
                reference.address.wrapping_add(offset as u64),
                into,
            );
        fence(SeqCst);
        has_read && stands()
    }

    /// Whether the peer's pid names it here, and the system lets this rank read it.
    fn verify(&self, owner: SegmentIndex) -> bool {
        let Some(is_verified) = self.single_copy.get().map(|enabled| &enabled.is_verified[owner.0])
        else {
            return false;
        };
        if !is_verified.load(Relaxed) {
            let (theirs, mut token) = (&self.segments[owner].header().single_copy, [0; 8]);
            if read_process(
                theirs.pid.load(Relaxed),
                theirs.token_address.load(Relaxed),
                &mut token,
            ) && u64::from_ne_bytes(token) == theirs.token.load(Relaxed)
            {
                is_verified.store(true, Relaxed);
            } else {
                self.own.header().single_copy.unreadable[owner.0 / 64]
                    .fetch_or(1 << (owner.0 % 64), Relaxed);
            }
        }
        is_verified.load(Relaxed)
    }
}

#[test]
fn a_reference_is_followed_only_to_the_right_process_and_until_it_is_withdrawn() {
    let ranks = SharedMemory::within_process(3, 0).unwrap();
    let (owner, data, mut into) = (SegmentIndex(0), [1, 2, 3, 4], [0; 3]);
    ranks[..2].iter().for_each(|rank| rank.enable_single_copy().unwrap());
    assert!(ranks[0].refer_to(&data, SegmentIndex(2)).is_none());
    let reference = ranks[0].refer_to(&data, SegmentIndex(1)).unwrap();
    assert!(ranks[1].follow(owner, reference, 1, &mut into) && into == [2, 3, 4]);
    assert!(!ranks[1].follow(owner, Reference { address: 8, ..reference }, 0, &mut into));

    // As if the pid were another process's.
    ranks[2].enable_single_copy().unwrap();
    ranks[0].own.header().single_copy.token.fetch_add(1, Relaxed);
    assert!(!ranks[2].follow(owner, reference, 0, &mut into));
    assert!(ranks[0].refer_to(&data, SegmentIndex(2)).is_none());

    ranks[0].withdraw_references();
    assert!(!ranks[1].follow(owner, reference, 0, &mut into) && into == [2, 3, 4]);
}
