//! An allgather of any number of bytes from each member. It is slow, and not for buffers, but it
//! works after the members' calls have differed.

use super::members::Team;
use super::session::Session;
use super::traffic::{Head, Transfer};
use crate::op::Call;
use crate::transport::mux::Purpose;
use crate::transport::shm::PAYLOAD_BYTES;
use crate::types::{Result, decode, encode};

impl Team {
    /// Every member's bytes. If the team spans nodes, only the leaders get them, and only if the
    /// other nodes have no more than `limit` in all.
    pub fn allgather_bytes(
        &self,
        session: &mut Session<'_>,
        own: &[u8],
        limit: usize,
    ) -> Result<Option<Vec<Vec<u8>>>> {
        let local = within_node(session, own)?;
        if !self.spans_islands() || !self.is_leader() {
            return Ok((!self.spans_islands()).then_some(local));
        }
        let (own, call) = (encode(&local), session.call());
        let lengths = self.between_leaders(
            call,
            &(own.len() as u32).to_le_bytes(),
            &vec![4; self.islands.len()],
        )?;
        let lengths: Vec<_> = lengths
            .iter()
            .map(|bytes| bytemuck::pod_read_unaligned::<u32>(bytes) as usize)
            .collect();
        if lengths.iter().sum::<usize>() > limit {
            return Ok(None);
        }
        let mut all = vec![Vec::new(); self.size()];
        for (island, bytes) in self.islands.iter().zip(self.between_leaders(call, &own, &lengths)?)
        {
            for (&member, bytes) in
                island.members.iter().zip(decode::<Vec<_>>(&bytes).unwrap_or_default())
            {
                all[member.0] = bytes;
            }
        }
        Ok(Some(all))
    }

    /// Every leader's bytes, by node.
    fn between_leaders(&self, call: Call, own: &[u8], lengths: &[usize]) -> Result<Vec<Vec<u8>>> {
        let mut all: Vec<_> = lengths.iter().map(|&len| vec![0; len]).collect();
        all[self.own_island.0] = own.to_vec();
        let mut transfers = Vec::new();
        for (island, into) in
            self.islands.iter().zip(&mut all).filter(|(island, _)| island.leader != self.own)
        {
            transfers.push(Transfer::to(island.leader, Head::default(), own));
            transfers.push(Transfer::from(island.leader, Head::default(), into));
        }
        self.transfer(call, Purpose::Asides, &mut transfers, false)?;
        Ok(all)
    }
}

fn within_node(session: &mut Session<'_>, own: &[u8]) -> Result<Vec<Vec<u8>>> {
    session.enclose(&own.len().to_ne_bytes());
    session.exchange()?;
    let room_for = |member| vec![0; session.incoming(member).number()];
    let mut all: Vec<_> = session.channel().members().map(room_for).collect();
    for start in (0..all.iter().map(Vec::len).max().unwrap_or(0)).step_by(PAYLOAD_BYTES) {
        let piece = |len: usize| start.min(len)..len.min(start + PAYLOAD_BYTES);
        session.enclose(&own[piece(own.len())]);
        session.exchange()?;
        for (member, bytes) in session.channel().members().zip(&mut all) {
            let piece = piece(bytes.len());
            session.incoming(member).read(&mut bytes[piece]);
        }
    }
    Ok(all)
}
