//! Reductions in several stages, which still round only once.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::Kernel;
use crate::element::{ElementType, ReduceKind};
use crate::float8::{E4M3, E5M2};

/// The form in which a reduction's partial results are kept. Its buffers are aligned.
#[derive(Clone, Copy)]
pub struct Partial {
    element: ElementType,
    pub kept_as: ElementType,
    /// Combines partial results.
    pub kernel: Kernel,
    /// The divisor that the final sum of an average still needs.
    divisor: Option<usize>,
}

impl Partial {
    /// For a reduction over `ranks` ranks. If it has only one stage, `kernel` does all the work.
    pub fn new(element: ElementType, op: ReduceKind, ranks: usize, has_stages: bool) -> Self {
        let rounds = !matches!(op, ReduceKind::Min | ReduceKind::Max);
        let is_narrow = element.is_float() && element.bytes() < size_of::<f32>();
        let kept_as = if has_stages && rounds && is_narrow { ElementType::F32 } else { element };
        let divisor = (has_stages && op == ReduceKind::Avg).then_some(ranks);
        let kernel = Kernel::best(kept_as, divisor.map_or(op, |_| ReduceKind::Sum));
        Self { element, kept_as, kernel, divisor }
    }

    /// How many bytes a partial result takes for each byte of the elements.
    pub fn growth(&self) -> usize {
        self.kept_as.bytes() / self.element.bytes()
    }

    /// Turns one rank's `elements` into a partial result.
    pub fn begin(&self, elements: &[u8], partial: &mut [u8]) {
        use bytemuck::{cast_slice, cast_slice_mut};
        match self.element {
            _ if self.growth() == 1 || elements.is_empty() => partial.copy_from_slice(elements),
            ElementType::F16 => {
                cast_slice::<_, f16>(elements).convert_to_f32_slice(cast_slice_mut(partial))
            }
            ElementType::F8E4M3 => E4M3::widen_all(elements, cast_slice_mut(partial)),
            ElementType::F8E5M2 => E5M2::widen_all(elements, cast_slice_mut(partial)),
            _ => cast_slice::<_, bf16>(elements).convert_to_f32_slice(cast_slice_mut(partial)),
        }
    }

    /// Divides in place, if this is an average whose division is still to be done.
    pub fn divide(&self, partial: &mut [u8]) {
        use bytemuck::cast_slice_mut;
        match self.divisor.filter(|_| !partial.is_empty()) {
            None => {}
            Some(ranks) if self.kept_as == ElementType::F32 => {
                cast_slice_mut(partial).iter_mut().for_each(|sum: &mut f32| *sum /= ranks as f32);
            }
            Some(ranks) => {
                cast_slice_mut(partial).iter_mut().for_each(|sum: &mut f64| *sum /= ranks as f64)
            }
        }
    }

    /// Turns the partial result of all ranks into `elements`.
    pub fn finish(&self, partial: &mut [u8], elements: &mut [u8]) {
        use bytemuck::{cast_slice, cast_slice_mut};
        self.divide(partial);
        match self.element {
            _ if self.growth() == 1 || elements.is_empty() => elements.copy_from_slice(partial),
            ElementType::F16 => {
                cast_slice_mut::<_, f16>(elements).convert_from_f32_slice(cast_slice(partial))
            }
            ElementType::F8E4M3 => E4M3::narrow_all(cast_slice(partial), elements),
            ElementType::F8E5M2 => E5M2::narrow_all(cast_slice(partial), elements),
            _ => cast_slice_mut::<_, bf16>(elements).convert_from_f32_slice(cast_slice(partial)),
        }
    }
}
