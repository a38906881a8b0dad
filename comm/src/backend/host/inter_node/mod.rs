//! The collectives of a context that spans islands.
//!
//! They have two levels: shared memory within each island, and the network between the islands'
//! leaders. So an island's data crosses the network once. Agreement has the same two levels. The
//! members of an island exchange letters, and the leaders then send each other their island's call
//! as the *head* of their first transfer. No leader passes anything on before it has all heads.
//! Many islands go through a `tree` instead.

mod allgather;
mod allreduce;
mod broadcast;
mod dispatch;
mod hierarchy;
mod pairwise;
mod reduce_scatter;

mod reductions;
mod tree;

pub(crate) use hierarchy::Crossing;
