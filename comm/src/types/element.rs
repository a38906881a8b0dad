//! The element types.

use half::{bf16, f16};
use leancomm_kernels::ElementType;

/// A type that buffers can hold: `f16`, `bf16`, `f32`, `f64`, `i8`, `u8`, `i32`, `u32`, `i64` or
/// `u64`. The trait is sealed.
pub trait Element: bytemuck::Pod + Send + Sync + Sealed {}

pub trait Sealed {
    // A bound brings it into scope, where a plainer name could clash with a user's.
    #[doc(hidden)]
    const LEANCOMM_TYPE: ElementType;
}

macro_rules! element_types {
    ($($variant:ident: $ty:ident),*) => {$(
        impl Sealed for $ty {
            const LEANCOMM_TYPE: ElementType = ElementType::$variant;
        }
        impl Element for $ty {}
    )*};
}

element_types!(
    F16: f16, Bf16: bf16, F32: f32, F64: f64, I8: i8, U8: u8, I32: i32, U32: u32, I64: i64, U64: u64
);
