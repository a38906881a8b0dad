//! The operations, without their buffers. Roots and peers are ranks in the context.

use std::fmt;

use super::data::Data;
use crate::types::{ElementType, ReduceOp};

/// The elements for each rank in the source and in the target. Empty where they are equal.
pub(crate) type Counts<'a> = [&'a [usize]; 2];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Op {
    Collective(Collective),
    Message(Message),
}

/// What all ranks call.
///
/// Lists appear here as digests. Where the ranks' arguments must pair up and not be equal, there is
/// a *balance*: a number whose sum over all ranks is zero if they do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Collective {
    Barrier,
    Split { key: u64 },
    Allreduce { data: Data, op: ReduceOp },
    Broadcast { data: Data, root: usize },
    Reduce { data: Data, op: ReduceOp, root: usize },
    Allgather { block: Data },
    Allgatherv { total: Data, counts: u64 },
    ReduceScatter { block: Data, op: ReduceOp },
    Alltoall { block: Data },
    Alltoallv { element: ElementType, balance: u64 },
    Gather { block: Data, root: usize },
    Scatter { block: Data, root: usize },
}

/// A send or a receive. It has no place among the collectives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Message {
    pub direction: Direction,
    pub data: Data,
    pub peer: usize,
    pub tag: u32,
    /// It is an `isend` or an `irecv`.
    pub is_nonblocking: bool,
}

impl Message {
    /// A `send` or a `recv`.
    #[inline(always)]
    pub const fn plain(direction: Direction, data: Data, peer: usize) -> Self {
        Self { direction, data, peer, tag: 0, is_nonblocking: false }
    }
}

/// A collective whose lengths only the senders know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum VecCollective {
    Broadcast { root: usize },
    Allgather,
    Alltoall,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Direction {
    Send,
    Recv,
}

impl Op {
    #[inline]
    pub fn collective(&self) -> Option<&Collective> {
        match self {
            Self::Collective(collective) => Some(collective),
            Self::Message(_) => None,
        }
    }

    #[inline]
    pub fn message(&self) -> Option<&Message> {
        match self {
            Self::Collective(_) => None,
            Self::Message(message) => Some(message),
        }
    }

    #[inline]
    pub fn is_message(&self) -> bool {
        self.message().is_some()
    }

    /// Whether it has no buffers, and blocks its caller on every place.
    #[inline]
    pub fn is_barrier(&self) -> bool {
        matches!(self, Self::Collective(Collective::Barrier | Collective::Split { .. }))
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Collective(collective) => collective.name(),
            Self::Message(message) => match (message.direction, message.is_nonblocking) {
                (Direction::Send, false) => "send",
                (Direction::Recv, false) => "recv",
                (Direction::Send, true) => "isend",
                (Direction::Recv, true) => "irecv",
            },
        }
    }
}

impl Collective {
    fn name(&self) -> &'static str {
        match self {
            Self::Barrier => "barrier",
            Self::Split { .. } => "split",
            Self::Allreduce { .. } => "allreduce",
            Self::Broadcast { .. } => "broadcast",
            Self::Reduce { .. } => "reduce",
            Self::Allgather { .. } => "allgather",
            Self::Allgatherv { .. } => "allgatherv",
            Self::ReduceScatter { .. } => "reduce_scatter",
            Self::Alltoall { .. } => "alltoall",
            Self::Alltoallv { .. } => "alltoallv",
            Self::Gather { .. } => "gather",
            Self::Scatter { .. } => "scatter",
        }
    }

    /// Whether it has [`Counts`], of which it shows only digests.
    pub fn has_lists(&self) -> bool {
        match self {
            Self::Allgatherv { .. } | Self::Alltoallv { .. } => true,
            Self::Barrier
            | Self::Split { .. }
            | Self::Allreduce { .. }
            | Self::Broadcast { .. }
            | Self::Reduce { .. }
            | Self::Allgather { .. }
            | Self::ReduceScatter { .. }
            | Self::Alltoall { .. }
            | Self::Gather { .. }
            | Self::Scatter { .. } => false,
        }
    }
}

/// Enough of a digest to tell two apart in a message.
/// What the ranks allocate together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Allocation {
    Host,
    Device,
    /// The second collective of `alloc_device`, in which the library registers the memory.
    Window,
}

pub(super) fn short(digest: u64) -> String {
    format!("#{:06x}", digest & 0xff_ffff)
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Collective::*;
        let name = self.name();
        match *self {
            Self::Message(Message { direction, data, peer, tag, is_nonblocking }) => {
                let way = if direction == Direction::Send { "to" } else { "from" };
                let tag = if is_nonblocking { format!(", tag {tag}") } else { String::new() };
                write!(f, "{name}({data}, {way} {peer}{tag})")
            }
            Self::Collective(collective) => match collective {
                Barrier => f.write_str(name),
                Split { key } => write!(f, "{name}(key {})", short(key)),
                Allreduce { data, op } => write!(f, "{name}({op}, {data})"),
                Broadcast { data, root } => write!(f, "{name}(root {root}, {data})"),
                Reduce { data, op, root } => write!(f, "{name}({op}, root {root}, {data})"),
                Allgather { block } | Alltoall { block } => write!(f, "{name}({block} each)"),
                Allgatherv { total, counts } => {
                    write!(f, "{name}({total} in all, counts {})", short(counts))
                }
                ReduceScatter { block, op } => write!(f, "{name}({op}, {block} each)"),
                Alltoallv { element, .. } => write!(f, "{name}({element})"),
                Gather { block, root } | Scatter { block, root } => {
                    write!(f, "{name}(root {root}, {block} each)")
                }
            },
        }
    }
}
