//! What an operation comes to in a collective library's terms.

use smallvec::SmallVec;

use crate::vendor::{Function, Step};
use crate::vocabulary::{Blocks, Data, Request, Signature};

/// Whether NCCL carries the collective out by sends and receipts, which it matches in one order
/// with the program's own.
pub(super) fn uses_messages(signature: &Signature) -> bool {
    matches!(
        signature,
        Signature::Alltoall { .. }
            | Signature::Alltoallv { .. }
            | Signature::Gather { .. }
            | Signature::Scatter { .. }
    )
}

/// The work of some operations on one rank. What stays on the rank is a plain copy, so a context of
/// one needs no NCCL. Nothing in it is empty.
pub(super) struct Steps {
    own: usize,
    size: usize,
    pub calls: SmallVec<[Step; 2]>,
    /// From where, to where, and how many bytes.
    pub copies: SmallVec<[(u64, u64, usize); 1]>,
    /// This rank's messages to itself, by direction.
    to_itself: [Vec<(u64, Data)>; 2],
}

impl Steps {
    /// Each operation comes with the addresses of its source and its target.
    #[inline]
    pub fn of<'a>(
        own: usize,
        size: usize,
        operations: impl Iterator<Item = (&'a Request<'a>, u64, u64)>,
    ) -> Self {
        let mut steps = Self {
            own,
            size,
            calls: SmallVec::new(),
            copies: SmallVec::new(),
            to_itself: Default::default(),
        };
        operations.for_each(|(request, from, to)| steps.add(request, from, to));
        let [sent, received] = std::mem::take(&mut steps.to_itself);
        sent.into_iter()
            .zip(received)
            .for_each(|((from, data), (to, _))| steps.copy(from, to, data));
        steps
    }

    #[inline]
    fn add(&mut self, request: &Request<'_>, from: u64, to: u64) {
        let (own, everyone) = (self.own, 0..self.size);
        let only = |root: usize| if root == own { 0..self.size } else { 0..0 };
        match request.signature {
            Signature::Allreduce { data, op } => {
                self.collective(Function::AllReduce(op), from, to, data)
            }
            Signature::Broadcast { data, root } => {
                self.collective(Function::Broadcast { root }, from, to, data)
            }
            Signature::Reduce { data, op, root } => {
                self.collective(Function::Reduce(op, root), from, to, data)
            }
            Signature::Allgather { block } => self.collective(Function::AllGather, from, to, block),
            Signature::ReduceScatter { block, op } => {
                self.collective(Function::ReduceScatter(op), from, to, block)
            }
            Signature::Allgatherv { total, .. } => {
                let blocks = Blocks::of(request.counts[1], total.element.bytes());
                for root in everyone {
                    let (to, data) = (
                        to + blocks.at(root).start as u64,
                        Data { count: request.counts[1][root], ..total },
                    );
                    self.collective(
                        Function::Broadcast { root },
                        if root == own { from } else { to },
                        to,
                        data,
                    );
                }
            }
            Signature::Alltoall { block } => {
                let at = |start: u64| {
                    move |member: usize| (member, start + (member * block.bytes()) as u64, block)
                };
                self.pairwise(everyone.clone().map(at(from)), everyone.map(at(to)));
            }
            Signature::Alltoallv { element, .. } => {
                let [sent, received] =
                    [(from, request.counts[0]), (to, request.counts[1])].map(|(start, counts)| {
                        let blocks = Blocks::of(counts, element.bytes());
                        counts.iter().enumerate().map(move |(member, &count)| {
                            (
                                member,
                                start + blocks.at(member).start as u64,
                                Data { element, count },
                            )
                        })
                    });
                self.pairwise(sent, received);
            }
            Signature::Gather { block, root } => {
                let received =
                    only(root).map(|member| (member, to + (member * block.bytes()) as u64, block));
                self.pairwise([(root, from, block)].into_iter(), received);
            }
            Signature::Scatter { block, root } => {
                let sent = only(root)
                    .map(|member| (member, from + (member * block.bytes()) as u64, block));
                self.pairwise(sent, [(root, to, block)].into_iter());
            }
            Signature::Send { data, peer } => {
                self.pairwise([(peer, from, data)].into_iter(), std::iter::empty())
            }
            Signature::Recv { data, peer } => {
                self.pairwise(std::iter::empty(), [(peer, to, data)].into_iter())
            }
            _ => {}
        }
    }

    #[inline]
    fn collective(&mut self, function: Function, from: u64, to: u64, data: Data) {
        if self.size == 1 {
            self.copy(from, to, data);
        } else if data.count > 0 {
            self.calls.push(Step { function, from, to, data });
        }
    }

    /// Each block with its peer and its address.
    fn pairwise(
        &mut self,
        sent: impl Iterator<Item = (usize, u64, Data)>,
        received: impl Iterator<Item = (usize, u64, Data)>,
    ) {
        for (way, (peer, address, data)) in
            sent.map(|block| (0, block)).chain(received.map(|block| (1, block)))
        {
            if peer == self.own {
                self.to_itself[way].push((address, data));
            } else {
                self.collective(
                    [Function::Send { peer }, Function::Recv { peer }][way],
                    address,
                    address,
                    data,
                );
            }
        }
    }

    fn copy(&mut self, from: u64, to: u64, data: Data) {
        self.copies.extend((from != to && data.count > 0).then_some((from, to, data.bytes())));
    }
}
