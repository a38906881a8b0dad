//! What reductions must give, by plain loops that share nothing with the library.

use std::fmt::Debug;

use leancomm::half::{bf16, f16};
use leancomm::{DataType, Element, ReduceOp};

/// The reduce ops of every place.
pub const OPS: [ReduceOp; 5] =
    [ReduceOp::Sum, ReduceOp::Prod, ReduceOp::Min, ReduceOp::Max, ReduceOp::Avg];

/// Those that only the CPU has.
pub const BIT_OPS: [ReduceOp; 3] = [ReduceOp::BitAnd, ReduceOp::BitOr, ReduceOp::BitXor];

/// An element type and its arithmetic.
pub trait Reference: Element + Debug {
    /// A small whole number, with which any order of rounding gives the same result.
    fn small(number: u8) -> Self;
    /// Any value, the odd ones often.
    fn random(rng: &mut fastrand::Rng) -> Self;
    /// `hosts` lists the ranks of each host. `None` where the op is not defined.
    fn reduce(op: ReduceOp, inputs: &[Self], hosts: &[Vec<usize>]) -> Option<Self>;
    /// The same bits, or both NaN.
    fn same(self, other: Self) -> bool;
}

/// In order, and from 25 hosts on along a binary heap.
fn join_hosts<T: Copy>(mut sums: Vec<T>, join: fn(T, T) -> T) -> Option<T> {
    if sums.len() <= 24 {
        return sums.into_iter().reduce(join);
    }
    for host in (0..sums.len()).rev() {
        sums[host] = sums.iter().skip(2 * host + 1).take(2).copied().fold(sums[host], join);
    }
    Some(sums[0])
}

macro_rules! integers {
    ($($ty:ident),*) => {$(
        impl Reference for $ty {
            fn random(rng: &mut fastrand::Rng) -> Self {
                rng.$ty(..)
            }
            fn small(number: u8) -> Self {
                number as Self
            }
            fn reduce(op: ReduceOp, inputs: &[Self], _: &[Vec<usize>]) -> Option<Self> {
                inputs.iter().copied().reduce(match op {
                    ReduceOp::Sum => Self::wrapping_add,
                    ReduceOp::Prod => Self::wrapping_mul,
                    ReduceOp::Min => Self::min,
                    ReduceOp::Max => Self::max,
                    ReduceOp::BitAnd => |one, other| one & other,
                    ReduceOp::BitOr => |one, other| one | other,
                    ReduceOp::BitXor => |one, other| one ^ other,
                    _ => return None,
                })
            }
            fn same(self, other: Self) -> bool {
                self == other
            }
        }
    )*};
}
integers!(i8, u8, i16, u16, i32, u32, i64, u64);

macro_rules! floats {
    ($($ty:ident in $wide:ident: $widen:expr, $narrow:expr;)*) => {$(
        impl Reference for $ty {
            fn random(rng: &mut fastrand::Rng) -> Self {
                match rng.u8(..40) {
                    0 => $narrow([0.0, -0.0, $wide::INFINITY, -$wide::INFINITY, $wide::NAN][rng.usize(..5)]),
                    1 => Self::from_bits(rng.u64(..) as _),
                    2 => Self::from_bits(rng.u8(..).into()),
                    // Close enough in size that the order of the additions shows in the result.
                    _ => $narrow(((rng.f64() - 0.5) * f64::from(1 << rng.u8(..6))) as $wide),
                }
            }
            fn small(number: u8) -> Self {
                $narrow($wide::from(number))
            }
            fn reduce(op: ReduceOp, inputs: &[Self], hosts: &[Vec<usize>]) -> Option<Self> {
                let wide = inputs.iter().copied().map($widen);
                let by_host = |join: fn($wide, $wide) -> $wide| {
                    let of_host = |ranks: &Vec<usize>| ranks.iter().map(|&rank| $widen(inputs[rank])).reduce(join);
                    join_hosts(hosts.iter().filter_map(of_host).collect(), join)
                };
                Some($narrow(match op {
                    _ if BIT_OPS.contains(&op) => return None,
                    _ if inputs.iter().any(|input| input.is_nan()) => $wide::NAN,
                    ReduceOp::Sum => by_host(|a, b| a + b)?,
                    ReduceOp::Avg => by_host(|a, b| a + b)? / inputs.len() as $wide,
                    ReduceOp::Prod => by_host(|a, b| a * b)?,
                    ReduceOp::Min => wide.min_by($wide::total_cmp)?,
                    _ => wide.max_by($wide::total_cmp)?,
                }))
            }
            fn same(self, other: Self) -> bool {
                self.to_bits() == other.to_bits() || self.is_nan() && other.is_nan()
            }
        }
    )*};
}
floats! {
    f16 in f32: f16::to_f32_const, f16::from_f32_const;
    bf16 in f32: bf16::to_f32, bf16::from_f32;
    f32 in f32: f32::from, f32::from;
    f64 in f64: f64::from, f64::from;
}

/// The value of an 8-bit float, by the formulas of OCP's specification.
pub fn float8(data_type: DataType, bits: u8) -> f32 {
    let (mantissa_bits, bias) = if data_type == DataType::F8E4M3 { (3, 7) } else { (2, 15) };
    let exponent = i32::from((bits & 0x7f) >> mantissa_bits);
    let fraction = f32::from(bits % (1 << mantissa_bits)) / f32::from(1u8 << mantissa_bits);
    let magnitude = (f32::from(exponent > 0) + fraction) * 2f32.powi(exponent.max(1) - bias);
    if bits < 0x80 { magnitude } else { -magnitude }
}

/// The bits of the largest finite one.
pub fn largest_float8(data_type: DataType) -> u8 {
    if data_type == DataType::F8E4M3 { 0x7e } else { 0x7b }
}

/// The nearest one, and of two the even one.
pub fn to_float8(data_type: DataType, value: f32) -> u8 {
    let rounds_past = |&bits: &u8| {
        let midpoint = (float8(data_type, bits) + float8(data_type, bits + 1)) / 2.0;
        value.abs() > midpoint || value.abs() == midpoint && bits % 2 == 1
    };
    let all: [u8; 128] = std::array::from_fn(|bits| bits as u8);
    let magnitude = all[..largest_float8(data_type).into()].partition_point(rounds_past);
    u8::from(value.is_sign_negative()) << 7 | magnitude as u8
}
