//! A second team of a GPU context's members, for what goes over the host transports. The first
//! team's slots are taken up by the operation log.

use std::sync::{Mutex, MutexGuard};

use crate::backend::HostCall;
use crate::backend::host::CollectiveState;
use crate::op::Call;
use crate::os::lock;
use crate::team::{Cursor, Interrupt, Team};
use crate::types::Result;

pub(super) struct HostLinks {
    pub team: Team,
    /// `None` once the team is closed.
    state: Mutex<Option<CollectiveState>>,
}

/// The right to run the next call. Other threads' calls wait meanwhile.
pub(super) struct HostTurn<'a>(&'a Team, MutexGuard<'a, Option<CollectiveState>>);

impl HostLinks {
    pub fn new(team: Team, cursor: Cursor) -> Self {
        Self { state: Mutex::new(Some(CollectiveState::new(&team, cursor))), team }
    }

    pub fn take_turn(&self) -> HostTurn<'_> {
        HostTurn(&self.team, lock(&self.state))
    }

    /// Ends the running call, if any, and leaves the team.
    pub fn close(&self) {
        self.team.channel.interrupt(Interrupt::Abandon);
        if lock(&self.state).take().is_some() {
            self.team.channel.publish_cause();
            self.team.channel.close();
        }
    }
}

impl Drop for HostLinks {
    fn drop(&mut self) {
        self.close();
    }
}

impl HostTurn<'_> {
    /// The inner error is a refusal by all ranks.
    pub fn run(&mut self, call: Call, steps: &mut dyn HostCall) -> Result<Result<()>> {
        let state = self.1.as_mut().ok_or_else(|| self.0.channel.interrupted())?;
        state.run_host_call(self.0, call, steps)
    }
}

/// Peers may have begun the call, and must hear of a failure that has kept this rank from it.
impl Drop for HostTurn<'_> {
    fn drop(&mut self) {
        if self.1.is_some() {
            self.0.channel.publish_cause();
        }
    }
}
