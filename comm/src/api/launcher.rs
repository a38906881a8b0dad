//! What the `leancomm` command needs beyond the public API. It changes with every release.

use std::time::Duration;

use super::CommContextManager;
use crate::bootstrap::{Job, Settings};
use crate::os::Environment;
pub use crate::transport::shm::{ContextSnapshot, OpenCall, ProcessState, RankSnapshot};
pub use crate::transport::{JobSnapshot, Reach, observe};
use crate::types::Result;

/// Makes a job of the hosts' commands, which meet at the master's host and port, under an id.
/// They wait for each other `extra_time` longer than ranks do.
pub fn meet_hosts(
    master: (&str, u16, Option<&str>),
    node_rank: Option<usize>,
    nodes: usize,
    extra_time: Duration,
) -> Result<CommContextManager> {
    let env = Environment::current();
    let mut settings = Settings { trace_folder: None, ..Settings::read(&env, None, None)? };
    settings.timeout.duration = settings.timeout.duration.saturating_add(extra_time);
    settings.ports.retain(|&port| port != master.1);
    CommContextManager::new(
        Job::join_launchers(master, (node_rank, nodes), &settings, &env)?,
        &settings,
    )
}
