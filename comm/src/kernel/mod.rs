//! Vector kernels.
//!
//! There is one reduction loop, in `tiles`, over the arithmetic in `number`. It is compiled once for each
//! instruction set, and the best that this processor has is chosen at run time.

#![allow(unsafe_code)]

mod caches;
mod memory;
mod number;
mod partial;
#[cfg(test)]
mod tests;
mod tiles;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::sync::LazyLock;

use half::{bf16, f16};
use smallvec::SmallVec;

use crate::types::{ElementType, ReduceOp};
pub(crate) use caches::{Caches, Chunks};
pub(crate) use memory::{LINE, copy, copy_past_cache, copy_slice, prefetch, prefetch_for_copy};
use number::{Avg, Compared, Max, Min, Number, Operator, Prod, Sum};
pub(crate) use partial::Partial;

/// One reduction, in raw memory.
#[derive(Clone, Copy)]
pub(crate) struct Reduction<'a> {
    /// One input for each rank, in rank order.
    pub inputs: &'a [*mut u8],
    /// Where the result goes. It may be one of the inputs.
    pub output: *mut u8,
    pub bytes: usize,
    /// If set, the result also overwrites every input except the one with this index.
    pub write_back_except: Option<usize>,
}

/// The kernel for one element type and reduce op.
#[derive(Clone, Copy)]
pub(crate) struct Kernel(unsafe fn(&Reduction<'_>));

impl Kernel {
    /// The fastest kernel that this processor can run.
    #[inline]
    pub fn best(element: ElementType, op: ReduceOp) -> Self {
        static BEST: LazyLock<Selector> =
            LazyLock::new(|| supported().last().map_or(select::<Portable>, |set| set.1));
        BEST(element, op)
    }

    /// # Safety
    ///
    /// There is at least one input. The inputs and the output are valid for `bytes` bytes, for
    /// writing where the reduction writes. Any two of them are the same or do not overlap.
    #[inline]
    pub unsafe fn run(self, reduction: &Reduction<'_>) {
        // SAFETY: kernels are selected only from supported instruction sets, and the caller
        // vouches for the memory.
        unsafe { self.0(reduction) }
    }
}

impl Kernel {
    /// Reduces `inputs` of the same length into `output`. `None` stands for `output` itself.
    pub fn fold<'a>(self, inputs: impl Iterator<Item = Option<&'a [u8]>>, output: &mut [u8]) {
        let (bytes, output) = (output.len(), output.as_mut_ptr());
        let start = |input: &[u8]| {
            assert_eq!(input.len(), bytes);
            input.as_ptr().cast_mut()
        };
        let inputs: SmallVec<[_; 16]> = inputs.map(|input| input.map_or(output, start)).collect();
        assert!(!inputs.is_empty());
        // SAFETY: the lengths are checked, only `output` is written, and the borrows keep it apart.
        unsafe { self.run(&Reduction { inputs: &inputs, output, bytes, write_back_except: None }) }
    }
}

trait InstructionSet {
    /// The 16-bit types, with the conversions that this set has.
    type F16: Number;
    type Bf16: Number;

    /// # Safety
    ///
    /// As [`Kernel::run`], and the processor has this instruction set.
    unsafe fn reduce<N: Number, O: Operator>(reduction: &Reduction<'_>);
}

/// What every processor of the target has: SSE2 on x86-64, NEON on aarch64.
struct Portable;

impl InstructionSet for Portable {
    type F16 = f16;
    type Bf16 = bf16;

    unsafe fn reduce<N: Number, O: Operator>(reduction: &Reduction<'_>) {
        // SAFETY: the caller's promise.
        unsafe { tiles::reduce::<N, O, 16>(reduction) }
    }
}

type Selector = fn(ElementType, ReduceOp) -> Kernel;

/// The instruction sets that this processor has, by name, slowest first.
fn supported() -> impl Iterator<Item = (&'static str, Selector)> {
    let portable = std::iter::once(("portable", select::<Portable> as Selector));
    #[cfg(target_arch = "x86_64")]
    return portable.chain(x86::supported());
    #[cfg(not(target_arch = "x86_64"))]
    portable
}

/// Each arm is compiled once for each instruction set, so there is none that cannot be called, and
/// types share an arm where their bits come out the same.
fn select<I: InstructionSet>(element: ElementType, op: ReduceOp) -> Kernel {
    match element {
        ElementType::F16 => select_float::<I, I::F16, Compared<0x7c00>>(op),
        ElementType::Bf16 => select_float::<I, I::Bf16, Compared<0x7f80>>(op),
        ElementType::F32 => select_float::<I, f32, f32>(op),
        ElementType::F64 => select_float::<I, f64, f64>(op),
        ElementType::I8 => select_integer::<I, u8, i8>(op),
        ElementType::U8 => select_integer::<I, u8, u8>(op),
        ElementType::I32 => select_integer::<I, u32, i32>(op),
        ElementType::U32 => select_integer::<I, u32, u32>(op),
        ElementType::I64 => select_integer::<I, u64, i64>(op),
        ElementType::U64 => select_integer::<I, u64, u64>(op),
    }
}

/// The elements are computed with as `N`, and compared as `C`.
fn select_float<I: InstructionSet, N: Number, C: Number>(op: ReduceOp) -> Kernel {
    Kernel(match op {
        ReduceOp::Sum => I::reduce::<N, Sum>,
        ReduceOp::Prod => I::reduce::<N, Prod>,
        ReduceOp::Min => I::reduce::<C, Min>,
        ReduceOp::Max => I::reduce::<C, Max>,
        ReduceOp::Avg => I::reduce::<N, Avg>,
    })
}

/// As `select_float`. Sums and products wrap, so their sign makes no difference.
fn select_integer<I: InstructionSet, N: Number, C: Number>(op: ReduceOp) -> Kernel {
    Kernel(match op {
        ReduceOp::Sum => I::reduce::<N, Sum>,
        ReduceOp::Prod => I::reduce::<N, Prod>,
        ReduceOp::Min => I::reduce::<C, Min>,
        ReduceOp::Max => I::reduce::<C, Max>,
        ReduceOp::Avg => unreachable!("the front refuses to average integers"),
    })
}
