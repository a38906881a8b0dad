//! A context's failure: its first error, which is permanent.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::interface::InitArgs;
use crate::op::{Call, Data};
use crate::os::warn;
use crate::team::Team;
use crate::trace::Trace;
use crate::types::{Error, ErrorKind, Ranks, Result};

/// A failure, and the call that it belongs to.
pub(super) type CallError = (Error, Call);

pub(crate) struct Failure {
    pub key: Arc<str>,
    trace: Trace,
    error: OnceLock<Error>,
    /// A call has returned the error, so `remove` need not.
    reported: AtomicBool,
}

impl Failure {
    pub fn new(InitArgs { key, trace, .. }: &InitArgs<'_>) -> Self {
        Self {
            key: Arc::clone(key),
            trace: trace.clone(),
            error: OnceLock::new(),
            reported: AtomicBool::new(false),
        }
    }

    /// The error for a call on the context once it is removed.
    pub fn removed(&self) -> Error {
        Error::new(ErrorKind::NotFound, format!("context {:?} was removed", self.key))
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        self.error.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Fails the context in `call`, unless it has failed already. Returns its first error.
    pub fn set(&self, team: &Team, call: Call, error: Error) -> Error {
        let first = || {
            self.trace.fail(&error);
            team.channel.quote_recorders(&error).within(call.scope(&self.key))
        };
        self.error.get_or_init(first).clone()
    }

    /// Passes an outcome on to a caller.
    #[inline]
    pub fn report<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|_| self.reported.store(self.error.get().is_some(), Relaxed))
    }

    /// Warns of the first unreceived message, with its tag, from each of these world ranks.
    pub fn warn_of_unreceived(&self, messages: &[(usize, Data, u32)]) {
        let Some((sender, data, tag)) = messages.first() else { return };
        let mut senders: Vec<_> = messages.iter().map(|message| message.0).collect();
        senders.sort_unstable();
        warn(&format!(
            "context {:?} is removed with messages from {} that were never received, such as {data} \
             with tag {tag} from rank {sender}",
            self.key,
            Ranks(&senders)
        ));
    }

    /// What `remove` returns, given whether the queued work has `drained` within `timeout`.
    pub fn on_removal(
        &self,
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
                    "removing context {:?}: its queued work did not finish in {timeout:?} and was abandoned",
                    self.key
                ),
            )),
        }
    }
}
