//! The open messages between this rank and one member, which may be this rank itself.

use super::step::{Finished, Posted, Step, Traffic};
use super::tagged::Tagged;
use super::untagged::Untagged;
use crate::backend::failure::CallError;
use crate::device::host::StreamPosition;
use crate::op::{Data, Direction, Message};
use crate::team::{Team, Turns};
use crate::transport::mux::{StreamKind, StreamSet};
use crate::types::ContextRank;

/// How much a round reads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reading {
    /// Nothing, if possible: the caller may be about to issue a receive that takes the bytes
    /// directly, or a send that its peer is waiting for.
    Later,
    AsNeeded,
    /// All records, even if no open message needs them.
    Everything,
}

pub(super) struct Peer {
    member: ContextRank,
    pub open: usize,
    pub traffic: Traffic,
    untagged: Untagged,
    /// It also has the messages of any tag from this rank to itself.
    tagged: Tagged,
}

impl Peer {
    pub fn new(member: ContextRank) -> Self {
        let (traffic, untagged, tagged) = Default::default();
        Self { member, open: 0, traffic, untagged, tagged }
    }

    #[inline]
    pub fn add(&mut self, team: &Team, posted: Box<Posted>) {
        let Message { direction, tag, .. } = posted.message();
        self.open += 1;
        if tag == 0 && self.member != team.own {
            self.untagged.queues[direction as usize].push_back(posted);
        } else {
            self.tagged.waiting[direction as usize].push(tag, posted.number(), posted);
            self.touch(direction, tag);
        }
    }

    /// Some message with this tag may have become ready.
    #[inline]
    pub fn touch(&mut self, direction: Direction, tag: u32) {
        self.tagged.touched.push((direction, tag));
    }

    /// Returns whether anything has moved.
    pub fn step(
        &mut self,
        (team, turns): (&Team, &Turns),
        reading: Reading,
        finished: &mut Finished,
    ) -> Result<bool, CallError> {
        let before = finished.len();
        let has_moved = match self.member == team.own {
            true => self.copy_to_itself(team, finished).map(|()| finished.len() > before),
            false => self.exchange((team, turns), reading, finished),
        };
        self.open -= finished.len() - before;
        has_moved
    }

    #[inline]
    fn exchange(
        &mut self,
        (team, turns): (&Team, &Turns),
        reading: Reading,
        finished: &mut Finished,
    ) -> Result<bool, CallError> {
        let Self { member, traffic, untagged, tagged, .. } = self;
        let has_tagged = reading == Reading::Everything || !tagged.is_idle();
        let needs_budget = !tagged.touched.is_empty() && tagged.is_short_of_budget();
        let reads = reading != Reading::Later || needs_budget;
        let listens = reading == Reading::Everything || needs_budget || reads && tagged.listens();
        let receives = reads && untagged.can_move(turns, Direction::Recv);
        let spared = StreamSet::in_context(team.id())
            .with_if(!reads || receives, StreamKind::Messages)
            .with_if(!reads || listens, StreamKind::Tagged)
            // An offer that is accepted in this round has its bytes sent only afterwards.
            .with_if(!reads || tagged.receives_a_body(), StreamKind::TaggedBodies)
            .with_if(untagged.awaits_receipt, StreamKind::Receipts);
        let connection = team.channel.endpoint.connection(team.ranks[*member]);
        let step = &mut Step {
            team,
            peer: *member,
            connection,
            spared,
            traffic,
            finished,
            has_moved: false,
        };

        // Whatever lets the peer go on comes before this rank's own long copies.
        if has_tagged {
            if needs_budget {
                tagged.read_records(step)?;
            }
            tagged.start(step)?;
            tagged.send_records(step)?;
        }
        untagged.send(turns, step)?;
        if listens {
            tagged.read_records(step)?;
        }
        if receives {
            untagged.receive(turns, step)?;
        }
        if has_tagged && reads {
            tagged.pull(step);
            tagged.send_records(step)?;
            tagged.receive_bodies(step)?;
            tagged.send_bodies(step)?;
        }
        step.finish_leaving();
        Ok(step.has_moved)
    }

    /// Whether a send might go on without a word from the peer.
    #[inline]
    pub fn has_bytes_to_send(&self) -> bool {
        let (queues, awaits_receipt) = (&self.untagged.queues, self.untagged.awaits_receipt);
        !queues[Direction::Send as usize].is_empty() && !awaits_receipt
            || self.tagged.has_records_to_send()
    }

    /// Sends a message that is ready whole, if that needs no waiting. Returns whether it did.
    #[inline]
    pub fn send_at_once(
        &mut self,
        (team, turns): (&Team, &Turns),
        message: &Message,
        body: &[u8],
    ) -> bool {
        if self.member == team.own {
            return false;
        }
        if message.tag != 0 {
            return self.tagged.send_at_once(team, message, body);
        }
        turns.are_all_passed(message.peer, Direction::Send)
            && team.send_at_once(self.member, StreamKind::Messages, [message.data.encode()], body)
    }

    fn copy_to_itself(&mut self, team: &Team, finished: &mut Finished) -> Result<(), CallError> {
        let [sends, receives] = &mut self.tagged.waiting;
        while let Some((_, tag)) = self.tagged.touched.pop() {
            while let (Some(send), Some(receive)) = (sends.first(tag), receives.first(tag))
                && send.buffer.is_ready()
                && receive.buffer.is_ready()
            {
                send.check_source(team)?;
                receive.check_match(team, send.message().data.encode())?;
                receive.buffer.target().copy_from_slice(send.buffer.source());
                let pair = [sends.pop(tag), receives.pop(tag)];
                pair.into_iter().flatten().for_each(|posted| posted.succeed(finished));
            }
        }
        Ok(())
    }

    /// The work on this rank that keeps the first message with this direction and tag from starting,
    /// if that message is no later than the one with this `number`.
    pub fn local_wait(
        &self,
        (team, turns): (&Team, &Turns),
        Message { direction, tag, .. }: Message,
        number: u64,
    ) -> Option<StreamPosition> {
        let first = |direction: usize| self.tagged.waiting[direction].of(tag).next();
        if self.member == team.own {
            return (0..2).find_map(|direction| first(direction)?.local_wait());
        }
        if tag == 0 {
            return self.untagged.local_wait(turns, direction, number);
        }
        first(direction as usize).filter(|first| first.number() <= number)?.local_wait()
    }

    /// The next message with this tag that has come, and that no receive has been issued for.
    pub fn unclaimed(&self, (team, turns): (&Team, &Turns), tag: u32) -> Option<Data> {
        let [sends, receives] = &self.tagged.waiting;
        let mut claims = receives.of(tag);
        if self.member == team.own {
            return sends.of(tag).find(|_| claims.next().is_none()).map(|send| send.message().data);
        }
        if tag != 0 {
            let arrival = self.tagged.unexpected.of(tag).find(|_| claims.next().is_none());
            return arrival.map(|arrival| arrival.data);
        }
        let (stream, rank) = (team.key(StreamKind::Messages), team.ranks[self.member]);
        // While it is locked, no `recv` can begin unseen.
        let mut connection = team.channel.endpoint.connection(rank);
        turns.are_all_passed(self.member.0, Direction::Recv).then_some(())?;
        connection.announce_interest(stream);
        Data::decode(connection.peek(stream)?)
    }

    /// The first message that has come and was not received, with its tag.
    pub fn unreceived(&self, team: &Team) -> Option<(Data, u32)> {
        let untagged = team.peek(self.member, StreamKind::Messages).and_then(Data::decode);
        let tagged = self.tagged.unexpected.iter().next().map(|(tag, arrival)| (arrival.data, tag));
        let mut to_itself = self.tagged.waiting[Direction::Send as usize].iter();
        let to_itself = to_itself.next().filter(|_| self.member == team.own);
        let to_itself = to_itself.map(|(tag, send)| (send.message().data, tag));
        untagged.map(|data| (data, 0)).or(tagged).or(to_itself)
    }

    /// What `remove` waits for: the sends, and the receives whose messages have come or are coming.
    pub fn committed(&self, team: &Team) -> impl Iterator<Item = &Posted> {
        let [sends, receives] = &self.untagged.queues;
        let arriving = receives.front().filter(|first| {
            first.moved > 0 || team.peek(self.member, StreamKind::Messages).is_some()
        });
        let leaving = self.traffic.leaving.iter().map(|(_, send)| send);
        // No receive can be issued any longer.
        let can_be_received = |send: &&Posted| {
            let mut receives = self.tagged.waiting[Direction::Recv as usize].of(send.message().tag);
            receives.next().is_some()
        };
        let is_own = self.member == team.own;
        let mut last_tag = None;
        let tagged = self.tagged.committed().filter(move |posted| {
            let tag = Some(posted.message().tag);
            !is_own || std::mem::replace(&mut last_tag, tag) != tag && can_be_received(posted)
        });
        sends.iter().chain(arriving).chain(leaving).map(Box::as_ref).chain(tagged)
    }

    pub fn heap_bytes(&self) -> usize {
        size_of::<Self>() + self.tagged.heap_bytes()
    }

    pub fn into_messages(self) -> impl Iterator<Item = Box<Posted>> {
        (self.untagged.queues.into_iter().flatten())
            .chain(self.traffic.leaving.into_iter().map(|(_, send)| send))
            .chain(self.tagged.into_messages())
    }
}
