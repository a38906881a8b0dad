//! What NCCL's reductions compute, by the numbers that `nccl.h` gives its types and ops.

use half::{bf16, f16};

use crate::violated;

pub fn element_bytes(data_type: u32) -> usize {
    *[1, 1, 4, 4, 8, 8, 2, 4, 8, 2]
        .get(data_type as usize)
        .unwrap_or_else(|| violated("an unknown data type"))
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
        _ => floats!(bf16),
    }
}
