//! The collectives of a context.

use super::check::ArgumentError;
use super::{CommContext, calls};
use crate::backend::Operation;
use crate::device::{Buf, BufMut};
use crate::op::Collective;
use crate::types::{ReduceOp, Result};

/// A *block* is one rank's share of a buffer. Blocks lie in rank order. Roots and peers are ranks
/// in the context, and counts are in elements.
impl CommContext {
    /// Replaces `buf` on every rank with the reduction of all ranks' `buf`.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, Place, ReduceOp};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// let mut gradients = vec![0.25f32; 1024];
    /// comm.allreduce(&mut gradients, ReduceOp::Avg)?;
    /// assert_eq!(gradients[0], 0.25);
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn allreduce<B: BufMut + ?Sized>(&self, buf: &mut B, op: ReduceOp) -> Result<()> {
        self.collective(&mut calls::allreduce(buf, op))
    }

    /// Fills `dst` on every rank with the reduction of all ranks' `src`. Both buffers have the same
    /// length.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, Place, ReduceOp};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// let mut ranks = [0u32];
    /// comm.allreduce_into(&[1], &mut ranks, ReduceOp::Sum)?;
    /// assert_eq!(ranks[0] as usize, comm.size());
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn allreduce_into<S, D>(&self, src: &S, dst: &mut D, op: ReduceOp) -> Result<()>
    where
        S: Buf + ?Sized,
        D: BufMut<Element = S::Element> + ?Sized,
    {
        self.collective(&mut calls::allreduce_into(src, dst, op))
    }

    /// Copies `buf` of the rank `root` into `buf` on every other rank.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, Place};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// let mut seed = [if comm.rank() == 0 { 42u64 } else { 0 }];
    /// comm.broadcast(&mut seed, 0)?;
    /// assert_eq!(seed, [42]);
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn broadcast<B: BufMut + ?Sized>(&self, buf: &mut B, root: usize) -> Result<()> {
        self.collective(&mut calls::broadcast(self, buf, root))
    }

    /// Replaces `buf` on `root` with the reduction of all ranks' `buf`. On the other ranks `buf`
    /// does not change.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, Place, ReduceOp};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// let mut highest = [comm.rank() as u32];
    /// comm.reduce(&mut highest, ReduceOp::Max, 0)?;
    /// assert!(comm.rank() != 0 || highest[0] as usize == comm.size() - 1);
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn reduce<B: BufMut + ?Sized>(&self, buf: &mut B, op: ReduceOp, root: usize) -> Result<()> {
        self.collective(&mut calls::reduce(self, buf, op, root))
    }

    /// Fills `dst` on every rank with all ranks' `src`, one block per rank.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, Place};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// let mut batch_sizes = vec![0u32; comm.size()];
    /// comm.allgather(&[32], &mut batch_sizes)?;
    /// assert_eq!(batch_sizes[comm.rank()], 32);
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn allgather<S, D>(&self, src: &S, dst: &mut D) -> Result<()>
    where
        S: Buf + ?Sized,
        D: BufMut<Element = S::Element> + ?Sized,
    {
        self.collective(&mut calls::allgather(src, dst))
    }

    /// As [`allgather`](Self::allgather), where this rank's block of `buf` is its input. The length
    /// is a multiple of the number of ranks. Other ranks may call `allgather` instead.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, Place};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// let mut ranks = vec![0; comm.size()];
    /// ranks[comm.rank()] = comm.rank();
    /// comm.allgather_in_place(&mut ranks)?;
    /// assert!(ranks.into_iter().eq(0..comm.size()));
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn allgather_in_place<B: BufMut + ?Sized>(&self, buf: &mut B) -> Result<()> {
        self.collective(&mut calls::allgather_in_place(self, buf))
    }

    /// As [`allgather`](Self::allgather), where rank `r` has `counts[r]` elements. All ranks pass
    /// the same `counts`.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, Place};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// let counts: Vec<usize> = (1..=comm.size()).collect();
    /// let mut all = vec![0u8; counts.iter().sum()];
    /// comm.allgatherv(&vec![7; comm.rank() + 1], &mut all, &counts)?;
    /// assert!(all.iter().all(|&byte| byte == 7));
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn allgatherv<S, D>(&self, src: &S, dst: &mut D, counts: &[usize]) -> Result<()>
    where
        S: Buf + ?Sized,
        D: BufMut<Element = S::Element> + ?Sized,
    {
        self.collective(&mut calls::allgatherv(src, dst, counts))
    }

    /// Fills `dst` on rank `r` with the reduction of block `r` of all ranks' `src`.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, Place, ReduceOp};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// let (gradients, mut share) = (vec![0.5f32; 256 * comm.size()], [0.0; 256]);
    /// comm.reduce_scatter(&gradients, &mut share, ReduceOp::Avg)?;
    /// assert_eq!(share[0], 0.5);
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn reduce_scatter<S, D>(&self, src: &S, dst: &mut D, op: ReduceOp) -> Result<()>
    where
        S: Buf + ?Sized,
        D: BufMut<Element = S::Element> + ?Sized,
    {
        self.collective(&mut calls::reduce_scatter(src, dst, op))
    }

    /// As [`reduce_scatter`](Self::reduce_scatter), where this rank's block of `buf` takes the
    /// result, and the rest does not change. The length is a multiple of the number of ranks. Other
    /// ranks may call `reduce_scatter` instead.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, Place, ReduceOp};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// let mut gradients = vec![1.0f32; 256 * comm.size()];
    /// comm.reduce_scatter_in_place(&mut gradients, ReduceOp::Sum)?;
    /// assert_eq!(gradients[256 * comm.rank()], comm.size() as f32);
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn reduce_scatter_in_place<B: BufMut + ?Sized>(
        &self,
        buf: &mut B,
        op: ReduceOp,
    ) -> Result<()> {
        self.collective(&mut calls::reduce_scatter_in_place(self, buf, op))
    }

    /// Sends block `r` of `src` to rank `r`, and receives block `r` of `dst` from rank `r`. Both
    /// buffers have the same length, which is a multiple of the number of ranks.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, Place};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// let mut senders = vec![0; comm.size()];
    /// comm.alltoall(&vec![comm.rank() as u32; comm.size()], &mut senders)?;
    /// assert!(senders.into_iter().eq(0..comm.size() as u32));
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn alltoall<S, D>(&self, src: &S, dst: &mut D) -> Result<()>
    where
        S: Buf + ?Sized,
        D: BufMut<Element = S::Element> + ?Sized,
    {
        self.collective(&mut calls::alltoall(self, src, dst))
    }

    /// As [`alltoall`](Self::alltoall), but sends `src_counts[r]` elements to rank `r` and receives
    /// `dst_counts[r]` from it. If only the senders know the counts, use
    /// [`alltoall_vec`](Self::alltoall_vec).
    ///
    /// ```
    /// # use leancomm::{CommContextManager, Place};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// // Rank `r` gets `r + 1` tokens from each.
    /// let sent: Vec<usize> = (1..=comm.size()).collect();
    /// let received = vec![comm.rank() + 1; comm.size()];
    /// let mut tokens = vec![0u32; received.iter().sum()];
    /// comm.alltoallv(&vec![9; sent.iter().sum()], &sent, &mut tokens, &received)?;
    /// assert_eq!(tokens[0], 9);
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn alltoallv<S, D>(
        &self,
        src: &S,
        src_counts: &[usize],
        dst: &mut D,
        dst_counts: &[usize],
    ) -> Result<()>
    where
        S: Buf + ?Sized,
        D: BufMut<Element = S::Element> + ?Sized,
    {
        self.collective(&mut calls::alltoallv(self, (src, src_counts), (dst, dst_counts)))
    }

    /// Fills `dst` on `root` with all ranks' `src`, one block per rank. On the other ranks `dst` is
    /// ignored, and may be empty.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, Place};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// let mut losses = vec![0.0f32; if comm.rank() == 0 { comm.size() } else { 0 }];
    /// comm.gather(&[0.25], &mut losses, 0)?;
    /// assert!(losses.iter().all(|&loss| loss == 0.25));
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn gather<S, D>(&self, src: &S, dst: &mut D, root: usize) -> Result<()>
    where
        S: Buf + ?Sized,
        D: BufMut<Element = S::Element> + ?Sized,
    {
        self.collective(&mut calls::gather(self, src, dst, root))
    }

    /// Fills `dst` on rank `r` with block `r` of `src` on `root`. On ranks other than `root`, `src`
    /// is ignored, and may be empty.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, Place};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// let (jobs, mut own) = (Vec::from_iter(0..comm.size() as u32), [0]);
    /// comm.scatter(&jobs, &mut own, 0)?;
    /// assert_eq!(own[0] as usize, comm.rank());
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn scatter<S, D>(&self, src: &S, dst: &mut D, root: usize) -> Result<()>
    where
        S: Buf + ?Sized,
        D: BufMut<Element = S::Element> + ?Sized,
    {
        self.collective(&mut calls::scatter(self, src, dst, root))
    }

    /// Blocks until every rank has entered the barrier and finished the earlier work on its stream.
    pub fn barrier(&self) -> Result<()> {
        self.collective(&mut Ok(calls::without_buffers(Collective::Barrier)))
    }

    /// The one entry for all collectives, whatever their types. It takes a reference, as moving an
    /// operation about costs more than checking it. Inlined, it keeps only its caller's checks.
    #[inline(always)]
    pub(super) fn collective(&self, operation: &mut Result<Operation<'_>>) -> Result<()> {
        let backend = self.backend()?;
        let error = match operation {
            Ok(operation) => match ArgumentError::find(operation, self) {
                Ok(()) => {
                    operation.request.label = self.label;
                    return backend.issue(operation, self.stream());
                }
                Err(argument_error) => argument_error.into_error(&operation.request, self),
            },
            Err(error) => error.clone(),
        };
        // A refused call still uses up its sequence number. Otherwise, if only this rank refused
        // it, the peers would match it with this rank's next call.
        backend.skip();
        Err(error)
    }
}
