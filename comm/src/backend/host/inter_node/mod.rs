//! The collectives of a context that spans islands.
//!
//! They have two levels: shared memory within each island, and the network between the islands'
//! leaders. So an island's data crosses the network once. Agreement has the same two levels. The
//! members of an island exchange letters, and the leaders then send each other their island's call
//! as the *head* of their first transfer. No leader passes anything on before it has all heads.
//! Many islands go through a `tree` instead.

mod copies;

mod reductions;
mod tree;

use smallvec::SmallVec;

use super::fused::Operand;
use super::mismatch::compare_calls;
use crate::device::host::Memory;
use crate::op::{Blocks, Call, Collective, Counts, Pairwise, Request, Signature};
use crate::team::{Head, Session, Team, Transfer};
use crate::transport::mux::Purpose;
use crate::transport::shm::Reducer;
use crate::types::{ElementType, Error, ErrorKind, ReduceOp, Result};

type Transfers<'a> = SmallVec<[Transfer<'a>; 6]>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Agreement {
    /// The island's own members have not agreed yet.
    None,
    /// They have, on this call.
    Island(Call),
    Reached,
    Missed,
}

/// One operation of a team that spans islands.
pub(super) struct Crossing<'c, 's> {
    team: &'c Team,
    session: &'c mut Session<'s>,
    reducer: &'c mut Reducer,
    call: Call,
    agreement: Agreement,
}

impl<'c, 's> Crossing<'c, 's> {
    /// Runs `collectives`, which `requests` describe.
    pub fn run<'r>(
        team: &'c Team,
        session: &'c mut Session<'s>,
        reducer: &'c mut Reducer,
        requests: impl Iterator<Item = &'r Request<'r>>,
        collectives: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let mut this =
            Self { team, call: session.call(), session, reducer, agreement: Agreement::None };
        let outcome = this.session.exchange().and_then(|()| {
            this.agreement = Agreement::Island(this.session.joined_call());
            if Signature::has_balance(this.call.signature) {
                // These heads are not equal, so no body can follow them.
                this.agree()?;
            }
            collectives(&mut this)
        });
        match outcome {
            Err(_) if this.session.has_disagreed() || this.agreement == Agreement::Missed => {
                this.hold_inquest(requests)
            }
            outcome => outcome,
        }
    }

    pub fn collective(
        &mut self,
        collective: &Collective,
        counts: &Counts<'_>,
        memory: Memory<'_>,
    ) -> Result<()> {
        let (own, source) = (self.team.own, memory.0.unwrap_or_default());
        match *collective {
            Collective::Allreduce { data, op } => self.allreduce(data.element, op, memory),
            Collective::Reduce { data, op, root } => {
                self.reduce_for_owners(data, op, Some(root), memory)
            }
            Collective::ReduceScatter { block, op } => {
                self.reduce_for_owners(block, op, None, memory)
            }
            Collective::Broadcast { root, .. } => self.broadcast(root, memory.1),
            Collective::Allgather { block } => {
                self.allgather(source, memory.1, &Blocks::Even(block.bytes()))
            }
            Collective::Allgatherv { total, .. } => {
                self.allgather(source, memory.1, &Blocks::of(counts[1], total.element.bytes()))
            }
            Collective::Alltoall { block } => {
                self.pairwise(&Pairwise::alltoall(block), source, memory.1)
            }
            Collective::Alltoallv { element, .. } => {
                self.pairwise(&Pairwise::alltoallv(element, *counts), source, memory.1)
            }
            Collective::Gather { block, root } => {
                self.pairwise(&Pairwise::gather(block, root, own), source, memory.1)
            }
            Collective::Scatter { block, root } => {
                self.pairwise(&Pairwise::scatter(block, root, own), source, memory.1)
            }
            Collective::Barrier | Collective::Split { .. } => self.agree(),
        }
    }

    /// An allreduce of a message that is not contiguous.
    pub fn allreduce_packed(
        &mut self,
        element: ElementType,
        op: ReduceOp,
        mut message: impl Operand,
    ) -> Result<()> {
        let (piece_bytes, team) = (self.team.piece_bytes(), self.team);
        let mut scratch = team.scratch(piece_bytes)?;
        for piece in super::intra_node::pieces(0..message.len(), piece_bytes) {
            let packed = scratch.first(piece.len());
            message.visit(piece.clone(), |at, (source, target)| {
                packed[at..][..target.len()].copy_from_slice(source.unwrap_or(target))
            });
            self.allreduce(element, op, (None, packed))?;
            message.visit(piece, |at, (_, target)| {
                target.copy_from_slice(&packed[at..][..target.len()])
            });
        }
        Ok(())
    }

    /// Returns, on every member, once all ranks are known to agree.
    fn agree(&mut self) -> Result<()> {
        if self.agreement == Agreement::Reached {
            return Ok(());
        }
        if self.team.is_leader() {
            self.swap(|_| &[], std::iter::repeat_with(|| &mut [][..]))?;
        }
        self.agreement = Agreement::Reached;
        self.session.exchange()
    }

    /// On a leader: sends to each other island, and fills the next of `incoming` from it, which has
    /// one entry for every island. The first swap of an operation also makes the agreement, so its
    /// `incoming` must not be a user's buffer.
    fn swap<'a>(
        &mut self,
        outgoing: impl Fn(usize) -> &'a [u8],
        incoming: impl Iterator<Item = &'a mut [u8]>,
    ) -> Result<()> {
        let team = self.team;
        if let (Agreement::Island(call), Some(tree)) =
            (self.agreement, tree::tree_of(team.islands.len()))
        {
            let all = self.join_calls(tree, call)?;
            self.conclude(all != Call::DISCORD && Call::agree([all]))?;
        }
        let own_call = if let Agreement::Island(call) = self.agreement { Some(call) } else { None };
        let head = own_call.map_or(Head::default(), |call| Head::of(call.words()));
        let mut transfers = Transfers::new();
        transfers.extend(
            team.other_islands()
                .map(|(place, island)| Transfer::to(island.leader, head, outgoing(place))),
        );
        let sources =
            team.islands.iter().zip(incoming).filter(|(island, _)| island.leader != team.own);
        transfers.extend(sources.map(|(island, into)| Transfer::from(island.leader, head, into)));
        team.transfer(self.call, Purpose::Collectives, &mut transfers, own_call.is_some())?;

        let Some(own_call) = own_call else { return Ok(()) };
        let heard = transfers.iter().filter(|transfer| transfer.is_incoming());
        self.conclude(Call::agree(
            heard.map(|transfer| Call::from_words(transfer.heard.words)).chain([own_call]),
        ))?;
        team.other_islands()
            .try_for_each(|(_, island)| team.check_lateness(island.leader, self.call))
    }

    /// Always fails, with the same `Mismatch` on every rank if nothing else goes wrong.
    #[cold]
    fn hold_inquest<'r>(
        &mut self,
        mut requests: impl Iterator<Item = &'r Request<'r>>,
    ) -> Result<()> {
        let team = self.team;
        if self.agreement == Agreement::Missed {
            // The node is waiting in an exchange. This one tells it.
            self.session.turn_to(Call::INQUEST);
            let _ = self.session.exchange();
        } else if self.agreement == Agreement::None && team.is_leader() {
            // The other leaders learn of it from a header that no other can equal.
            self.agreement = Agreement::Island(Call { sequence: team.own as u64, ..Call::INQUEST });
            let swapped = self.swap(|_| &[], std::iter::repeat_with(|| &mut [][..]));
            swapped.or_else(|error| {
                if self.agreement == Agreement::Missed { Ok(()) } else { Err(error) }
            })?;
        }
        let found = compare_calls(team, self.session, self.call, &mut requests)?;
        if !team.is_leader() {
            // The leader's failure ends this wait, and has the report.
            self.session.exchange()?;
        }
        let message = "ranks disagree, and their accounts of it cannot be read";
        Err(found.unwrap_or_else(|| Error::new(ErrorKind::Mismatch, message)))
    }

    fn conclude(&mut self, have_agreed: bool) -> Result<()> {
        self.agreement = if have_agreed { Agreement::Reached } else { Agreement::Missed };
        if have_agreed { Ok(()) } else { Err(Error::new(ErrorKind::Mismatch, "ranks disagree")) }
    }

    /// Transfers that follow the agreement.
    fn transfer(&self, transfers: &mut [Transfer<'_>]) -> Result<()> {
        self.team.transfer(self.call, Purpose::Collectives, transfers, false)
    }
}

/// Cuts `whole` into the given blocks, which ascend and do not overlap.
fn cut(
    mut whole: &mut [u8],
    blocks: impl Iterator<Item = std::ops::Range<usize>>,
) -> impl Iterator<Item = &mut [u8]> {
    let mut position = 0;
    blocks.map(move |block| {
        if block.is_empty() {
            return &mut [][..];
        }
        let taken =
            whole.split_off_mut(..block.end - position).expect("the blocks lie within the buffer");
        &mut taken[block.start - std::mem::replace(&mut position, block.end)..]
    })
}
