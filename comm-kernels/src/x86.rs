//! The kernels compiled for AVX2 and for AVX-512.

use std::arch::x86_64::*;

use half::bf16;

use super::number::{Number, Operator, each};
use crate::kernel::{InstructionSet, Selector, select};
use crate::tiles::{self, Reduction};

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

struct Avx2;

impl InstructionSet for Avx2 {
    type F16 = InEights;
    type Bf16 = InPairs;

    #[target_feature(enable = "avx2,f16c")]
    unsafe fn reduce<N: Number, O: Operator>(reduction: &Reduction<'_>) {
        // SAFETY: the caller's promise.
        unsafe {
            // With fewer than two cache lines in a tile, the loop's overhead shows.
            if size_of::<N>() == 2 {
                tiles::reduce::<N, O, 64>(reduction)
            } else {
                tiles::reduce::<N, O, 32>(reduction)
            }
        }
    }
}

struct Avx512;

impl InstructionSet for Avx512 {
    type F16 = InEights;
    type Bf16 = InPairs;

    #[target_feature(enable = "avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn reduce<N: Number, O: Operator>(reduction: &Reduction<'_>) {
        // SAFETY: the caller's promise.
        unsafe { tiles::reduce::<N, O, 64>(reduction) }
    }
}

/// An `f16` that is converted eight at a time, which the compiler does not do reliably by itself.
/// Only the instruction sets above use it, so its conversions may assume AVX2 and F16C.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
struct InEights(u16);

impl Number for InEights {
    type Wide = f32;

    #[inline(always)]
    fn widen<const N: usize>(tile: [Self; N]) -> [f32; N] {
        in_groups::<_, _, N, 8>(
            each(tile, |value| value.0),
            #[inline(always)]
            // SAFETY: see the type.
            |eight| bytemuck::cast(unsafe { _mm256_cvtph_ps(bytemuck::cast(eight)) }),
        )
    }

    #[inline(always)]
    fn narrow<const N: usize>(tile: [f32; N]) -> [Self; N] {
        let bits = in_groups::<_, _, N, 8>(
            tile,
            #[inline(always)]
            |eight| {
                // SAFETY: see the type.
                bytemuck::cast(unsafe {
                    _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(bytemuck::cast(eight))
                })
            },
        );
        each(bits, Self)
    }
}

/// A `bf16` that is widened in place, in its half of a 32-bit word, which takes no shuffle. So in
/// each group of sixteen, a wide tile has the even elements before the odd ones. It assumes AVX2,
/// as `InEights` does.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
struct InPairs(bf16);

impl Number for InPairs {
    type Wide = f32;

    #[inline(always)]
    fn widen<const N: usize>(tile: [Self; N]) -> [f32; N] {
        let tile = each(tile, |value| value.0);
        if N < 16 {
            return bf16::widen(tile);
        }
        in_groups::<_, _, N, 16>(
            each(tile, bf16::to_bits),
            #[inline(always)]
            |sixteen| {
                let pairs: __m256i = bytemuck::cast(sixteen);
                // SAFETY: see the type.
                bytemuck::cast(unsafe {
                    [
                        _mm256_slli_epi32::<16>(pairs),
                        _mm256_and_si256(pairs, _mm256_set1_epi32(!0xffff)),
                    ]
                })
            },
        )
    }

    #[inline(always)]
    fn narrow<const N: usize>(tile: [f32; N]) -> [Self; N] {
        if N < 16 {
            return each(bf16::narrow(tile), Self);
        }
        let bits = in_groups::<_, _, N, 16>(
            tile,
            #[inline(always)]
            |sixteen| {
                let [even, odd]: [__m256i; 2] = bytemuck::cast(sixteen);
                // SAFETY: see the type.
                bytemuck::cast(unsafe {
                    let kept = _mm256_blend_epi16::<0xaa>(_mm256_srli_epi32::<16>(even), odd);
                    let lost = _mm256_blend_epi16::<0xaa>(even, _mm256_slli_epi32::<16>(odd));
                    // Round to nearest even: up from above a half, and from exactly a half if that
                    // makes the result even.
                    let lost =
                        _mm256_adds_epu16(lost, _mm256_and_si256(kept, _mm256_set1_epi16(1)));
                    let past_half = _mm256_xor_si256(lost, _mm256_set1_epi16(i16::MIN));
                    _mm256_sub_epi16(kept, _mm256_cmpgt_epi16(past_half, _mm256_setzero_si256()))
                })
            },
        );
        each(bits, |bits| Self(bf16::from_bits(bits)))
    }
}

/// Converts a tile in groups of `GROUP`. A narrower tile is repeated to fill a group.
#[inline(always)]
fn in_groups<A: Copy + Default, B: Copy + Default, const N: usize, const GROUP: usize>(
    tile: [A; N],
    convert: impl Fn([A; GROUP]) -> [B; GROUP],
) -> [B; N] {
    let mut converted = [B::default(); N];
    for start in (0..N.div_ceil(GROUP)).map(|group| GROUP * group) {
        let mut group = [A::default(); GROUP];
        for lane in 0..GROUP {
            group[lane] = tile[(start + lane) % N];
        }
        converted[start..][..N.min(GROUP)].copy_from_slice(&convert(group)[..N.min(GROUP)]);
    }
    converted
}
