//! A kernel for each instruction set, element type and operation.

use half::{bf16, f16};
use smallvec::SmallVec;

use crate::element::{ElementType, ReduceKind};
use crate::float8::{ComparedByte, E4M3, E5M2};
use crate::number::{Avg, BitAnd, BitOr, BitXor, Compared, Max, Min, Number, Operator, Prod, Sum};
use crate::tiles::{self, Reduction};

/// The kernel for one element type and reduce op.
#[derive(Clone, Copy)]
pub struct Kernel(unsafe fn(&Reduction<'_>));

impl Kernel {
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

pub(crate) trait InstructionSet {
    /// The 16-bit types, with the conversions that this set has.
    type F16: Number;
    type Bf16: Number;

    /// # Safety
    ///
    /// As [`Kernel::run`], and the processor has this instruction set.
    unsafe fn reduce<N: Number, O: Operator>(reduction: &Reduction<'_>);
}

/// What every processor of the target has: SSE2 on x86-64, NEON on aarch64.
pub(crate) struct Portable;

impl InstructionSet for Portable {
    type F16 = f16;
    type Bf16 = bf16;

    unsafe fn reduce<N: Number, O: Operator>(reduction: &Reduction<'_>) {
        // SAFETY: the caller's promise.
        unsafe { tiles::reduce::<N, O, 16>(reduction) }
    }
}

pub(crate) type Selector = fn(ElementType, ReduceKind) -> Kernel;

/// Each arm is compiled once for each instruction set. To keep the code small, no kernel is built
/// that cannot be called, and types share a kernel where it gives the same bits.
pub(crate) fn select<I: InstructionSet>(element: ElementType, op: ReduceKind) -> Kernel {
    match element {
        ElementType::F16 => select_float::<I, I::F16, Compared<0x7c00>>(op),
        ElementType::Bf16 => select_float::<I, I::Bf16, Compared<0x7f80>>(op),
        ElementType::F32 => select_float::<I, f32, f32>(op),
        ElementType::F64 => select_float::<I, f64, f64>(op),
        ElementType::F8E4M3 => select_float::<I, E4M3, ComparedByte<0x7e00>>(op),
        ElementType::F8E5M2 => select_float::<I, E5M2, ComparedByte<0x7c00>>(op),
        ElementType::I8 => select_integer::<I, u8, i8>(op),
        ElementType::U8 | ElementType::Bool => select_integer::<I, u8, u8>(op),
        ElementType::I16 => select_integer::<I, u16, i16>(op),
        ElementType::U16 => select_integer::<I, u16, u16>(op),
        ElementType::I32 => select_integer::<I, u32, i32>(op),
        ElementType::U32 => select_integer::<I, u32, u32>(op),
        ElementType::I64 => select_integer::<I, u64, i64>(op),
        ElementType::U64 => select_integer::<I, u64, u64>(op),
    }
}

/// Arithmetic treats the elements as `N`, and comparisons treat them as `C`.
fn select_float<I: InstructionSet, N: Number, C: Number>(op: ReduceKind) -> Kernel {
    Kernel(match op {
        ReduceKind::Sum => I::reduce::<N, Sum>,
        ReduceKind::Prod => I::reduce::<N, Prod>,
        ReduceKind::Min => I::reduce::<C, Min>,
        ReduceKind::Max => I::reduce::<C, Max>,
        ReduceKind::Avg => I::reduce::<N, Avg>,
        ReduceKind::BitAnd | ReduceKind::BitOr | ReduceKind::BitXor => {
            unreachable!("leancomm refuses bit ops on floating point")
        }
    })
}

/// As `select_float`. Sums and products wrap, so signedness makes no difference to them. The
/// bit ops work on any type's bytes.
fn select_integer<I: InstructionSet, N: Number, C: Number>(op: ReduceKind) -> Kernel {
    Kernel(match op {
        ReduceKind::Sum => I::reduce::<N, Sum>,
        ReduceKind::Prod => I::reduce::<N, Prod>,
        ReduceKind::Min => I::reduce::<C, Min>,
        ReduceKind::Max => I::reduce::<C, Max>,
        ReduceKind::BitAnd => I::reduce::<u8, BitAnd>,
        ReduceKind::BitOr => I::reduce::<u8, BitOr>,
        ReduceKind::BitXor => I::reduce::<u8, BitXor>,
        ReduceKind::Avg => unreachable!("leancomm refuses to average integers"),
    })
}
