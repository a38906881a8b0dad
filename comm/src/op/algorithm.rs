//! The names of the CPU's algorithms. `backend/host/select.rs` chooses among them.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Algorithm {
    /// Within a node: the data goes in inline messages.
    Inline,
    /// The same for an allreduce, where each of a few ranks reduces one shard of all the messages.
    ShardedInline,
    /// Within a node: the data goes through staging buffers.
    Staged,
    /// Within a node: ranks work on each other's registered memory, if the data lies there.
    Registered,
    /// Between nodes: each leader sends its data straight to those that need it.
    Direct,
    /// Between nodes: a reduce-scatter, and then an allgather.
    ScatterGather,
    /// Between nodes: either of those two, with several chunks under way.
    Pipeline,
    /// Between nodes: a pipeline along a chain of the leaders.
    Chain,
    /// Between nodes: each leader passes the blocks on to the next.
    Ring,
    /// Between nodes: along a binary tree of the leaders.
    Tree,
    /// Between nodes: each half along a binary tree of its own.
    DoubleTree,
}

impl Algorithm {
    pub fn from_name(name: &str) -> Option<Self> {
        Some(match name {
            "inline" => Self::Inline,
            "sharded-inline" => Self::ShardedInline,
            "staged" => Self::Staged,
            "registered" => Self::Registered,
            "direct" => Self::Direct,
            "scatter-gather" => Self::ScatterGather,
            "pipeline" => Self::Pipeline,
            "chain" => Self::Chain,
            "ring" => Self::Ring,
            "tree" => Self::Tree,
            "double-tree" => Self::DoubleTree,
            _ => return None,
        })
    }
}
