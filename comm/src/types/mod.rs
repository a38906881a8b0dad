//! The basic types that every other layer uses.

mod codec;
mod digest;
mod element;
mod error;
mod footprint;
mod numbering;
mod place;
mod range_map;
mod rank_set;
mod ranks;
mod reduce_op;
mod remote_error;
mod tree;

pub(crate) use numbering::{ContextRank, LocalRank, NodeIndex, SegmentIndex, Table};

#[cfg(test)]
pub(crate) use codec::fuzz;
pub(crate) use codec::{
    PROTOCOL, decode, encode, from_runs, other_protocol, short_text, to_runs, truncate,
};
pub(crate) use digest::{digest, digest_of_text};
pub(crate) use element::Sealed;
pub use element::{DataType, Element};
pub use error::{Error, ErrorKind, Result};
pub use footprint::Footprint;
pub(crate) use leancomm_kernels::ElementType;
pub use place::Place;
pub(crate) use range_map::{EVERYWHERE, RangeMap};
pub(crate) use rank_set::RankSet;
pub(crate) use ranks::{Listed, Ranks};
pub use reduce_op::ReduceOp;
pub(crate) use reduce_op::Reductions;
pub(crate) use remote_error::RemoteError;
pub(crate) use tree::Tree;

/// The most ranks that a job may have.
pub(crate) const MAX_RANKS: usize = 65_536;

/// The most ranks that a job may have on one host.
pub(crate) const MAX_LOCAL_RANKS: usize = 1024;

/// The longest key of a context, in bytes.
pub(crate) const MAX_KEY_BYTES: usize = 256;

/// The most memory that a setting or a lease may ask for: 1 TiB.
pub(crate) const MAX_MEMORY_BYTES: usize = 1 << 40;
