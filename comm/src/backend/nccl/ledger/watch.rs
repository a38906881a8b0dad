//! The deadline of one wait for NCCL.

use crate::link::shm::Tally;
use crate::link::{Suspects, Team};
use crate::os::Patience;
use crate::vocabulary::{Call, Result};

pub(in crate::backend::nccl) struct Watch {
    pub patience: Patience,
    /// The pulses on this island half way to the deadline.
    pulses: Vec<u64>,
}

impl Watch {
    pub fn new(team: &Team) -> Self {
        Self { patience: Patience::new(team.channel.timeout), pulses: Vec::new() }
    }

    /// Warns, or fails with `Timeout`, when it is time. `suspects` gets pulses that a running
    /// process has left behind by now, if there are any yet.
    pub fn look(
        &mut self,
        team: &Team,
        call: Call,
        suspects: impl FnOnce(&[u64]) -> Suspects,
    ) -> Result<()> {
        const NOBODY: &str = "NCCL, which all ranks have entered (NCCL_DEBUG=WARN may say more)";
        let (waited, timeout) = (self.patience.waited(), self.patience.timeout());
        let suspects = suspects(if waited >= timeout / 4 * 3 { &self.pulses } else { &[] });
        if self.pulses.is_empty() && waited >= timeout / 2 {
            self.pulses = (0..team.channel.size())
                .map(|seat| team.journal().read(seat, Tally::Pulse))
                .collect();
        }
        team.keep_watch(call, &mut self.patience, suspects, NOBODY)
    }
}
