//! The operations that change a tensor.

use candle_core::{Result, Tensor};
use leancomm::{BufMut, CommContext, Group, ReduceOp};

use crate::error::{invalid, skip, wrap};
use crate::shapes::{self, Header};
use crate::storage::{self, Change};

#[derive(Clone, Copy)]
enum Call {
    Allreduce(ReduceOp),
    Broadcast(usize),
    Reduce(ReduceOp, usize),
    Recv(usize),
}

impl Change for (&CommContext, Call) {
    fn run<B: BufMut + ?Sized>(self, buf: &mut B) -> Result<()> {
        let (comm, call) = self;
        let outcome = match call {
            Call::Allreduce(op) => comm.allreduce(buf, op),
            Call::Broadcast(root) => comm.broadcast(buf, root),
            Call::Reduce(op, root) => comm.reduce(buf, op, root),
            Call::Recv(peer) => comm.recv(buf, peer),
        };
        outcome.map_err(wrap)
    }
}

/// Whether two of its elements may be one in memory, as after `broadcast_as`.
fn overlaps_itself(tensor: &Tensor) -> bool {
    let mut axes: Vec<_> =
        tensor.stride().iter().zip(tensor.dims()).filter(|(_, len)| **len > 1).collect();
    axes.sort_unstable();
    axes.into_iter()
        .try_fold(1, |extent, (&stride, len)| {
            (stride >= extent).then(|| extent + stride * (len - 1))
        })
        .is_none()
}

fn run(comm: &CommContext, tensor: &Tensor, call: Call) -> Result<()> {
    let is_only_read = match call {
        Call::Broadcast(root) => root == comm.rank(),
        Call::Reduce(_, root) => root != comm.rank(),
        _ => false,
    };
    let needs_writing_back = !tensor.is_contiguous() && tensor.elem_count() > 0 && !is_only_read;
    let prepared = storage::check(comm, tensor).and_then(|()| {
        if matches!(call, Call::Allreduce(_) | Call::Reduce(..)) {
            storage::check_reducible(tensor)?;
        }
        if needs_writing_back && overlaps_itself(tensor) {
            return Err(invalid(
                "a view whose elements overlap cannot be written; make it contiguous first"
                    .to_owned(),
            ));
        }
        storage::contiguous(&tensor.detach())
    });
    let dense =
        prepared.inspect_err(|_| _ = (!matches!(call, Call::Recv(_))).then(|| skip(comm)))?;
    storage::change(&dense, (comm, call))?;
    if needs_writing_back { storage::write_through(tensor, &dense) } else { Ok(()) }
}

fn collective(name: &str, comm: &CommContext, tensor: &Tensor, call: Call) -> Result<()> {
    run(&shapes::handle(comm, || format!("{name} of {}", Header::of(tensor))), tensor, call)
}

/// Replaces `tensor` with the reduction of all ranks'.
///
/// As with every call in place, a contiguous tensor is not copied, all its clones and views see the
/// change, and gradients know nothing of it. After a failure of the context its contents are unspecified.
pub fn allreduce_in_place(comm: &CommContext, tensor: &Tensor, op: ReduceOp) -> Result<()> {
    collective("allreduce_in_place", comm, tensor, Call::Allreduce(op))
}

/// Replaces `tensor`, [in place](allreduce_in_place), with that of `root`.
pub fn broadcast_in_place(comm: &CommContext, tensor: &Tensor, root: usize) -> Result<()> {
    collective("broadcast_in_place", comm, tensor, Call::Broadcast(root))
}

/// On `root`, replaces `tensor` [in place](allreduce_in_place) with the reduction of all ranks'.
pub fn reduce_in_place(
    comm: &CommContext,
    tensor: &Tensor,
    op: ReduceOp,
    root: usize,
) -> Result<()> {
    collective("reduce_in_place", comm, tensor, Call::Reduce(op, root))
}

pub(crate) fn recv(comm: &CommContext, tensor: &Tensor, peer: usize) -> Result<()> {
    run(comm, tensor, Call::Recv(peer))
}

/// candle lends memory only within a callback, so each tensor is added within the last one's.
struct Averaging<'a> {
    group: Group<'a>,
    rest: &'a [Tensor],
}

impl Change for Averaging<'_> {
    fn run<B: BufMut + ?Sized>(self, buf: &mut B) -> Result<()> {
        average_together(self.group.allreduce(buf, ReduceOp::Avg), self.rest)
    }
}

/// For a few hundred contiguous tensors, of which no two share their storage.
pub(crate) fn average_together<'a>(group: Group<'a>, tensors: &'a [Tensor]) -> Result<()> {
    match tensors {
        [] => group.launch().map_err(wrap),
        [first, rest @ ..] => storage::change(first, Averaging { group, rest }),
    }
}
