//! Several operations that are issued as one.

use std::fmt;

use super::check::ArgumentError;
use super::{CommContext, calls};
use crate::backend::{GroupOperations, Operation};
use crate::device::{Buf, BufMut};
use crate::types::{Error, ReduceOp, Result};

/// Operations that are issued together by [`launch`](Self::launch). Nothing starts before then.
///
/// A group's collectives run first. All ranks must list the same collectives in the same order. On
/// the CPU the ranks agree on the list before any buffer changes, and allreduces of the same type
/// and op are fused, with bitwise the same results as separate calls. On a GPU the kernels may run
/// before the lists are compared.
///
/// The group's sends and receives then all progress at once, so no order among them can deadlock.
/// Each rank lists its own. On the CPU a peer may match them with plain calls in any order. On a
/// GPU, NCCL needs the peer to put all its messages with this rank in one group too, and not to
/// wait first for another of this group's peers, unless the context is
/// [`concurrent`](crate::ContextOptions::concurrent) and has `isend`.
///
/// ```
/// # use leancomm::{CommContextManager, Place, ReduceOp};
/// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
/// let (next, previous) = ((comm.rank() + 1) % comm.size(), (comm.rank() + comm.size() - 1) % comm.size());
/// let mut received = [0u32];
/// comm.group().send(&[7u32], next).recv(&mut received, previous).launch()?;
/// assert_eq!(received, [7]);
///
/// let mut gradients = vec![vec![1.0f32; 256]; 200];
/// let mut group = comm.group();
/// for gradient in &mut gradients {
///     group = group.allreduce(gradient, ReduceOp::Avg);
/// }
/// group.launch()?;
/// # Ok::<(), leancomm::Error>(())
/// ```
#[must_use = "a group does nothing until it is launched"]
pub struct Group<'a> {
    comm: &'a CommContext,
    /// Boxed, because each call moves the group.
    state: Box<GroupState<'a>>,
}

#[derive(Default)]
struct GroupState<'a> {
    operations: GroupOperations<'a>,
    has_collective: bool,
    /// The first error found while adding operations.
    refusal: Option<Error>,
}

impl<'a> Group<'a> {
    #[inline]
    pub(super) fn new(comm: &'a CommContext) -> Self {
        Self { comm, state: Box::default() }
    }

    /// Adds an [`allreduce`](CommContext::allreduce).
    #[inline]
    pub fn allreduce<B: BufMut + ?Sized>(mut self, buf: &'a mut B, op: ReduceOp) -> Self {
        self.add(true, calls::allreduce(buf, op));
        self
    }

    /// Adds an [`allreduce_into`](CommContext::allreduce_into).
    #[inline]
    pub fn allreduce_into<S, D>(mut self, src: &'a S, dst: &'a mut D, op: ReduceOp) -> Self
    where
        S: Buf + ?Sized,
        D: BufMut<Element = S::Element> + ?Sized,
    {
        self.add(true, calls::allreduce_into(src, dst, op));
        self
    }

    /// Adds a [`broadcast`](CommContext::broadcast).
    #[inline]
    pub fn broadcast<B: BufMut + ?Sized>(mut self, buf: &'a mut B, root: usize) -> Self {
        self.add(true, calls::broadcast(self.comm, buf, root));
        self
    }

    /// Adds a [`reduce`](CommContext::reduce).
    #[inline]
    pub fn reduce<B: BufMut + ?Sized>(mut self, buf: &'a mut B, op: ReduceOp, root: usize) -> Self {
        self.add(true, calls::reduce(self.comm, buf, op, root));
        self
    }

    /// Adds an [`allgather`](CommContext::allgather).
    #[inline]
    pub fn allgather<S, D>(mut self, src: &'a S, dst: &'a mut D) -> Self
    where
        S: Buf + ?Sized,
        D: BufMut<Element = S::Element> + ?Sized,
    {
        self.add(true, calls::allgather(src, dst));
        self
    }

    /// Adds an [`allgather_in_place`](CommContext::allgather_in_place).
    #[inline]
    pub fn allgather_in_place<B: BufMut + ?Sized>(mut self, buf: &'a mut B) -> Self {
        self.add(true, calls::allgather_in_place(self.comm, buf));
        self
    }

    /// Adds an [`allgatherv`](CommContext::allgatherv).
    #[inline]
    pub fn allgatherv<S, D>(mut self, src: &'a S, dst: &'a mut D, counts: &'a [usize]) -> Self
    where
        S: Buf + ?Sized,
        D: BufMut<Element = S::Element> + ?Sized,
    {
        self.add(true, calls::allgatherv(src, dst, counts));
        self
    }

    /// Adds a [`reduce_scatter`](CommContext::reduce_scatter).
    #[inline]
    pub fn reduce_scatter<S, D>(mut self, src: &'a S, dst: &'a mut D, op: ReduceOp) -> Self
    where
        S: Buf + ?Sized,
        D: BufMut<Element = S::Element> + ?Sized,
    {
        self.add(true, calls::reduce_scatter(src, dst, op));
        self
    }

    /// Adds a [`reduce_scatter_in_place`](CommContext::reduce_scatter_in_place).
    #[inline]
    pub fn reduce_scatter_in_place<B: BufMut + ?Sized>(
        mut self,
        buf: &'a mut B,
        op: ReduceOp,
    ) -> Self {
        self.add(true, calls::reduce_scatter_in_place(self.comm, buf, op));
        self
    }

    /// Adds an [`alltoall`](CommContext::alltoall).
    #[inline]
    pub fn alltoall<S, D>(mut self, src: &'a S, dst: &'a mut D) -> Self
    where
        S: Buf + ?Sized,
        D: BufMut<Element = S::Element> + ?Sized,
    {
        self.add(true, calls::alltoall(self.comm, src, dst));
        self
    }

    /// Adds an [`alltoallv`](CommContext::alltoallv).
    #[inline]
    pub fn alltoallv<S, D>(
        mut self,
        src: &'a S,
        src_counts: &'a [usize],
        dst: &'a mut D,
        dst_counts: &'a [usize],
    ) -> Self
    where
        S: Buf + ?Sized,
        D: BufMut<Element = S::Element> + ?Sized,
    {
        self.add(true, calls::alltoallv(self.comm, (src, src_counts), (dst, dst_counts)));
        self
    }

    /// Adds a [`gather`](CommContext::gather).
    #[inline]
    pub fn gather<S, D>(mut self, src: &'a S, dst: &'a mut D, root: usize) -> Self
    where
        S: Buf + ?Sized,
        D: BufMut<Element = S::Element> + ?Sized,
    {
        self.add(true, calls::gather(self.comm, src, dst, root));
        self
    }

    /// Adds a [`scatter`](CommContext::scatter).
    #[inline]
    pub fn scatter<S, D>(mut self, src: &'a S, dst: &'a mut D, root: usize) -> Self
    where
        S: Buf + ?Sized,
        D: BufMut<Element = S::Element> + ?Sized,
    {
        self.add(true, calls::scatter(self.comm, src, dst, root));
        self
    }

    /// Adds a [`send`](CommContext::send).
    #[inline]
    pub fn send<S: Buf + ?Sized>(mut self, src: &'a S, peer: usize) -> Self {
        self.add(false, calls::send(src, peer));
        self
    }

    /// Adds a [`recv`](CommContext::recv).
    #[inline]
    pub fn recv<B: BufMut + ?Sized>(mut self, buf: &'a mut B, peer: usize) -> Self {
        self.add(false, calls::recv(buf, peer));
        self
    }

    /// Issues the operations together on the handle's stream. As with a plain call, it blocks if
    /// any buffer is borrowed host memory, and is queued otherwise.
    ///
    /// If any operation is refused, none runs.
    pub fn launch(mut self) -> Result<()> {
        let (comm, backend) = (self.comm, self.comm.backend()?);
        let GroupState { operations, has_collective, refusal } = &mut *self.state;
        let requests = operations
            .entries
            .iter()
            .take_while(|_| operations.has_message)
            .map(|(request, _)| request);
        let unpaired = || {
            ArgumentError::find_unpaired(requests, comm.rank())
                .map(|request| ArgumentError::Unpaired.into_error(request, comm))
        };
        if let Some(error) = refusal.take().or_else(unpaired) {
            if *has_collective {
                backend.skip();
            }
            return Err(error);
        }
        if operations.entries.is_empty() {
            Ok(())
        } else {
            operations.joint.label = comm.label;
            backend.issue_group(operations, comm.stream())
        }
    }

    fn add(&mut self, is_collective: bool, operation: Result<Operation<'a>>) {
        let GroupState { operations, has_collective, refusal } = &mut *self.state;
        *if is_collective { has_collective } else { &mut operations.has_message } = true;
        let error = match operation {
            Ok(mut operation) => {
                if is_collective {
                    operation.request.label = self.comm.label;
                }
                let checked = ArgumentError::find(&operation, self.comm);
                operations.push(operation);
                let Err(argument_error) = checked else { return };
                argument_error
                    .into_error(&operations.entries[operations.entries.len() - 1].0, self.comm)
            }
            Err(error) => error,
        };
        refusal.get_or_insert(error);
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("key", &self.comm.key())
            .field("operations", &self.state.operations.entries.len())
            .finish_non_exhaustive()
    }
}

impl CommContext {
    /// Starts an empty group of operations on this handle's stream.
    #[inline]
    pub fn group(&self) -> Group<'_> {
        Group::new(self)
    }
}
