//! The collectives whose lengths only the senders know.

use super::CommContext;
use crate::backend::{HostCall, VecCall, VecTarget};
use crate::op::{Data, VecCollective};
use crate::types::{Element, Error, Result};

/// A broadcast's `Vec`, which keeps its contents until all ranks have room.
struct Resized<'a, T> {
    elements: &'a mut Vec<T>,
    len: usize,
}

impl<T: Element> VecTarget for Resized<'_, T> {
    fn reserve(&mut self, counts: &[usize]) -> bool {
        self.len = counts[0];
        self.elements.try_reserve_exact(self.len.saturating_sub(self.elements.len())).is_ok()
    }

    fn bytes(&mut self) -> &mut [u8] {
        self.elements.resize(self.len, T::zeroed());
        bytemuck::cast_slice_mut(self.elements)
    }
}

/// The blocks from all ranks, one after the other.
struct Blocks<T> {
    elements: Vec<T>,
    counts: Vec<usize>,
    /// If the caller wants them apart: room for each.
    apart: Option<Vec<Vec<T>>>,
}

impl<T: Element> VecTarget for Blocks<T> {
    fn reserve(&mut self, counts: &[usize]) -> bool {
        let Ok(elements) = bytemuck::allocation::try_zeroed_vec(counts.iter().sum()) else {
            return false;
        };
        (self.elements, self.counts) = (elements, counts.to_vec());
        self.apart.iter_mut().all(|blocks| {
            blocks.resize_with(counts.len(), Vec::new);
            blocks
                .iter_mut()
                .zip(counts)
                .all(|(block, &count)| block.try_reserve_exact(count).is_ok())
        })
    }

    fn bytes(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.elements)
    }
}

/// These calls exchange the lengths and then the data, as one collective. So no other thread's call
/// can come in between. They work on host memory and block their caller, on a GPU's context too,
/// where they wait for no GPU work.
///
/// A rank receives up to 16 GiB in a call. Past that, all ranks get `InvalidArgument`, and if any
/// rank cannot allocate its result, all get `Io`. The context stays usable after both.
impl CommContext {
    /// Replaces `data` on every other rank with `data` of the rank `root`, whatever its length.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, Place};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// let mut request = if comm.rank() == 0 { b"a prompt".to_vec() } else { Vec::new() };
    /// comm.broadcast_vec(&mut request, 0)?;
    /// assert_eq!(request, b"a prompt");
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn broadcast_vec<T: Element>(&self, data: &mut Vec<T>, root: usize) -> Result<()> {
        self.run_vec(VecCall {
            collective: VecCollective::Broadcast { root },
            data: Data {
                element: T::LEANCOMM_TYPE,
                count: if root == self.rank() { data.len() } else { 0 },
            },
            source: &[],
            counts: &[],
            target: &mut Resized { elements: data, len: 0 },
            label: self.label,
        })
    }

    /// Returns all ranks' `src`, in rank order. Their lengths may differ.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, Place};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// let all = comm.allgather_vec(&vec![7u32; comm.rank()])?;
    /// assert!(all.iter().map(Vec::len).eq(0..comm.size()));
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn allgather_vec<T: Element>(&self, src: &[T]) -> Result<Vec<Vec<T>>> {
        let Blocks { elements, counts, apart } =
            self.collect_blocks(VecCollective::Allgather, src, &[], Some(Vec::new()))?;
        let (mut blocks, mut rest) = (apart.unwrap_or_default(), &elements[..]);
        for (block, count) in blocks.iter_mut().zip(counts) {
            block.extend_from_slice(rest.split_off(..count).unwrap_or_default());
        }
        Ok(blocks)
    }

    /// Sends the next `counts[r]` elements of `src` to each rank `r`. Returns what has come from all
    /// ranks, in rank order, and how many elements from each.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, Place};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// // Rank `r` gets `r + 1` tokens from each.
    /// let sent: Vec<usize> = (1..=comm.size()).collect();
    /// let (tokens, received) = comm.alltoall_vec(&vec![9u32; sent.iter().sum()], &sent)?;
    /// assert_eq!((tokens[0], received[0]), (9, comm.rank() + 1));
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn alltoall_vec<T: Element>(
        &self,
        src: &[T],
        counts: &[usize],
    ) -> Result<(Vec<T>, Vec<usize>)> {
        let blocks = self.collect_blocks(VecCollective::Alltoall, src, counts, None)?;
        Ok((blocks.elements, blocks.counts))
    }

    fn collect_blocks<T: Element>(
        &self,
        collective: VecCollective,
        src: &[T],
        counts: &[usize],
        apart: Option<Vec<Vec<T>>>,
    ) -> Result<Blocks<T>> {
        let mut blocks = Blocks { elements: Vec::new(), counts: Vec::new(), apart };
        let (data, source) =
            (Data { element: T::LEANCOMM_TYPE, count: src.len() }, bytemuck::cast_slice(src));
        self.run_vec(VecCall {
            collective,
            data,
            source,
            counts,
            target: &mut blocks,
            label: self.label,
        })?;
        Ok(blocks)
    }

    fn run_vec(&self, mut call: VecCall<'_>) -> Result<()> {
        let (backend, size, stream) = (self.backend()?, self.size(), self.stream());
        let sum = call.counts.iter().map(|&count| count as u128).sum::<u128>();
        let reason = match call.collective {
            _ if stream.place() != self.place() => {
                format!(
                    "the stream is on {}, but the context is on {}",
                    stream.place(),
                    self.place()
                )
            }
            VecCollective::Broadcast { root } if root >= size => {
                format!("the root must be below the size, {size}")
            }
            VecCollective::Alltoall if call.counts.len() != size => {
                format!(
                    "counts has {} entries, but needs one for each of the {size} ranks",
                    call.counts.len()
                )
            }
            VecCollective::Alltoall if sum != call.data.count as u128 => {
                format!(
                    "src has {} elements, but needs {sum}, the sum of its counts",
                    call.data.count
                )
            }
            _ => return backend.run_host_call(&mut call, stream),
        };
        backend.skip();
        Err(Error::invalid(format!("context {:?}, {}: {reason}", self.key(), call.signature())))
    }
}
