//! The mismatch report of a GPU context, for calls with lists (of counts, or a group's operations).
//!
//! Every member sends its call record to the coordinator, which fails the context with the error.
//! The others learn of it as of any failure. Nothing here waits, since the watchdog runs it.

use std::time::{Duration, Instant};

use super::watch::Trouble;
use crate::control::{MAX_INQUEST_BYTES, verdict};
use crate::team::{Note, Notes, Team};
use crate::transport::mux::Purpose;
use crate::types::{ContextRank, Result, decode, encode};

/// After this time the coordinator fails without the lists. After twice this time, so does any rank
/// that has compared the signatures.
const TIME_TO_STATE: Duration = Duration::from_secs(2);

pub(super) struct Dispute {
    since: Instant,
    /// What the signatures show, on a rank that has compared them.
    pub finding: Option<Trouble>,
    /// The side channel to the coordinator, or on the coordinator one to each other member.
    lines: Vec<Notes>,
    /// On the coordinator: each member's length-prefixed call record, as far as it has arrived.
    arrived: Vec<Vec<u8>>,
}

impl Dispute {
    pub fn open(team: &Team, finding: Option<Trouble>, statement: &[u8]) -> Self {
        let judge = if team.spans_islands() { team.chief() } else { ContextRank(0) };
        let mut own = encode(&statement);
        let line = |member| Notes::new(member, Purpose::Collectives);
        let (mut lines, mut arrived) = (vec![line(judge)], Vec::new());
        if team.own == judge {
            lines = team.members().filter(|&member| member != judge).map(line).collect();
            arrived.resize(team.size(), Vec::new());
            arrived[judge.0] = own;
        } else {
            own.resize(own.len().next_multiple_of(size_of::<Note>()), 0);
            own.chunks(size_of::<Note>())
                .for_each(|note| lines[0].push(bytemuck::pod_read_unaligned(note)));
        }
        Self { since: Instant::now(), finding, lines, arrived }
    }

    /// Fails with the mismatch error, once this rank has it.
    pub fn advance(&mut self, team: &Team) -> Result<(), Trouble> {
        let is_judge = !self.arrived.is_empty();
        let statements =
            if is_judge { self.collect(team) } else { self.lines[0].flush(team).map(|_| None) };
        let Some((finding, call)) = &self.finding else { return Ok(()) };
        match statements {
            Ok(Some(statements)) => {
                Err((verdict(&team.ranks, &statements).unwrap_or(finding.clone()), *call))
            }
            Ok(None) if self.since.elapsed() < TIME_TO_STATE * if is_judge { 1 } else { 2 } => {
                Ok(())
            }
            _ => Err((finding.clone(), *call)),
        }
    }

    fn collect(&mut self, team: &Team) -> Result<Option<Vec<Vec<u8>>>> {
        for line in &mut self.lines {
            let arrived = &mut self.arrived[line.member.0];
            while arrived.len() < MAX_INQUEST_BYTES / team.size()
                && let Some(note) = line.next(team)?
            {
                arrived.extend_from_slice(bytemuck::bytes_of(&note));
            }
        }
        Ok(self.arrived.iter().map(|bytes| decode(bytes)).collect())
    }
}
