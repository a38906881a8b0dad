//! How long an operation's buffers are on one rank, and where its result comes from.

use leancomm::CommContext;

use super::options::{Collective, Operation};

/// Some of a result: elements of one rank's source, or of the reduction of all.
pub struct Stretch {
    pub from: Option<usize>,
    pub offset: usize,
    pub len: usize,
}

pub const SOURCE: usize = 0;
pub const DESTINATION: usize = 1;

/// One of those two buffers, and some of its elements.
pub type Location = (usize, std::ops::Range<usize>);

pub struct Shape {
    pub collective: Collective,
    /// The elements in one rank's block, on average, and in all blocks together.
    pub count: usize,
    pub total: usize,
    /// For each rank, in the source and in the destination.
    pub counts: [Vec<usize>; 2],
    src_len: usize,
    pub received: Vec<Stretch>,
}

impl Shape {
    /// As in nccl-tests, `elements` is the length of the larger buffer, rounded down to whole blocks.
    pub fn new(collective: Collective, comm: &CommContext, elements: usize) -> Self {
        use Operation::*;
        let (own, size, root) = (comm.rank(), comm.size(), collective.root.unwrap_or(0));
        let operation = collective.operation.pattern();
        let is_whole = matches!(operation, Allreduce | Broadcast | Reduce | Sendrecv | Barrier);
        let (count, total) =
            if is_whole { (elements, elements) } else { (elements / size, elements / size * size) };
        // Uneven blocks come in pairs, of a half and of one and a half.
        let block = |place: usize| match operation {
            Allgatherv | Alltoallv if place % 2 == 1 => count + count / 2,
            Allgatherv | Alltoallv if place + 1 < size => count - count / 2,
            _ => count,
        };
        let between = |from: usize, to: usize| {
            block(if operation == Alltoallv { (from + to) % size } else { from })
        };
        let stretch = |from, offset, len| Stretch { from, offset, len };
        let from_all = |offset: &dyn Fn(usize) -> usize| {
            (0..size).map(|from| stretch(Some(from), offset(from), between(from, own))).collect()
        };
        let (src_len, received) = match operation {
            Reduce | Gather if own != root => (count, Vec::new()),
            Allreduce | Reduce | Barrier => (count, vec![stretch(None, 0, count)]),
            Broadcast => (count, vec![stretch(Some(root), 0, count)]),
            Sendrecv => (count, vec![stretch(Some((own + size - 1) % size), 0, count)]),
            Allgather | Allgatherv | Gather => (block(own), from_all(&|_| 0)),
            Alltoall | Alltoallv => {
                (total, from_all(&|from| (0..own).map(|to| between(from, to)).sum()))
            }
            Isendrecv | BroadcastVec | AllgatherVec | AlltoallVec => {
                unreachable!("each has a pattern")
            }
            ReduceScatter => (total, vec![stretch(None, own * count, count)]),
            Scatter => {
                (if own == root { total } else { 0 }, vec![stretch(Some(root), own * count, count)])
            }
        };
        let counts = [
            (0..size).map(|to| between(own, to)).collect(),
            (0..size).map(|from| between(from, own)).collect(),
        ];
        Self { collective, count, total, counts, src_len, received }
    }

    pub fn can_be_in_place(&self) -> bool {
        use Operation::*;
        matches!(
            self.collective.operation,
            Allreduce | Broadcast | Reduce | Allgather | ReduceScatter | Barrier
        )
    }

    /// Of the source and the destination.
    pub fn lens(&self) -> [usize; 2] {
        let received = self.received.iter().map(|stretch| stretch.len).sum();
        [
            self.src_len,
            if self.collective.operation == Operation::Reduce { self.src_len } else { received },
        ]
    }

    /// Where the input and the result lie. In place, both are in the larger buffer.
    pub fn places(&self, own: usize, in_place: bool) -> [Location; 2] {
        let (start, [src_len, dst_len]) = (own * self.count, self.lens());
        let (src, dst) = ((SOURCE, 0..src_len), (DESTINATION, 0..dst_len));
        match self.collective.operation {
            _ if !in_place => [src, dst],
            Operation::Allgather => [(DESTINATION, start..start + self.count), dst],
            Operation::ReduceScatter => [src, (SOURCE, start..start + self.count)],
            _ => [dst.clone(), dst],
        }
    }
}
