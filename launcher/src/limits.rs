//! The library's limits.

pub const MAX_WORLD_SIZE: usize = 65_536;

/// On one host.
pub const MAX_LOCAL_RANKS: usize = 1024;
