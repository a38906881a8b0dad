//! Creating a team: `search` finds the members on one node, and `join` connects the nodes.

mod join;
mod search;

pub(crate) use join::Joining;
