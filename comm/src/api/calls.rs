//! Turning a call's arguments into an operation. A context issues it at once, and a group later.

use super::CommContext;
use crate::backend::Operation;
use crate::device::{Buf, BufMut, Operands, Source, Target};
use crate::op::{Collective, Data, Direction, Message, Op, Request, weight};
use crate::types::{ElementType, Error, Place, ReduceOp, Result, digest};

#[inline(always)]
fn data_in(element: ElementType, bytes: usize) -> Data {
    Data { element, count: bytes / element.bytes() }
}

/// One rank's share of `bytes`. A division that could panic would make the compiler copy the
/// buffers' descriptions, which is a twentieth of a small call's time.
#[inline(always)]
fn block_in(element: ElementType, bytes: usize, comm: &CommContext) -> Data {
    data_in(element, bytes / comm.size().max(1))
}

/// The type of two buffers, which can differ only if one is `Typed`.
#[inline(always)]
fn type_of(src: &(impl Buf + ?Sized), dst: &(impl Buf + ?Sized)) -> Result<ElementType> {
    match (src.leancomm_type(), dst.leancomm_type()) {
        (from, to) if from == to => Ok(from),
        (from, to) => Err(different_types(from, to)),
    }
}

#[cold]
fn different_types(from: ElementType, to: ElementType) -> Error {
    Error::invalid(format!("src has elements of {from}, but dst has elements of {to}"))
}

#[inline(always)]
fn in_place<'a>(collective: Collective, target: Target<'a>, reads_target: bool) -> Operation<'a> {
    Operation {
        request: Request::of(Op::Collective(collective)),
        operands: Operands { source: None, target: Some(target), reads_target },
    }
}

#[inline(always)]
fn between<'a>(
    collective: Collective,
    source: Option<Source<'a>>,
    target: Option<Target<'a>>,
) -> Operation<'a> {
    Operation {
        request: Request::of(Op::Collective(collective)),
        operands: Operands { source, target, reads_target: false },
    }
}

/// An operation without buffers, which blocks its caller.
pub(super) fn without_buffers(collective: Collective) -> Operation<'static> {
    in_place(collective, Target::Borrowed(&mut []), false)
}

#[inline(always)]
pub(super) fn allreduce<B: BufMut + ?Sized>(buf: &mut B, op: ReduceOp) -> Result<Operation<'_>> {
    let element = buf.leancomm_type();
    let target = buf.as_target()?;
    Ok(in_place(Collective::Allreduce { data: data_in(element, target.bytes()), op }, target, true))
}

#[inline(always)]
pub(super) fn allreduce_into<'a, S: Buf + ?Sized>(
    src: &'a S,
    dst: &'a mut (impl BufMut + ?Sized),
    op: ReduceOp,
) -> Result<Operation<'a>> {
    let element = type_of(src, dst)?;
    let source = src.as_source()?;
    Ok(between(
        Collective::Allreduce { data: data_in(element, source.bytes()), op },
        Some(source),
        Some(dst.as_target()?),
    ))
}

#[inline(always)]
pub(super) fn broadcast<'a, B: BufMut + ?Sized>(
    comm: &CommContext,
    buf: &'a mut B,
    root: usize,
) -> Result<Operation<'a>> {
    let element = buf.leancomm_type();
    let target = buf.as_target()?;
    Ok(in_place(
        Collective::Broadcast { data: data_in(element, target.bytes()), root },
        target,
        root == comm.rank(),
    ))
}

#[inline(always)]
pub(super) fn reduce<'a, B: BufMut + ?Sized>(
    comm: &CommContext,
    buf: &'a mut B,
    op: ReduceOp,
    root: usize,
) -> Result<Operation<'a>> {
    let element = buf.leancomm_type();
    let collective = |bytes| Collective::Reduce { data: data_in(element, bytes), op, root };
    if root == comm.rank() {
        return buf.as_target().map(|target| in_place(collective(target.bytes()), target, true));
    }
    let buf: &B = buf;
    buf.as_source().map(|source| between(collective(source.bytes()), Some(source), None))
}

#[inline(always)]
pub(super) fn allgather<'a, S: Buf + ?Sized>(
    src: &'a S,
    dst: &'a mut (impl BufMut + ?Sized),
) -> Result<Operation<'a>> {
    let element = type_of(src, dst)?;
    let source = src.as_source()?;
    Ok(between(
        Collective::Allgather { block: data_in(element, source.bytes()) },
        Some(source),
        Some(dst.as_target()?),
    ))
}

#[inline(always)]
pub(super) fn allgather_in_place<'a, B: BufMut + ?Sized>(
    comm: &CommContext,
    buf: &'a mut B,
) -> Result<Operation<'a>> {
    let (element, target) = (buf.leancomm_type(), buf.as_target()?);
    Ok(in_place(
        Collective::Allgather { block: block_in(element, target.bytes(), comm) },
        target,
        true,
    ))
}

#[inline(always)]
pub(super) fn allgatherv<'a, S: Buf + ?Sized>(
    src: &'a S,
    dst: &'a mut (impl BufMut + ?Sized),
    counts: &'a [usize],
) -> Result<Operation<'a>> {
    let element = type_of(src, dst)?;
    let (source, target) = (src.as_source()?, dst.as_target()?);
    let collective = Collective::Allgatherv {
        total: data_in(element, target.bytes()),
        counts: digest(counts.iter().map(|&count| count as u64)),
    };
    let mut operation = between(collective, Some(source), Some(target));
    operation.request.counts[1] = counts;
    Ok(operation)
}

#[inline(always)]
pub(super) fn reduce_scatter<'a, S: Buf + ?Sized>(
    src: &'a S,
    dst: &'a mut (impl BufMut + ?Sized),
    op: ReduceOp,
) -> Result<Operation<'a>> {
    let element = type_of(src, dst)?;
    let (source, target) = (src.as_source()?, dst.as_target()?);
    Ok(between(
        Collective::ReduceScatter { block: data_in(element, target.bytes()), op },
        Some(source),
        Some(target),
    ))
}

#[inline(always)]
pub(super) fn reduce_scatter_in_place<'a, B: BufMut + ?Sized>(
    comm: &CommContext,
    buf: &'a mut B,
    op: ReduceOp,
) -> Result<Operation<'a>> {
    let (element, target) = (buf.leancomm_type(), buf.as_target()?);
    Ok(in_place(
        Collective::ReduceScatter { block: block_in(element, target.bytes(), comm), op },
        target,
        true,
    ))
}

#[inline(always)]
pub(super) fn alltoall<'a, S: Buf + ?Sized>(
    comm: &CommContext,
    src: &'a S,
    dst: &'a mut (impl BufMut + ?Sized),
) -> Result<Operation<'a>> {
    let element = type_of(src, dst)?;
    let source = src.as_source()?;
    Ok(between(
        Collective::Alltoall { block: block_in(element, source.bytes(), comm) },
        Some(source),
        Some(dst.as_target()?),
    ))
}

#[inline(always)]
pub(super) fn alltoallv<'a, S: Buf + ?Sized>(
    comm: &CommContext,
    (src, src_counts): (&'a S, &'a [usize]),
    (dst, dst_counts): (&'a mut (impl BufMut + ?Sized), &'a [usize]),
) -> Result<Operation<'a>> {
    let element = type_of(src, dst)?;
    let own = comm.rank();
    let balance =
        src_counts.iter().zip(dst_counts).enumerate().filter(|&(peer, _)| peer != own).fold(
            0u64,
            |sum, (peer, (&sent, &received))| {
                sum.wrapping_add(weight(own, peer, sent)).wrapping_sub(weight(peer, own, received))
            },
        );
    let collective = Collective::Alltoallv { element, balance };
    let mut operation = between(collective, Some(src.as_source()?), Some(dst.as_target()?));
    operation.request.counts = [src_counts, dst_counts];
    Ok(operation)
}

// An ignored buffer has only one effect: if it is borrowed host memory, the call blocks.

#[inline(always)]
pub(super) fn gather<'a, S: Buf + ?Sized>(
    comm: &CommContext,
    src: &'a S,
    dst: &'a mut (impl BufMut + ?Sized),
    root: usize,
) -> Result<Operation<'a>> {
    let element = if root == comm.rank() { type_of(src, dst)? } else { src.leancomm_type() };
    let source = src.as_source()?;
    let target = match dst.as_target()? {
        target if root == comm.rank() => Some(target),
        Target::Borrowed(_) if comm.place() == Place::Cpu => Some(Target::Borrowed(&mut [])),
        _ => None,
    };
    Ok(between(
        Collective::Gather { block: data_in(element, source.bytes()), root },
        Some(source),
        target,
    ))
}

#[inline(always)]
pub(super) fn scatter<'a, S: Buf + ?Sized>(
    comm: &CommContext,
    src: &'a S,
    dst: &'a mut (impl BufMut + ?Sized),
    root: usize,
) -> Result<Operation<'a>> {
    let element = if root == comm.rank() { type_of(src, dst)? } else { dst.leancomm_type() };
    let source = match src.as_source()? {
        source if root == comm.rank() => Some(source),
        Source::Borrowed(_) if comm.place() == Place::Cpu => Some(Source::Borrowed(&[])),
        _ => None,
    };
    let target = dst.as_target()?;
    Ok(between(
        Collective::Scatter { block: data_in(element, target.bytes()), root },
        source,
        Some(target),
    ))
}

#[inline(always)]
fn message<'a>(
    message: Message,
    source: Option<Source<'a>>,
    target: Option<Target<'a>>,
) -> Operation<'a> {
    Operation {
        request: Request::of(Op::Message(message)),
        operands: Operands { source, target, reads_target: false },
    }
}

#[inline(always)]
pub(super) fn send<S: Buf + ?Sized>(src: &S, peer: usize) -> Result<Operation<'_>> {
    let element = src.leancomm_type();
    let source = src.as_source()?;
    let data = data_in(element, source.bytes());
    Ok(message(Message::plain(Direction::Send, data, peer), Some(source), None))
}

#[inline(always)]
pub(super) fn recv<B: BufMut + ?Sized>(buf: &mut B, peer: usize) -> Result<Operation<'_>> {
    let element = buf.leancomm_type();
    let target = buf.as_target()?;
    let data = data_in(element, target.bytes());
    Ok(message(Message::plain(Direction::Recv, data, peer), None, Some(target)))
}
