//! Moving cache lines between cores.

pub(crate) const LINE: usize = 64;

/// A message from this size on does not stay in the cache anyway.
pub(crate) const HUGE_BYTES: usize = 20 << 20;

/// As `ptr::copy_nonoverlapping`, but without its worst case.
///
/// From 2 KiB up glibc copies with `rep movsb`. On Zen 3 that is ten times slower when the two
/// addresses differ by a few bytes modulo a page, which is just where a large `Vec` and a lane lie.
///
/// # Safety
///
/// As `ptr::copy_nonoverlapping`.
#[inline]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    if bytes >= 2048 && is_x86_feature_detected!("avx2") {
        // SAFETY: the caller's promise, and the two conditions above.
        return unsafe { super::x86::copy(from, to, bytes) };
    }
    // SAFETY: the caller's promise.
    unsafe { std::ptr::copy_nonoverlapping(from, to, bytes) }
}

/// As `copy`, but past the cache where the processor can, so that `to` is not fetched first.
///
/// # Safety
///
/// As `ptr::copy_nonoverlapping`.
#[inline]
pub(crate) unsafe fn copy_past_cache(from: *const u8, to: *mut u8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    if bytes >= 2048 && is_x86_feature_detected!("avx2") {
        // SAFETY: the caller's promise, and the two conditions above.
        return unsafe { super::x86::copy_past_cache(from, to, bytes) };
    }
    // SAFETY: the caller's promise.
    unsafe { copy(from, to, bytes) }
}

/// As `copy_from_slice`, with the two above.
#[inline]
pub(crate) fn copy_slice(from: &[u8], to: &mut [u8], goes_past_cache: bool) {
    assert_eq!(from.len(), to.len());
    let (bytes, from, to) = (from.len(), from.as_ptr(), to.as_mut_ptr());
    // SAFETY: the lengths are equal, and the borrows keep the two apart.
    unsafe {
        if goes_past_cache { copy_past_cache(from, to, bytes) } else { copy(from, to, bytes) }
    }
}

/// Starts to fetch the lines of `bytes` bytes, all at once. If they are `FOR_WRITING`, they are
/// taken from the other core in the same trip.
#[inline]
pub(crate) fn prefetch<const FOR_WRITING: bool>(start: *const u8, bytes: usize) {
    for line in (0..bytes).step_by(LINE).map(|offset| start.wrapping_add(offset)) {
        macro_rules! hint {
            ($instruction:literal) => {
                // SAFETY: a prefetch changes no memory and does not fault, whatever the address.
                unsafe { std::arch::asm!($instruction, in(reg) line, options(nostack, preserves_flags, readonly)) }
            };
        }
        #[cfg(target_arch = "x86_64")]
        if FOR_WRITING {
            hint!("prefetchw [{}]")
        } else {
            hint!("prefetcht0 [{}]")
        }
        #[cfg(target_arch = "aarch64")]
        if FOR_WRITING { hint!("prfm pstl1keep, [{}]") } else { hint!("prfm pldl1keep, [{}]") }
    }
}
