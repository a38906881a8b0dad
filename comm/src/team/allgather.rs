//! An allgather of any number of bytes from each member. It is slow, and not for buffers, but it
//! works after the members' calls have differed.

use super::members::Team;
use super::session::Session;
use super::transfer::{Transfer, TransferHeader};
use crate::op::Call;
use crate::transport::mux::StreamKind;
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
        if !self.spans_nodes() || !self.is_leader() {
            return Ok((!self.spans_nodes()).then_some(local));
        }
        let (own, call) = (encode(&local), session.call());
        let lengths = self.between_leaders(
            call,
            &(own.len() as u32).to_le_bytes(),
            &vec![4; self.nodes.len()],
        )?;
        let lengths: Vec<_> = lengths
            .iter()
            .map(|bytes| bytemuck::pod_read_unaligned::<u32>(bytes) as usize)
            .collect();
        if lengths.iter().sum::<usize>() > limit {
            return Ok(None);
        }
        let mut all = vec![Vec::new(); self.size()];
        for (node, bytes) in self.nodes.iter().zip(self.between_leaders(call, &own, &lengths)?) {
            for (&member, bytes) in
                node.members.iter().zip(decode::<Vec<_>>(&bytes).unwrap_or_default())
            {
                all[member.0] = bytes;
            }
        }
        Ok(Some(all))
    }

    /// Every leader's bytes, by node.
    fn between_leaders(&self, call: Call, own: &[u8], lengths: &[usize]) -> Result<Vec<Vec<u8>>> {
        let mut all: Vec<_> = lengths.iter().map(|&len| vec![0; len]).collect();
        all[self.own_node.0] = own.to_vec();
        let mut transfers = Vec::new();
        for (node, into) in
            self.nodes.iter().zip(&mut all).filter(|(node, _)| node.leader != self.own)
        {
            transfers.push(Transfer::to(node.leader, TransferHeader::default(), own));
            transfers.push(Transfer::from(node.leader, TransferHeader::default(), into));
        }
        self.transfer(call, StreamKind::SideChannel, &mut transfers, false)?;
        Ok(all)
    }
}

fn within_node(session: &mut Session<'_>, own: &[u8]) -> Result<Vec<Vec<u8>>> {
    session.write_inline(&own.len().to_ne_bytes());
    session.exchange()?;
    let room_for = |member| vec![0; session.incoming(member).number()];
    let mut all: Vec<_> = session.channel().members().map(room_for).collect();
    for start in (0..all.iter().map(Vec::len).max().unwrap_or(0)).step_by(PAYLOAD_BYTES) {
        let piece = |len: usize| start.min(len)..len.min(start + PAYLOAD_BYTES);
        session.write_inline(&own[piece(own.len())]);
        session.exchange()?;
        for (member, bytes) in session.channel().members().zip(&mut all) {
            let piece = piece(bytes.len());
            session.incoming(member).read(&mut bytes[piece]);
        }
    }
    Ok(all)
}
