//! The parts of data-parallel training that belong to no framework.
//!
//! Programs use them through `leancomm-candle` or `leancomm-burn`. An adapter for another framework
//! describes its [`Parameter`]s, and averages each of a [`Plan`]'s buckets in one group.

mod agreement;
mod plan;
mod sharding;
mod weighting;

pub use agreement::agree;
pub use plan::{Parameter, Plan};
pub use sharding::{ExactSharding, Sharding};
pub use weighting::weighted_mean;
