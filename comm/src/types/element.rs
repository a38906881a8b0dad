//! The element types, at compile time and at run time.

use std::fmt;

use half::{bf16, f16};
use leancomm_kernels::ElementType;

/// A type that buffers can hold: `f16`, `bf16`, `f32`, `f64`, or an integer of up to 64 bits. The
/// trait is sealed.
///
/// `usize` and `isize` count as `u64` and `i64`. For `bool` and fp8, give bytes a [`DataType`].
pub trait Element: bytemuck::Pod + Send + Sync + Sealed {}

pub trait Sealed {
    // A bound brings it into scope, where a plainer name could clash with a user's.
    #[doc(hidden)]
    const LEANCOMM_TYPE: ElementType;
}

macro_rules! elements {
    ($($variant:ident: $ty:ident),*) => {$(
        impl Sealed for $ty {
            const LEANCOMM_TYPE: ElementType = ElementType::$variant;
        }
        impl Element for $ty {}
    )*};
}

elements!(F16: f16, Bf16: bf16, F32: f32, F64: f64);
elements!(I8: i8, I16: i16, I32: i32, I64: i64, I64: isize);
elements!(U8: u8, U16: u16, U32: u32, U64: u64, U64: usize);

macro_rules! data_types {
    ($($variant:ident: $doc:literal,)*) => {
        /// An element type that is known at run time. [`Typed`](crate::Typed) gives it to a buffer.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DataType {
            $(#[doc = $doc] $variant,)*
        }

        impl DataType {
            #[inline]
            pub(crate) const fn element(self) -> ElementType {
                match self {
                    $(Self::$variant => ElementType::$variant,)*
                }
            }

            pub(crate) const fn from_element(element: ElementType) -> Self {
                match element {
                    $(ElementType::$variant => Self::$variant,)*
                }
            }
        }
    };
}

data_types! {
    F16: "`f16`.",
    Bf16: "`bf16`.",
    F32: "`f32`.",
    F64: "`f64`.",
    I8: "`i8`.",
    U8: "`u8`.",
    I16: "`i16`.",
    U16: "`u16`.",
    I32: "`i32`.",
    U32: "`u32`.",
    I64: "`i64` and `isize`.",
    U64: "`u64` and `usize`.",
    Bool: "A byte that is 0 or 1. It reduces by `Min`, `Max` and the bit ops.",
    F8E4M3: "OCP's 8-bit float with 3 bits of mantissa and no infinity: PyTorch's `float8_e4m3fn`.",
    F8E5M2: "OCP's 8-bit float with 2 bits of mantissa.",
}

impl DataType {
    /// The data type of the element `T`.
    pub const fn of<T: Element>() -> Self {
        Self::from_element(T::LEANCOMM_TYPE)
    }

    /// The size of one element, which is also its alignment.
    pub const fn bytes(self) -> usize {
        self.element().bytes()
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.element().fmt(f)
    }
}
