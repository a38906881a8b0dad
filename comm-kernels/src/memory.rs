//! Moving cache lines between cores.

use std::sync::LazyLock;

use crate::element::LINE;

/// Below this size, all ways to copy are equally fast.
const LONG_COPY: usize = 2048;

/// How long copies are made.
///
/// `rep movsb` writes whole lines without fetching them first. On Zen 5 that is 1.5 to 4 times as
/// fast between cores, but glibc uses it only for some sizes, versions and tunings. On Zen 3 it is
/// ten times slower when the two addresses differ by a few bytes modulo a page, as those of a large
/// `Vec` and a staging buffer do.
#[derive(Clone, Copy, PartialEq)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
enum LongCopy {
    VectorLoop,
    RepMovsb,
    Memcpy,
}

static LONG_COPIES: LazyLock<LongCopy> = LazyLock::new(|| {
    #[cfg(target_arch = "x86_64")]
    match crate::x86_copy::amd_family() {
        // Zen 5.
        Some(0x1a..) => return LongCopy::RepMovsb,
        Some(_) if is_x86_feature_detected!("avx2") => return LongCopy::VectorLoop,
        _ => {}
    }
    LongCopy::Memcpy
});

#[inline]
fn copies_by_loop() -> bool {
    *LONG_COPIES == LongCopy::VectorLoop
}

/// The smallest size that is worth a separate copy between cores.
#[inline]
pub(super) fn smallest_piece() -> usize {
    if copies_by_loop() { 4 << 10 } else { 24 << 10 }
}

/// From this size on, one copy through the kernel is faster than two through shared memory. Our own
/// loop makes those two cheap.
pub(super) fn shortest_single_copy() -> usize {
    if copies_by_loop() { 128 << 10 } else { 32 << 10 }
}

/// What to leave unused at the start of a page-aligned buffer of `bytes` bytes.
///
/// A large `Vec` starts 16 bytes into a page. A copy whose target is just ahead of its source,
/// modulo a page, is slow: the processor takes each load to depend on the last store (4K aliasing).
#[inline]
pub fn padding(bytes: usize) -> usize {
    if bytes >= 64 << 10 { 2048 } else { 0 }
}

/// Prefetches cache lines that are about to be copied, where that helps.
#[inline]
pub fn prefetch_for_copy<const FOR_WRITING: bool>(start: *const u8, bytes: usize) {
    if bytes <= LONG_COPY || copies_by_loop() {
        prefetch::<FOR_WRITING>(start, bytes.min(LONG_COPY));
    }
}

/// As `ptr::copy_nonoverlapping`, but without its worst case.
///
/// # Safety
///
/// As `ptr::copy_nonoverlapping`.
#[inline]
pub unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize) {
    /// Copies the first and the last `N` bytes, which may overlap.
    #[inline(always)]
    unsafe fn both_ends<const N: usize>(from: *const u8, to: *mut u8, bytes: usize) {
        // SAFETY: the caller has checked that there are `N` bytes or more.
        unsafe {
            to.copy_from_nonoverlapping(from, N);
            to.add(bytes - N).copy_from_nonoverlapping(from.add(bytes - N), N);
        }
    }
    // SAFETY: the caller's promise. For so few bytes a call would cost more than the copy.
    unsafe {
        match bytes {
            4..=8 => return both_ends::<4>(from, to, bytes),
            9..=16 => return both_ends::<8>(from, to, bytes),
            17..=32 => return both_ends::<16>(from, to, bytes),
            _ => {}
        }
    }
    #[cfg(target_arch = "x86_64")]
    if bytes >= LONG_COPY {
        match *LONG_COPIES {
            // SAFETY: the caller's promise, and the two conditions above.
            LongCopy::VectorLoop => return unsafe { crate::x86_copy::copy(from, to, bytes) },
            // SAFETY: the caller's promise.
            LongCopy::RepMovsb => return unsafe { crate::x86_copy::rep_movsb(from, to, bytes) },
            LongCopy::Memcpy => {}
        }
    }
    // SAFETY: the caller's promise.
    unsafe { std::ptr::copy_nonoverlapping(from, to, bytes) }
}

/// As `copy`, but with non-temporal stores where the processor has them, so that `to` is not
/// fetched first.
///
/// # Safety
///
/// As `ptr::copy_nonoverlapping`.
#[inline]
pub unsafe fn copy_past_cache(from: *const u8, to: *mut u8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    if bytes >= LONG_COPY && is_x86_feature_detected!("avx2") {
        // SAFETY: the caller's promise, and the two conditions above.
        return unsafe { crate::x86_copy::copy_past_cache(from, to, bytes) };
    }
    // SAFETY: the caller's promise.
    unsafe { copy(from, to, bytes) }
}

/// As `copy_from_slice`, through `copy` or `copy_past_cache`.
#[inline]
pub fn copy_slice(from: &[u8], to: &mut [u8], goes_past_cache: bool) {
    assert_eq!(from.len(), to.len());
    let (bytes, from, to) = (from.len(), from.as_ptr(), to.as_mut_ptr());
    // SAFETY: the lengths are equal, and the borrows keep the two apart.
    unsafe {
        if goes_past_cache { copy_past_cache(from, to, bytes) } else { copy(from, to, bytes) }
    }
}

/// Prefetches the cache lines of `bytes` bytes, all at once. With `FOR_WRITING`, their ownership is
/// taken from the other core in the same round trip.
#[inline]
pub fn prefetch<const FOR_WRITING: bool>(start: *const u8, bytes: usize) {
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
