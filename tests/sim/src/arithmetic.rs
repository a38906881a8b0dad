//! What NCCL's reductions compute, by the numbers that `nccl.h` gives its types and ops.

use half::{bf16, f16};

use crate::{capability, require, violated};

pub fn element_bytes(data_type: u32) -> usize {
    *[1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1]
        .get(data_type as usize)
        .unwrap_or_else(|| violated("an unknown data type"))
}

/// E5M2 is the high byte of an `f16`. E4M3's bits make an `f16` that is 256 times too small.
fn float8(data_type: u32, bits: u8) -> f32 {
    let bits = u16::from(bits);
    match data_type {
        11 => f16::from_bits(bits << 8).to_f32(),
        _ if bits & 0x7f == 0x7f => f32::NAN,
        _ => f16::from_bits((bits & 0x80) << 8 | (bits & 0x7f) << 7).to_f32() * 256.0,
    }
}

pub fn reduce(data_type: u32, op: u32, inputs: &[Vec<u8>]) -> Vec<u8> {
    macro_rules! fold {
        ($ty:ty, $sum:expr, $product:expr, $average:expr) => {{
            let mut inputs =
                inputs.iter().map(|input| bytemuck::pod_collect_to_vec::<u8, $ty>(input));
            let (ranks, mut result) = (inputs.len(), inputs.next().unwrap());
            // As CUDA's own, these two drop a NaN.
            let is_nan = |value: &$ty| value.partial_cmp(value).is_none();
            let combine = |own: $ty, other: $ty| match op {
                2 | 3 if is_nan(&own) || (if op == 2 { other > own } else { other < own }) => other,
                2 | 3 => own,
                1 => $product(own, other),
                _ => $sum(own, other),
            };
            inputs.for_each(|input| {
                result.iter_mut().zip(input).for_each(|(own, other)| *own = combine(*own, other))
            });
            if op == 4 {
                result.iter_mut().for_each(|sum| *sum = $average(*sum, ranks));
            }
            bytemuck::cast_slice(&result).to_vec()
        }};
    }
    macro_rules! integers {
        ($ty:ty) => {
            fold!($ty, <$ty>::wrapping_add, <$ty>::wrapping_mul, |sum, ranks| sum / ranks as $ty)
        };
    }
    macro_rules! floats {
        ($ty:ty) => {
            fold!($ty, std::ops::Add::add, std::ops::Mul::mul, |sum, ranks| sum
                / <$ty>::from(ranks as u8))
        };
    }
    match data_type {
        0 => integers!(i8),
        1 => integers!(u8),
        2 => integers!(i32),
        3 => integers!(u32),
        4 => integers!(i64),
        5 => integers!(u64),
        6 => floats!(f16),
        7 => floats!(f32),
        8 => floats!(f64),
        9 => floats!(bf16),
        _ => {
            require(capability() >= 9, "fp8 is reduced on a GPU that is too old for it");
            let widen = |input: &Vec<u8>| {
                input.iter().flat_map(|&bits| float8(data_type, bits).to_ne_bytes()).collect()
            };
            let wide = reduce(7, op, &inputs.iter().map(widen).collect::<Vec<_>>());
            let distance =
                |bits: &u8, value: f32| (float8(data_type, *bits) - value).abs().to_bits();
            let nearest = |value: f32| {
                (0..=255).min_by_key(|bits| (distance(bits, value), bits % 2)).unwrap()
            };
            bytemuck::pod_collect_to_vec::<u8, f32>(&wide).into_iter().map(nearest).collect()
        }
    }
}
