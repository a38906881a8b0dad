//! The collectives whose lengths only the senders know, in three steps: the lengths, whether every
//! rank has room, and the data.

use super::host_call::{HostCall, RunStep, words};
use crate::op::{Collective, Counts, Data, Label, Op, Request, Signature, VecCollective};
use crate::team::Team;
use crate::types::{Error, ErrorKind, ReduceOp, Result};

/// The most that one rank receives in one call.
const MAX_VEC_BYTES: u128 = 16 << 30;

/// Where a call's result goes, without its element type.
pub(crate) trait VecTarget {
    /// Gets the memory for this many elements from each sender, and changes nothing else. Returns
    /// whether there was any.
    fn reserve(&mut self, counts: &[usize]) -> bool;

    /// The reserved memory. On a broadcast's root it has the data.
    fn bytes(&mut self) -> &mut [u8];
}

pub(crate) struct VecCall<'a> {
    pub collective: VecCollective,
    /// What this rank sends in all.
    pub data: Data,
    /// Empty for a broadcast.
    pub source: &'a [u8],
    /// For an alltoall, the elements for each rank.
    pub counts: &'a [usize],
    pub target: &'a mut dyn VecTarget,
    pub label: Label,
}

// Why a rank has no room, above its world rank. The highest of all ranks' counts.
const OUT_OF_MEMORY: usize = 1 << 32;
const PAST_THE_LIMIT: usize = 2 << 32;

impl HostCall for VecCall<'_> {
    fn signature(&self) -> Signature {
        Signature::Vec(self.collective, self.data.element)
    }

    fn request(&self) -> Request<'static> {
        let op = Op::Collective(Collective::Broadcast { data: self.data, root: 0 });
        Request { label: self.label, ..Request::of(op) }
    }

    fn run(&mut self, team: &Team, run: RunStep<'_>) -> Result<Result<()>> {
        let (own, ranks): (_, &[usize]) = (team.own.0, &team.ranks);
        let (element, sent, none) = (self.data.element, [self.data.count], &Counts::default());
        let (collective, source, mut counts) = match self.collective {
            VecCollective::Broadcast { root } => {
                (Collective::Broadcast { data: words(1), root }, None, sent.to_vec())
            }
            VecCollective::Allgather => {
                (Collective::Allgather { block: words(1) }, Some(&sent[..]), vec![0; ranks.len()])
            }
            VecCollective::Alltoall => {
                (Collective::Alltoall { block: words(1) }, Some(self.counts), vec![0; ranks.len()])
            }
        };
        run(
            &collective,
            none,
            (source.map(bytemuck::cast_slice), bytemuck::cast_slice_mut(&mut counts)),
        )?;

        let total: u128 = counts.iter().map(|&count| count as u128).sum();
        let mut problem = [if total * element.bytes() as u128 > MAX_VEC_BYTES {
            // The sender of the most is at fault.
            let most = (0..counts.len()).max_by_key(|&member| counts[member]).unwrap_or(0);
            let sender =
                if let VecCollective::Broadcast { root } = self.collective { root } else { most };
            PAST_THE_LIMIT | ranks[sender]
        } else if self.target.reserve(&counts) {
            0
        } else {
            OUT_OF_MEMORY | ranks[own]
        }];
        let worst = Collective::Allreduce { data: words(1), op: ReduceOp::Max };
        run(&worst, none, (None, bytemuck::cast_slice_mut(&mut problem)))?;
        if problem != [0] {
            return Ok(Err(refusal(problem[0])));
        }

        let (total, source) = (Data { element, count: total as usize }, Some(self.source));
        let (collective, source) = match self.collective {
            VecCollective::Broadcast { root } => {
                (Collective::Broadcast { data: total, root }, None)
            }
            VecCollective::Allgather => (Collective::Allgatherv { total, counts: 0 }, source),
            VecCollective::Alltoall => (Collective::Alltoallv { element, balance: 0 }, source),
        };
        run(&collective, &[self.counts, &counts], (source, self.target.bytes())).map(Ok)
    }
}

fn refusal(problem: usize) -> Error {
    let rank = problem % OUT_OF_MEMORY;
    let (kind, message) = if problem >= PAST_THE_LIMIT {
        let remedy = "use a call with known lengths";
        (
            ErrorKind::InvalidArgument,
            format!("what rank {rank} sends takes a receiver past the limit of 16 GiB; {remedy}"),
        )
    } else {
        (
            ErrorKind::Io,
            format!(
                "rank {rank} could not allocate the result; free some memory, or raise `ulimit -v`"
            ),
        )
    };
    Error::blaming(kind, vec![rank], message)
}
