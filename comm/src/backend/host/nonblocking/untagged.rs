//! The messages with tag 0. They match in order, so each is just its type, its length and its bytes.

use std::collections::VecDeque;

use super::step::{MOST_IN_A_ROUND, Posted, Step};
use crate::backend::failure::CallError;
use crate::device::host::StreamPosition;
use crate::op::Direction;
use crate::team::Turns;
use crate::transport::mux::StreamKind::Messages;

const HEADER_BYTES: usize = size_of::<u64>();

#[derive(Default)]
pub(super) struct Untagged {
    /// By direction.
    pub queues: [VecDeque<Box<Posted>>; 2],
    /// The first receive's header, as far as it has arrived.
    heard: [u8; HEADER_BYTES],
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
            let first = &mut self.queues[Direction::Send as usize][0];
            if first.moved == 0 {
                first.check_source()?;
            }
            if !step.send_body(Messages, &first.message().data.encode().to_ne_bytes(), first)? {
                break;
            }
            let sent = self.pass_turn(turns, step, Direction::Send);
            step.finish_send(Messages, sent);
        }
        Ok(())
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
                first.check_match(step.team, u64::from_ne_bytes(self.heard))?;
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
