//! The words that every other layer uses.

mod element;
mod error;
mod footprint;
mod place;
mod ranks;
mod reduce_op;
mod signature;

pub use element::Element;
pub(crate) use element::ElementType;
pub use error::{Error, ErrorKind, Result};
pub use footprint::Footprint;
pub use place::Place;
pub(crate) use ranks::Ranks;
pub use reduce_op::ReduceOp;
pub(crate) use signature::{Call, Data, Signature};

/// The most ranks that a job may have on one host.
pub(crate) const MAX_LOCAL_RANKS: usize = 1024;

/// The longest key of a context, in bytes.
pub(crate) const MAX_KEY_BYTES: usize = 256;

/// The most memory that a setting or a lease may ask for: 1 TiB.
pub(crate) const MAX_MEMORY_BYTES: usize = 1 << 40;
