//! Checking a GPU context's point-to-point messages. The two ranks of each pair tell each other, in
//! side messages, what they send and how many of their sends and receives have ended.

use std::collections::{BTreeMap, VecDeque};

use crate::backend::failure::CallError;
use crate::op::{Call, Data, Direction, Message, Op, weight};
use crate::team::{SideChannel, Suspects, Team};
use crate::transport::mux::StreamKind;
use crate::types::{ContextRank, Result};

// The first word of a side message.
const SENDING: u64 = 0;
const ENDED: u64 = 1;

const SENDS: usize = Direction::Send as usize;
const RECEIVES: usize = Direction::Recv as usize;

/// One message: the other member, the direction, and its number in that direction, from 1.
#[derive(Clone, Copy)]
pub(super) struct NumberedMessage {
    member: ContextRank,
    way: usize,
    number: u64,
}

struct Pair {
    channel: SideChannel,
    is_flushed: bool,
    /// By direction.
    issued: [u64; 2],
    ended: [u64; 2],
    told: [u64; 2],
    /// How many of the same messages have ended on the other side.
    ended_there: [u64; 2],
    /// What the peer sends and what this rank expects, until they are compared.
    announced: VecDeque<(u64, u32)>,
    expected: VecDeque<Message>,
    checked: u64,
    /// The peer had quit before the last of its side messages were read.
    has_quit: bool,
}

#[derive(Default)]
pub(super) struct Messages {
    pairs: BTreeMap<ContextRank, Pair>,
    /// Over all ranks this sums to zero if every message that was sent has been received.
    pub balance: u64,
}

impl Pair {
    fn new(member: ContextRank) -> Self {
        Self {
            channel: SideChannel::new(member, StreamKind::Messages),
            is_flushed: true,
            issued: [0; 2],
            ended: [0; 2],
            told: [0; 2],
            ended_there: [0; 2],
            announced: VecDeque::new(),
            expected: VecDeque::new(),
            checked: 0,
            has_quit: false,
        }
    }

    fn listen(&mut self, team: &Team) -> Result<()> {
        while let Some(message) = self.channel.next(team)? {
            match message {
                [SENDING, data, tag, ..] => self.announced.push_back((data, tag as u32)),
                [_, sends, receives, ..] => self.ended_there = [receives, sends],
            }
        }
        Ok(())
    }

    fn exchange_side_messages(&mut self, team: &Team) -> Result<()> {
        if self.ended != std::mem::replace(&mut self.told, self.ended) {
            self.channel.push([ENDED, self.ended[SENDS], self.ended[RECEIVES], 0, 0]);
        }
        self.is_flushed = self.channel.flush(team)?;
        // The first read may reveal that the peer has quit, and the second gets its final bytes.
        self.listen(team)?;
        self.has_quit = team.has_quit(self.channel.member);
        if self.has_quit { self.listen(team) } else { Ok(()) }
    }

    fn is_settled(&self) -> bool {
        // The peer may have sent more than this rank will receive.
        let has_caught_up =
            self.ended_there.iter().zip(self.issued).all(|(&there, here)| there >= here);
        self.is_flushed && self.told == self.issued && has_caught_up
    }
}

impl Messages {
    /// `None` for a message to this rank itself.
    pub fn enter(
        &mut self,
        team: &Team,
        member: ContextRank,
        message: Message,
    ) -> Result<Option<NumberedMessage>> {
        let (data, way) = (message.data, message.direction as usize);
        if member == team.own {
            return Ok(None);
        }
        let pair = self.pairs.entry(member).or_insert_with(|| Pair::new(member));
        pair.issued[way] += 1;
        if way == SENDS {
            self.balance = self.balance.wrapping_add(weight(team.own.0, member.0, 0));
            pair.channel.push([SENDING, data.encode(), message.tag.into(), 0, 0]);
            pair.is_flushed = pair.channel.flush(team)?;
        } else {
            self.balance = self.balance.wrapping_sub(weight(member.0, team.own.0, 0));
            pair.expected.push_back(message);
        }
        Ok(Some(NumberedMessage { member, way, number: pair.issued[way] }))
    }

    /// The message's kernel has ended on this rank.
    pub fn note_end(&mut self, NumberedMessage { member, way, number }: NumberedMessage) {
        self.pairs.entry(member).and_modify(|pair| pair.ended[way] = number);
    }

    /// To be called after the GPU was queried.
    pub fn advance(&mut self, team: &Team) -> Result<(), CallError> {
        for (&member, pair) in self
            .pairs
            .iter_mut()
            .filter(|(_, pair)| !pair.is_settled() || !pair.expected.is_empty())
        {
            pair.exchange_side_messages(team).map_err(|error| (error, Call::between(0)))?;
            // A mismatch stays in the queues, so that every later check finds it too.
            while let (Some(&(data, tag)), Some(&expected)) =
                (pair.announced.front(), pair.expected.front())
            {
                if (data, tag) != (expected.data.encode(), expected.tag) {
                    let receiver = (team.ranks[team.own], expected.data.encode(), expected.tag);
                    let mut error = Data::mismatch((team.ranks[member], data, tag), receiver);
                    if tag != expected.tag {
                        error = error.with_remark(
                            "\n  on a GPU, messages match in order whatever their tags",
                        );
                    }
                    return Err((error, Call::of(0, Op::Message(expected))));
                }
                pair.announced.pop_front();
                pair.expected.pop_front();
                pair.checked += 1;
            }
        }
        Ok(())
    }

    /// Whether a message whose kernel has ended has succeeded.
    pub fn is_good(
        &self,
        team: &Team,
        &NumberedMessage { member, way, number }: &NumberedMessage,
    ) -> bool {
        let pair = &self.pairs[&member];
        if way == SENDS {
            // Across hosts the data may still be with NCCL's proxy, which ends with this rank.
            let has_left = pair.is_flushed && team.is_on_node(member);
            return has_left || pair.ended_there[SENDS] >= number;
        }
        let mut is_good = pair.checked >= number && (pair.is_flushed || !team.is_active(member));
        is_good &= !pair.has_quit || pair.ended_there[RECEIVES] >= number; // edge: no message from an aborted sender
        is_good
    }

    /// Whether every receive among `messages` has been checked against what its sender announced.
    pub fn are_checked(&self, messages: &[NumberedMessage]) -> bool {
        messages.iter().all(|message| {
            message.way == SENDS || self.pairs[&message.member].checked >= message.number
        })
    }

    /// The first message from `member` that no receive has been issued for, with its tag.
    pub fn unreceived(&mut self, team: &Team, member: ContextRank) -> Option<(Data, u32)> {
        if team.peek(member, StreamKind::Messages).is_some() {
            self.pairs.entry(member).or_insert_with(|| Pair::new(member)).listen(team).ok()?;
        }
        let pair = self.pairs.get(&member)?;
        let &(data, tag) = pair.announced.get(pair.expected.len())?;
        Some((Data::decode(data)?, tag))
    }

    /// The members that have yet to do their part in these messages.
    pub fn needed(&self, messages: &[NumberedMessage]) -> impl Iterator<Item = ContextRank> {
        let is_open = |message: &&NumberedMessage| {
            self.pairs[&message.member].ended_there[message.way] < message.number
        };
        messages.iter().filter(is_open).map(|message| message.member)
    }

    pub fn suspects(&self, messages: &[NumberedMessage]) -> Suspects {
        let silent =
            messages.iter().filter(|message| !self.are_checked(std::slice::from_ref(message)));
        match silent.map(|message| message.member).collect::<Vec<_>>() {
            silent if silent.is_empty() => {
                Suspects(self.needed(messages).collect(), "to do its part")
            }
            silent => Suspects(silent, "to send"),
        }
    }

    /// Whether a peer that is still there may need this rank's NCCL.
    pub fn is_awaited(&self, team: &Team) -> bool {
        self.pairs.iter().any(|(&member, pair)| !pair.is_settled() && team.is_active(member))
    }

    pub fn heap_bytes(&self) -> usize {
        self.pairs.len() * size_of::<Pair>()
    }
}
