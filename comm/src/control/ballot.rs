//! What the ranks tell each other in a membership agreement.
//!
//! A ballot is a rank's whole state, so only the latest from each rank counts, and it can be sent
//! again at any time.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::types::{MAX_RANKS, RankSet, RemoteError};

/// The most ballots that are kept, from all ranks together.
const MAX_BALLOTS: usize = 2 * MAX_RANKS;
const OUTCOMES_KEPT: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ballot {
    /// Tells agreements on different contexts apart.
    pub scope: u64,
    /// The id of the context that the sender comes from.
    pub parent: u64,
    /// Numbers the sender's agreements, from 1.
    pub attempt: u64,
    /// The receiver's `attempt` as far as the sender knows it. A ballot with another is not about the
    /// receiver's present agreement, or does not show yet that it is.
    pub echo: u64,
    pub stance: Stance,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Stance {
    Open(Box<View>),
    /// From the coordinator to the members.
    Decided(Membership),
    /// From the coordinator to the other ranks. One that no member `expected` may be skipping this
    /// agreement, and be early for the next.
    Excluded {
        membership: Membership,
        is_expected: bool,
    },
    Failed(RemoteError),
    /// The sender will be no member.
    Out,
    /// The sender has heard the decision.
    Done,
}

/// What a rank knows while the agreement is open.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct View {
    /// The ranks that it would go on with, itself included. The list only shrinks.
    pub ranks: RankSet,
    /// The list with which it began.
    pub expected: RankSet,
    /// The ranks that an error has blamed.
    pub suspects: RankSet,
    /// The ranks that seem to have exited.
    pub gone: RankSet,
    /// Those of them for which a rank on their own host has attested that.
    pub attested: RankSet,
    /// Only for `recover`.
    pub history: Option<History>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Membership {
    /// Rises along a line of recovered contexts.
    pub number: u64,
    pub ranks: RankSet,
}

/// The memberships that a rank has been part of, in one line of recovered contexts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct History {
    /// The last whose context it has created. So all its members have agreed to it.
    pub confirmed: Membership,
    /// Later ones that it has agreed to, and whose contexts others may have created. An array, since
    /// each entry can stand for many ranks and so their number needs a bound.
    pub attempted: [Option<Membership>; 8],
}

/// The latest ballot from each rank in each scope.
#[derive(Default)]
pub(crate) struct BallotBox {
    /// By scope and sender, each with its number in the order of arrival.
    ballots: BTreeMap<(u64, usize), (u64, Arc<Ballot>)>,
    pub arrived: u64,
    attempts: u64,
    /// The scope and parent of the latest agreements, each with the ranks that this rank went on with.
    outcomes: VecDeque<([u64; 2], RankSet)>,
}

impl BallotBox {
    pub(super) fn file(&mut self, sender: usize, ballot: Ballot) {
        self.arrived += 1;
        if self.ballots.len() == MAX_BALLOTS {
            let newer = self.arrived - MAX_BALLOTS as u64 / 2;
            self.ballots.retain(|_, (number, _)| *number > newer);
        }
        self.ballots.insert((ballot.scope, sender), (self.arrived, Arc::new(ballot)));
    }

    pub fn next_attempt(&mut self) -> u64 {
        self.attempts += 1;
        self.attempts
    }

    pub fn record_outcome(&mut self, scope_and_parent: [u64; 2], survivors: RankSet) {
        self.outcomes.truncate(OUTCOMES_KEPT - 1);
        self.outcomes.push_front((scope_and_parent, survivors));
    }

    pub fn last_outcome(&self, scope_and_parent: [u64; 2]) -> Option<RankSet> {
        let last = self.outcomes.iter().find(|(of, _)| *of == scope_and_parent);
        last.map(|(_, survivors)| survivors.clone())
    }

    /// Those that came after the first `earlier`, with their senders.
    pub fn since(&self, scope: u64, earlier: u64) -> Vec<(usize, Arc<Ballot>)> {
        let in_scope = self.ballots.range((scope, 0)..=(scope, usize::MAX));
        let later = in_scope.filter(|(_, (number, _))| *number > earlier);
        later.map(|(&(_, sender), (_, ballot))| (sender, ballot.clone())).collect()
    }

    /// Drops what an agreement has dealt with. A rank whose ballot is open may be early for the next.
    pub fn clear(&mut self, scope: u64, dealt_with: u64) {
        self.ballots.retain(|&(of, _), (number, ballot)| {
            of != scope || *number > dealt_with || matches!(ballot.stance, Stance::Open(_))
        });
    }
}

#[cfg(test)]
impl Ballot {
    pub(super) fn sample() -> Self {
        let ranks: RankSet = [0, 1, 2, 9].into_iter().collect();
        let confirmed = Membership { number: 2, ranks: ranks.clone() };
        let view = View {
            expected: ranks.clone(),
            suspects: ranks.without(0),
            gone: ranks.without(1),
            attested: RankSet::default(),
            history: Some(History { confirmed, attempted: Default::default() }),
            ranks,
        };
        Self { scope: 1, parent: 2, attempt: 3, echo: 4, stance: Stance::Open(Box::new(view)) }
    }
}
