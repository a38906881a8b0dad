//! The ways to combine elements.

use std::fmt;

/// How a reduction combines the ranks' elements.
///
/// On the CPU the result has the same bits on all ranks, whatever the length. On one host they are
/// those of a loop over the ranks in order; across hosts they depend only on which ranks share a
/// host. `f16` and `bf16` accumulate in `f32` and round once. Integers wrap.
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
}

impl ReduceOp {
    pub(crate) const ALL: [Self; 5] = [Self::Sum, Self::Prod, Self::Min, Self::Max, Self::Avg];

    #[inline]
    pub(crate) fn kind(self) -> leancomm_kernels::ReduceKind {
        use leancomm_kernels::ReduceKind;
        match self {
            Self::Sum => ReduceKind::Sum,
            Self::Prod => ReduceKind::Prod,
            Self::Min => ReduceKind::Min,
            Self::Max => ReduceKind::Max,
            Self::Avg => ReduceKind::Avg,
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
        })
    }
}
