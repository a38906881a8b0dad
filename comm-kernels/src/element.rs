//! What the kernels work on.

use std::fmt;

use half::{bf16, f16};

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
}

macro_rules! element_types {
    ($($variant:ident: $ty:ident),*) => {
        /// The variants' numbers travel between ranks.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum ElementType {
            $($variant),*
        }

        impl ElementType {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            #[inline]
            pub fn bytes(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$ty>()),*
                }
            }
        }

        impl fmt::Display for ElementType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$variant => stringify!($ty)),*
                })
            }
        }
    };
}

element_types!(
    F16: f16, Bf16: bf16, F32: f32, F64: f64, I8: i8, U8: u8, I32: i32, U32: u32, I64: i64, U64: u64
);

impl ElementType {
    #[inline]
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }
}
