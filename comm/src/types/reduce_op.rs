//! The ways to combine elements.

use std::fmt;

use leancomm_kernels::ElementType;

/// How a reduction combines the ranks' elements.
///
/// On the CPU the result has the same bits on all ranks, whatever the length. On one host they are
/// those of a loop over the ranks in order; across hosts they depend only on which ranks share a
/// host. `f16`, `bf16` and fp8 accumulate in `f32` and round once. Integers wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum.
    Sum,
    /// The product.
    Prod,
    /// The least. On the CPU NaN wins, and -0 is below +0. A GPU drops NaN.
    Min,
    /// The greatest. On the CPU NaN wins, and +0 is above -0. A GPU drops NaN.
    Max,
    /// The sum, divided by the number of ranks before rounding. For floating point only.
    Avg,
    /// The bitwise AND. For integers and `Bool`, on the CPU.
    BitAnd,
    /// The bitwise OR. For integers and `Bool`, on the CPU.
    BitOr,
    /// The bitwise XOR. For integers and `Bool`, on the CPU.
    BitXor,
}

impl ReduceOp {
    pub(crate) const ALL: [Self; 8] = [
        Self::Sum,
        Self::Prod,
        Self::Min,
        Self::Max,
        Self::Avg,
        Self::BitAnd,
        Self::BitOr,
        Self::BitXor,
    ];

    #[inline]
    pub(crate) fn kind(self) -> leancomm_kernels::ReduceKind {
        use leancomm_kernels::ReduceKind;
        match self {
            Self::Sum => ReduceKind::Sum,
            Self::Prod => ReduceKind::Prod,
            Self::Min => ReduceKind::Min,
            Self::Max => ReduceKind::Max,
            Self::Avg => ReduceKind::Avg,
            Self::BitAnd => ReduceKind::BitAnd,
            Self::BitOr => ReduceKind::BitOr,
            Self::BitXor => ReduceKind::BitXor,
        }
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sum => "sum",
            Self::Prod => "prod",
            Self::Min => "min",
            Self::Max => "max",
            Self::Avg => "avg",
            Self::BitAnd => "bitand",
            Self::BitOr => "bitor",
            Self::BitXor => "bitxor",
        })
    }
}

/// The reductions that a context has: for each element type, a bit for each op.
#[derive(Clone, Copy)]
pub(crate) struct Reductions(pub [u8; 16]);

impl Reductions {
    /// Those that are defined, and that the place `supports`.
    pub fn supported(supports: impl Fn(ElementType, ReduceOp) -> bool) -> Self {
        let mut table = [0; 16];
        for &element in ElementType::ALL {
            for op in ReduceOp::ALL {
                let has = element.has(op.kind()) && supports(element, op);
                table[element as usize] |= u8::from(has) << op as u8;
            }
        }
        Self(table)
    }

    /// Keeps only those that `other` has too.
    pub fn intersect(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(own, other)| *own &= other);
    }

    #[inline(always)]
    pub fn has(&self, element: ElementType, op: ReduceOp) -> bool {
        self.0[element as usize] >> op as u8 & 1 == 1
    }
}
