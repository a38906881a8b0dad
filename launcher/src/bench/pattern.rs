//! The ranks' data, and the results to expect.
//!
//! Inputs are small whole numbers, so the expected result is exact in `f64` and owes nothing to
//! the library. They repeat with a prime period, which no piece of a message is a multiple of.

use std::ops::RangeInclusive;

use leancomm::half::{bf16, f16};
use leancomm::{CommContext, Element, Place, ReduceOp};

use super::options::Collective;

const PERIOD: usize = 1021;

pub trait Value: Element + PartialOrd {
    /// The relative error of one rounding, at most. 0 for an integer.
    const ROUNDING: f64;

    /// Rounds a float, and wraps an integer.
    fn from_exact(value: f64) -> Self;
}

macro_rules! values {
    ($($($ty:ty),+: $rounding:expr, $convert:expr;)*) => {$($(
        impl Value for $ty {
            const ROUNDING: f64 = $rounding;

            fn from_exact(value: f64) -> Self {
                $convert(value) as _
            }
        }
    )+)*};
}
values! {
    f16: f16::EPSILON.to_f64_const(), |value| f16::from_f32(value as f32);
    bf16: bf16::EPSILON.to_f64_const(), |value| bf16::from_f32(value as f32);
    f32: f32::EPSILON as f64, |value| value;
    f64: f64::EPSILON, |value| value;
    i8, u8, i32, u32, i64, u64: 0.0, |value| value as i64;
}

/// One period of a rank's input and of the result.
pub struct Pattern<T> {
    input: Vec<T>,
    result: Vec<RangeInclusive<T>>,
}

impl<T: Value> Pattern<T> {
    /// Each `round` has other numbers, so that leftovers from the last do not pass.
    pub fn new(collective: Collective, comm: &CommContext, round: u32) -> Self {
        let (rank, ranks) = (comm.rank(), comm.size());
        let input = |rank: usize, index: usize| {
            let index = index + round as usize;
            match collective {
                // Only three ranks have a factor above 1, so no product overflows.
                Collective::Allreduce(ReduceOp::Prod) if (index + rank) % ranks >= 3 => 1.0,
                Collective::Allreduce(ReduceOp::Prod) => (2 + (index / 2 + rank) % 3) as f64,
                _ => (1 + (index * 31 + rank * 17) % 101) as f64,
            }
        };
        let result = |index: usize| {
            let inputs = (0..ranks).map(|rank| input(rank, index));
            match collective {
                Collective::Allreduce(ReduceOp::Prod) => inputs.product(),
                Collective::Allreduce(ReduceOp::Min) => inputs.fold(f64::MAX, f64::min),
                Collective::Allreduce(ReduceOp::Max) => inputs.fold(f64::MIN, f64::max),
                Collective::Allreduce(ReduceOp::Avg) => inputs.sum::<f64>() / ranks as f64,
                Collective::Broadcast { root } => input(root, index),
                Collective::Allreduce(_) | Collective::Barrier => inputs.sum(),
            }
        };
        // The CPU is exact. NCCL may round a sum once for each rank.
        let rounds = comm.place() != Place::Cpu
            && matches!(collective, Collective::Allreduce(ReduceOp::Sum | ReduceOp::Avg));
        let slack = if rounds { ranks as f64 * T::ROUNDING } else { 0.0 };
        let allowed = |exact: f64| {
            T::from_exact(exact * (1.0 - slack))..=T::from_exact(exact * (1.0 + slack))
        };
        Self {
            input: (0..PERIOD).map(|index| T::from_exact(input(rank, index))).collect(),
            result: (0..PERIOD).map(|index| allowed(result(index))).collect(),
        }
    }

    pub fn fill(&self, buffer: &mut [T]) {
        for period in buffer.chunks_mut(PERIOD) {
            period.copy_from_slice(&self.input[..period.len()]);
        }
    }

    pub fn count_wrong(&self, buffer: &[T]) -> u64 {
        let wrong_in = |period: &[T]| {
            period.iter().zip(&self.result).filter(|(got, allowed)| !allowed.contains(got)).count()
        };
        buffer.chunks(PERIOD).map(wrong_in).sum::<usize>() as u64
    }
}
