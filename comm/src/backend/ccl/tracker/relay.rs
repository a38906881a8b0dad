//! A leader's part in checking collectives between nodes.
//!
//! Each leader tells the coordinator its node's calls, and up to which collective all kernels there
//! have ended. The coordinator compares them and tells all leaders the result. So a leader needs
//! one connection for this, and the coordinator one for each node.

use std::collections::VecDeque;

use super::compare::{Difference, compare};
use crate::op::Call;
use crate::team::{Note, Notes, Posting, Tally, Team};
use crate::transport::mux::Purpose;
use crate::types::{ContextRank, NodeIndex, Result};

// The first word of a side message.
/// The next collective's log entry for the whole node, with the sums of its balances.
const WHOLE: u64 = 0;
/// The log entry of the node's next member, if the members' calls differ.
const MEMBER: u64 = 1;
const ENDED: u64 = 2;
/// From the coordinator: the last collective whose calls agree, the last that has also ended on all
/// nodes, and any that needs a mismatch report.
const RESULT: u64 = 3;

/// What the coordinator knows of one node.
#[derive(Default)]
struct Account {
    /// `WHOLE` and `MEMBER` side messages that are not compared yet.
    postings: VecDeque<Note>,
    ended: u64,
}

pub(super) struct Relay {
    /// The side channel to the coordinator, or on the coordinator one to each other leader.
    lines: Vec<Notes>,
    /// On the coordinator, by node.
    accounts: Vec<Account>,
    /// The last posted and the last ended collective that this node has reported.
    told: [u64; 2],
    /// The values of a `RESULT`: the current ones, and those last sent to the other leaders.
    result: [u64; 3],
    announced: [u64; 3],
}

impl Account {
    fn take(&mut self, note: Note) {
        match note {
            [ENDED, ended, ..] => self.ended = ended,
            _ => self.postings.push_back(note),
        }
    }

    /// How many side messages make up the next collective, if all have arrived.
    fn next(&self, members: usize) -> Option<usize> {
        let notes = if self.postings.front()?[0] == WHOLE { 1 } else { members };
        (self.postings.len() >= notes).then_some(notes)
    }
}

impl Relay {
    /// The members on other nodes that this rank hears from.
    pub fn partners(team: &Team) -> Vec<ContextRank> {
        match team.spans_islands() && team.is_leader() {
            true if team.own == team.chief() => {
                team.other_islands().map(|(_, island)| island.leader).collect()
            }
            true => vec![team.chief()],
            false => Vec::new(),
        }
    }

    /// The members through which this rank hears of other nodes.
    pub fn next_hops(team: &Team) -> Vec<ContextRank> {
        match team.spans_islands() && !team.is_leader() {
            true => vec![team.island().leader],
            false => Self::partners(team),
        }
    }

    pub fn new(team: &Team) -> Self {
        let lines = Self::partners(team)
            .into_iter()
            .map(|member| Notes::new(member, Purpose::Asides))
            .collect();
        let accounts = team
            .islands
            .iter()
            .filter(|_| team.own == team.chief())
            .map(|_| Account::default())
            .collect();
        Self { lines, accounts, told: [0; 2], result: [0; 3], announced: [0; 3] }
    }

    pub fn advance(&mut self, team: &Team) -> Result<(), Difference> {
        let between = |error| (error, Call::between(0));
        let published = || {
            [Tally::Checked, Tally::Cleared, Tally::Confirmed]
                .map(|tally| team.journal().read(team.channel.own(), tally))
        };
        let before = published();
        self.tell_of_this_island(team);
        self.listen(team).map_err(between)?;
        let mut judged = Ok(());
        if !self.accounts.is_empty() {
            judged = self.judge(team);
            self.announce();
        }
        let mut is_delivered = true;
        for line in &mut self.lines {
            is_delivered &= line.flush(team).map_err(between)? || !team.is_active(line.member);
        }
        team.journal().publish(Tally::Cleared, self.result[0]);
        team.journal().publish(Tally::Disputed, self.result[2]);
        // The coordinator may exit as soon as it finishes, so the others must have heard by then.
        if is_delivered || self.accounts.is_empty() {
            team.journal().publish(Tally::Confirmed, self.result[1]);
        }
        if published() != before {
            // This rank too: the poller may have read the side message that a caller waits for.
            team.channel.members().for_each(|seat| team.journal().wake(seat));
        }
        judged
    }

    fn tell_of_this_island(&mut self, team: &Team) {
        let journal = team.journal();
        let mut tell =
            |kind: u64, [a, b, c, d]: [u64; 4]| match self.accounts.get_mut(team.own_island.0) {
                Some(own) => own.take([kind, a, b, c, d]),
                None => self.lines[0].push([kind, a, b, c, d]),
            };
        let now = [journal.of_all(Tally::Posted), journal.of_all(Tally::Ended)];
        for postings in (self.told[0] + 1..=now[0]).map(|collective| journal.postings(collective)) {
            let balance =
                postings.clone().fold(0u64, |sum, posting| sum.wrapping_add(posting.balance));
            match Call::joined(postings.clone().map(|posting| posting.call)) {
                Some(call) => tell(WHOLE, Posting { call, balance }.words()),
                None => postings.for_each(|posting| tell(MEMBER, posting.words())),
            }
        }
        if now[1] > self.told[1] {
            tell(ENDED, [now[1], 0, 0, 0]);
        }
        self.told = now;
        journal.publish(Tally::Checked, now[0]);
    }

    fn listen(&mut self, team: &Team) -> Result<()> {
        for (line, (place, _)) in self.lines.iter_mut().zip(team.other_islands()) {
            while let Some(note) = line.next(team)? {
                match self.accounts.get_mut(place.0) {
                    Some(account) => account.take(note),
                    None => self.result = [note[1], note[2], note[3]],
                }
            }
        }
        Ok(())
    }

    fn judge(&mut self, team: &Team) -> Result<(), Difference> {
        let islands = || team.islands.iter().map(|island| island.members.len());
        while self.result[2] == 0
            && self
                .accounts
                .iter()
                .zip(islands())
                .all(|(account, members)| account.next(members).is_some())
        {
            let mut all = vec![Posting::from_words([0; 4]); team.size()];
            for (account, island) in self.accounts.iter_mut().zip(team.islands.iter()) {
                let notes = account.next(island.members.len()).unwrap_or(0);
                let mut postings = account
                    .postings
                    .drain(..notes)
                    .map(|[_, words @ ..]| Posting::from_words(words));
                let mut last = all[0];
                for &member in &island.members {
                    // A node's balances count once.
                    last = postings
                        .next()
                        .unwrap_or(Posting { call: last.call.split_balance().0, balance: 0 });
                    all[member.0] = last;
                }
            }
            let compared = compare(team, all.into_iter());
            compared.inspect_err(|found| {
                self.result[2] = if found.needs_inquest { self.result[0] + 1 } else { 0 }
            })?;
            self.result[0] += 1;
        }
        Ok(())
    }

    fn announce(&mut self) {
        let mut confirmed = self.result[0];
        for Account { ended, .. } in &self.accounts {
            confirmed = confirmed.min(*ended); // edge: ended on all islands
        }
        self.result[1] = confirmed;
        if self.result != std::mem::replace(&mut self.announced, self.result) {
            self.lines.iter_mut().for_each(|line| {
                line.push([RESULT, self.result[0], self.result[1], self.result[2], 0])
            });
        }
    }

    pub fn is_confirmed(&self, collective: u64) -> bool {
        self.result[1] >= collective
    }

    /// The members on other nodes that `collective` is waiting for.
    pub fn awaited(&self, team: &Team, collective: u64) -> Vec<ContextRank> {
        let is_late = |place: NodeIndex| match self.accounts.get(place.0) {
            Some(account) if self.result[0] < collective => {
                account.next(team.islands[place].members.len()).is_none()
            }
            Some(account) => account.ended < collective || self.is_confirmed(collective),
            None => true,
        };
        self.lines
            .iter()
            .zip(team.other_islands())
            .filter(|(_, (place, _))| is_late(*place))
            .map(|(line, _)| line.member)
            .collect()
    }
}
