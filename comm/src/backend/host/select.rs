//! The choice of an algorithm. No other file of this back end has a threshold for that.
//!
//! All members make the same choice, and no choice changes a result's bits.

use crate::op::Algorithm;
use crate::team::Channel;
use crate::types::Tree;

/// With up to this many nodes, going straight takes fewer hops and half the bytes. It decides the
/// order of a sum, so a change changes results.
const MOST_DIRECT: usize = 24;
/// Up to this size the root's node sends to all others itself, which saves their hops.
const LARGEST_DIRECT_BROADCAST: usize = 32 << 10;
/// Up to this much for each node, a message from each costs more than the tree's extra bytes.
const LARGEST_TREE_SHARE: usize = 8 << 10;
/// Up to this much for each node, a hop through each costs more than the tree's extra bytes.
const LARGEST_TREE_BROADCAST: usize = 32 << 10;
/// From this much for each node on, a block keeps its link busy while the next is on its way.
const SMALLEST_RING_SHARE: usize = 32 << 10;
/// With more nodes, the hops of a chain take a notable share of the time.
const LONGEST_CHAIN: usize = 16;
/// Up to this many bytes in all, a leader sends its whole chunk to every other, saving a round.
const LARGEST_DIRECT_ALLREDUCE: usize = 64 << 10;

/// From this size on, registered memory saves more than its further exchanges cost.
const SHORTEST_REGISTERED: usize = 16 << 10;

/// A step of a collective that has more than one algorithm.
#[derive(Clone, Copy)]
pub(super) enum Choice {
    /// Within a node, where an inline message holds `inline_bytes`.
    IntraNode {
        bytes: usize,
        inline_bytes: usize,
    },
    /// Within a node, where some member has registered memory.
    Registered {
        bytes: usize,
    },
    /// Within a node, for an allreduce whose data goes inline.
    InlineAllreduce,
    /// The leaders compare their calls.
    Agreement {
        nodes: usize,
    },
    Broadcast {
        nodes: usize,
        ranks: usize,
        bytes: usize,
    },
    Allgather {
        nodes: usize,
        ranks: usize,
        bytes: usize,
    },
    Allreduce {
        nodes: usize,
        hosts: usize,
        bytes: usize,
    },
    /// The leaders' direct exchange, of which one round would take `room`.
    Exchange {
        bytes: usize,
        room: usize,
    },
    /// One chunk of an allreduce that takes no tree. `room` is for what a leader collects.
    AllreduceChunk {
        nodes: usize,
        bytes: usize,
        room: usize,
    },
}

#[inline(always)]
pub(super) fn select(channel: &Channel, choice: Choice) -> Algorithm {
    use Algorithm::*;
    let (best, possible): (_, &[_]) = match choice {
        Choice::IntraNode { bytes: 0, .. } => (Inline, &[]),
        Choice::IntraNode { bytes, inline_bytes } => {
            (if bytes <= inline_bytes { Inline } else { Staged }, &[Inline, Staged])
        }
        Choice::Registered { bytes: 0 } => (Inline, &[]),
        Choice::Registered { bytes } => {
            (if bytes < SHORTEST_REGISTERED { Staged } else { Registered }, &[Registered])
        }
        Choice::InlineAllreduce => {
            (if channel.is_wide() { ShardedInline } else { Inline }, &[Inline, ShardedInline])
        }
        Choice::Agreement { nodes } => {
            (if nodes > MOST_DIRECT { Tree } else { Direct }, &[Direct, Tree])
        }
        Choice::Broadcast { nodes, ranks, bytes } => {
            let among_few = if bytes <= LARGEST_DIRECT_BROADCAST { Direct } else { Chain };
            let is_tree = nodes > MOST_DIRECT && bytes <= nodes * LARGEST_TREE_BROADCAST;
            let best = if is_tree { Tree } else { among_few };
            // The double tree does not overlap with work within the nodes.
            if ranks > nodes || nodes < 3 {
                (best, &[Direct, Chain, Tree])
            } else {
                let is_long = best == Chain && nodes > LONGEST_CHAIN;
                (if is_long { DoubleTree } else { best }, &[Direct, Chain, Tree, DoubleTree])
            }
        }
        Choice::Allgather { nodes, ranks, bytes } => {
            let is_tree = nodes > MOST_DIRECT && bytes <= nodes * LARGEST_TREE_SHARE;
            let without_ring = if is_tree { Tree } else { Direct };
            let is_ring = risks_incast(nodes) && bytes >= nodes * SMALLEST_RING_SHARE;
            // The ring does not overlap with work within the nodes.
            match ranks == nodes {
                true => (if is_ring { Ring } else { without_ring }, &[Direct, Ring, Tree]),
                false => (without_ring, &[Direct, Tree]),
            }
        }
        // The tree gives the right order of a sum only where each node is a host, and where the
        // hosts are many, or so few that a binary tree is flat.
        Choice::Allreduce { nodes, hosts, bytes } => match nodes {
            _ if nodes != hosts => (ScatterGather, &[]),
            ..=3 => (ScatterGather, &[Tree]),
            4..=MOST_DIRECT => (ScatterGather, &[]),
            _ if bytes > nodes * LARGEST_TREE_SHARE => (ScatterGather, &[Tree]),
            _ => (Tree, &[ScatterGather, Pipeline]),
        },
        Choice::Exchange { bytes, room } if bytes > room => (Pipeline, &[]),
        Choice::Exchange { .. } => (Direct, &[Pipeline]),
        Choice::AllreduceChunk { nodes, bytes, room } if nodes * bytes > room => {
            (ScatterGather, &[])
        }
        Choice::AllreduceChunk { nodes, bytes, .. } => {
            let is_small = (nodes - 1) * bytes <= LARGEST_DIRECT_ALLREDUCE;
            (if is_small { Direct } else { ScatterGather }, &[Direct, ScatterGather])
        }
    };
    channel.forced_algorithm.filter(|forced| possible.contains(forced)).unwrap_or(best)
}

/// Whether so many senders at once would overflow a switch's queue for one receiver.
pub(super) fn risks_incast(nodes: usize) -> bool {
    nodes > 8
}

/// The tree in whose order the hosts' partial results are reduced, whatever the algorithm. `None`
/// stands for rank order.
pub(super) fn reduction_tree(hosts: usize) -> Option<Tree> {
    (hosts > MOST_DIRECT).then(|| Tree::binary(hosts))
}
