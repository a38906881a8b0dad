//! The ranks' data, and the results to expect.
//!
//! Inputs are small whole numbers, so the expected result is exact in `f64` and owes nothing to
//! the library. They repeat with a prime period, which no piece of a message is a multiple of.

use std::ops::RangeInclusive;

use leancomm::half::{bf16, f16};
use leancomm::{CommContext, Element, Place, ReduceOp};

use super::options::Collective;
use super::shape::Stretch;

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
    i8, u8, i16, u16, i32, u32, i64, u64: 0.0, |value| value as i64;
}

/// One period of the inputs and of their reduction.
pub struct Pattern<T> {
    op: Option<ReduceOp>,
    rank: usize,
    ranks: usize,
    round: u32,
    reduced: Vec<RangeInclusive<T>>,
}

impl<T: Value> Pattern<T> {
    /// Each `round` has other numbers, so that leftovers from the last do not pass.
    pub fn new(Collective { op, .. }: Collective, comm: &CommContext, round: u32) -> Self {
        let mut this =
            Self { op, rank: comm.rank(), ranks: comm.size(), round, reduced: Vec::new() };
        let result = |index: usize| {
            let inputs = (0..this.ranks).map(|rank| this.input(rank, index));
            match op {
                Some(ReduceOp::Prod) => inputs.product(),
                Some(ReduceOp::Min) => inputs.fold(f64::MAX, f64::min),
                Some(ReduceOp::Max) => inputs.fold(f64::MIN, f64::max),
                Some(ReduceOp::Avg) => inputs.sum::<f64>() / this.ranks as f64,
                Some(ReduceOp::BitAnd) => {
                    inputs.fold(u8::MAX, |bits, input| bits & input as u8).into()
                }
                Some(ReduceOp::BitOr) => inputs.fold(0, |bits, input| bits | input as u8).into(),
                Some(ReduceOp::BitXor) => inputs.fold(0, |bits, input| bits ^ input as u8).into(),
                _ => inputs.sum(),
            }
        };
        // The CPU is exact. NCCL may round a sum once for each rank.
        let rounds =
            comm.place() != Place::Cpu && matches!(op, Some(ReduceOp::Sum | ReduceOp::Avg));
        let slack = if rounds { this.ranks as f64 * T::ROUNDING } else { 0.0 };
        let allowed = |exact: f64| {
            T::from_exact(exact * (1.0 - slack))..=T::from_exact(exact * (1.0 + slack))
        };
        this.reduced = (0..PERIOD).map(|index| allowed(result(index))).collect();
        this
    }

    fn input(&self, rank: usize, index: usize) -> f64 {
        let index = index + self.round as usize;
        match self.op {
            // Only three ranks have a factor above 1, so no product overflows.
            Some(ReduceOp::Prod) if (index + rank) % self.ranks >= 3 => 1.0,
            Some(ReduceOp::Prod) => (2 + (index / 2 + rank) % 3) as f64,
            _ => (1 + (index * 31 + rank * 17) % 101) as f64,
        }
    }

    fn period_of(&self, rank: usize) -> impl Iterator<Item = T> {
        (0..PERIOD).map(move |index| T::from_exact(self.input(rank, index)))
    }

    pub fn fill(&self, buffer: &mut [T]) {
        let input: Vec<_> = self.period_of(self.rank).collect();
        for period in buffer.chunks_mut(PERIOD) {
            period.copy_from_slice(&input[..period.len()]);
        }
    }

    /// `buffer` starts with the `stretches`, one after the other.
    pub fn count_wrong(&self, mut buffer: &[T], stretches: &[Stretch]) -> u64 {
        let wrong_in = |&Stretch { from, offset, len }: &Stretch| {
            let period = from.map_or(self.reduced.clone(), |rank| {
                self.period_of(rank).map(|value| value..=value).collect()
            });
            let allowed = period.iter().cycle().skip(offset % PERIOD);
            buffer
                .split_off(..len)
                .unwrap_or_default()
                .iter()
                .zip(allowed)
                .filter(|(got, allowed)| !allowed.contains(got))
                .count()
        };
        stretches.iter().map(wrong_in).sum::<usize>() as u64
    }
}
