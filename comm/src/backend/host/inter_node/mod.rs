//! Hierarchical (two-level) collectives, for a context that spans nodes.
//!
//! They use shared memory within each node, and the network between the nodes' leaders. So a node's
//! data crosses the network once, not once for each rank. The check that all ranks made the same
//! call, the *agreement*, has the same two levels. Local peers exchange inline messages, and the
//! leaders then send each other their node's call as the header of their first transfer. No leader
//! passes anything on before it has all headers. With many nodes, the leaders use a `tree` instead.

mod allgather;
mod allreduce;
mod broadcast;
mod dispatch;
mod double_tree;
mod hierarchy;
mod pairwise;
mod reduce_scatter;

mod pipeline;
mod reductions;
mod tree;

pub(crate) use hierarchy::Hierarchy;
