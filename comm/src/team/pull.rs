//! Receiving a message that has come as a reference to its sender's buffer.

use super::Team;
use crate::control::Handler;
use crate::transport::mux::{Connection, StreamKind, StreamSet};
use crate::transport::shm::Reference;
use crate::types::{ContextRank, Result};

/// So that whoever needs one of the reader's locks gets it within a millisecond or two.
const LONGEST_READ: usize = 4 << 20;

/// The answer to a reference with tag 0. After any other byte, the sender puts the bytes on the stream.
pub(crate) const TAKEN: u8 = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pulled {
    Nothing,
    Some,
    All,
    /// The bytes have to come through the ring.
    Refused,
}

impl Team {
    /// `None` if the bytes are to go through the connection.
    #[inline]
    pub fn refer_to(&self, bytes: &[u8], reader: ContextRank) -> Option<Reference> {
        let is_long = bytes.len() >= self.channel.chunks().single_copy_bytes;
        let reader = self.handle_of(reader).filter(|_| is_long)?;
        self.channel.shm().refer_to(bytes, reader.owner())
    }

    /// Reads more into `into`, of which `filled` bytes are there.
    pub fn pull(
        &self,
        owner: ContextRank,
        reference: Reference,
        into: &mut [u8],
        filled: &mut usize,
    ) -> Pulled {
        let end = into.len().min(*filled + LONGEST_READ);
        let has_read = self.handle_of(owner).is_some_and(|owner| {
            self.channel.shm().follow(owner.owner(), reference, *filled, &mut into[*filled..end])
        });
        *filled = if has_read { end } else { 0 };
        match has_read {
            true if end == into.len() => Pulled::All,
            true => Pulled::Some,
            false => Pulled::Refused,
        }
    }
}

/// A reference with tag 0, from after its first word until it has been answered.
#[derive(Default)]
pub(crate) struct UntaggedPull {
    words: [u64; 2],
    heard: usize,
    filled: usize,
    answer: Option<Pulled>,
}

impl UntaggedPull {
    pub fn advance(
        &mut self,
        (team, owner): (&Team, ContextRank),
        connection: &mut Connection<Handler>,
        into: &mut [u8],
        spared: StreamSet,
    ) -> Result<Pulled> {
        let rest = &mut bytemuck::bytes_of_mut(&mut self.words)[self.heard..];
        if !rest.is_empty() {
            let (wanted, heard) = (
                rest.len(),
                connection.receive_beside(team.key(StreamKind::Messages), rest, spared)?,
            );
            self.heard += heard;
            if heard < wanted {
                return Ok(Pulled::Nothing);
            }
        }
        let reference = Reference { address: self.words[0], withdrawals: self.words[1] };
        let answer =
            self.answer.unwrap_or_else(|| team.pull(owner, reference, into, &mut self.filled));
        if answer == Pulled::Some {
            return Ok(answer);
        }
        self.answer = Some(answer);
        connection.expect_nothing(team.key(StreamKind::Messages));
        let receipt = [if answer == Pulled::All { TAKEN } else { 0 }];
        let sent = connection.send_beside(team.key(StreamKind::Receipts), &receipt, &[], spared)?;
        Ok(if sent > 0 { answer } else { Pulled::Nothing })
    }
}
