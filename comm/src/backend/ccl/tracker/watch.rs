//! The deadline of one wait for NCCL.

use std::time::Duration;

use crate::op::Call;
use crate::os::Deadline;
use crate::team::{Suspects, Team};
use crate::types::Result;
use crate::vendor::Vendor;

pub(in crate::backend::ccl) struct Watch {
    pub deadline: Deadline,
    /// Whom a timeout blames if no rank is late.
    nobody: String,
}

impl Watch {
    pub fn new(team: &Team, Vendor { library_name, debug_setting, .. }: &Vendor) -> Self {
        let nobody =
            format!("{library_name}, which all ranks have entered ({debug_setting} may say more)");
        Self { deadline: Deadline::new(&team.channel.timeout), nobody }
    }

    /// Warns, or fails with `Timeout`, when it is time. `suspects` gets the time without a
    /// heartbeat after which a process counts as stopped.
    pub fn poll(
        &mut self,
        team: &Team,
        call: Call,
        suspects: impl FnOnce(Duration) -> Suspects,
    ) -> Result<()> {
        let silence = (self.deadline.timeout() / 4).max(5 * Deadline::TICK);
        team.check_gpu_deadline(call, &mut self.deadline, suspects(silence), &self.nobody)
    }
}
