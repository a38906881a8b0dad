//! What the kernels work on.

use std::fmt;

/// The bytes in a cache line.
pub const LINE: usize = 64;

/// As leancomm's `ReduceOp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReduceKind {
    Sum,
    Prod,
    Min,
    Max,
    Avg,
    BitAnd,
    BitOr,
    BitXor,
}

macro_rules! element_types {
    ($($variant:ident: $name:literal, $bytes:literal;)*) => {
        /// The variants' numbers travel between ranks, in 4 bits.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum ElementType {
            $($variant),*
        }

        impl ElementType {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            #[inline]
            pub const fn bytes(self) -> usize {
                match self {
                    $(Self::$variant => $bytes),*
                }
            }
        }

        impl fmt::Display for ElementType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $name),*
                })
            }
        }
    };
}

element_types! {
    F16: "f16", 2;
    Bf16: "bf16", 2;
    F32: "f32", 4;
    F64: "f64", 8;
    I8: "i8", 1;
    U8: "u8", 1;
    I32: "i32", 4;
    U32: "u32", 4;
    I64: "i64", 8;
    U64: "u64", 8;
    I16: "i16", 2;
    U16: "u16", 2;
    Bool: "bool", 1;
    F8E4M3: "f8e4m3", 1;
    F8E5M2: "f8e5m2", 1;
}

impl ElementType {
    #[inline]
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64 | Self::F8E4M3 | Self::F8E5M2)
    }

    /// Whether the reduction is defined, and so has a kernel.
    #[inline]
    pub fn has(self, op: ReduceKind) -> bool {
        match op {
            ReduceKind::Sum | ReduceKind::Prod => self != Self::Bool,
            ReduceKind::Min | ReduceKind::Max => true,
            ReduceKind::Avg => self.is_float(),
            ReduceKind::BitAnd | ReduceKind::BitOr | ReduceKind::BitXor => !self.is_float(),
        }
    }
}
