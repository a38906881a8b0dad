//! Alltoall, gather and scatter between nodes: a pairwise exchange among all members.

use leancomm_kernels::copy_slice;

use super::hierarchy::{Hierarchy, Transfers, cut};
use crate::op::Pairwise;
use crate::team::{Transfer, TransferHeader};
use crate::types::{ContextRank, Result};

impl Hierarchy<'_, '_> {
    /// Alltoall, gather and scatter: each byte has one receiver, and goes directly to it.
    pub(super) fn pairwise(
        &mut self,
        Pairwise { sent, received, .. }: &Pairwise<'_>,
        source: &[u8],
        target: &mut [u8],
    ) -> Result<()> {
        self.agree()?;
        let (own, size) = (self.team.own.0, self.team.size());
        let receivers = (own + 1..size).chain(0..own);
        let mut transfers: Transfers<'_> = receivers
            .map(|member| {
                Transfer::to(
                    ContextRank(member),
                    TransferHeader::default(),
                    &source[sent.at(member)],
                )
            })
            .collect();
        for (member, block) in cut(target, (0..size).map(|member| received.at(member))).enumerate()
        {
            if member == own {
                copy_slice(
                    &source[sent.at(own)],
                    block,
                    block.len() >= self.team.channel.chunks().huge_bytes,
                );
            } else {
                transfers.push(Transfer::from(
                    ContextRank(member),
                    TransferHeader::default(),
                    block,
                ));
            }
        }
        self.transfer(&mut transfers)
    }
}
