//! One operation between nodes: the leaders' agreement, and their transfers.

use smallvec::SmallVec;

use super::super::mismatch::compare_calls;
use crate::backend::host::select::{Choice, select};
use crate::op::{Algorithm, Call, Request, Signature};
use crate::team::{Session, Team, Transfer, TransferHeader};
use crate::transport::mux::StreamKind;
use crate::transport::shm::Reducer;
use crate::types::{Error, ErrorKind, NodeIndex, Result, Tree};

pub(super) type Transfers<'a> = SmallVec<[Transfer<'a>; 6]>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Agreement {
    /// The members on this node have not agreed yet.
    None,
    /// The members on this node have agreed on this call.
    Node(Call),
    Reached,
    Missed,
}

/// One operation of a team that spans nodes.
pub(crate) struct Hierarchy<'c, 's> {
    pub team: &'c Team,
    pub session: &'c mut Session<'s>,
    pub reducer: &'c mut Reducer,
    pub call: Call,
    pub agreement: Agreement,
}

impl<'c, 's> Hierarchy<'c, 's> {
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
            this.agreement = Agreement::Node(this.session.joined_call());
            if Signature::has_balance(this.call.signature) {
                // These headers differ between nodes, so no payload can follow them.
                this.agree()?;
            }
            collectives(&mut this)
        });
        match outcome {
            Err(_) if this.session.has_disagreed() || this.agreement == Agreement::Missed => {
                this.report_mismatch(requests)
            }
            outcome => outcome,
        }
    }

    /// Returns, on every member, once all ranks are known to agree.
    pub fn agree(&mut self) -> Result<()> {
        if self.agreement == Agreement::Reached {
            return Ok(());
        }
        if self.team.is_leader() {
            self.swap(|_| &[], std::iter::repeat_with(|| &mut [][..]))?;
        }
        self.agreement = Agreement::Reached;
        self.session.exchange()
    }

    /// On a leader: sends to each other node, and receives from it into its entry of `incoming`,
    /// which has one for every node. An operation's first swap also carries the agreement, so its
    /// `incoming` must not be a user's buffer.
    pub fn swap<'a>(
        &mut self,
        outgoing: impl Fn(NodeIndex) -> &'a [u8],
        incoming: impl Iterator<Item = &'a mut [u8]>,
    ) -> Result<()> {
        let team = self.team;
        let nodes = team.nodes.len();
        if let Agreement::Node(call) = self.agreement
            && select(&team.channel, Choice::Agreement { nodes }) == Algorithm::Tree
        {
            let all = self.join_calls(Tree::binary(nodes), call)?;
            self.conclude(all != Call::MISMATCHED && Call::agree([all]))?;
        }
        let own_call = if let Agreement::Node(call) = self.agreement { Some(call) } else { None };
        let header =
            own_call.map_or(TransferHeader::default(), |call| TransferHeader::of(call.words()));
        let mut transfers = Transfers::new();
        transfers.extend(
            team.other_nodes()
                .map(|(index, node)| Transfer::to(node.leader, header, outgoing(index))),
        );
        let sources = team.nodes.iter().zip(incoming).filter(|(node, _)| node.leader != team.own);
        transfers.extend(sources.map(|(node, into)| Transfer::from(node.leader, header, into)));
        team.transfer(self.call, StreamKind::Collectives, &mut transfers, own_call.is_some())?;

        let Some(own_call) = own_call else { return Ok(()) };
        let heard = transfers.iter().filter(|transfer| transfer.is_incoming());
        self.conclude(Call::agree(
            heard.map(|transfer| Call::from_words(transfer.heard.words)).chain([own_call]),
        ))?;
        team.other_nodes().try_for_each(|(_, node)| team.check_lateness(node.leader, self.call))
    }

    /// Always fails, with the same `Mismatch` on every rank if nothing else goes wrong.
    #[cold]
    fn report_mismatch<'r>(
        &mut self,
        mut requests: impl Iterator<Item = &'r Request<'r>>,
    ) -> Result<()> {
        let team = self.team;
        if self.agreement == Agreement::Missed {
            // The node is waiting in an exchange. This one tells it.
            self.session.set_call(Call::MISMATCH_REPORT);
            let _ = self.session.exchange();
        } else if self.agreement == Agreement::None && team.is_leader() {
            // The other leaders learn of it from a header that no other can equal.
            self.agreement =
                Agreement::Node(Call { sequence: team.own.0 as u64, ..Call::MISMATCH_REPORT });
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
    pub fn transfer(&self, transfers: &mut [Transfer<'_>]) -> Result<()> {
        self.team.transfer(self.call, StreamKind::Collectives, transfers, false)
    }
}

/// Cuts `whole` into the given blocks, which ascend and do not overlap.
pub(super) fn cut(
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
