//! The mismatch report of a GPU context, for calls with lists (of counts, or a group's operations).
//!
//! Every member sends its call record to the coordinator, which fails the context with the error.
//! The others learn of it as of any failure. Nothing here waits, since the watchdog runs it.

use std::time::{Duration, Instant};

use crate::backend::failure::CallError;
use crate::control::{MAX_CALL_RECORD_BYTES, mismatch_error};
use crate::team::{SideChannel, SideMessage, Team};
use crate::transport::mux::StreamKind;
use crate::types::{ContextRank, Result, decode, encode};

/// After this time the coordinator fails without the lists. After twice this time, so does any rank
/// that has compared the signatures.
const TIME_TO_COLLECT: Duration = Duration::from_secs(2);

pub(super) struct MismatchReport {
    since: Instant,
    /// What the signatures show, on a rank that has compared them.
    pub finding: Option<CallError>,
    /// The side channel to the coordinator, or on the coordinator one to each other member.
    channels: Vec<SideChannel>,
    /// On the coordinator: each member's length-prefixed call record, as far as it has arrived.
    arrived: Vec<Vec<u8>>,
}

impl MismatchReport {
    pub fn open(team: &Team, finding: Option<CallError>, record: &[u8]) -> Self {
        let coordinator = if team.spans_nodes() { team.coordinator() } else { ContextRank(0) };
        let mut own = encode(&record);
        let channel = |member| SideChannel::new(member, StreamKind::Collectives);
        let (mut channels, mut arrived) = (vec![channel(coordinator)], Vec::new());
        if team.own == coordinator {
            channels =
                team.members().filter(|&member| member != coordinator).map(channel).collect();
            arrived.resize(team.size(), Vec::new());
            arrived[coordinator.0] = own;
        } else {
            own.resize(own.len().next_multiple_of(size_of::<SideMessage>()), 0);
            own.chunks(size_of::<SideMessage>())
                .for_each(|note| channels[0].push(bytemuck::pod_read_unaligned(note)));
        }
        Self { since: Instant::now(), finding, channels, arrived }
    }

    /// Fails with the mismatch error, once this rank has it.
    pub fn advance(&mut self, team: &Team) -> Result<(), CallError> {
        let is_coordinator = !self.arrived.is_empty();
        let records = if is_coordinator {
            self.collect(team)
        } else {
            self.channels[0].flush(team).map(|_| None)
        };
        let Some((finding, call)) = &self.finding else { return Ok(()) };
        match records {
            Ok(Some(records)) => {
                Err((mismatch_error(&team.ranks, &records).unwrap_or(finding.clone()), *call))
            }
            Ok(None)
                if self.since.elapsed() < TIME_TO_COLLECT * if is_coordinator { 1 } else { 2 } =>
            {
                Ok(())
            }
            _ => Err((finding.clone(), *call)),
        }
    }

    fn collect(&mut self, team: &Team) -> Result<Option<Vec<Vec<u8>>>> {
        for channel in &mut self.channels {
            let arrived = &mut self.arrived[channel.member.0];
            while arrived.len() < MAX_CALL_RECORD_BYTES / team.size()
                && let Some(note) = channel.next(team)?
            {
                arrived.extend_from_slice(bytemuck::bytes_of(&note));
            }
        }
        Ok(self.arrived.iter().map(|bytes| decode(bytes)).collect())
    }
}
