//! A leader's part in checking collectives between nodes.
//!
//! Each leader tells the coordinator its node's calls, and up to which collective all kernels there
//! have ended. The coordinator compares them and tells all leaders the result. So a leader needs
//! one connection for this, and the coordinator one for each node.

use std::collections::VecDeque;

use super::compare::{Difference, compare};
use crate::op::Call;
use crate::team::{LogCounter, LogEntry, SideChannel, SideMessage, Team};
use crate::transport::mux::StreamKind;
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
struct NodeProgress {
    /// `WHOLE` and `MEMBER` side messages that are not compared yet.
    entries: VecDeque<SideMessage>,
    ended: u64,
}

pub(super) struct Relay {
    /// The side channel to the coordinator, or on the coordinator one to each other leader.
    channels: Vec<SideChannel>,
    /// On the coordinator, by node.
    progress_by_node: Vec<NodeProgress>,
    /// The last posted and the last ended collective that this node has reported.
    told: [u64; 2],
    /// The values of a `RESULT`: the current ones, and those last sent to the other leaders.
    result: [u64; 3],
    announced: [u64; 3],
}

impl NodeProgress {
    fn take(&mut self, message: SideMessage) {
        match message {
            [ENDED, ended, ..] => self.ended = ended,
            _ => self.entries.push_back(message),
        }
    }

    /// How many side messages make up the next collective, if all have arrived.
    fn next(&self, members: usize) -> Option<usize> {
        let count = if self.entries.front()?[0] == WHOLE { 1 } else { members };
        (self.entries.len() >= count).then_some(count)
    }
}

impl Relay {
    /// The members on other nodes that this rank hears from.
    pub fn partners(team: &Team) -> Vec<ContextRank> {
        match team.spans_nodes() && team.is_leader() {
            true if team.own == team.coordinator() => {
                team.other_nodes().map(|(_, node)| node.leader).collect()
            }
            true => vec![team.coordinator()],
            false => Vec::new(),
        }
    }

    /// The members through which this rank hears of other nodes.
    pub fn next_hops(team: &Team) -> Vec<ContextRank> {
        match team.spans_nodes() && !team.is_leader() {
            true => vec![team.node().leader],
            false => Self::partners(team),
        }
    }

    pub fn new(team: &Team) -> Self {
        let channels = Self::partners(team)
            .into_iter()
            .map(|member| SideChannel::new(member, StreamKind::SideChannel))
            .collect();
        let progress_by_node = team
            .nodes
            .iter()
            .filter(|_| team.own == team.coordinator())
            .map(|_| NodeProgress::default())
            .collect();
        Self { channels, progress_by_node, told: [0; 2], result: [0; 3], announced: [0; 3] }
    }

    pub fn advance(&mut self, team: &Team) -> Result<(), Difference> {
        let between = |error| (error, Call::between(0));
        let published = || {
            [LogCounter::Checked, LogCounter::Cleared, LogCounter::Confirmed]
                .map(|counter| team.log().read(team.channel.own(), counter))
        };
        let before = published();
        self.tell_of_this_node(team);
        self.listen(team).map_err(between)?;
        let mut compared = Ok(());
        if !self.progress_by_node.is_empty() {
            compared = self.compare_nodes(team);
            self.announce();
        }
        let mut is_delivered = true;
        for channel in &mut self.channels {
            is_delivered &=
                channel.flush(team).map_err(between)? || !team.is_active(channel.member);
        }
        team.log().publish(LogCounter::Cleared, self.result[0]);
        team.log().publish(LogCounter::Mismatched, self.result[2]);
        // The coordinator may exit as soon as it finishes, so the others must have heard by then.
        if is_delivered || self.progress_by_node.is_empty() {
            team.log().publish(LogCounter::Confirmed, self.result[1]);
        }
        if published() != before {
            // This rank too: the poller may have read the side message that a caller waits for.
            team.channel.members().for_each(|local| team.log().wake(local));
        }
        compared
    }

    fn tell_of_this_node(&mut self, team: &Team) {
        let log = team.log();
        let mut send = |kind: u64, [a, b, c, d]: [u64; 4]| match self
            .progress_by_node
            .get_mut(team.own_node.0)
        {
            Some(own) => own.take([kind, a, b, c, d]),
            None => self.channels[0].push([kind, a, b, c, d]),
        };
        let now = [log.of_all(LogCounter::Posted), log.of_all(LogCounter::Ended)];
        for entries in (self.told[0] + 1..=now[0]).map(|collective| log.entries(collective)) {
            let balance = entries.clone().fold(0u64, |sum, entry| sum.wrapping_add(entry.balance));
            match Call::joined(entries.clone().map(|entry| entry.call)) {
                Some(call) => send(WHOLE, LogEntry { call, balance }.words()),
                None => entries.for_each(|entry| send(MEMBER, entry.words())),
            }
        }
        if now[1] > self.told[1] {
            send(ENDED, [now[1], 0, 0, 0]);
        }
        self.told = now;
        log.publish(LogCounter::Checked, now[0]);
    }

    fn listen(&mut self, team: &Team) -> Result<()> {
        for (channel, (index, _)) in self.channels.iter_mut().zip(team.other_nodes()) {
            while let Some(message) = channel.next(team)? {
                match self.progress_by_node.get_mut(index.0) {
                    Some(progress) => progress.take(message),
                    None => self.result = [message[1], message[2], message[3]],
                }
            }
        }
        Ok(())
    }

    fn compare_nodes(&mut self, team: &Team) -> Result<(), Difference> {
        let nodes = || team.nodes.iter().map(|node| node.members.len());
        while self.result[2] == 0
            && self
                .progress_by_node
                .iter()
                .zip(nodes())
                .all(|(progress, members)| progress.next(members).is_some())
        {
            let mut all = vec![LogEntry::from_words([0; 4]); team.size()];
            for (progress, node) in self.progress_by_node.iter_mut().zip(team.nodes.iter()) {
                let count = progress.next(node.members.len()).unwrap_or(0);
                let mut entries = progress
                    .entries
                    .drain(..count)
                    .map(|[_, words @ ..]| LogEntry::from_words(words));
                let mut last = all[0];
                for &member in &node.members {
                    // A node's balances count once.
                    last = entries
                        .next()
                        .unwrap_or(LogEntry { call: last.call.split_balance().0, balance: 0 });
                    all[member.0] = last;
                }
            }
            let compared = compare(team, all.into_iter());
            compared.inspect_err(|found| {
                self.result[2] = if found.needs_call_records { self.result[0] + 1 } else { 0 }
            })?;
            self.result[0] += 1;
        }
        Ok(())
    }

    fn announce(&mut self) {
        let mut confirmed = self.result[0];
        for NodeProgress { ended, .. } in &self.progress_by_node {
            confirmed = confirmed.min(*ended); // edge: ended on all nodes
        }
        self.result[1] = confirmed;
        if self.result != std::mem::replace(&mut self.announced, self.result) {
            self.channels.iter_mut().for_each(|channel| {
                channel.push([RESULT, self.result[0], self.result[1], self.result[2], 0])
            });
        }
    }

    pub fn is_confirmed(&self, collective: u64) -> bool {
        self.result[1] >= collective
    }

    /// The members on other nodes that `collective` is waiting for.
    pub fn awaited(&self, team: &Team, collective: u64) -> Vec<ContextRank> {
        let is_late = |index: NodeIndex| match self.progress_by_node.get(index.0) {
            Some(progress) if self.result[0] < collective => {
                progress.next(team.nodes[index].members.len()).is_none()
            }
            Some(progress) => progress.ended < collective || self.is_confirmed(collective),
            None => true,
        };
        self.channels
            .iter()
            .zip(team.other_nodes())
            .filter(|(_, (index, _))| is_late(*index))
            .map(|(channel, _)| channel.member)
            .collect()
    }
}
