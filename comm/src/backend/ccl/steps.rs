//! Translates operations into calls of a collective library.

use smallvec::SmallVec;

use crate::op::{Blocks, Collective, Data, Direction, Message, Op, Pairwise, Request};
use crate::vendor::{Function, Step};

/// Whether NCCL carries the collective out by sends and receives, which it matches in one order
/// with the program's own.
pub(super) fn uses_messages(collective: &Collective) -> bool {
    use Collective::*;
    match collective {
        Alltoall { .. } | Alltoallv { .. } | Gather { .. } | Scatter { .. } => true,
        Barrier
        | Split { .. }
        | Allreduce { .. }
        | Broadcast { .. }
        | Reduce { .. }
        | Allgather { .. }
        | Allgatherv { .. }
        | ReduceScatter { .. } => false,
    }
}

/// The work of some operations on one rank. Data that stays on the rank is a plain copy, so a
/// single-rank context needs no NCCL. No step is empty.
pub(super) struct Steps {
    own: usize,
    size: usize,
    pub calls: SmallVec<[Step; 2]>,
    /// From where, to where, and how many bytes.
    pub copies: SmallVec<[(u64, u64, usize); 1]>,
    /// This rank's messages to itself, by direction.
    to_itself: [SmallVec<[(u64, Data); 1]>; 2],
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

    /// Gives all messages this peer.
    pub fn readdress(&mut self, only_peer: usize) {
        for step in &mut self.calls {
            if let Function::Send { peer } | Function::Recv { peer } = &mut step.function {
                *peer = only_peer;
            }
        }
    }

    #[inline]
    fn add(&mut self, request: &Request<'_>, from: u64, to: u64) {
        let own = self.own;
        let collective = match request.op {
            Op::Collective(collective) => collective,
            Op::Message(Message { direction, data, peer, .. }) => {
                return self.message(direction, peer, [from, to][direction as usize], data);
            }
        };
        // In place, the smaller of the two buffers is this rank's block of the larger.
        let own_block = |block: Data| if from == to { (own * block.bytes()) as u64 } else { 0 };
        match collective {
            Collective::Barrier | Collective::Split { .. } => {}
            Collective::Allreduce { data, op } => {
                self.collective(Function::AllReduce(op), from, to, data)
            }
            Collective::Broadcast { data, root } => {
                self.collective(Function::Broadcast { root }, from, to, data)
            }
            Collective::Reduce { data, op, root } => {
                self.collective(Function::Reduce(op, root), from, to, data)
            }
            Collective::Allgather { block } => {
                self.collective(Function::AllGather, from + own_block(block), to, block)
            }
            Collective::ReduceScatter { block, op } => {
                self.collective(Function::ReduceScatter(op), from, to + own_block(block), block)
            }
            Collective::Allgatherv { total, .. } => {
                let blocks = Blocks::of(request.counts[1], total.element.bytes());
                for root in 0..self.size {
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
            Collective::Alltoall { block } => self.pairwise(Pairwise::alltoall(block), from, to),
            Collective::Alltoallv { element, .. } => {
                self.pairwise(Pairwise::alltoallv(element, request.counts), from, to)
            }
            Collective::Gather { block, root } => {
                self.pairwise(Pairwise::gather(block, root, own), from, to)
            }
            Collective::Scatter { block, root } => {
                self.pairwise(Pairwise::scatter(block, root, own), from, to)
            }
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

    fn pairwise(&mut self, Pairwise { element, sent, received }: Pairwise<'_>, from: u64, to: u64) {
        for (direction, blocks, start) in
            [(Direction::Send, sent, from), (Direction::Recv, received, to)]
        {
            for (peer, block) in (0..self.size).map(|peer| (peer, blocks.at(peer))) {
                let data = Data { element, count: block.len() / element.bytes() };
                self.message(direction, peer, start + block.start as u64, data);
            }
        }
    }

    fn message(&mut self, direction: Direction, peer: usize, address: u64, data: Data) {
        match direction {
            _ if peer == self.own => self.to_itself[direction as usize].push((address, data)),
            Direction::Send => self.collective(Function::Send { peer }, address, address, data),
            Direction::Recv => self.collective(Function::Recv { peer }, address, address, data),
        }
    }

    fn copy(&mut self, from: u64, to: u64, data: Data) {
        self.copies.extend((from != to && data.count > 0).then_some((from, to, data.bytes())));
    }
}
