//! The deadline of one wait for NCCL.

use std::time::Duration;

use crate::op::Call;
use crate::os::Deadline;
use crate::team::{Suspects, Team};
use crate::types::Result;

pub(in crate::backend::ccl) struct Watch {
    pub deadline: Deadline,
}

impl Watch {
    pub fn new(team: &Team) -> Self {
        Self { deadline: Deadline::new(team.channel.timeout) }
    }

    /// Warns, or fails with `Timeout`, when it is time. `suspects` gets the time without a
    /// heartbeat after which a process counts as stopped.
    pub fn poll(
        &mut self,
        team: &Team,
        call: Call,
        suspects: impl FnOnce(Duration) -> Suspects,
    ) -> Result<()> {
        const NOBODY: &str = "NCCL, which all ranks have entered (NCCL_DEBUG=WARN may say more)";
        let silence = (self.deadline.timeout() / 4).max(5 * Deadline::TICK);
        team.check_gpu_deadline(call, &mut self.deadline, suspects(silence), NOBODY)
    }
}
