//! The kernels compiled for AVX2 and for AVX-512.

use std::arch::x86_64::*;

use super::number::{Number, Operator, each};
use super::{InstructionSet, LINE, Reduction, Selector, select, tiles};

pub(super) fn supported() -> impl Iterator<Item = (&'static str, Selector)> {
    let avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c");
    let avx512 = avx2
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl");
    let sets = [
        avx2.then_some(("avx2", select::<Avx2> as Selector)),
        avx512.then_some(("avx512", select::<Avx512> as Selector)),
    ];
    sets.into_iter().flatten()
}

// Before Rust 1.94, `__cpuid` is unsafe.
#[allow(unused_unsafe)]
pub(super) fn is_zen_before_5() -> bool {
    // SAFETY: every x86-64 processor has these two leaves.
    let (vendor, version) = unsafe { (__cpuid(0).ebx, __cpuid(1).eax) };
    vendor == u32::from_le_bytes(*b"Auth") && (version >> 8 & 0xf) + (version >> 20 & 0xff) < 0x1a
}

struct Avx2;

impl InstructionSet for Avx2 {
    type F16 = Packed<false>;
    type Bf16 = Packed<true>;

    #[target_feature(enable = "avx2,f16c")]
    unsafe fn reduce<N: Number, O: Operator>(reduction: &Reduction<'_>) {
        // SAFETY: the caller's promise.
        unsafe { tiles::reduce::<N, O, 32>(reduction) }
    }
}

struct Avx512;

impl InstructionSet for Avx512 {
    type F16 = Packed<false>;
    type Bf16 = Packed<true>;

    #[target_feature(enable = "avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn reduce<N: Number, O: Operator>(reduction: &Reduction<'_>) {
        // SAFETY: the caller's promise.
        unsafe { tiles::reduce::<N, O, 64>(reduction) }
    }
}

/// A 16-bit float that is converted eight at a time, which the compiler does not do reliably by
/// itself. Only the instruction sets above use it, so its conversions may assume AVX2 and F16C.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
struct Packed<const IS_BF16: bool>(u16);

impl<const IS_BF16: bool> Number for Packed<IS_BF16> {
    type Wide = f32;

    #[inline(always)]
    fn widen<const N: usize>(tile: [Self; N]) -> [f32; N] {
        in_eights(
            each(tile, |packed| packed.0),
            #[inline(always)]
            |eight| {
                let eight: __m128i = bytemuck::cast(eight);
                // SAFETY: see the type.
                bytemuck::cast(unsafe {
                    if IS_BF16 {
                        _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(eight)))
                    } else {
                        _mm256_cvtph_ps(eight)
                    }
                })
            },
        )
    }

    #[inline(always)]
    fn narrow<const N: usize>(tile: [f32; N]) -> [Self; N] {
        let bits = in_eights(
            tile,
            #[inline(always)]
            |eight| {
                // SAFETY: see the type.
                bytemuck::cast(unsafe {
                    if IS_BF16 {
                        let bits: __m256i = bytemuck::cast(eight);
                        let odd =
                            _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
                        let to_nearest_even = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
                        let rounded =
                            _mm256_srli_epi32::<16>(_mm256_add_epi32(bits, to_nearest_even));
                        _mm_packus_epi32(
                            _mm256_castsi256_si128(rounded),
                            _mm256_extracti128_si256::<1>(rounded),
                        )
                    } else {
                        _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(bytemuck::cast(eight))
                    }
                })
            },
        );
        each(bits, Self)
    }
}

/// Converts a tile in groups of eight. A narrower tile is repeated to make one.
#[inline(always)]
fn in_eights<A: Copy + Default, B: Copy + Default, const N: usize>(
    tile: [A; N],
    convert: impl Fn([A; 8]) -> [B; 8],
) -> [B; N] {
    let mut converted = [B::default(); N];
    for group in 0..N.div_ceil(8) {
        let eight = each([0, 1, 2, 3, 4, 5, 6, 7], |lane| tile[(8 * group + lane) % N]);
        converted[8 * group..][..N.min(8)].copy_from_slice(&convert(eight)[..N.min(8)]);
    }
    converted
}

/// # Safety
///
/// As `ptr::copy_nonoverlapping`. The processor has AVX2, and there are at least two lines.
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
