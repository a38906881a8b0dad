//! A context's failure, which is the first that it meets and stays for good.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::vocabulary::{Call, Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct Failure {
    error: OnceLock<Error>,
    /// A call has returned it, so `remove` need not.
    reported: AtomicBool,
}

impl Failure {
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.error.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Fails the context `key` over `call`, unless it has failed already. Returns its failure.
    pub fn set(&self, key: &str, call: Call, error: Error) -> Error {
        self.error.get_or_init(|| error.within(call.scope(key))).clone()
    }

    /// Passes an outcome on to a caller.
    #[inline]
    pub fn report<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|_| self.reported.store(self.error.get().is_some(), Relaxed))
    }

    /// What `remove` returns, given whether the queued work has `drained` within `timeout`.
    pub fn on_removal(
        &self,
        key: &str,
        own_rank: usize,
        drained: Result<bool>,
        timeout: Duration,
    ) -> Result<()> {
        let is_own_doing = |error: &Error| {
            error.kind() == ErrorKind::Aborted && error.ranks().iter().all(|&rank| rank == own_rank)
        };
        match self.check() {
            Err(error) if !self.reported.load(Relaxed) && !is_own_doing(&error) => Err(error),
            _ if drained? => Ok(()),
            _ => Err(Error::new(
                ErrorKind::Timeout,
                format!(
                    "removing context {key:?}: its queued work did not finish in {timeout:?} and was abandoned"
                ),
            )),
        }
    }
}
