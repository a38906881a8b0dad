//! OCP's 8-bit floats, E4M3 and E5M2. The conversions are free of branches, so that they vectorize.

use super::number::{Compared, Number, each};

/// `MANTISSA` is the number of its bits, and `LARGEST` the bits of the largest finite value.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub(super) struct Float8<const MANTISSA: u32, const LARGEST: u32>(pub u8);

/// It has no infinity.
pub(super) type E4M3 = Float8<3, 0x7e>;
pub(super) type E5M2 = Float8<2, 0x7b>;

impl<const MANTISSA: u32, const LARGEST: u32> Float8<MANTISSA, LARGEST> {
    const BIAS: u32 = (1 << (6 - MANTISSA)) - 1;
    /// The mantissa bits that `f32` has in addition.
    const SHIFT: u32 = 23 - MANTISSA;
    /// The difference of the biases, in the place of an `f32`'s exponent.
    const REBIAS: u32 = (127 - Self::BIAS) << 23;
    const LEAST_NORMAL: u32 = Self::REBIAS + (1 << 23);
    const LEAST_SUBNORMAL: u32 = Self::LEAST_NORMAL - (MANTISSA << 23);
    const HAS_INFINITY: bool = LARGEST < 0x7e;
    const NAN: u8 = if Self::HAS_INFINITY { 0x7e } else { 0x7f };

    #[inline(always)]
    pub fn to_f32(self) -> f32 {
        let (sign, magnitude) = (u32::from(self.0 >> 7) << 31, u32::from(self.0 & 0x7f));
        let normal = (magnitude << Self::SHIFT) + Self::REBIAS;
        let subnormal = (magnitude as i32 as f32 * f32::from_bits(Self::LEAST_SUBNORMAL)).to_bits();
        let finite = if magnitude >> MANTISSA == 0 { subnormal } else { normal };
        let is_infinite = Self::HAS_INFINITY && magnitude == LARGEST + 1;
        let other = if is_infinite { f32::INFINITY } else { f32::NAN }.to_bits();
        f32::from_bits(sign | if magnitude > LARGEST { other } else { finite })
    }

    /// Rounds to nearest even, and saturates, infinities too.
    #[inline(always)]
    pub fn from_f32(value: f32) -> Self {
        let bits = value.abs().to_bits().min((LARGEST << Self::SHIFT) + Self::REBIAS);
        let to_nearest_even = (1 << (Self::SHIFT - 1)) - 1 + (bits >> Self::SHIFT & 1);
        let normal = (bits + to_nearest_even).wrapping_sub(Self::REBIAS) >> Self::SHIFT;
        // The last bit of this number is worth the least subnormal, so the addition does the rounding.
        let offset = Self::LEAST_SUBNORMAL + (23 << 23);
        let subnormal =
            (f32::from_bits(bits) + f32::from_bits(offset)).to_bits().wrapping_sub(offset);
        let magnitude = if bits < Self::LEAST_NORMAL { subnormal } else { normal };
        Self(if value.is_nan() {
            Self::NAN
        } else {
            (value.to_bits() >> 31 << 7 | magnitude) as u8
        })
    }

    pub fn widen_all(elements: &[u8], wide: &mut [f32]) {
        wide.iter_mut().zip(elements).for_each(|(wide, &bits)| *wide = Self(bits).to_f32());
    }

    pub fn narrow_all(wide: &[f32], elements: &mut [u8]) {
        elements.iter_mut().zip(wide).for_each(|(bits, &wide)| *bits = Self::from_f32(wide).0);
    }
}

impl<const MANTISSA: u32, const LARGEST: u32> Number for Float8<MANTISSA, LARGEST> {
    type Wide = f32;

    #[inline(always)]
    fn widen<const N: usize>(tile: [Self; N]) -> [f32; N] {
        each(tile, Self::to_f32)
    }

    #[inline(always)]
    fn narrow<const N: usize>(tile: [f32; N]) -> [Self; N] {
        each(tile, Self::from_f32)
    }
}

/// An 8-bit float that is only compared, as the high byte of a 16-bit one. Nothing is rounded, so an
/// infinity stays. Magnitudes above `INFINITY` are NaN.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub(super) struct ComparedByte<const INFINITY: i16>(i8);

impl<const INFINITY: i16> Number for ComparedByte<INFINITY> {
    type Wide = Compared<INFINITY>;

    #[inline(always)]
    fn widen<const N: usize>(tile: [Self; N]) -> [Self::Wide; N] {
        each(tile, |value| Compared(i16::from(value.0) << 8))
    }

    #[inline(always)]
    fn narrow<const N: usize>(tile: [Self::Wide; N]) -> [Self; N] {
        each(tile, |value| Self((value.0 >> 8) as i8))
    }
}
