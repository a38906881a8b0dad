//! The kernels compiled for AVX2 and for AVX-512.

use std::arch::x86_64::{__m256i, _MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

use super::number::{Number, Operator};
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

struct Avx2;

impl InstructionSet for Avx2 {
    type F16 = F16c;

    #[target_feature(enable = "avx2,f16c")]
    unsafe fn reduce<N: Number, O: Operator>(reduction: &Reduction<'_>) {
        // SAFETY: the caller's promise.
        unsafe { tiles::reduce::<N, O, 32>(reduction) }
    }
}

struct Avx512;

impl InstructionSet for Avx512 {
    type F16 = F16c;

    #[target_feature(enable = "avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn reduce<N: Number, O: Operator>(reduction: &Reduction<'_>) {
        // SAFETY: the caller's promise.
        unsafe { tiles::reduce::<N, O, 64>(reduction) }
    }
}

/// An `f16` that the processor converts. Only the instruction sets above use it.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
struct F16c(u16);

impl Number for F16c {
    type Wide = f32;

    #[inline(always)]
    fn widen<const N: usize>(tile: [Self; N]) -> [f32; N] {
        let mut wide = [0.0; N];
        for start in (0..N).step_by(8) {
            let lanes = (N - start).min(8);
            let halves: [u16; 8] = std::array::from_fn(|lane| tile[start + lane % lanes].0);
            // SAFETY: both instruction sets that use this type include F16C.
            let floats: [f32; 8] =
                bytemuck::cast(unsafe { _mm256_cvtph_ps(bytemuck::cast(halves)) });
            wide[start..][..lanes].copy_from_slice(&floats[..lanes]);
        }
        wide
    }

    #[inline(always)]
    fn narrow<const N: usize>(tile: [f32; N]) -> [Self; N] {
        let mut narrow = [Self(0); N];
        for start in (0..N).step_by(8) {
            let lanes = (N - start).min(8);
            let floats: [f32; 8] = std::array::from_fn(|lane| tile[start + lane % lanes]);
            // SAFETY: both instruction sets that use this type include F16C.
            let halves =
                unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(bytemuck::cast(floats)) };
            let halves: [u16; 8] = bytemuck::cast(halves);
            for lane in 0..lanes {
                narrow[start + lane] = Self(halves[lane]);
            }
        }
        narrow
    }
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
