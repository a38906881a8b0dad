//! Copies with AVX2 and with `rep movsb`.

use std::arch::x86_64::*;

use crate::element::LINE;

/// `None` if the processor is not AMD's.
// Before Rust 1.94, `__cpuid` is unsafe.
#[allow(unused_unsafe)]
pub(super) fn amd_family() -> Option<u32> {
    // SAFETY: every x86-64 processor has these two leaves.
    let (vendor, version) = unsafe { (__cpuid(0).ebx, __cpuid(1).eax) };
    (vendor == u32::from_le_bytes(*b"Auth"))
        .then_some((version >> 8 & 0xf) + (version >> 20 & 0xff))
}

/// # Safety
///
/// As `ptr::copy_nonoverlapping`.
#[inline]
pub(super) unsafe fn rep_movsb(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: the caller's promise. Rust keeps the direction flag clear.
    unsafe {
        std::arch::asm!(
            "rep movsb",
            inout("rsi") from => _,
            inout("rdi") to => _,
            inout("rcx") bytes => _,
            options(nostack, preserves_flags),
        );
    }
}

/// # Safety
///
/// As `ptr::copy_nonoverlapping`. The processor has AVX2, and `bytes` is at least two cache lines.
#[target_feature(enable = "avx2")]
pub(super) unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize) {
    type Pair = [__m256i; 4];
    // SAFETY: every pair of lines ends within `bytes`. The first and last may overlap others.
    let copy_pair = |offset: usize| unsafe {
        to.add(offset)
            .cast::<Pair>()
            .write_unaligned(from.add(offset).cast::<Pair>().read_unaligned());
    };
    let last = bytes - size_of::<Pair>();
    copy_pair(0);
    let mut offset = size_of::<Pair>() - to.addr() % LINE;
    while offset < last {
        copy_pair(offset);
        offset += size_of::<Pair>();
    }
    copy_pair(last);
}

/// # Safety
///
/// As `copy`.
#[target_feature(enable = "avx2")]
pub(super) unsafe fn copy_past_cache(from: *const u8, to: *mut u8, bytes: usize) {
    let start = to.addr().next_multiple_of(LINE) - to.addr();
    let end = bytes - (bytes - start) % LINE;
    // SAFETY: the three parts make up `bytes`, and the middle one is whole aligned lines. The fence
    // orders the streaming stores before whatever this thread does next.
    unsafe {
        to.copy_from_nonoverlapping(from, start);
        for offset in (start..end).step_by(size_of::<__m256i>()) {
            _mm256_stream_si256(to.add(offset).cast(), _mm256_loadu_si256(from.add(offset).cast()));
        }
        to.add(end).copy_from_nonoverlapping(from.add(end), bytes - end);
        _mm_sfence();
    }
}
