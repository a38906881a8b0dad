//! The ranks' data, and the results to expect.
//!
//! Inputs are small whole numbers, so the expected result is exact in `f64` and owes nothing to
//! the library. They repeat with a prime period, which no piece of a message is a multiple of.

use leancomm::half::{bf16, f16};
use leancomm::{Element, ReduceOp};

use super::options::Collective;

const PERIOD: usize = 1021;

pub trait Value: Element + PartialEq {
    /// Rounds a float, and wraps an integer.
    fn from_exact(value: f64) -> Self;
}

macro_rules! values {
    ($($($ty:ty),+ => $convert:expr;)*) => {$($(
        impl Value for $ty {
            fn from_exact(value: f64) -> Self {
                $convert(value) as _
            }
        }
    )+)*};
}
values! {
    f16 => |value| f16::from_f32(value as f32);
    bf16 => |value| bf16::from_f32(value as f32);
    f32, f64 => |value| value;
    i8, u8, i32, u32, i64, u64 => |value| value as i64;
}

/// One period of a rank's input and of the result.
pub struct Pattern<T> {
    input: Vec<T>,
    result: Vec<T>,
}

impl<T: Value> Pattern<T> {
    /// Each `round` has other numbers, so that leftovers from the last do not pass.
    pub fn new(collective: Collective, rank: usize, ranks: usize, round: u32) -> Self {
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
        Self {
            input: (0..PERIOD).map(|index| T::from_exact(input(rank, index))).collect(),
            result: (0..PERIOD).map(|index| T::from_exact(result(index))).collect(),
        }
    }

    pub fn fill(&self, buffer: &mut [T]) {
        for period in buffer.chunks_mut(PERIOD) {
            period.copy_from_slice(&self.input[..period.len()]);
        }
    }

    pub fn count_wrong(&self, buffer: &[T]) -> u64 {
        let wrong_in = |period: &[T]| {
            period.iter().zip(&self.result).filter(|(got, expected)| got != expected).count()
        };
        buffer.chunks(PERIOD).map(wrong_in).sum::<usize>() as u64
    }
}
