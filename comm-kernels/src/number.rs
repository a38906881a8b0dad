//! The arithmetic of reductions, free of branches so that it vectorizes.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// An element type, and the type in which it accumulates.
pub(super) trait Number: Copy {
    type Wide: Accumulator;

    /// It may reorder the elements, if `narrow` puts them back.
    fn widen<const N: usize>(tile: [Self; N]) -> [Self::Wide; N];
    fn narrow<const N: usize>(tile: [Self::Wide; N]) -> [Self; N];
}

pub(super) trait Accumulator: Copy + Default {
    fn sum(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    /// Only integers have the bit ops.
    fn bitwise(self, _other: Self, _op: impl Fn(u64, u64) -> u64) -> Self {
        unreachable!("leancomm refuses bit ops on floating point")
    }
    /// Only floating point is averaged.
    fn averaged<const N: usize>(_sums: [Self; N], _ranks: usize) -> [Self; N] {
        unreachable!("leancomm refuses to average integers")
    }
    /// Gives every NaN the same bits. Which NaN an instruction yields depends on the order of
    /// its operands, which the compiler may choose differently for each tile width.
    fn canonical(self) -> Self;
}

/// `array::map` is not always inlined, and then loses its caller's instruction set.
#[inline(always)]
pub(super) fn each<A: Copy, B: Copy + Default, const N: usize>(
    tile: [A; N],
    convert: impl Fn(A) -> B,
) -> [B; N] {
    let mut converted = [B::default(); N];
    for lane in 0..N {
        converted[lane] = convert(tile[lane]);
    }
    converted
}

macro_rules! accumulates_in_itself {
    ($($ty:ty),*) => {$(
        impl Number for $ty {
            type Wide = Self;

            #[inline(always)]
            fn widen<const N: usize>(tile: [Self; N]) -> [Self; N] {
                tile
            }
            #[inline(always)]
            fn narrow<const N: usize>(tile: [Self; N]) -> [Self; N] {
                tile
            }
        }
    )*};
}
accumulates_in_itself!(f32, f64, i8, u8, i16, u16, i32, u32, i64, u64);

impl Number for f16 {
    type Wide = f32;

    #[inline(always)]
    fn widen<const N: usize>(tile: [Self; N]) -> [f32; N] {
        let mut wide = [0.0; N];
        tile.convert_to_f32_slice(&mut wide);
        wide
    }
    #[inline(always)]
    fn narrow<const N: usize>(tile: [f32; N]) -> [Self; N] {
        let mut narrow = [f16::ZERO; N];
        narrow.convert_from_f32_slice(&tile);
        narrow
    }
}

// `half`'s own conversions branch on NaN. These need no branch, because only the canonical NaN is
// ever narrowed.
impl Number for bf16 {
    type Wide = f32;

    #[inline(always)]
    fn widen<const N: usize>(tile: [Self; N]) -> [f32; N] {
        each(tile, |value| f32::from_bits(u32::from(value.to_bits()) << 16))
    }
    #[inline(always)]
    fn narrow<const N: usize>(tile: [f32; N]) -> [Self; N] {
        each(tile, |value| {
            let bits = value.to_bits();
            let to_nearest_even = 0x7fff + (bits >> 16 & 1);
            bf16::from_bits((bits.wrapping_add(to_nearest_even) >> 16) as u16)
        })
    }
}

macro_rules! float_accumulators {
    ($($ty:ty: $bits:ty = $quiet_nan:literal),*) => {$(
        impl Accumulator for $ty {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self + other
            }
            #[inline(always)]
            fn product(self, other: Self) -> Self {
                self * other
            }
            // The two picks differ only for zeros of opposite sign and for NaN. ORing their bits
            // then gives -0 and NaN.
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                let one = if self < other { self } else { other };
                let two = if other < self { other } else { self };
                Self::from_bits(one.to_bits() | two.to_bits())
            }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                let one = if self > other { self } else { other }.to_bits();
                let two = if other > self { other } else { self }.to_bits();
                // As in `least`, but the sign stays only if both have it.
                let sign = (-0.0 as Self).to_bits();
                Self::from_bits((one | two) ^ ((one ^ two) & sign))
            }
            #[inline(always)]
            fn averaged<const N: usize>(sums: [Self; N], ranks: usize) -> [Self; N] {
                // For a power of two, multiplying by the reciprocal gives the same bits and is
                // faster. The factor is made without a division, which the compiler would leave in
                // the loop.
                if ranks.is_power_of_two() {
                    let halvings = <$bits>::from(ranks.ilog2()) << (Self::MANTISSA_DIGITS - 1);
                    let factor = Self::from_bits((1.0 as Self).to_bits() - halvings);
                    each(sums, |sum| sum * factor)
                } else {
                    each(sums, |sum| sum / ranks as Self)
                }
            }
            #[inline(always)]
            fn canonical(self) -> Self {
                Self::from_bits(if self.is_nan() { $quiet_nan } else { self.to_bits() })
            }
        }
    )*};
}
float_accumulators!(f32: u32 = 0x7fc0_0000, f64: u64 = 0x7ff8_0000_0000_0000);

macro_rules! integer_accumulators {
    ($($ty:ty),*) => {$(
        impl Accumulator for $ty {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self.wrapping_add(other)
            }
            #[inline(always)]
            fn product(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                self.min(other)
            }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                self.max(other)
            }
            #[inline(always)]
            fn bitwise(self, other: Self, op: impl Fn(u64, u64) -> u64) -> Self {
                op(self as u64, other as u64) as Self
            }
            #[inline(always)]
            fn canonical(self) -> Self {
                self
            }
        }
    )*};
}
integer_accumulators!(i8, u8, i16, u16, i32, u32, i64, u64);

/// A 16-bit float that is only compared, which needs no conversion. `INFINITY` is the format's bit
/// pattern for infinity.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub(super) struct Compared<const INFINITY: i16>(pub i16);

impl<const INFINITY: i16> Compared<INFINITY> {
    /// Maps the bits to an integer that sorts like the float, with -0 below +0. The mapping is its
    /// own inverse.
    #[inline(always)]
    fn ordered(bits: i16) -> i16 {
        bits ^ (bits >> 15 & i16::MAX)
    }

    #[inline(always)]
    fn pick(self, other: Self, choose: impl Fn(i16, i16) -> i16) -> Self {
        let largest = (self.0 & i16::MAX).max(other.0 & i16::MAX);
        let chosen = Self::ordered(choose(Self::ordered(self.0), Self::ordered(other.0)));
        Self(if largest > INFINITY { largest } else { chosen })
    }
}

impl<const INFINITY: i16> Number for Compared<INFINITY> {
    type Wide = Self;

    #[inline(always)]
    fn widen<const N: usize>(tile: [Self; N]) -> [Self; N] {
        tile
    }

    #[inline(always)]
    fn narrow<const N: usize>(tile: [Self; N]) -> [Self; N] {
        tile
    }
}

impl<const INFINITY: i16> Accumulator for Compared<INFINITY> {
    fn sum(self, _: Self) -> Self {
        unreachable!("it is only compared")
    }

    fn product(self, _: Self) -> Self {
        unreachable!("it is only compared")
    }

    #[inline(always)]
    fn least(self, other: Self) -> Self {
        self.pick(other, i16::min)
    }

    #[inline(always)]
    fn greatest(self, other: Self) -> Self {
        self.pick(other, i16::max)
    }

    #[inline(always)]
    fn canonical(self) -> Self {
        Self(if self.0 & i16::MAX > INFINITY { INFINITY | INFINITY >> 1 } else { self.0 })
    }
}

/// A reduce op as a type.
pub(super) trait Operator {
    const AVERAGES: bool;

    fn combine<A: Accumulator>(so_far: A, next: A) -> A;
}

macro_rules! operators {
    ($($name:ident: $method:ident($($op:expr)?), $averages:literal;)*) => {$(
        pub(super) struct $name;

        impl Operator for $name {
            const AVERAGES: bool = $averages;

            #[inline(always)]
            fn combine<A: Accumulator>(so_far: A, next: A) -> A {
                so_far.$method(next $(, $op)?)
            }
        }
    )*};
}
operators! {
    Sum: sum(), false;
    Prod: product(), false;
    Min: least(), false;
    Max: greatest(), false;
    Avg: sum(), true;
    BitAnd: bitwise(std::ops::BitAnd::bitand), false;
    BitOr: bitwise(std::ops::BitOr::bitor), false;
    BitXor: bitwise(std::ops::BitXor::bitxor), false;
}
