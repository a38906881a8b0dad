//! A call's arguments, without its buffers.

use std::fmt;

use super::{Call, Collective, Counts, Label, Op, Signature};
use crate::types::{Listed, digest};

/// An operation, and the lists for which it has only digests.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub op: Op,
    pub counts: Counts<'a>,
    /// Only a collective has one.
    pub label: Label,
}

/// A request that can wait in a queue.
pub(crate) struct OwnedRequest {
    pub op: Op,
    pub counts: [Vec<usize>; 2],
    pub label: Label,
}

impl OwnedRequest {
    pub fn heap_bytes(&self) -> usize {
        self.counts.iter().map(|counts| size_of_val(&counts[..])).sum()
    }

    pub fn lend(&self) -> Request<'_> {
        Request { op: self.op, counts: [&self.counts[0], &self.counts[1]], label: self.label }
    }
}

impl Request<'_> {
    #[inline]
    pub fn of(op: Op) -> Self {
        Self { op, counts: Counts::default(), label: Label::NONE }
    }

    /// The size of the larger buffer on the rank that has the most, as nccl-tests counts it. Of an
    /// `alltoallv` it is what this rank sends.
    pub fn bytes(&self, ranks: usize) -> usize {
        use Collective::*;
        let collective = match self.op {
            Op::Message(message) => return message.data.bytes(),
            Op::Collective(collective) => collective,
        };
        match collective {
            Allreduce { data, .. }
            | Broadcast { data, .. }
            | Reduce { data, .. }
            | Allgatherv { total: data, .. } => data.bytes(),
            Allgather { block }
            | ReduceScatter { block, .. }
            | Alltoall { block }
            | Gather { block, .. }
            | Scatter { block, .. } => block.bytes() * ranks,
            Alltoallv { element, .. } => self.counts[0].iter().sum::<usize>() * element.bytes(),
            Barrier | Split { .. } => 0,
        }
    }

    pub fn into_owned(self) -> OwnedRequest {
        OwnedRequest { op: self.op, counts: self.counts.map(<[usize]>::to_vec), label: self.label }
    }
}

/// What stands for the collectives in a group. A lone one stands for itself, so that it may be in a
/// group on some ranks only.
#[derive(Clone, Copy, Default)]
pub(crate) struct GroupSignature {
    collectives: u64,
    last: [u64; 2],
    list: u64,
    balance: u64,
    pub label: Label,
}

impl GroupSignature {
    #[inline(always)]
    pub fn add(&mut self, op: Op) {
        if op.is_message() {
            return;
        }
        self.last = Signature::Op(op).encode();
        let [tag, mut count] = self.last;
        if Signature::has_balance(self.last) {
            // An odd factor for each position keeps two operations' errors from cancelling.
            self.balance = self
                .balance
                .wrapping_add(std::mem::take(&mut count).wrapping_mul(2 * self.collectives + 1));
        }
        // Each is scrambled by itself and then summed, which the processor can overlap.
        self.list = self.list.wrapping_add(digest([tag.rotate_left(20) ^ self.collectives, count]));
        self.collectives += 1;
    }

    /// The call with this number, if there are any collectives.
    #[inline]
    pub fn call(&self, sequence: u64) -> Option<Call> {
        let call = match self.collectives {
            0 => return None,
            1 => Call { sequence, signature: self.last },
            _ => Call::new(sequence, Signature::Group { list: self.list, balance: self.balance }),
        };
        Some(call.labelled(self.label))
    }
}

/// What `from` adds to a balance for sending `count` elements to `to`, and `to` takes away.
#[inline]
pub(crate) fn weight(from: usize, to: usize, count: usize) -> u64 {
    digest([(from as u64) << 32 | to as u64, count as u64])
}

impl fmt::Display for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [sent, received] = self.counts.map(Listed);
        if let Op::Collective(Collective::Allgatherv { total, .. }) = self.op {
            write!(f, "allgatherv({}, counts {received})", total.element)
        } else if let Op::Collective(Collective::Alltoallv { element, .. }) = self.op {
            write!(f, "alltoallv({element}, src_counts {sent}, dst_counts {received})")
        } else {
            self.op.fmt(f)
        }
    }
}
