//! The messages with other tags than 0, which a receiver may take in any order.
//!
//! Each is announced by a *record*, on a byte stream that a receiver can always read to its end. A
//! short message is *eager*: its bytes follow the record, and the receiver holds them if it has no
//! matching `irecv` yet. A budget bounds that memory. Any other message is a *rendezvous*: it is
//! offered, and once it is accepted, its bytes go on a second stream, straight into their buffer.
//! Between local peers an offer has a reference, and the receiver takes the bytes itself if it can.

use std::collections::{BTreeMap, VecDeque};

use super::by_tag::ByTag;
use super::step::{MOST_IN_A_ROUND, Posted, Step};
use crate::backend::failure::CallError;
use crate::op::{Call, Data, Direction, Message};
use crate::team::{Pulled, Team};
use crate::transport::mux::StreamKind::{Tagged as Records, TaggedBodies};
use crate::transport::shm::Reference;
use crate::types::{ContextRank, Error, ErrorKind};

const LONGEST_EAGER: usize = 32 << 10;
/// What one rank's eager messages may take of another's memory, in one context.
const EAGER_BUDGET: usize = 256 << 10;
/// What each takes besides its bytes.
const EAGER_OVERHEAD: usize = 64;

/// The first word has the kind in its lowest byte, and a message's tag in its upper half. An offer's
/// reference has its withdrawals in between, and its address, or 0, in the third word.
type Record = [u64; 3];
// The second word of these two is the message's type and length.
const EAGER: u64 = 0;
const OFFER: u64 = 1;
// The second word of these two is the offer's number, from 0.
const ACCEPT: u64 = 2;
const TAKEN: u64 = 3;
/// With the budget that is free again.
const RELEASE: u64 = 4;

/// A message that has arrived before its `irecv` was ready.
pub(super) struct Arrival {
    pub data: Data,
    body: ArrivedBody,
}

enum ArrivedBody {
    Held(Vec<u8>),
    Offered(Offer),
}

#[derive(Clone, Copy)]
struct Offer {
    number: u64,
    reference: Option<Reference>,
}

/// Where the bytes of the arriving eager message go.
enum Destination {
    Buffer(Box<Posted>),
    Held { tag: u32, data: Data, bytes: Vec<u8>, filled: usize },
}

#[derive(Default)]
pub(super) struct Tagged {
    /// By direction: the sends that are not announced, and the receives that are not matched.
    pub waiting: [ByTag<Box<Posted>>; 2],
    /// The tags whose first entries may have become ready.
    pub touched: Vec<(Direction, u32)>,
    pub unexpected: ByTag<Arrival>,
    arrivals: u64,
    /// The records to send, each with the message that ends with it.
    outbox: VecDeque<(Record, Option<Box<Posted>>)>,
    offered: BTreeMap<u64, Box<Posted>>,
    /// By direction: the number of offers so far, and the messages whose offers were accepted.
    offers: [u64; 2],
    bodies: [VecDeque<Box<Posted>>; 2],
    /// The receives that are following references, with their offers' numbers.
    pulls: VecDeque<(u64, Reference, Box<Posted>)>,
    /// By direction: the part of the budget that the sender counts as taken.
    budget_taken: [usize; 2],
    /// What has become free here, and the sender does not know it yet.
    released: usize,
    record: Record,
    record_len: usize,
    destination: Option<Destination>,
}

const OUT: usize = Direction::Send as usize;
const IN: usize = Direction::Recv as usize;

fn between_calls(error: Error) -> CallError {
    (error, Call::between(0))
}

impl Tagged {
    /// Whether any message needs the peer's records.
    #[inline]
    pub fn listens(&self) -> bool {
        !self.waiting[IN].is_empty() || !self.offered.is_empty() || self.destination.is_some()
    }

    #[inline]
    pub fn receives_a_body(&self) -> bool {
        !self.bodies[IN].is_empty()
    }

    /// Whether the budget may be too short for the next send, unless the peer has released some.
    #[inline]
    pub fn is_short_of_budget(&self) -> bool {
        self.budget_taken[OUT] + LONGEST_EAGER + EAGER_OVERHEAD > EAGER_BUDGET
    }

    pub fn heap_bytes(&self) -> usize {
        self.budget_taken[IN] - self.released
            + self.unexpected.len() * size_of::<(u64, u64, Arrival)>()
    }

    #[inline]
    pub fn has_records_to_send(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Whether a round would find nothing to do, unless it is to read all records.
    #[inline]
    pub fn is_idle(&self) -> bool {
        let is_moving = |bodies: &VecDeque<_>| !bodies.is_empty();
        self.touched.is_empty()
            && self.outbox.is_empty()
            && self.pulls.is_empty()
            && !self.listens()
            && !self.bodies.iter().any(is_moving)
    }

    /// Sends an eager message whole to a local peer, if nothing has to go first and its ring has room.
    #[inline]
    pub fn send_at_once(&mut self, team: &Team, message: &Message, body: &[u8]) -> bool {
        let taken = self.budget_taken[OUT] + body.len() + EAGER_OVERHEAD;
        let record = [EAGER | u64::from(message.tag) << 32, message.data.encode(), 0];
        let is_sent = self.waiting[OUT].is_empty()
            && self.outbox.is_empty()
            && body.len() <= LONGEST_EAGER
            && taken <= EAGER_BUDGET
            && team.send_at_once(ContextRank(message.peer), Records, record, body);
        if is_sent {
            self.budget_taken[OUT] = taken;
        }
        is_sent
    }

    /// Announces the sends, and matches the receives, that have become ready.
    pub fn start(&mut self, step: &mut Step<'_>) -> Result<(), CallError> {
        while let Some((direction, tag)) = self.touched.pop() {
            match direction {
                Direction::Send => self.announce(tag, step)?,
                Direction::Recv => self.match_arrivals(tag, step)?,
            }
        }
        Ok(())
    }

    fn announce(&mut self, tag: u32, step: &Step<'_>) -> Result<(), CallError> {
        while let Some(first) = self.waiting[OUT].first(tag) {
            if !first.buffer.is_ready() {
                break;
            }
            first.check_source(step.team)?;
            let send = self.waiting[OUT].pop(tag).expect("it is the first");
            let (data, tagged) = (send.message().data, u64::from(tag) << 32);
            let taken = self.budget_taken[OUT] + data.bytes() + EAGER_OVERHEAD;
            let reference = step.team.refer_to(send.buffer.source(), step.peer);
            if reference.is_none() && data.bytes() <= LONGEST_EAGER && taken <= EAGER_BUDGET {
                self.budget_taken[OUT] = taken;
                self.outbox.push_back(([EAGER | tagged, data.encode(), 0], Some(send)));
            } else {
                let Reference { address, withdrawals } =
                    reference.unwrap_or(Reference { address: 0, withdrawals: 0 });
                self.outbox
                    .push_back(([OFFER | withdrawals << 8 | tagged, data.encode(), address], None));
                self.offered.insert(self.offers[OUT], send);
                self.offers[OUT] += 1;
            }
        }
        Ok(())
    }

    /// The first receive with this tag, if it is ready for a message of `data`.
    fn take_receive(
        &mut self,
        tag: u32,
        data: Data,
        step: &Step<'_>,
    ) -> Result<Option<Box<Posted>>, CallError> {
        let Some(first) = self.waiting[IN].first(tag) else { return Ok(None) };
        if !first.buffer.is_ready() {
            return Ok(None);
        }
        first.check_match(step.team, data.encode())?;
        Ok(self.waiting[IN].pop(tag))
    }

    fn match_arrivals(&mut self, tag: u32, step: &mut Step<'_>) -> Result<(), CallError> {
        while let Some(data) = self.unexpected.first(tag).map(|arrival| arrival.data)
            && let Some(mut receive) = self.take_receive(tag, data, step)?
        {
            match self.unexpected.pop(tag).expect("it is the first").body {
                ArrivedBody::Held(bytes) => {
                    receive.buffer.target().copy_from_slice(&bytes);
                    self.finish_eager(receive, step);
                }
                ArrivedBody::Offered(offer) => self.accept(offer, receive, step),
            }
        }
        Ok(())
    }

    fn accept(
        &mut self,
        Offer { number, reference }: Offer,
        receive: Box<Posted>,
        step: &mut Step<'_>,
    ) {
        step.note_move(&receive);
        if let Some(reference) = reference {
            return self.pulls.push_back((number, reference, receive));
        }
        // With no bytes to wait for, it would end before its sender had been told.
        if receive.message().data.bytes() == 0 {
            return self.outbox.push_back(([TAKEN, number, 0], Some(receive)));
        }
        self.outbox.push_back(([ACCEPT, number, 0], None));
        self.bodies[IN].push_back(receive);
    }

    fn finish_eager(&mut self, receive: Box<Posted>, step: &mut Step<'_>) {
        self.released += receive.message().data.bytes() + EAGER_OVERHEAD;
        if self.released >= EAGER_BUDGET / 2 {
            self.budget_taken[IN] -= self.released;
            self.outbox.push_back(([RELEASE, std::mem::take(&mut self.released) as u64, 0], None));
        }
        step.finish(receive);
    }

    pub fn send_records(&mut self, step: &mut Step<'_>) -> Result<(), CallError> {
        for _ in 0..MOST_IN_A_ROUND {
            let Some((record, message)) = self.outbox.front_mut() else { break };
            // A header goes whole or not at all.
            let is_sent = match message {
                Some(send) if record[0] as u8 == EAGER as u8 => {
                    step.send_body(Records, bytemuck::bytes_of(record), send)?
                }
                _ => {
                    step.send(Records, bytemuck::bytes_of(record), &[], 0).map_err(between_calls)?
                        > 0
                }
            };
            if !is_sent {
                break;
            }
            if let Some((_, Some(message))) = self.outbox.pop_front() {
                step.finish_send(Records, message);
            }
        }
        Ok(())
    }

    pub fn read_records(&mut self, step: &mut Step<'_>) -> Result<(), CallError> {
        for _ in 0..MOST_IN_A_ROUND {
            if self.destination.is_none() {
                let rest = &mut bytemuck::bytes_of_mut(&mut self.record)[self.record_len..];
                self.record_len += step.receive(Records, rest).map_err(between_calls)?;
                if self.record_len < size_of::<Record>() {
                    break;
                }
                self.record_len = 0;
                self.act_on(self.record, step)?;
            }
            if !self.read_eager(step)? {
                break;
            }
        }
        Ok(())
    }

    fn act_on(
        &mut self,
        [first, second, address]: Record,
        step: &mut Step<'_>,
    ) -> Result<(), CallError> {
        let (kind, tag, rank) = (first & 0xff, (first >> 32) as u32, step.team.ranks[step.peer]);
        let garbled = || {
            let message = format!("rank {rank} sent bytes that are not leancomm's protocol");
            between_calls(Error::blaming(ErrorKind::Io, vec![rank], message))
        };
        match kind {
            ACCEPT => {
                let send = self.offered.remove(&second).ok_or_else(garbled)?;
                step.note_move(&send);
                self.bodies[OUT].push_back(send);
            }
            TAKEN => step.finish(self.offered.remove(&second).ok_or_else(garbled)?),
            RELEASE => {
                let left = self.budget_taken[OUT].checked_sub(second as usize);
                self.budget_taken[OUT] = left.ok_or_else(garbled)?;
            }
            OFFER => {
                let (data, withdrawals) =
                    (Data::decode(second).ok_or_else(garbled)?, u64::from(first as u32 >> 8));
                let reference = (address != 0).then_some(Reference { address, withdrawals });
                let offer = Offer { number: self.offers[IN], reference };
                self.offers[IN] += 1;
                match self.take_unless_behind(tag, data, step)? {
                    Some(receive) => self.accept(offer, receive, step),
                    None => self.hold(tag, data, ArrivedBody::Offered(offer)),
                }
            }
            EAGER => {
                let data = Data::decode(second).filter(|data| data.bytes() <= LONGEST_EAGER);
                let data = data.ok_or_else(garbled)?;
                self.budget_taken[IN] += data.bytes() + EAGER_OVERHEAD;
                if self.budget_taken[IN] > EAGER_BUDGET {
                    return Err(garbled());
                }
                self.destination = Some(match self.take_unless_behind(tag, data, step)? {
                    Some(receive) => Destination::Buffer(receive),
                    None => {
                        Destination::Held { tag, data, bytes: vec![0; data.bytes()], filled: 0 }
                    }
                });
            }
            _ => return Err(garbled()),
        }
        Ok(())
    }

    /// As `take_receive`, for a new arrival, which must not overtake the unexpected ones.
    fn take_unless_behind(
        &mut self,
        tag: u32,
        data: Data,
        step: &Step<'_>,
    ) -> Result<Option<Box<Posted>>, CallError> {
        if self.unexpected.first(tag).is_some() {
            Ok(None)
        } else {
            self.take_receive(tag, data, step)
        }
    }

    fn hold(&mut self, tag: u32, data: Data, body: ArrivedBody) {
        self.arrivals += 1;
        self.unexpected.push(tag, self.arrivals, Arrival { data, body });
    }

    /// Returns whether the next record can be read.
    fn read_eager(&mut self, step: &mut Step<'_>) -> Result<bool, CallError> {
        let is_whole = match &mut self.destination {
            None => true,
            Some(Destination::Buffer(receive)) => step.receive_body(Records, 0, receive)?,
            Some(Destination::Held { bytes, filled, .. }) => {
                *filled += step.receive(Records, &mut bytes[*filled..]).map_err(between_calls)?;
                *filled == bytes.len()
            }
        };
        match self.destination.take_if(|_| is_whole) {
            None => {}
            Some(Destination::Buffer(receive)) => self.finish_eager(receive, step),
            Some(Destination::Held { tag, data, bytes, .. }) => {
                self.hold(tag, data, ArrivedBody::Held(bytes));
                self.match_arrivals(tag, step)?;
            }
        }
        Ok(is_whole)
    }

    pub fn pull(&mut self, step: &mut Step<'_>) {
        let Some((number, reference, mut receive)) = self.pulls.pop_front() else { return };
        let Posted { buffer, moved, .. } = &mut *receive;
        let pulled = step.team.pull(step.peer, reference, buffer.target(), moved);
        step.note_move(&receive);
        match pulled {
            Pulled::Nothing | Pulled::Some => self.pulls.push_front((number, reference, receive)),
            // It ends only once the sender will hear of it, whatever this rank does next.
            Pulled::All => self.outbox.push_back(([TAKEN, number, 0], Some(receive))),
            Pulled::Refused => self.accept(Offer { number, reference: None }, receive, step),
        }
    }

    pub fn send_bodies(&mut self, step: &mut Step<'_>) -> Result<(), CallError> {
        for _ in 0..MOST_IN_A_ROUND {
            let Some(first) = self.bodies[OUT].front_mut() else { break };
            if !step.send_body(TaggedBodies, &[], first)? {
                break;
            }
            let sent = self.bodies[OUT].pop_front().expect("it has just moved");
            step.finish_send(TaggedBodies, sent);
        }
        Ok(())
    }

    pub fn receive_bodies(&mut self, step: &mut Step<'_>) -> Result<(), CallError> {
        for _ in 0..MOST_IN_A_ROUND {
            let Some(first) = self.bodies[IN].front_mut() else { break };
            if !step.receive_body(TaggedBodies, 0, first)? {
                break;
            }
            step.finish(self.bodies[IN].pop_front().expect("it has just moved"));
        }
        Ok(())
    }

    /// The sends, and the receives whose messages have come or are coming.
    pub fn committed(&self) -> impl Iterator<Item = &Posted> {
        let has_come = |&(tag, _): &(u32, _)| self.unexpected.of(tag).next().is_some();
        let mut last_tag = None;
        let firsts =
            self.waiting[IN].iter().filter(move |(tag, _)| last_tag.replace(*tag) != Some(*tag));
        let waiting =
            self.waiting[OUT].iter().chain(firsts.filter(has_come)).map(|(_, posted)| posted);
        let arriving = match &self.destination {
            Some(Destination::Buffer(receive)) => Some(receive),
            _ => None,
        };
        let announced = self.outbox.iter().flat_map(|(_, send)| send).chain(self.offered.values());
        waiting
            .chain(announced)
            .chain(self.pulls.iter().map(|(.., receive)| receive))
            .chain(self.bodies.iter().flatten())
            .chain(arriving)
            .map(Box::as_ref)
    }

    pub fn into_messages(self) -> impl Iterator<Item = Box<Posted>> {
        let arriving = match self.destination {
            Some(Destination::Buffer(receive)) => Some(receive),
            _ => None,
        };
        (self.waiting.into_iter().flat_map(ByTag::into_entries))
            .chain(self.outbox.into_iter().flat_map(|(_, send)| send))
            .chain(self.offered.into_values())
            .chain(self.pulls.into_iter().map(|(.., receive)| receive))
            .chain(self.bodies.into_iter().flatten())
            .chain(arriving)
    }
}
