//! What a rank has once start-up is over.

use std::sync::Arc;

use super::notice::LauncherNotices;
use super::settings::Settings;
use crate::control::{Endpoint, Handler, new_endpoint};
use crate::transport::ProgressThread;
use crate::transport::shm::SharedMemory;
use crate::types::{Error, MAX_LOCAL_RANKS, Result};

/// This rank's place among those on its host.
#[derive(Clone, Copy)]
pub(crate) struct LocalRanks {
    pub rank: usize,
    pub size: usize,
    /// Its index among all ranks that the launcher has started on the host, which picks its GPU.
    /// The job may be only some of those ranks.
    pub device: usize,
}

/// This rank's place in its job.
pub(crate) struct Job {
    pub rank: usize,
    /// Every world rank, in order.
    pub ranks: Arc<[usize]>,
    pub local: LocalRanks,
    pub endpoint: Arc<Endpoint>,
    pub(super) notices: LauncherNotices,
    pub(super) _service: Option<ProgressThread<Handler>>,
}

impl Job {
    pub(super) fn of_one_node(host: SharedMemory, rank: usize, ranks: Arc<[usize]>) -> Self {
        let local = LocalRanks { rank, size: ranks.len(), device: rank };
        Self {
            rank,
            ranks,
            local,
            endpoint: new_endpoint(host, None),
            notices: LauncherNotices::default(),
            _service: None,
        }
    }

    /// A job whose ranks all live in this process.
    pub fn local(size: usize, settings: &Settings) -> Result<Vec<Self>> {
        if !(1..=MAX_LOCAL_RANKS).contains(&size) {
            return Err(Error::invalid(format!(
                "a local job has 1 to {MAX_LOCAL_RANKS} ranks, not {size}"
            )));
        }
        let (hosts, ranks) =
            (SharedMemory::within_process(size, settings.staging_bytes)?, Arc::from_iter(0..size));
        Ok(hosts
            .into_iter()
            .enumerate()
            .map(|(rank, host)| Self::of_one_node(host, rank, ranks.clone()))
            .collect())
    }

    /// Lets the launcher know if this rank has failed because of another rank.
    pub fn tell_launcher(&self, error: &Error) {
        self.notices.send(error);
    }
}
