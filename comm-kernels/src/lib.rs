//! leancomm's SIMD kernels. This crate has no stable API, and leancomm depends on one exact version.
//!
//! There is one reduction loop, in `tiles`, over the arithmetic in `number`. It is compiled once for each
//! instruction set, and the best that this processor has is chosen at run time.

#![allow(unsafe_code, missing_docs)]

mod caches;
mod detect;
mod element;
mod float8;
mod kernel;
mod memory;
mod number;
mod partial;
#[cfg(test)]
mod tests;
mod tiles;
#[cfg(target_arch = "x86_64")]
mod x86;
#[cfg(target_arch = "x86_64")]
mod x86_copy;

pub use caches::{Caches, Chunks};
pub use element::{ElementType, LINE, ReduceKind};
pub use kernel::Kernel;
pub use memory::{copy, copy_past_cache, copy_slice, padding, prefetch, prefetch_for_copy};
pub use partial::Partial;
pub use tiles::Reduction;
