//! A call under graph capture. It has no kernel to watch, but NCCL may connect to peers during it.

use std::time::Duration;

use super::Watch;
use super::collectives::{Stage, check_peers, suspects_on_any_node};
use crate::backend::failure::CallError;
use crate::op::{Call, Op};
use crate::team::{LogCounter, Suspects, Team};
use crate::types::{ContextRank, Result};
use crate::vendor::Vendor;

pub(super) struct Capture {
    pub call: Call,
    /// How many collectives this rank has captured, including this call.
    collectives: u64,
    /// The other members in its messages, or `None` for a collective.
    peers: Option<Vec<ContextRank>>,
    watch: Option<Watch>,
}

impl Capture {
    pub fn begin(team: &Team, call: Call, ops: impl Iterator<Item = Op>) -> Self {
        let peer = |op: Op| Some(ContextRank(op.message()?.peer));
        let peers = call
            .is_message()
            .then(|| ops.filter_map(peer).filter(|&peer| peer != team.own).collect());
        let log = team.log();
        let collectives =
            log.read(team.channel.own(), LogCounter::Captured) + u64::from(peers.is_none());
        log.publish(LogCounter::Captured, collectives);
        Self { call, collectives, peers, watch: None }
    }

    pub fn end(self, team: &Team) {
        if self.watch.is_some() {
            team.channel.clear_wait_record();
        }
    }

    pub fn check_peers(&self, team: &Team) -> Result<()> {
        let Some(peers) = &self.peers else { return check_peers(team, u64::MAX) };
        team.refresh_deaths();
        peers.iter().for_each(|&peer| team.announce_interest(peer));
        team.check_status(peers.iter().copied())
    }

    pub fn check_deadline(&mut self, team: &Team, vendor: &Vendor) -> Result<(), CallError> {
        let suspects = |silence: Duration| match &self.peers {
            Some(peers) => Suspects(peers.clone(), "to capture its part"),
            None => {
                let stages = [Stage::Captured, Stage::Running];
                suspects_on_any_node(team, &stages, self.collectives, silence)
            }
        };
        let watch = self.watch.get_or_insert_with(|| Watch::new(team, vendor));
        watch.poll(team, self.call, suspects).map_err(|error| (error, self.call))
    }
}
