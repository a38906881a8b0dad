//! Argument errors: checking a call's arguments, and saying what is wrong with them.

use super::CommContext;
use crate::backend::Operation;
use crate::device::{Source, Target};
use crate::op::{Collective, Data, Direction, Label, Op, Request};
use crate::types::{ElementType, Error, Place, ReduceOp};

pub(super) enum ArgumentError {
    NoSuchReduction(ElementType, ReduceOp),
    /// A buffer does not have the number of elements that it `needs`. `rule` explains that number.
    Length {
        buffer: &'static str,
        has: usize,
        needs: u128,
        rule: &'static str,
    },
    NotDivisible(&'static str, usize),
    CountsLength(&'static str, usize),
    OwnCounts(usize, usize),
    NoSuchRank(&'static str),
    /// A message from this rank to itself has no matching send or receive in its group.
    Unpaired,
    /// An `isend` or `irecv` has host memory that it could not keep alive.
    Borrowed,
    /// A buffer or the stream is on another place than the context.
    Elsewhere(&'static str, Place),
}

type Checked = Result<(), ArgumentError>;

#[inline]
fn require(holds: bool, argument_error: ArgumentError) -> Checked {
    if holds { Ok(()) } else { Err(argument_error) }
}

impl ArgumentError {
    #[inline(always)]
    pub fn find(operation: &Operation<'_>, comm: &CommContext) -> Checked {
        let Operation { request, operands } = operation;
        let at_home = |what, place| require(place == comm.place(), Self::Elsewhere(what, place));
        match &request.op {
            op if op.is_barrier() => return at_home("the stream", comm.stream().place()),
            Op::Message(message) => require(message.peer < comm.size(), Self::NoSuchRank("peer"))?,
            Op::Collective(collective) => Self::find_in_collective(collective, operation, comm)?,
        }
        operands.source.iter().try_for_each(|source| at_home("a buffer", source.place()))?;
        operands.target.iter().try_for_each(|target| at_home("a buffer", target.place()))?;
        at_home("the stream", comm.stream().place())
    }

    #[inline(always)]
    fn find_in_collective(
        collective: &Collective,
        Operation { request, operands }: &Operation<'_>,
        comm: &CommContext,
    ) -> Checked {
        let (own, size) = (comm.rank(), comm.size());
        let src = ("src", operands.source.as_ref().map_or(0, Source::bytes));
        let dst = ("dst", operands.target.as_ref().map_or(0, Target::bytes));
        let length = |(buffer, bytes): (&'static str, usize), data: Data, needs: u128, rule| {
            let unit = data.element.bytes();
            if bytes as u128 == needs * unit as u128 {
                Ok(())
            } else {
                Err(Self::Length { buffer, has: bytes / unit, needs, rule })
            }
        };
        let for_each_rank = |buffer, block: Data| {
            length(buffer, block, block.count as u128 * size as u128, "a block for each rank")
        };
        let counted = |buffer, data: Data, name, counts: &[usize]| {
            require(counts.len() == size, Self::CountsLength(name, counts.len()))?;
            length(
                buffer,
                data,
                counts.iter().map(|&count| count as u128).sum(),
                "the sum of its counts",
            )
        };
        let reducible = |Data { element, .. }, op| {
            require(comm.reductions.has(element, op), Self::NoSuchReduction(element, op))
        };
        let divisible = |(buffer, bytes): (&'static str, usize), block: Data| {
            if block.bytes() * size == bytes {
                Ok(())
            } else {
                Err(Self::NotDivisible(buffer, bytes / block.element.bytes()))
            }
        };
        let is_in_place = operands.source.is_none();
        let rooted = |root| require(root < size, Self::NoSuchRank("root"));
        let [src_counts, dst_counts] = request.counts;
        match *collective {
            Collective::Barrier | Collective::Split { .. } => Ok(()),
            Collective::Broadcast { root, .. } => rooted(root),
            Collective::Allreduce { data, op } => {
                reducible(data, op)?;
                if operands.source.is_some() {
                    length(dst, data, data.count as u128, "as src has")
                } else {
                    Ok(())
                }
            }
            Collective::Reduce { data, op, root } => reducible(data, op).and(rooted(root)),
            Collective::Allgather { block } if is_in_place => divisible(("buf", dst.1), block),
            Collective::ReduceScatter { block, op } if is_in_place => {
                reducible(block, op).and(divisible(("buf", dst.1), block))
            }
            Collective::Allgather { block } => for_each_rank(dst, block),
            Collective::ReduceScatter { block, op } => {
                reducible(block, op).and(for_each_rank(src, block))
            }
            Collective::Gather { block, root } if root == own => for_each_rank(dst, block),
            Collective::Scatter { block, root } if root == own => for_each_rank(src, block),
            Collective::Gather { root, .. } | Collective::Scatter { root, .. } => rooted(root),
            Collective::Alltoall { block } => {
                divisible(src, block)?;
                length(dst, block, (block.count * size) as u128, "as src has")
            }
            Collective::Allgatherv { total, .. } => {
                counted(dst, total, "counts", dst_counts)?;
                length(src, total, dst_counts[own] as u128, "this rank's count")
            }
            Collective::Alltoallv { element, .. } => {
                counted(src, Data { element, count: 0 }, "src_counts", src_counts)?;
                counted(dst, Data { element, count: 0 }, "dst_counts", dst_counts)?;
                require(
                    src_counts[own] == dst_counts[own],
                    Self::OwnCounts(src_counts[own], dst_counts[own]),
                )
            }
        }
    }

    /// The first message from this rank to itself that has no matching send or receive.
    #[inline]
    pub fn find_unpaired<'r, 'a: 'r>(
        requests: impl Iterator<Item = &'r Request<'a>> + Clone,
        own: usize,
    ) -> Option<&'r Request<'a>> {
        let own_messages = |direction| {
            requests.clone().filter_map(move |request| {
                let message = request.op.message()?;
                (message.peer == own && message.direction == direction)
                    .then_some((message.data, request))
            })
        };
        let mut receives = own_messages(Direction::Recv);
        let unmatched = own_messages(Direction::Send)
            .find(|(data, _)| receives.next().is_none_or(|(expected, _)| expected != *data));
        unmatched.or_else(|| receives.next()).map(|(_, request)| request)
    }

    #[cold]
    pub fn into_error(self, request: &Request<'_>, comm: &CommContext) -> Error {
        let size = comm.size();
        let reason = match self {
            Self::NoSuchReduction(element, op) => why_not(element, op, comm.place()),
            Self::Borrowed => "the call returns before the message has moved, so it needs a HostBuffer or a slice of one".to_owned(),
            Self::Length { buffer, has, needs, rule } => format!("{buffer} has {has} elements, but needs {needs}, {rule}"),
            Self::NotDivisible(buffer, has) => format!("{buffer} has {has} elements, which {size} ranks cannot share evenly"),
            Self::CountsLength(name, has) => format!("{name} has {has} entries, but needs one for each of the {size} ranks"),
            Self::OwnCounts(sent, received) => format!("this rank sends {sent} elements to itself, but expects {received}"),
            Self::NoSuchRank(role) => format!("the {role} must be below the size, {size}"),
            Self::Unpaired => "a message to this rank itself needs its send and its recv in one group, with the same type and length".to_owned(),
            Self::Elsewhere(what, place) => format!("{what} is on {place}, but the context is on {}", comm.place()),
        };
        let call = match comm.label {
            Label::NONE => request.to_string(),
            label => format!("{label}, in {request}"),
        };
        Error::invalid(format!("context {:?}, {call}: {reason}", comm.key()))
    }
}

fn why_not(element: ElementType, op: ReduceOp, place: Place) -> String {
    let is_bit_op = matches!(op, ReduceOp::BitAnd | ReduceOp::BitOr | ReduceOp::BitXor);
    match element {
        _ if element.has(op.kind()) && !is_bit_op && matches!(place, Place::Xpu(_)) => {
            let remedy =
                if op == ReduceOp::Avg { "use sum and divide" } else { "use another type" };
            format!("the BKCL of one of the context's ranks has no {op} of {element}; {remedy}")
        }
        _ if element.has(op.kind()) => {
            let remedy = if is_bit_op { "use the CPU" } else { "use a wider type" };
            let why = if element.is_float() {
                ", as one of the context's devices is too old"
            } else {
                ""
            };
            format!("{place} has no {op} of {element}{why}; {remedy}")
        }
        ElementType::Bool => "bool reduces only by min, max and the bit ops".to_owned(),
        _ if is_bit_op => format!("{op} is for integers and bool only"),
        _ => "avg is for floating point only; use sum and divide".to_owned(),
    }
}
