//! Public conversions from the types of the vendors and of other crates.

#![allow(unsafe_code)]

#[cfg(feature = "cuda")]
pub(crate) mod cuda;
#[cfg(feature = "cudarc-0_19")]
mod cudarc_0_19;
mod raw;
#[cfg(feature = "bkcl")]
pub(crate) mod xpu;
