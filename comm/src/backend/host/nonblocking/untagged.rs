//! The messages with tag 0. They match in order, so each is just its type, its length and its bytes.
//! A long one between local peers has a reference in place of its bytes, and waits for a receipt.

use std::collections::VecDeque;

use super::step::{MOST_IN_A_ROUND, Posted, Step};
use crate::backend::failure::CallError;
use crate::device::host::StreamPosition;
use crate::op::{Data, Direction};
use crate::team::{Pulled, TAKEN, Turns, UntaggedPull};
use crate::transport::mux::StreamKind::{Messages, Receipts};

const HEADER_BYTES: usize = size_of::<u64>();

#[derive(Default)]
pub(super) struct Untagged {
    /// By direction.
    pub queues: [VecDeque<Box<Posted>>; 2],
    /// The first receive's header, as far as it has arrived.
    heard: [u8; HEADER_BYTES],
    /// While the first receive follows a reference.
    pull: Option<UntaggedPull>,
    /// The first send has gone as a reference.
    pub awaits_receipt: bool,
}

impl Untagged {
    /// Whether the first message in this direction may use the byte stream.
    #[inline]
    pub fn can_move(&mut self, turns: &Turns, direction: Direction) -> bool {
        self.queues[direction as usize].front_mut().is_some_and(|first| {
            first.moved > 0
                || first.buffer.is_ready() && turns.get(&first.message(), first.turn).has_come()
        })
    }

    pub fn send(&mut self, turns: &Turns, step: &mut Step<'_>) -> Result<(), CallError> {
        for _ in 0..MOST_IN_A_ROUND {
            if !self.can_move(turns, Direction::Send) {
                break;
            }
            if !self.send_first(step)? {
                break;
            }
            let sent = self.pass_turn(turns, step, Direction::Send);
            step.finish_send(Messages, sent);
        }
        Ok(())
    }

    /// Returns whether the first send needs the byte stream no longer.
    #[inline]
    fn send_first(&mut self, step: &mut Step<'_>) -> Result<bool, CallError> {
        let first = &mut self.queues[Direction::Send as usize][0];
        let word = first.message().data.encode();
        if first.moved == 0 {
            first.check_source(step.team)?;
            if let Some(reference) = step.team.refer_to(first.buffer.source(), step.peer) {
                let words = [word | Data::BY_REFERENCE, reference.address, reference.withdrawals];
                let sent = step.send(Messages, bytemuck::bytes_of(&words), &[], 0);
                self.awaits_receipt = sent.map_err(|error| first.blame(error))? > 0;
                first.moved = if self.awaits_receipt { HEADER_BYTES } else { 0 };
                return Ok(false);
            }
        }
        if self.awaits_receipt {
            let mut receipt = [0];
            self.awaits_receipt =
                step.receive(Receipts, &mut receipt).map_err(|error| first.blame(error))? == 0;
            if self.awaits_receipt || receipt == [TAKEN] {
                return Ok(!self.awaits_receipt);
            }
        }
        step.send_body(Messages, &word.to_ne_bytes(), first)
    }

    pub fn receive(&mut self, turns: &Turns, step: &mut Step<'_>) -> Result<(), CallError> {
        for _ in 0..MOST_IN_A_ROUND {
            if !self.can_move(turns, Direction::Recv) {
                break;
            }
            let first = &mut self.queues[Direction::Recv as usize][0];
            if first.moved < HEADER_BYTES {
                // So that the credit for the body does not wait for the header.
                let bytes = HEADER_BYTES - first.moved + first.message().data.bytes();
                step.connection.expect(step.team.key(Messages), bytes);
                let header = step.receive(Messages, &mut self.heard[first.moved..]);
                first.moved += header.map_err(|error| first.blame(error))?;
                if first.moved < HEADER_BYTES {
                    break;
                }
                let word = u64::from_ne_bytes(self.heard);
                first.check_match(step.team, word & !Data::BY_REFERENCE)?;
                self.pull = (word & Data::BY_REFERENCE != 0).then(UntaggedPull::default);
            }
            if let Some(pull) = &mut self.pull {
                let pulled = pull.advance(
                    (step.team, step.peer),
                    &mut step.connection,
                    first.buffer.target(),
                    step.spared,
                );
                match pulled.map_err(|error| first.blame(error))? {
                    Pulled::Nothing => break,
                    Pulled::Some => {
                        step.note_move(first);
                        break;
                    }
                    Pulled::All => first.moved += first.message().data.bytes(),
                    Pulled::Refused => {}
                }
                self.pull = None;
            }
            if !step.receive_body(Messages, HEADER_BYTES, first)? {
                break;
            }
            let received = self.pass_turn(turns, step, Direction::Recv);
            step.finish(received);
        }
        Ok(())
    }

    fn pass_turn(&mut self, turns: &Turns, step: &Step<'_>, direction: Direction) -> Box<Posted> {
        let queue = &mut self.queues[direction as usize];
        let first = queue.pop_front().expect("it has just moved");
        let is_next_ours =
            queue.front().is_some_and(|next| next.turn == first.turn.wrapping_add(1));
        if turns.get(&first.message(), first.turn).pass() && !is_next_ours {
            step.team.channel.endpoint.shm.doorbell().ring();
        }
        first
    }

    /// What the first message waits for on this rank, if it is no later than the message `number`.
    pub fn local_wait(
        &self,
        turns: &Turns,
        direction: Direction,
        number: u64,
    ) -> Option<StreamPosition> {
        let first =
            self.queues[direction as usize].front().filter(|first| first.number() <= number)?;
        let is_behind = !turns.get(&first.message(), first.turn).has_come();
        first
            .local_wait()
            .or_else(|| first.behind.clone().filter(|work| is_behind && !work.is_done()))
    }
}
