//! Building a manager with settings from the program.

use std::fmt;
use std::time::Duration;

use super::CommContextManager;
use crate::bootstrap::{Exchange, Given, Job, Settings, send_failure};
use crate::os::Environment;
use crate::types::{Error, ErrorKind, Result};

/// Builds a [`CommContextManager`]. Whatever is not set here comes from the environment.
///
/// It is not `Send`, since an [`exchange`](Self::exchange) need not be.
///
/// ```
/// use std::time::Duration;
///
/// let manager = leancomm::CommContextManager::builder()
///     .rank(0)
///     .world_size(1)
///     .rendezvous("localhost:29500")
///     .timeout(Duration::from_secs(30))
///     .build()?;
/// # Ok::<(), leancomm::Error>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct ManagerBuilder<'a> {
    given: Given,
    secret: Option<String>,
    timeout: Option<Duration>,
    exchange: Option<Exchange<'a>>,
}

impl<'a> ManagerBuilder<'a> {
    /// This process's rank, from 0, in place of the launcher's.
    pub fn rank(mut self, rank: usize) -> Self {
        self.given.rank = Some(rank);
        self
    }

    /// The number of ranks, at most 65,536, in place of the launcher's.
    pub fn world_size(mut self, world_size: usize) -> Self {
        self.given.world_size = Some(world_size);
        self
    }

    /// `HOST:PORT`, in place of `MASTER_ADDR` and `MASTER_PORT`. On one host it only names the job,
    /// and no port is opened. Across hosts, rank 0 listens on this address during start-up.
    pub fn rendezvous(mut self, address: impl Into<String>) -> Self {
        self.given.rendezvous = Some(address.into());
        self
    }

    /// A string of at most 1024 bytes that all ranks must share, in place of `LEANCOMM_SECRET`.
    pub fn secret(mut self, secret: impl Into<String>) -> Self {
        self.secret = Some(secret.into());
        self
    }

    /// How long to wait for a silent peer, in place of `LEANCOMM_TIMEOUT`. It must be above zero.
    /// `Duration::MAX` means no deadline.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Finds the peers through the program's own allgather instead of a launcher.
    ///
    /// [`build`](Self::build) calls `allgather` up to twice, with the same number of bytes on all
    /// ranks. `allgather` must return all ranks' bytes, concatenated in rank order, from which
    /// leancomm also learns the rank and the world size. The bytes hold the job's secret, so they
    /// must reach nobody else. `allgather` must enforce its own deadline. An error from it gets the
    /// kind `Io`, unless it is already a leancomm error.
    ///
    /// ```
    /// let alone = |own: &[u8]| Ok::<_, std::io::Error>(own.to_vec());
    /// let manager = leancomm::CommContextManager::builder().exchange(alone).build()?;
    /// assert_eq!(manager.world_size(), 1);
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn exchange<E: Into<Box<dyn std::error::Error + Send + Sync>>>(
        mut self,
        mut allgather: impl FnMut(&[u8]) -> Result<Vec<u8>, E> + 'a,
    ) -> Self {
        let failed = |cause: E| match cause.into().downcast::<Error>() {
            Ok(ours) => *ours,
            Err(cause) => {
                Error::new(ErrorKind::Io, format!("the program's exchange failed: {cause}"))
            }
        };
        self.exchange = Some(Box::new(move |own| allgather(own).map_err(failed)));
        self
    }

    /// Runs the rendezvous with the other ranks. It blocks until all of them have made the call.
    ///
    /// # Errors
    ///
    /// As [`CommContextManager::from_env`].
    pub fn build(mut self) -> Result<CommContextManager> {
        let env = Environment::current();
        let settings =
            Settings::read(&env, self.timeout, self.secret.as_deref()).inspect_err(|error| {
                self.exchange.iter_mut().for_each(|exchange| send_failure(exchange, error))
            })?;
        CommContextManager::new(Job::join(&self.given, self.exchange, &settings, &env)?, &settings)
    }
}

// Written by hand, to keep the secret out of logs.
impl fmt::Debug for ManagerBuilder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ManagerBuilder")
            .field("rank", &self.given.rank)
            .field("world_size", &self.given.world_size)
            .field("rendezvous", &self.given.rendezvous)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}

impl CommContextManager {
    /// Runs the rendezvous with the ranks that the launcher has started. It blocks until all of
    /// them have made the call. A process that was started alone is a world of one rank.
    ///
    /// Across hosts under Open MPI or `srun --mpi=pmix` it changes the process's environment, as
    /// `MPI_Init` does. So call it before other threads may be reading the environment.
    ///
    /// PMIx's start cannot be abandoned. If the launcher's daemon on this host does not answer it, the
    /// call warns and keeps waiting.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` for a bad environment variable, `Mismatch` if the processes disagree, as
    /// on their ranks or the world size, `Timeout` or `PeerLost` for ranks that never arrive or
    /// that die, and `Unavailable` or `Io` if the ranks cannot be connected.
    pub fn from_env() -> Result<Self> {
        Self::builder().build()
    }

    /// As [`from_env`](Self::from_env), with settings from the program.
    pub fn builder<'a>() -> ManagerBuilder<'a> {
        ManagerBuilder::default()
    }
}
